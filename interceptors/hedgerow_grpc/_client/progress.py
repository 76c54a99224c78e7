"""Runs a blocking future or stream, and holds its state for the object that the caller was given."""

import logging
import threading
from collections.abc import Callable
from typing import Literal

import grpc

from hedgerow.adapter import BackgroundCall, Call
from hedgerow.adapter._toolkit import Timer, call_later, in_thread
from hedgerow_grpc._client.call import CANCELLED_BY_CALLER, winner
from hedgerow_grpc._client.errors import CLOSED, Finished, LocalRpcError
from hedgerow_grpc._client.replay import END, NO_MESSAGE, Marker
from hedgerow_grpc._client.senders import BlockingGrpcSender, BlockingRpc, BlockingStreamSender

# How a call ends: the server or engine settles it, the caller cancels it, or its channel is closed.
Phase = Literal["running", "settling", "settled", "cancelled", "closed"]


class BlockingCallState:
    """It holds no reference to the caller's object, so that dropping that cancels the call.

    Its events are set in order. `settled` comes before `ended` only for a stream whose first message, which
    Hedgerow read ahead, is still to be taken: in grpcio that call runs until it is, or until its deadline.
    """

    def __init__(self, call: Call[BlockingGrpcSender]) -> None:
        self.call = call
        self.value: object = NO_MESSAGE
        self.error: Exception | None = None
        self._phase: Phase = "running"
        self.answered = threading.Event()  # no other attempt will follow
        self.settled = threading.Event()  # the status is known
        self.ended = threading.Event()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] = []
        self._deadline: Timer | None = None
        self._live = call.sender.endpoint.live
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
        # A fallback may block, and this thread may be grpcio's or the timers', which all calls share.
        if self._background.falls_back:
            in_thread(self._deliver)
        else:
            self._deliver()

    def _deliver(self) -> None:
        call = self.call
        try:
            self.value = self._background.result()
        except BaseException as error:
            self.settle(
                error if isinstance(error, Exception) else RuntimeError(f"the call ended with {error!r}")
            )
            return
        if isinstance(call.sender, BlockingStreamSender):
            call.sender.accepted()
        rpc = winner(call)
        if rpc is None or not (call.description.operation.response_streaming or self.value is NO_MESSAGE):
            self.settle(None)
            return
        self.answered.set()
        if isinstance(call.sender, BlockingStreamSender):
            call.sender.on_expiry(call.winner, rpc.cancel)
        if hasattr(rpc, "add_done_callback"):  # else it is an interceptor's generator, and its reader ends it
            rpc.add_done_callback(self._winner_ended)

    def _winner_ended(self, rpc: BlockingRpc) -> None:
        error = None
        if rpc.code() is grpc.StatusCode.CANCELLED and CLOSED in rpc.details() and self.cancel("closed"):
            return  # an interceptor hears in no other way that its channel has closed
        if rpc.code() is not grpc.StatusCode.OK:
            error = rpc if isinstance(rpc, Exception) else LocalRpcError(rpc.code(), rpc.details(), rpc)
        elif not self.call.description.operation.response_streaming:
            self.value = rpc.result()
        self.settle(error)

    def settle(self, error: Exception | None) -> None:
        """The winner has ended, or the call has failed."""
        with self._lock:
            if self._phase != "running":
                return
            self._phase = "settling"
        self.error = self._end_attempt(error, cancelled=False)
        with self._lock:
            self._phase = "settled"
            unread = self.call.description.operation.response_streaming and not isinstance(self.value, Marker)
            if unread:
                self._deadline = call_later(self.call.time_left(), self._end)
        self.settled.set()
        if not unread:
            self._end()

    def read(self) -> object:
        """The next message of a response stream, or `END` once the call has ended."""
        self.answered.wait()
        with self._lock:
            message, self.value = self.value, NO_MESSAGE
            phase = self._phase
        if phase == "settled":
            self._end()
        if (rpc := winner(self.call)) is not None and phase not in ("cancelled", "closed"):
            try:
                if message is NO_MESSAGE:
                    message = next(rpc, END)
            except Exception as error:
                self.settle(error)
            else:
                if message is not END:
                    return message
                self.settle(None)
        self.ended.wait()
        return END

    @property
    def cancelled(self) -> bool:
        return self._phase == "cancelled"

    def cancel(self, phase: Literal["cancelled", "closed"] = "cancelled") -> bool:
        if self.ended.is_set():
            return False
        stream = isinstance(self.call.sender, BlockingStreamSender)
        if not self._background.cancel() and (not stream or winner(self.call) is None):
            return False  # the answer is being delivered
        if self._phase == "settling":
            self.settled.wait()
        with self._lock:
            unread = self._phase == "settled" and self._deadline is not None
            if self._phase != "running" and not unread:
                return False
            self._phase = phase
        error = LocalRpcError(grpc.StatusCode.CANCELLED, CLOSED if phase == "closed" else CANCELLED_BY_CALLER)
        self.error = self._end_attempt(error, cancelled=True)
        self._end(phase)
        return True

    def _end(self, phase: Phase = "settled") -> None:
        with self._lock:
            if self._phase != phase:
                return
            if self._deadline is not None:
                self._deadline.cancel()
            callbacks, self._callbacks, self._deadline = self._callbacks, [], None
            self._live.discard(self)
            self.ended.set()
        self.settled.set()
        self.answered.set()
        if callbacks:  # they may block, and this thread may be one that all calls share
            in_thread(lambda: self._call_back(callbacks))

    def _end_attempt(self, error: Exception | None, *, cancelled: bool) -> Exception | None:
        if isinstance(self.call.sender, BlockingStreamSender):
            return self.call.sender.end_stream(self.call.winner, error, cancelled=cancelled)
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
