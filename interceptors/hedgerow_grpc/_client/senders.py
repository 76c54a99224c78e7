"""Attempts on a blocking channel."""

import contextlib
import contextvars
import functools
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from hedgerow._base.errors import blend
from hedgerow._base.outcome import TIMEOUT, Outcome
from hedgerow._calling.engine import Attempt
from hedgerow._calling.thread_driver import BlockingCall
from hedgerow._runtime import workers
from hedgerow_grpc._client.call import GrpcCall, Stamped
from hedgerow_grpc._client.errors import CLOSED, LocalRpcError
from hedgerow_grpc._client.replay import END, HEADERS, STATUS_LAG, Cursor, Replay, StreamingCall
from hedgerow_grpc._status import SUCCESS


class _Metadata(list[Any], Stamped):
    __slots__ = ()


class BlockingGrpcCall(GrpcCall, BlockingCall):
    stamp = _Metadata

    def status_as(
        self, kind: type[Exception] | None, code: grpc.StatusCode, details: str, like: Any, without: str = ""
    ) -> Exception:
        error: Exception = blend(LocalRpcError, kind)(code, details, like, without)
        return error

    def sleep(self, seconds: float) -> None:
        if self.endpoint.client.closed.wait(seconds):
            raise LocalRpcError(grpc.StatusCode.CANCELLED, CLOSED)

    def interrupt(self, attempt: Attempt) -> None:
        if attempt.handle is not None:
            attempt.handle.cancel()


class UnaryCall(BlockingGrpcCall):
    needs_threads = False

    wants_call = False

    def send(self, attempt: Attempt) -> Outcome:
        start = self.endpoint.callables[attempt.replica]
        if self.wants_call:
            attempt.value, attempt.handle = self.invoke(start.with_call, attempt, self.request)
        else:
            attempt.value = self.invoke(start, attempt, self.request)
        return SUCCESS

    def start(self, attempt: Attempt, done: Callable[[Outcome], None]) -> None:
        def open_elsewhere() -> None:
            try:
                self._open(attempt, done)
            except Exception as error:
                done(self.failed(attempt, error))
            if attempt.outcome is not None and attempt is not self.engine.last:
                self.interrupt(attempt)

        # An inner interceptor may wait for its call. That must hold up neither the timers nor a hedge.
        if self.has_inner_layers and (attempt.number > 1 or self.engine.hedging):
            workers.submit(functools.partial(contextvars.copy_context().run, open_elsewhere))
        else:
            self._open(attempt, done)

    def _open(self, attempt: Attempt, done: Callable[[Outcome], None]) -> None:
        def ended(rpc: Any) -> None:
            try:
                attempt.value = rpc.result()
            except Exception as error:
                done(self.failed(attempt, error))
            else:
                done(SUCCESS)

        attempt.handle = self.invoke(self.endpoint.callables[attempt.replica].future, attempt, self.request)
        attempt.handle.add_done_callback(ended)


class _Generated:
    """A plain generator that an inner interceptor put in the call's place.

    It keeps one context, whichever thread reads it, as the interceptor may hold a span open across yields.
    """

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._run = contextvars.copy_context().run

    def __next__(self) -> Any:
        return self._run(next, self._generator)

    def cancel(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is being read, and cannot be reached
            self._run(getattr(self._generator, "close", tuple))


class _Feed:
    """Gives each attempt's thread the caller's messages. The caller's iterator is read once, on demand."""

    def __init__(self, replay: Replay, source: Iterator[Any]) -> None:
        self.changed = threading.Condition()
        self._replay = replay
        self._source = source
        self._pulling = False
        self._failure: Exception | None = None

    def messages(self, cursor: Cursor, over: "queue.SimpleQueue[bool]") -> Iterator[Any]:
        while (message := self._next(cursor)) is not END:
            if message is None:
                # To end now would tell a call that is still open that the upload is whole.
                try:
                    cancelled = over.get()
                    while not cancelled:  # its handle may be about to arrive
                        cancelled = over.get(timeout=STATUS_LAG * 5)
                except queue.Empty:
                    raise RuntimeError("the attempt was abandoned") from None  # the only way left to end it
                return
            yield message

    def _next(self, cursor: Cursor) -> Any:
        replay = self._replay
        with self.changed:
            while replay.cursor is cursor:
                if (message := replay.take(cursor)) is not None:
                    return message
                if self._failure is not None:
                    raise self._failure
                if self._pulling:
                    self.changed.wait()
                else:
                    self._pull()
        return None

    def _pull(self) -> None:
        self._pulling = True
        try:
            self.changed.release()
            try:
                message = next(self._source, END)
            finally:
                self.changed.acquire()
            if message is END:
                self._replay.complete = True
            elif message is None:
                raise TypeError("the request iterator gave None")
            else:
                self._replay.add(message)
        except Exception as error:
            self._failure = error
        finally:
            self._pulling = False
            self.changed.notify_all()


class StreamCall(StreamingCall, BlockingGrpcCall):
    """Each attempt waits for its first response on a thread, as grpcio has no other way to wait for it."""

    _feed: _Feed | None = None

    def prepare(self) -> None:
        super().prepare()
        self.headed: Attempt | None = None  # the latest attempt that got empty headers
        # Tells each attempt's feed that it is over, and whether grpcio knows.
        self._over: defaultdict[int, queue.SimpleQueue[bool]] = defaultdict(queue.SimpleQueue)
        if self.replay is not None:
            self._feed = _Feed(self.replay, self.request)

    def start(self, attempt: Attempt, done: Callable[[Outcome], None]) -> None:
        if self._feed is not None and self.replay is not None:
            with self._feed.changed:
                self.request = self._feed.messages(self.replay.begin(), self._over[attempt.number])
        super().start(attempt, done)

    def send(self, attempt: Attempt) -> Outcome:
        streams = self.endpoint.response_streaming
        start = self.endpoint.callables[attempt.replica]
        rpc = self.invoke(start if streams else start.future, attempt, self.request)
        attempt.handle = rpc if hasattr(rpc, "cancel") else _Generated(rpc)
        if attempt.outcome is not None:  # it lost while it was starting
            self.interrupt(attempt)
        if isinstance(rpc, grpc.Call) and rpc.initial_metadata():
            attempt.value = HEADERS
        else:
            self.headed = attempt
            attempt.value = next(attempt.handle, END) if streams else attempt.handle.result()
        return SUCCESS

    def retire(self) -> None:
        if self._feed is None:
            return
        with self._feed.changed:
            super().retire()
            self._feed.changed.notify_all()

    def interrupt(self, attempt: Attempt) -> None:
        super().interrupt(attempt)
        self._over[attempt.number].put(isinstance(attempt.handle, grpc.Call))

    def discard(self, attempt: Attempt) -> None:
        super().interrupt(attempt)
        self._over[attempt.number].put(True)

    def close(self) -> None:
        """The call has ended: let go of the threads that feed it."""
        self.retire()
        if (last := self.engine.last) is not None and last.outcome is not TIMEOUT:
            self._over[last.number].put(True)
