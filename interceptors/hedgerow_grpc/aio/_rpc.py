"""The call objects that an asyncio channel returns. Each spans all attempts of its call."""

import abc
import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator
from typing import Any

import grpc

from hedgerow import _async_driver
from hedgerow._log import logger
from hedgerow._telemetry import type_name
from hedgerow_grpc._replay import END, HEADERS, STATUS_LAG
from hedgerow_grpc.aio._attempts import AsyncGrpcCall, StreamCall, status_of

_FINISHED = "RPC already finished."
_HALF_CLOSED = 'RPC is half closed after calling "done_writing".'
_MIXED_STYLES = "The iterator and read/write APIs may not be mixed on a single RPC."


class Progress(abc.ABC):
    """The state behind a call object. It holds no reference to it, so that dropping a stream cancels it."""

    end: asyncio.Future[None]

    def __init__(self, call: AsyncGrpcCall, live: set["Progress"]) -> None:
        self.call = call
        self.value: Any = None
        self.error: Exception | None = None  # kept, as a caller may ask only for the code
        self.cancelling = False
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
            return call.status_as(None, grpc.StatusCode.CANCELLED, "Locally cancelled by application!", None)
        if isinstance(self.error, grpc.aio.AioRpcError):
            return self.error
        if self.error is not None:
            return call.status_as(None, grpc.StatusCode.INTERNAL, repr(self.error), None)
        rpc = call.winner()
        return call.status_as(None, grpc.StatusCode.OK, "", None) if rpc is None else await status_of(rpc)


class UnaryProgress(Progress):
    """`await stub.Method()` runs in the caller's task. A call that is not awaited at once gets its own."""

    def __init__(self, call: AsyncGrpcCall, live: set[Progress]) -> None:
        super().__init__(call, live)
        loop = asyncio.get_event_loop()
        self.end = loop.create_future()
        self._runner: asyncio.Task[Any] | None = None
        self._context = contextvars.copy_context()
        self._start: asyncio.Handle | None = loop.call_soon(self._spawn, context=self._context)

    def _spawn(self) -> None:
        self._start = None
        self._runner = asyncio.create_task(self._run())
        self._runner.add_done_callback(lambda task: self._close(cancelled=True))  # it may never start

    async def response(self) -> Any:
        # A scope or a span may have been left since the call was made.
        if self._start is None or self._context != contextvars.copy_context():
            return await super().response()
        self._start.cancel()
        self._start, self._runner = None, asyncio.current_task()
        try:
            await self._run()
        finally:
            if self.cancelling and self._runner is not None:
                self._runner.uncancel()  # it was meant for the call, and not for the caller
            self._runner = None
        self.raise_for_status()
        return self.value

    async def _run(self) -> None:
        try:
            self.value = await _async_driver.run(self.call)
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
        self._live.discard(self)
        if cancelled:
            self.end.cancel()
        elif not self.end.done():
            self.end.set_result(None)


class StreamProgress(Progress):
    call: StreamCall

    def __init__(self, call: StreamCall, live: set[Progress]) -> None:
        call.prepare()
        super().__init__(call, live)
        self.end = asyncio.get_event_loop().create_task(self._run())
        self.answered = False  # no other attempt will follow
        self._pump: asyncio.Task[None] | None = None
        if call.replay is not None and call.request is not None:
            # A task of its own, so that cancelling an attempt does not throw into the caller's generator.
            self._pump = self.end.get_loop().create_task(self._write_all(call.request))
        self.end.add_done_callback(self._close)

    async def _run(self) -> None:
        call = self.call
        try:
            self.value = await _async_driver.run(call)
            self.answered = True
            call.notify()
            if (rpc := call.winner()) is not None:
                self.error = call.end_stream(await self._outcome(rpc))
        except Exception as error:
            self.error = error

    def _interrupt(self) -> None:
        self.end.cancel()

    async def _outcome(self, rpc: Any) -> Exception | None:
        if self.call.responses is None and self.value is HEADERS:
            with contextlib.suppress(grpc.aio.AioRpcError):
                self.value = await rpc
        if await rpc.code() is grpc.StatusCode.OK:
            return None
        if rpc.cancelled() and await rpc.details() == "Locally cancelled by application!":
            raise asyncio.CancelledError  # its channel was closed
        return await self.call.unmasked(rpc)

    def _close(self, task: object) -> None:
        call = self.call
        if (rpc := call.winner()) is not None and self.cancelled():
            rpc.cancel()
        call.end_stream(None, cancelled=True)
        if self._pump is not None:
            self._pump.cancel()
        call.closed = True
        call.retire()
        self._live.discard(self)

    async def write(self, message: Any) -> None:
        call, replay = self.call, self.call.replay
        assert replay is not None
        if self.end.done() or self.cancelling:
            raise asyncio.InvalidStateError(_FINISHED)
        if replay.complete:
            raise asyncio.InvalidStateError(_HALF_CLOSED)
        if message is None:
            raise TypeError("a request cannot be None")
        replay.add(message)
        count = replay.count
        call.notify()
        try:
            await call.until(lambda: call.written >= count)
        except asyncio.CancelledError:
            self.cancel()
            raise
        if call.written < count:
            self.raise_for_status()
            raise asyncio.InvalidStateError(_FINISHED)

    def done_writing(self) -> None:
        assert self.call.replay is not None
        self.call.replay.complete = True
        self.call.notify()

    async def _write_all(self, source: Any) -> None:
        try:
            if isinstance(source, AsyncIterable):
                async for message in source:
                    await self.write(message)
            else:
                for message in source:
                    await self.write(message)
            self.done_writing()
        except asyncio.CancelledError:
            self.cancel()
            raise
        except Exception as error:
            if self.cancel():  # as grpcio does
                logger.warning("%s: the request iterator raised %s", self.call.name, type_name(error))


class _Rpc:
    def __init__(self, progress: Any) -> None:
        self._progress = progress

    def cancel(self) -> bool:
        return bool(self._progress.cancel())

    def cancelled(self) -> bool:
        return bool(self._progress.cancelled())

    def done(self) -> bool:
        return bool(self._progress.cancelling or self._progress.end.done())

    def time_remaining(self) -> Any:
        return self._progress.call.time_remaining()

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        self._progress.end.add_done_callback(lambda task: callback(self))

    async def initial_metadata(self) -> Any:
        return (await self._progress.status()).initial_metadata()

    async def trailing_metadata(self) -> Any:
        return (await self._progress.status()).trailing_metadata()

    async def code(self) -> Any:
        return (await self._progress.status()).code()

    async def details(self) -> Any:
        return (await self._progress.status()).details()

    async def debug_error_string(self) -> Any:
        return (await self._progress.status()).debug_error_string()

    async def wait_for_connection(self) -> None:
        await self._progress.ended()
        self._progress.raise_for_status()


class _OneResponse(_Rpc):
    def __await__(self) -> Generator[Any, None, Any]:
        return self._progress.response().__await__()  # type: ignore[no-any-return]


class _Stream(_Rpc):
    _progress: StreamProgress

    async def initial_metadata(self) -> Any:
        progress, call = self._progress, self._progress.call
        while not (progress.answered or call.closed):
            await call.until(lambda: progress.answered or (call.headed and call.headed.outcome is None))
            headed = call.headed
            try:
                async with asyncio.timeout(STATUS_LAG):
                    await call.until(lambda: progress.answered)
            except TimeoutError:
                # A server may send empty headers and then wait for the caller, who is waiting here.
                if headed is not None and headed.outcome is None:
                    return grpc.aio.Metadata()
        rpc = call.winner()
        return await (super().initial_metadata() if rpc is None else rpc.initial_metadata())

    async def wait_for_connection(self) -> None:
        call, tried = self._progress.call, 0
        attempts = call.engine.attempts
        while not call.closed:
            await call.until(lambda tried=tried: len(attempts) > tried and attempts[-1].handle)  # type: ignore[misc]
            tried = len(attempts)
            if not call.closed:
                # In a task, because an attempt that is cancelled cancels whoever waits for it.
                connecting = asyncio.gather(attempts[-1].handle.wait_for_connection(), return_exceptions=True)
                if (await asyncio.shield(connecting))[0] is None:
                    return
        self._progress.raise_for_status()


class _Writer(_Stream):
    def _check_style(self) -> None:
        if self._progress.call.request is not None:
            raise grpc.aio.UsageError(_MIXED_STYLES)

    @property
    def _done_writing_flag(self) -> bool:
        """grpcio's wrapper of an intercepted call reads this."""
        replay = self._progress.call.replay
        return replay is not None and replay.complete

    async def write(self, request: Any) -> None:
        self._check_style()
        await self._progress.write(request)

    async def done_writing(self) -> None:
        self._check_style()
        self._progress.done_writing()


class _Reader(_Stream):
    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        message = await self.read()
        if message is grpc.aio.EOF:
            raise StopAsyncIteration
        return message

    async def read(self) -> Any:
        progress, call = self._progress, self._progress.call
        try:
            if not progress.answered:
                await call.until(lambda: progress.answered)
            if progress.answered and not progress.cancelled() and call.responses is not None:
                message, progress.value = progress.value, HEADERS
                if message is HEADERS:
                    message = END
                    with contextlib.suppress(grpc.aio.AioRpcError):  # the task reports it
                        message = await anext(call.responses, END)
                if message is not END:
                    return message
            await progress.ended()
        except BaseException:
            progress.cancel()
            raise
        progress.raise_for_status()
        return grpc.aio.EOF


class _CancelledWhenDropped(_Stream):
    def __del__(self) -> None:
        progress = self._progress
        if not progress.end.done():
            with contextlib.suppress(RuntimeError):  # the loop is closed
                progress.end.get_loop().call_soon_threadsafe(progress.cancel)


class UnaryUnary(_OneResponse, grpc.aio.UnaryUnaryCall):  # type: ignore[type-arg]
    pass


class UnaryStream(_Reader, _CancelledWhenDropped, grpc.aio.UnaryStreamCall):  # type: ignore[type-arg]
    pass


class StreamUnary(_Writer, _OneResponse, grpc.aio.StreamUnaryCall):  # type: ignore[type-arg]
    pass


class StreamStream(_Writer, _Reader, _CancelledWhenDropped, grpc.aio.StreamStreamCall):  # type: ignore[type-arg]
    pass
