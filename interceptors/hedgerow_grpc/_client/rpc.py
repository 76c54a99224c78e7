"""The future or response iterator that a blocking channel returns. It spans all attempts of its call."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import grpc

from hedgerow.adapter import BackgroundCall, Call, from_finalizer, in_thread
from hedgerow_grpc._client.call import time_remaining, winner
from hedgerow_grpc._client.errors import Finished, LocalRpcError
from hedgerow_grpc._client.replay import END, HEADERS, STATUS_LAG
from hedgerow_grpc._client.senders import BlockingGrpcSender, BlockingStreamSender


class Progress:
    """The state behind an `Rpc`. It holds no reference to it, so that dropping the `Rpc` cancels the call."""

    def __init__(self, call: Call[BlockingGrpcSender], live: set["Progress"]) -> None:
        self.call = call
        self.value: Any = None
        self.error: Exception | None = None
        self.cancelled = False
        self.answered = threading.Event()  # no other attempt will follow
        self.ended = threading.Event()
        self._lock = threading.Lock()
        self._ending = False
        self._callbacks: list[Callable[[], object]] | None = []
        self._live = live
        self._background = BackgroundCall(call)

    def launch(self) -> None:
        self._live.add(self)
        try:
            self._background.launch(self._finished)
        except BaseException:
            self.cancel()
            raise

    def _finished(self) -> None:
        if (
            self._background.falls_back
        ):  # the user's code must not hold up the thread that ends all other calls
            in_thread(self._deliver)
        else:
            self._deliver()

    def _deliver(self) -> None:
        call = self.call
        try:
            self.value = self._background.result()
        except Exception as error:
            self.end(error)
            return
        if isinstance(call.sender, BlockingStreamSender):
            call.sender.accepted()
        rpc = winner(call)
        if rpc is None or not (call.description.operation.response_streaming or self.value is HEADERS):
            self.end(None)
            return
        self.answered.set()
        if hasattr(rpc, "add_done_callback"):  # else it is an interceptor's generator, and its reader ends it
            rpc.add_done_callback(self._winner_ended)

    def _winner_ended(self, rpc: Any) -> None:
        if rpc.code() is not grpc.StatusCode.OK:
            self.end(rpc if isinstance(rpc, Exception) else LocalRpcError(rpc.code(), rpc.details(), rpc))
            return
        if not self.call.description.operation.response_streaming:
            self.value = rpc.result()
        self.end(None)

    def cancel(self, details: str = "Locally cancelled by application!", *, by_caller: bool = True) -> bool:
        if self.ended.is_set():
            return False
        stream = isinstance(self.call.sender, BlockingStreamSender)
        if not self._background.cancel() and (not stream or winner(self.call) is None):
            return False  # the answer is being delivered
        return self.end(LocalRpcError(grpc.StatusCode.CANCELLED, details), aborted=True, by_caller=by_caller)

    def end(self, error: Exception | None, *, aborted: bool = False, by_caller: bool = False) -> bool:
        with self._lock:
            if self._ending:
                return False
            self._ending = True
        call = self.call
        if isinstance(sender := call.sender, BlockingStreamSender):
            if aborted and call.winner is not None:
                sender.interrupt(call.winner)
            error = sender.end_stream(call.winner, error, cancelled=aborted)
            sender.close(call.winner)
        self.error, self.cancelled = error, by_caller
        self._live.discard(self)
        with self._lock:
            callbacks, self._callbacks = self._callbacks, None
            self.ended.set()
        self.answered.set()
        for callback in callbacks or ():
            try:
                callback()
            except Exception:
                logging.getLogger("hedgerow").exception(
                    "a callback of %s failed", call.description.operation.name
                )
        return True

    def add_callback(self, callback: Callable[[], object]) -> bool:
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(callback)
            return self._callbacks is not None

    def status(self) -> Any:
        """Wait for the end, and give an object with the code, details and metadata."""
        self.ended.wait()
        if isinstance(self.error, grpc.Call):
            return self.error
        if self.error is not None:
            return Finished(grpc.StatusCode.INTERNAL, repr(self.error))
        rpc = winner(self.call)
        return rpc if isinstance(rpc, grpc.Call) else Finished(grpc.StatusCode.OK)


class Rpc(grpc.Call, grpc.Future):  # type: ignore[type-arg]
    def __init__(self, call: Call[BlockingGrpcSender], live: set[Progress]) -> None:
        self._progress = Progress(call, live)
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

    def code(self) -> Any:
        return self._progress.status().code()

    def details(self) -> Any:
        return self._progress.status().details()

    def debug_error_string(self) -> Any:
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

    def running(self) -> bool:
        return not self.done()

    def done(self) -> bool:
        return self._progress.ended.is_set()

    def exception(self, timeout: float | None = None) -> Exception | None:
        progress = self._progress
        if not progress.ended.wait(timeout):
            raise grpc.FutureTimeoutError()
        if progress.cancelled:
            raise grpc.FutureCancelledError()
        return progress.error

    def result(self, timeout: float | None = None) -> Any:
        if error := self.exception(timeout):
            raise error
        return None if self._progress.call.description.operation.response_streaming else self._progress.value

    def traceback(self, timeout: float | None = None) -> Any:
        error = self.exception(timeout)
        return error and error.__traceback__

    def add_done_callback(self, fn: Callable[[Any], None]) -> None:
        if not self._progress.add_callback(lambda: fn(self)):
            fn(self)


class ResponseStream(Rpc):
    def __iter__(self) -> "ResponseStream":
        return self

    def __next__(self) -> Any:
        progress = self._progress
        progress.answered.wait()
        message, progress.value = progress.value, HEADERS
        rpc = winner(progress.call)
        if rpc is not None and not progress.cancelled:
            try:
                if message is HEADERS:
                    message = next(rpc, END)
            except Exception as error:
                progress.end(error)
            else:
                if message is not END:
                    return message
                progress.end(None)
        progress.ended.wait()
        raise progress.error or StopIteration

    next = __next__
