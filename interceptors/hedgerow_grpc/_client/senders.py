"""Attempts on a blocking channel."""

import contextlib
import contextvars
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Self

import grpc

from hedgerow.adapter import Attempt, BlockingSender, Call, CallbackSender, Reply, blend, in_thread
from hedgerow_grpc._client.call import GrpcSender, Stamped
from hedgerow_grpc._client.errors import LocalRpcError
from hedgerow_grpc._client.replay import END, HEADERS, STATUS_LAG, Cursor, Replay, StreamSender
from hedgerow_grpc._status import SUCCESS

# How long past an attempt's time Hedgerow waits for grpcio's own timeout, which a callback can hold up.
_BACKSTOP = 0.1


class _Metadata(list[Any], Stamped):
    __slots__ = ()


class BlockingGrpcSender(GrpcSender, BlockingSender):
    stamp = _Metadata

    def status_as(
        self, kind: type[Exception] | None, code: grpc.StatusCode, details: str, like: Any, without: str = ""
    ) -> Exception:
        error: Exception = blend(LocalRpcError, kind)(code, details, like, without)
        return error


class UnarySender(BlockingGrpcSender, CallbackSender):
    wants_call = False

    def send(self, attempt: Attempt) -> Reply:
        start = self.callable_for(attempt)
        if not self.wants_call:
            return Reply(SUCCESS, self.invoke(start, attempt, self.request))
        value, self.rpcs[attempt.number] = self.invoke(start.with_call, attempt, self.request)
        return Reply(SUCCESS, value)

    def prepare(self, call: Call[Self]) -> None:
        super().prepare(call)
        self._may_hedge = call.policy.hedge is not None

    def start(self, attempt: Attempt, done: Callable[[Reply | Exception], None]) -> None:
        def open_elsewhere() -> None:
            try:
                self._open(attempt, done)
            except Exception as error:
                done(error)

        # An inner interceptor may wait for its call. That must hold up neither the timers nor a hedge.
        if self.endpoint.client.has_inner_layers and (attempt.number > 1 or self._may_hedge):
            in_thread(open_elsewhere)
        else:
            self._open(attempt, done)

    def _open(self, attempt: Attempt, done: Callable[[Reply | Exception], None]) -> None:
        def ended(rpc: Any) -> None:
            try:
                value = rpc.result()
            except Exception as error:
                done(error)
            else:
                done(Reply(SUCCESS, value))

        rpc = self.invoke(self.callable_for(attempt).future, attempt, self.request, _BACKSTOP)
        self.rpcs[attempt.number] = rpc
        attempt.on_cancel(rpc.cancel)
        rpc.add_done_callback(ended)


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


class BlockingStreamSender(StreamSender, BlockingGrpcSender):
    """Each attempt waits for its first response on a thread, as grpcio has no other way to wait for it."""

    _feed: _Feed | None = None

    def prepare(self, call: Call[Self]) -> None:
        super().prepare(call)
        # Tells each attempt's feed that it is over, and whether grpcio knows.
        self._over: defaultdict[int, queue.SimpleQueue[bool]] = defaultdict(queue.SimpleQueue)
        if self.replay is not None:
            self._feed = _Feed(self.replay, self.request)

    def send(self, attempt: Attempt) -> Reply:
        number, request = attempt.number, self.request
        self.attempts[number] = attempt
        if self._feed is not None and self.replay is not None:
            with self._feed.changed:
                cursor = Cursor(attempt) if attempt.abandoned else self.replay.begin(attempt)
                request = self._feed.messages(cursor, self._over[number])
        streams, start = self.endpoint.operation.response_streaming, self.callable_for(attempt)
        attempt.on_cancel(lambda: self.interrupt(number))
        try:
            rpc = self.invoke(start if streams else start.future, attempt, request)
            handle = self.rpcs[number] = rpc if hasattr(rpc, "cancel") else _Generated(rpc)
            if attempt.abandoned:  # while it was starting
                self.interrupt(number)
            if isinstance(rpc, grpc.Call) and rpc.initial_metadata():
                return Reply(SUCCESS, HEADERS, streaming=True)
            self.headed = None if attempt.abandoned else attempt
            return Reply(SUCCESS, next(handle, END) if streams else rpc.result(), streaming=True)
        except Exception:
            self.interrupt(number)
            self._over[number].put(True)
            raise

    def retire(self, attempt: Attempt | None = None) -> None:
        if self._feed is None:
            return super().retire(attempt)
        with self._feed.changed:
            super().retire(attempt)
            self._feed.changed.notify_all()

    def interrupt(self, number: int) -> None:
        if (rpc := self.rpcs.get(number)) is not None:
            rpc.cancel()
        self._over[number].put(isinstance(rpc, grpc.Call))

    def close(self, winner: int | None) -> None:
        """The call has ended: let go of the threads that feed it."""
        self.retire()
        if winner is not None:
            self._over[winner].put(True)
