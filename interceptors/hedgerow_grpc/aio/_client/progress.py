"""Runs an asyncio call, and holds its state for the object that the caller was given."""

import abc
import asyncio
import contextlib
import contextvars
import functools
import logging
from collections.abc import AsyncIterable
from typing import Any

import grpc

from hedgerow.adapter import Call, run_async
from hedgerow_grpc._client.call import snapshot, winner
from hedgerow_grpc._client.replay import HEADERS
from hedgerow_grpc.aio._client.senders import AsyncGrpcSender, AsyncStreamSender, status_of

_FINISHED = "RPC already finished."
_HALF_CLOSED = 'RPC is half closed after calling "done_writing".'


class Progress(abc.ABC):
    """The state behind a call object. It holds no reference to it, so that dropping a stream cancels it."""

    end: asyncio.Future[None]
    value: Any = None
    error: Exception | None = None  # kept, as a caller may ask only for the code
    cancelling = False

    def __init__(self, call: Call[AsyncGrpcSender], live: set["Progress"]) -> None:
        self.call = call
        self._live = live
        live.add(self)

    @abc.abstractmethod
    def _interrupt(self) -> None: ...

    async def response(self) -> Any:
        """Cancelling this cancels the call."""
        try:
            await self.ended()
        except asyncio.CancelledError:
            self.cancel()
            raise
        self.raise_for_status()
        return self.value

    def cancel(self) -> bool:
        if self.cancelling or self.end.done():
            return False
        self.cancelling = True
        self._interrupt()
        return True

    def cancelled(self) -> bool:
        return self.cancelling or self.end.cancelled()

    async def ended(self) -> None:
        if not self.end.done():
            await asyncio.wait([self.end])

    def raise_for_status(self) -> None:
        if self.cancelled():
            raise asyncio.CancelledError
        if self.error is not None:
            raise self.error

    async def status(self) -> Any:
        await self.ended()
        call = self.call
        if self.cancelled():
            return call.sender.status_as(
                None, grpc.StatusCode.CANCELLED, "Locally cancelled by application!", None
            )
        if isinstance(self.error, grpc.aio.AioRpcError):
            return self.error
        if self.error is not None:
            return call.sender.status_as(None, grpc.StatusCode.INTERNAL, repr(self.error), None)
        rpc = winner(call)
        return (
            call.sender.status_as(None, grpc.StatusCode.OK, "", None) if rpc is None else await status_of(rpc)
        )


class UnaryProgress(Progress):
    """`await stub.Method()` runs in the caller's task. A call that is not awaited at once gets its own."""

    _runner: asyncio.Task[Any] | None = None
    _ended_cancelled: bool | None = None
    _watched = False

    def __init__(self, call: Call[AsyncGrpcSender], live: set[Progress]) -> None:
        Progress.__init__(self, call, live)
        if call.may_repeat:
            call.sender.request = snapshot(call.sender.request)
        self._loop = asyncio.get_event_loop()
        self._context = contextvars.copy_context()
        self._start: asyncio.Handle | None = self._loop.call_soon(self._spawn, context=self._context)

    @functools.cached_property
    def end(self) -> asyncio.Future[None]:  # type: ignore[override]
        """Made on demand, since most calls are only ever awaited."""
        end, self._watched = self._loop.create_future(), True
        if self._ended_cancelled is not None:
            _resolve(end, self._ended_cancelled)
        return end

    def _spawn(self) -> None:
        self._start = None
        self._runner = asyncio.create_task(self._run())
        self._runner.add_done_callback(lambda task: self._close(cancelled=True))  # it may never start

    async def response(self) -> Any:
        # A scope or a span may have been left since the call was made.
        if self._start is None or self._context != contextvars.copy_context():
            return await super().response()
        self._start.cancel()
        self._start, self._runner = None, asyncio.current_task(self._loop)
        try:
            await self._run()
        finally:
            if self.cancelling and self._runner is not None:
                self._runner.uncancel()  # it was meant for the call, and not for the caller
            self._runner = None
        if self.error is not None:
            raise self.error
        return self.value

    async def _run(self) -> None:
        try:
            self.value = await run_async(self.call)
        except Exception as error:
            self.error = error
        except BaseException:
            self._close(cancelled=True)
            raise
        self._close(cancelled=False)

    def _interrupt(self) -> None:
        if self._start is not None:
            self._start.cancel()
            self._start = None
            self._close(cancelled=True)
        elif self._runner is not None:
            self._runner.cancel()

    def _close(self, *, cancelled: bool) -> None:
        if self._ended_cancelled is None:
            self._ended_cancelled = cancelled
            self._live.discard(self)
            if self._watched:
                _resolve(self.end, cancelled)


def _resolve(end: asyncio.Future[None], cancelled: bool) -> None:
    if cancelled:
        end.cancel()
    else:
        end.set_result(None)


class StreamProgress(Progress):
    call: Call[AsyncStreamSender]

    def __init__(self, call: Call[AsyncStreamSender], live: set[Progress]) -> None:
        super().__init__(call, live)
        self.end = asyncio.get_event_loop().create_task(self._run())
        self.answered = False  # no other attempt will follow
        self._pump: asyncio.Task[None] | None = None
        if call.sender.replay is not None and call.sender.request is not None:
            # A task of its own, so that cancelling an attempt does not throw into the caller's generator.
            self._pump = self.end.get_loop().create_task(self._write_all(call.sender.request))
        self.end.add_done_callback(self._close)

    async def _run(self) -> None:
        call = self.call
        try:
            self.value = await run_async(call)
            self.answered = True
            call.sender.accepted()
            call.sender.notify()
            if (rpc := winner(call)) is not None:
                self.error = call.sender.end_stream(call.winner, await self._outcome(rpc))
        except Exception as error:
            self.error = error

    def _interrupt(self) -> None:
        self.end.cancel()

    async def _outcome(self, rpc: Any) -> Exception | None:
        try:
            if self.call.sender.responses is None and self.value is HEADERS:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    self.value = await rpc
            if await rpc.code() is grpc.StatusCode.OK:
                return None
            if rpc.cancelled() and await rpc.details() == "Locally cancelled by application!":
                raise asyncio.CancelledError  # its channel was closed
        except asyncio.CancelledError:
            if lost := self.call.sender.lost_status(rpc):
                return lost
            raise
        return await self.call.sender.unmasked(rpc)

    def _close(self, task: object) -> None:
        call = self.call
        if (rpc := winner(call)) is not None and self.cancelled():
            rpc.cancel()
        call.sender.end_stream(call.winner, None, cancelled=True)
        if self._pump is not None:
            self._pump.cancel()
        call.sender.closed = True
        call.sender.retire()
        self._live.discard(self)

    async def write(self, message: Any) -> None:
        call, replay = self.call, self.call.sender.replay
        assert replay is not None
        if self.end.done() or self.cancelling:
            raise asyncio.InvalidStateError(_FINISHED)
        if replay.complete:
            raise asyncio.InvalidStateError(_HALF_CLOSED)
        if message is None:
            raise TypeError("a request cannot be None")
        replay.add(message)
        count = replay.count
        call.sender.notify()
        try:
            await call.sender.until(lambda: call.sender.written >= count)
        except asyncio.CancelledError:
            self.cancel()
            raise
        if call.sender.written < count:
            self.raise_for_status()
            raise asyncio.InvalidStateError(_FINISHED)

    async def done_writing(self) -> None:
        call = self.call
        assert call.sender.replay is not None
        call.sender.replay.complete = True
        call.sender.notify()
        await call.sender.until(lambda: call.sender.half_closed)

    async def _write_all(self, source: Any) -> None:
        try:
            if isinstance(source, AsyncIterable):
                async for message in source:
                    await self.write(message)
            else:
                for message in source:
                    await self.write(message)
            await self.done_writing()
        except asyncio.CancelledError:
            self.cancel()
            raise
        except Exception as error:
            if self.cancel():  # as grpcio does
                logging.getLogger("hedgerow").warning(
                    "%s: the request iterator raised %s",
                    self.call.description.operation.name,
                    type(error).__name__,
                )
