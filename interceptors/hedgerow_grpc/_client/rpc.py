"""The future or response iterator that a blocking channel returns. It spans all attempts of its call."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import grpc

from hedgerow.adapter import Call
from hedgerow.adapter._toolkit import from_finalizer
from hedgerow_grpc._client.call import time_remaining, winner
from hedgerow_grpc._client.progress import BlockingCallState
from hedgerow_grpc._client.replay import END, STATUS_LAG
from hedgerow_grpc._client.senders import BlockingGrpcSender, BlockingStreamSender


class Rpc(grpc.Call, grpc.Future):  # type: ignore[type-arg]
    def __init__(self, call: Call[BlockingGrpcSender]) -> None:
        self._progress = BlockingCallState(call)
        self._progress.launch()

    def __del__(self) -> None:
        if not self._progress.ended.is_set():
            from_finalizer(self._progress.cancel)

    def initial_metadata(self) -> Any:
        progress = self._progress
        call, headed = progress.call, None
        while not progress.answered.wait(STATUS_LAG) and isinstance(call.sender, BlockingStreamSender):
            # A server may send empty headers and then wait for the caller, who is waiting here.
            if headed is not None and headed is call.sender.headed:
                return ()
            headed = call.sender.headed
        progress.answered.wait()
        rpc = winner(call)
        if isinstance(rpc, grpc.Call):
            return rpc.initial_metadata()
        return progress.status().initial_metadata() if progress.ended.is_set() else ()

    def trailing_metadata(self) -> Any:
        return self._progress.status().trailing_metadata()

    def code(self) -> grpc.StatusCode:
        return self._progress.status().code()

    def details(self) -> str:
        return self._progress.status().details()

    def debug_error_string(self) -> str | None:
        return getattr(self._progress.status(), "debug_error_string", str)()

    def is_active(self) -> bool:
        return not self.done()

    def time_remaining(self) -> Any:
        return time_remaining(self._progress.call)

    def cancel(self) -> bool:
        return self._progress.cancel()

    def add_callback(self, callback: Callable[[], None]) -> bool:
        return self._progress.add_callback(callback)

    def cancelled(self) -> bool:
        return self._progress.cancelled

    running = is_active

    def done(self) -> bool:
        return self._progress.ended.is_set()

    def exception(self, timeout: float | None = None) -> Exception | None:
        progress = self._progress
        if not progress.ended.wait(timeout):
            raise grpc.FutureTimeoutError()
        if self.cancelled():
            raise grpc.FutureCancelledError()
        return progress.error

    def result(self, timeout: float | None = None) -> object:
        if (error := self.exception(timeout)) is not None:
            raise error
        return None if self._progress.call.description.operation.response_streaming else self._progress.value

    def traceback(self, timeout: float | None = None) -> TracebackType | None:
        error = self.exception(timeout)
        return None if error is None else error.__traceback__

    def add_done_callback(self, fn: Callable[[Self], None]) -> None:
        if not self._progress.add_callback(lambda: fn(self)):
            fn(self)


class ResponseStream(Rpc):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        if (message := self._progress.read()) is END:
            raise self._progress.error or StopIteration
        return message

    next = __next__
