"""Runs an asyncio call, and holds its state for the object that the caller was given."""

import abc
import asyncio
import contextlib
import contextvars
import logging
from collections.abc import AsyncIterable, Iterable
from typing import Literal, cast

import grpc

from hedgerow.adapter import Call, run_async
from hedgerow_grpc._client.call import CANCELLED_BY_CALLER, snapshot, time_remaining, winner
from hedgerow_grpc._client.errors import Finished
from hedgerow_grpc._client.replay import END, NO_MESSAGE, Marker
from hedgerow_grpc.aio._client.senders import AsyncGrpcSender, AsyncRpc, AsyncStreamSender, status_of

_FINISHED = "RPC already finished."
_HALF_CLOSED = 'RPC is half closed after calling "done_writing".'


class AsyncCallState(abc.ABC):
    """The state behind a call object. It holds no reference to it, so that dropping a stream cancels it."""

    end: asyncio.Future[None]
    value: object = NO_MESSAGE
    error: Exception | None = None  # kept, as a caller may ask only for the code
    cancelling = False

    def __init__(self, call: Call[AsyncGrpcSender]) -> None:
        self.call = call
        self._live = call.sender.endpoint.live
        self._live.add(self)

    @abc.abstractmethod
    def _interrupt(self) -> None: ...

    async def response(self) -> object:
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

    async def status(self) -> grpc.aio.AioRpcError:
        await self.ended()
        call = self.call
        if self.cancelled():
            return call.sender.as_error(Finished(grpc.StatusCode.CANCELLED, CANCELLED_BY_CALLER))
        if isinstance(self.error, grpc.aio.AioRpcError):
            return self.error
        if self.error is not None:
            return call.sender.as_error(Finished(grpc.StatusCode.INTERNAL, repr(self.error)))
        rpc = winner(call)
        return call.sender.as_error(Finished(grpc.StatusCode.OK)) if rpc is None else await status_of(rpc)


class UnaryCallState(AsyncCallState):
    """`await stub.Method()` runs in the caller's task. A call that is not awaited at once gets its own."""

    _runner: asyncio.Task[object] | None = None
    _end: asyncio.Future[None] | None = None
    _state: Literal["running", "ended", "cancelled"] = "running"

    def __init__(self, call: Call[AsyncGrpcSender]) -> None:
        AsyncCallState.__init__(self, call)
        if call.may_repeat:
            call.sender.request = snapshot(call.sender.request)
        self._loop = asyncio.get_event_loop()
        self._context = contextvars.copy_context()
        self._start: asyncio.Handle | None = self._loop.call_soon(self._spawn, context=self._context)

    @property
    def end(self) -> asyncio.Future[None]:  # type: ignore[override]
        """Made on demand, since most calls are only ever awaited."""
        if self._end is None:
            self._end = self._resolved(self._loop.create_future())
        return self._end

    def _resolved(self, end: asyncio.Future[None]) -> asyncio.Future[None]:
        if self._state == "cancelled":
            end.cancel()
        elif self._state == "ended":
            end.set_result(None)
        return end

    def _spawn(self) -> None:
        self._start = None
        self._runner = asyncio.create_task(self._run())
        self._runner.add_done_callback(lambda task: self._close("cancelled"))  # it may never start

    async def response(self) -> object:
        # It can run here only if the context is unchanged: a `deadline()` or a span may have ended since.
        if self._start is None or self._context != contextvars.copy_context():
            return await super().response()
        self._start.cancel()
        self._start, self._runner = None, asyncio.current_task(self._loop)
        try:
            await self._run()
        finally:
            if self.cancelling and self._runner is not None:
                self._runner.uncancel()  # it was the call that was cancelled, not the caller's task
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
            self._close("cancelled")
            raise
        self._close("ended")

    def _interrupt(self) -> None:
        if self._start is not None:
            self._start.cancel()
            self._start = None
            self._close("cancelled")
        elif self._runner is not None:
            self._runner.cancel()

    def _close(self, state: Literal["ended", "cancelled"]) -> None:
        if self._state == "running":
            self._state = state
            self._live.discard(self)
            if self._end is not None:
                self._resolved(self._end)


class StreamCallState(AsyncCallState):
    call: Call[AsyncStreamSender]

    def __init__(self, call: Call[AsyncStreamSender]) -> None:
        super().__init__(call)
        self.end = asyncio.get_event_loop().create_task(self._run())
        self.answered = False  # no other attempt will follow
        self._may_end = asyncio.Event()  # the message that was read ahead has been taken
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
                loop = asyncio.get_running_loop()
                call.sender.on_expiry(call.winner, lambda: loop.call_soon_threadsafe(call.sender.expire, rpc))
                self.error = call.sender.end_stream(call.winner, await self._outcome(rpc), cancelled=False)
            if call.sender.responses is not None and not isinstance(self.value, Marker):
                # In grpcio a call runs until its last message is read, or until its deadline.
                self._stop_writing()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._may_end.wait(), time_remaining(call))
        except Exception as error:
            self.error = error

    def _interrupt(self) -> None:
        self.end.cancel()
        if (rpc := winner(self.call)) is not None:
            rpc.cancel()

    async def status(self) -> grpc.aio.AioRpcError:
        self._may_end.set()
        return await super().status()

    async def read(self) -> object:
        """The next message of a response stream, or `END` once the call has ended well."""
        sender = self.call.sender
        try:
            if not self.answered:
                await sender.until(lambda: self.answered)
            if self.answered and not self.cancelled() and sender.responses is not None:
                message, self.value = self.value, NO_MESSAGE
                self._may_end.set()
                if message is NO_MESSAGE:
                    message = END
                    try:
                        message = await anext(sender.responses, END)
                    except grpc.aio.AioRpcError:
                        pass  # the task reports it
                    except asyncio.CancelledError:
                        if not sender.cancelled_by_expiry():
                            raise
                if message is not END and not self.cancelled():
                    return message
            await self.ended()
        except BaseException:
            self.cancel()
            raise
        self.raise_for_status()
        return END

    async def _outcome(self, rpc: AsyncRpc) -> Exception | None:
        try:
            if self.call.sender.responses is None and self.value is NO_MESSAGE:
                with contextlib.suppress(grpc.aio.AioRpcError):
                    self.value = await rpc
            if await rpc.code() is grpc.StatusCode.OK:
                return None
            if rpc.cancelled() and await rpc.details() == CANCELLED_BY_CALLER:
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
        self._stop_writing()
        self._live.discard(self)

    def _stop_writing(self) -> None:
        self.call.sender.closed = True
        self.call.sender.retire()
        if self._pump is not None:
            self._pump.cancel()

    async def write(self, message: object) -> None:
        call, replay = self.call, self.call.sender.replay
        assert replay is not None
        if call.sender.closed or self.end.done() or self.cancelling:
            raise asyncio.InvalidStateError(_FINISHED)
        if replay.complete:
            raise asyncio.InvalidStateError(_HALF_CLOSED)
        replay.add(message)
        count = replay.count
        call.sender.notify()
        try:
            await call.sender.until(lambda: call.sender.written >= count)
        except asyncio.CancelledError:
            if not call.sender.closed:
                self.cancel()
            raise
        if call.sender.written < count:
            if not call.sender.endpoint.may_block():  # behind an interceptor, grpcio keeps the status back
                self.raise_for_status()
            raise asyncio.InvalidStateError(_FINISHED)

    async def done_writing(self) -> None:
        call = self.call
        assert call.sender.replay is not None
        call.sender.replay.complete = True
        call.sender.notify()
        await call.sender.until(lambda: call.sender.half_closed)

    async def _write_all(self, source: object) -> None:
        try:
            if isinstance(source, AsyncIterable):
                async for message in source:
                    await self.write(message)
            else:
                for message in cast(Iterable[object], source):
                    await self.write(message)
            await self.done_writing()
        except asyncio.CancelledError:
            if not self.call.sender.closed:
                self.cancel()
            raise
        except Exception as error:
            if not self.call.sender.closed and self.cancel():  # as grpcio does
                logging.getLogger("hedgerow").warning(
                    "%s: the request iterator raised %s",
                    self.call.description.operation.name,
                    type(error).__name__,
                )
