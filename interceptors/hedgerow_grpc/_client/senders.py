"""Attempts on a blocking channel."""

import contextlib
import contextvars
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, Self, cast

import grpc

from hedgerow.adapter import Attempt, Call, CallbackSender, Failure, Outcome, OwnError, Reply, blend
from hedgerow.adapter._toolkit import send_in_thread
from hedgerow_grpc._client.call import GrpcSender, Stamped
from hedgerow_grpc._client.errors import CLOSED, Finished, LocalRpcError
from hedgerow_grpc._client.feed import Feed
from hedgerow_grpc._client.replay import END, NO_MESSAGE, Cursor, StreamSender
from hedgerow_grpc._internals import means_closed
from hedgerow_grpc._status import SUCCESS

# A future, a call and an iterator in one, or whichever part of that an inner interceptor gives.
BlockingRpc = Any
Done = Callable[[Reply | Exception], None]


class _Metadata(list[tuple[str, str | bytes]], Stamped):
    pass


class BlockingGrpcSender(GrpcSender[BlockingRpc], CallbackSender):
    stamp, plain = _Metadata, tuple
    # What grpcio raised while the caller was making the call, and so would have raised to the caller.
    start_error: Exception | None = None
    _caller: int | None = None  # the caller's thread, until an attempt runs on another

    def prepare(self, call: Call[Self]) -> None:
        self._caller = threading.get_ident()

    def as_error(self, status: Finished, kind: OwnError | None = None) -> Exception:
        return blend(LocalRpcError, kind)(status.code(), status.details(), status)

    def classify(self, attempt: Attempt, error: Exception) -> Failure:
        if means_closed(error) and (attempt.number > 1 or self._caller is None):
            # For its caller, the call was already running when the channel closed.
            return Failure(Outcome("status", "CANCELLED"), LocalRpcError(grpc.StatusCode.CANCELLED, CLOSED))
        return super().classify(attempt, error)

    def _opens_here(self, attempt: Attempt, *, timed: bool) -> bool:
        """Whether to start it on this thread. An inner interceptor may block: only the caller can wait."""
        may_block = self.endpoint.may_block()
        if attempt.number > 1 or self._caller != threading.get_ident() or (timed and may_block):
            self._caller = None
        return self._caller is not None or not may_block

    def _failed_to_open(self, attempt: Attempt, error: Exception) -> None:
        self.endpoint.release(attempt)
        if self._caller is not None:
            self.start_error = error


class UnarySender(BlockingGrpcSender):
    backstop = 0.1  # a future's callback can hold up grpcio's own timeout
    wants_call = False

    def prepare(self, call: Call[Self]) -> None:
        self._caller = threading.get_ident()
        self._may_hedge = call.policy.hedge is not None and call.description.body == "memory"

    def send(self, attempt: Attempt) -> Reply:
        try:
            start = self.endpoint.lease(attempt)
            if not self.wants_call:
                return Reply(SUCCESS, self.invoke(start, attempt, self.request))
            value, self.rpcs[attempt.number] = self.invoke(start.with_call, attempt, self.request)
            return Reply(SUCCESS, value)
        finally:
            self.endpoint.release(attempt)

    def start(self, attempt: Attempt, done: Done) -> None:
        if self._opens_here(attempt, timed=self._may_hedge):
            self._open(attempt, done)
        else:
            send_in_thread(lambda: self._open(attempt, done), done)

    def _open(self, attempt: Attempt, done: Done) -> None:
        def ended(rpc: BlockingRpc) -> None:
            self.endpoint.release(attempt)
            try:
                value = rpc.result()
            except Exception as error:
                # This may run under the caller's frames, which a traceback would keep, with its future.
                done(error.with_traceback(None) if error is rpc else error)
            else:
                done(Reply(SUCCESS, value))

        try:
            rpc = self.invoke(self.endpoint.lease(attempt).future, attempt, self.request)
        except Exception as error:
            self._failed_to_open(attempt, error)
            raise
        self.rpcs[attempt.number] = rpc
        attempt.on_cancel(rpc.cancel)
        rpc.add_done_callback(ended)


class _Generated:
    """A plain generator that an inner interceptor put in the call's place.

    It keeps one context, whichever thread reads it, as the interceptor may hold a span open across yields.
    """

    def __init__(self, generator: Iterator[object]) -> None:
        self._generator = generator
        self._run = contextvars.copy_context().run

    def __next__(self) -> object:
        return self._run(next, self._generator)

    def cancel(self) -> None:
        with contextlib.suppress(RuntimeError):  # it is being read, and cannot be reached
            self._run(getattr(self._generator, "close", tuple))


class BlockingStreamSender(StreamSender[BlockingRpc], BlockingGrpcSender):
    """Each attempt waits for its first response on a thread, as grpcio has no other way to wait for it."""

    _feed: Feed | None = None

    def prepare(self, call: Call[Self]) -> None:
        StreamSender.prepare(self, call)
        BlockingGrpcSender.prepare(self, call)
        self._timed = call.policy.attempt_timeout is not None
        # Tells each attempt's feed that it is over, and whether grpcio knows.
        self._over: defaultdict[int, queue.SimpleQueue[bool]] = defaultdict(queue.SimpleQueue)
        if self.replay is not None:
            self._feed = Feed(self.replay, cast(Iterator[object], self.request))

    def start(self, attempt: Attempt, done: Done) -> None:
        if self._opens_here(attempt, timed=self._timed):
            self._open(attempt)
        send_in_thread(lambda: self.send(attempt), done)

    def _open(self, attempt: Attempt) -> None:
        number, request = attempt.number, self.request
        self.attempts[number] = attempt
        if self._feed is not None and self.replay is not None:
            with self._feed.changed:
                cursor = Cursor(attempt) if attempt.abandoned else self.replay.begin(attempt)
                request = self._feed.messages(cursor, self._over[number])
        attempt.on_cancel(lambda: self.interrupt(attempt))
        try:
            start = self.endpoint.lease(attempt)
            rpc = self.invoke(
                start if self.endpoint.operation.response_streaming else start.future, attempt, request
            )
        except Exception as error:
            self._over[number].put(True)
            self._failed_to_open(attempt, error)
            raise
        self.rpcs[number] = rpc if hasattr(rpc, "cancel") else _Generated(rpc)
        if attempt.abandoned:  # while it was starting
            self.interrupt(attempt)

    def send(self, attempt: Attempt) -> Reply:
        self._caller = None
        if attempt.number not in self.rpcs:
            self._open(attempt)
        rpc = self.rpcs[attempt.number]
        try:
            if isinstance(rpc, grpc.Call) and rpc.initial_metadata():
                return Reply(SUCCESS, NO_MESSAGE, streaming=True)
            self.headed = None if attempt.abandoned else attempt
            streams = self.endpoint.operation.response_streaming
            return Reply(SUCCESS, next(rpc, END) if streams else rpc.result(), streaming=True)
        except BaseException:
            self.interrupt(attempt)
            self._over[attempt.number].put(True)
            raise

    def retire(self, attempt: Attempt | None = None) -> None:
        if self._feed is None:
            return super().retire(attempt)
        with self._feed.changed:
            super().retire(attempt)
            self._feed.changed.notify_all()

    def interrupt(self, attempt: Attempt) -> None:
        if (rpc := self.rpcs.get(attempt.number)) is not None:
            rpc.cancel()
            self.endpoint.release(attempt)
        self._over[attempt.number].put(isinstance(rpc, grpc.Call))

    def end_stream(self, number: int | None, error: Exception | None, *, cancelled: bool) -> Exception | None:
        """It also lets go of the threads that feed the call."""
        if cancelled and (attempt := self.attempts.get(number)) is not None:
            self.interrupt(attempt)
        error = super().end_stream(number, error, cancelled=cancelled)
        self.retire()
        if number is not None:
            self._over[number].put(True)
        return error
