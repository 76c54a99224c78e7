"""Runs a blocking future or stream, and holds its state for the object that the caller was given."""

import logging
import threading
from collections.abc import Callable
from typing import Literal

import grpc

from hedgerow.adapter import BackgroundCall, Call, in_thread
from hedgerow_grpc._client.call import CANCELLED_BY_CALLER, winner
from hedgerow_grpc._client.errors import CLOSED, Finished, LocalRpcError
from hedgerow_grpc._client.replay import END, NO_MESSAGE, Marker
from hedgerow_grpc._client.senders import BlockingGrpcSender, BlockingRpc, BlockingStreamSender

# By the server or the engine, by the caller, or by the channel.
Ending = Literal["answered", "cancelled", "closed"]


class Progress:
    """It holds no reference to the caller's object, so that dropping that cancels the call.

    Its events are set in order. `settled` comes before `ended` only for a stream that has succeeded while its
    first message, which Hedgerow read ahead, is still to be taken: in grpcio that call would be running.
    """

    def __init__(self, call: Call[BlockingGrpcSender], live: set["Progress"]) -> None:
        self.call = call
        self.value: object = NO_MESSAGE
        self.error: Exception | None = None
        self.ending: Ending | None = None
        self.answered = threading.Event()  # no other attempt will follow
        self.settled = threading.Event()  # the status is known
        self.ended = threading.Event()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] = []
        self._live = live
        self._background = BackgroundCall(call)

    def launch(self) -> None:
        self._live.add(self)
        try:
            self._background.launch(self._finished)
        except BaseException:
            self.cancel()
            raise
        if self.error is not None and self.error is self.call.sender.start_error:
            raise self.error

    def _finished(self) -> None:
        # A fallback is the user's code, which must not hold up the thread that ends all other calls.
        if self._background.falls_back:
            in_thread(self._deliver)
        else:
            self._deliver()

    def _deliver(self) -> None:
        call = self.call
        try:
            self.value = self._background.result()
        except BaseException as error:
            self.end(
                error if isinstance(error, Exception) else RuntimeError(f"the call ended with {error!r}")
            )
            return
        if isinstance(call.sender, BlockingStreamSender):
            call.sender.accepted()
        rpc = winner(call)
        if rpc is None or not (call.description.operation.response_streaming or self.value is NO_MESSAGE):
            self.end(None)
            return
        self.answered.set()
        if hasattr(rpc, "add_done_callback"):  # else it is an interceptor's generator, and its reader ends it
            rpc.add_done_callback(self._winner_ended)

    def _winner_ended(self, rpc: BlockingRpc) -> None:
        if rpc.code() is not grpc.StatusCode.OK:
            self.end(rpc if isinstance(rpc, Exception) else LocalRpcError(rpc.code(), rpc.details(), rpc))
        elif not self.call.description.operation.response_streaming:
            self.value = rpc.result()
            self.end(None)
        else:
            self._end_attempt(None, "answered")
            self.settled.set()
            if isinstance(self.value, Marker):
                self.end(None)

    def read(self) -> object:
        """The next message of a response stream, or `END` once the call has ended."""
        self.answered.wait()
        message, self.value = self.value, NO_MESSAGE
        if (rpc := winner(self.call)) is not None and self.ending in (None, "answered"):
            try:
                if message is NO_MESSAGE:
                    message = next(rpc, END)
            except Exception as error:
                self.end(error)
            else:
                if message is END or self.settled.is_set():
                    self.end(None)
                if message is not END:
                    return message
        self.ended.wait()
        return END

    def cancel(self, ending: Ending = "cancelled") -> bool:
        if self.ending is not None:
            return False
        stream = isinstance(self.call.sender, BlockingStreamSender)
        if not self._background.cancel() and (not stream or winner(self.call) is None):
            return False  # the answer is being delivered
        details = CLOSED if ending == "closed" else CANCELLED_BY_CALLER
        return self.end(LocalRpcError(grpc.StatusCode.CANCELLED, details), ending)

    def end(self, error: Exception | None, ending: Ending = "answered") -> bool:
        with self._lock:
            if self.ending is not None:
                return False
            self.ending = ending
        self.error = self._end_attempt(error, ending)
        self._live.discard(self)
        with self._lock:
            callbacks, self._callbacks = self._callbacks, []
            self.ended.set()
        self.settled.set()
        self.answered.set()
        if callbacks:  # the user's code, and this thread may be one that all calls need
            in_thread(lambda: self._call_back(callbacks))
        return True

    def _end_attempt(self, error: Exception | None, ending: Ending) -> Exception | None:
        sender, number = self.call.sender, self.call.winner
        if isinstance(sender, BlockingStreamSender):
            if ending != "answered" and (attempt := sender.attempts.get(number)) is not None:
                sender.interrupt(attempt)
            error = sender.end_stream(number, error, cancelled=ending != "answered")
            sender.close(number)
        return error

    def _call_back(self, callbacks: list[Callable[[], object]]) -> None:
        for callback in callbacks:
            try:
                callback()
            except SystemExit:
                pass  # it ends only its own thread
            except BaseException:
                name = self.call.description.operation.name
                logging.getLogger("hedgerow").exception("a callback of %s failed", name)

    def add_callback(self, callback: Callable[[], object]) -> bool:
        with self._lock:
            if running := not self.ended.is_set():
                self._callbacks.append(callback)
            return running

    def status(self) -> grpc.Call:
        """Wait for the status, and give an object with the code, details and metadata."""
        self.settled.wait()
        if isinstance(self.error, grpc.Call):
            return self.error
        if self.error is not None:
            return Finished(grpc.StatusCode.INTERNAL, repr(self.error))
        rpc = winner(self.call)
        return rpc if isinstance(rpc, grpc.Call) else Finished(grpc.StatusCode.OK)
