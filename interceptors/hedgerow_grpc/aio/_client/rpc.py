"""The call objects that an asyncio channel returns. Each spans all attempts of its call."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any

import grpc

from hedgerow_grpc._client.call import time_remaining, winner
from hedgerow_grpc._client.replay import END, HEADERS, STATUS_LAG
from hedgerow_grpc.aio._client.progress import StreamProgress

_MIXED_STYLES = "The iterator and read/write APIs may not be mixed on a single RPC."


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
        return time_remaining(self._progress.call)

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
        while not (progress.answered or call.sender.closed):
            await call.sender.until(lambda: progress.answered or call.sender.headed)
            headed = call.sender.headed
            try:
                async with asyncio.timeout(STATUS_LAG):
                    await call.sender.until(lambda: progress.answered)
            except TimeoutError:
                # A server may send empty headers and then wait for the caller, who is waiting here.
                if headed is not None and headed is call.sender.headed:
                    return grpc.aio.Metadata()
        rpc = winner(call)
        return await (super().initial_metadata() if rpc is None else rpc.initial_metadata())

    async def wait_for_connection(self) -> None:
        call, tried = self._progress.call, 0
        rpcs = call.sender.rpcs
        while not call.sender.closed:
            await call.sender.until(lambda tried=tried: len(rpcs) > tried)  # type: ignore[misc]
            tried = len(rpcs)
            if not call.sender.closed:
                # In a task, because an attempt that is cancelled cancels whoever waits for it.
                connecting = asyncio.gather(
                    [*rpcs.values()][-1].wait_for_connection(), return_exceptions=True
                )
                if (await asyncio.shield(connecting))[0] is None:
                    return
        self._progress.raise_for_status()


class _Writer(_Stream):
    def _check_style(self) -> None:
        if self._progress.call.sender.request is not None:
            raise grpc.aio.UsageError(_MIXED_STYLES)

    @property
    def _done_writing_flag(self) -> bool:
        """grpcio's wrapper of an intercepted call reads this."""
        replay = self._progress.call.sender.replay
        return replay is not None and replay.complete

    async def write(self, request: Any) -> None:
        self._check_style()
        await self._progress.write(request)

    async def done_writing(self) -> None:
        self._check_style()
        await self._progress.done_writing()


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
                await call.sender.until(lambda: progress.answered)
            if progress.answered and not progress.cancelled() and call.sender.responses is not None:
                message, progress.value = progress.value, HEADERS
                if message is HEADERS:
                    message = END
                    with contextlib.suppress(grpc.aio.AioRpcError):  # the task reports it
                        message = await anext(call.sender.responses, END)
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
