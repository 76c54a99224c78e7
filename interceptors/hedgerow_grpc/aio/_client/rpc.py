"""The call objects that an asyncio channel returns. Each spans all attempts of its call."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any, Generic, Self, TypeVar

import grpc

from hedgerow_grpc._client.call import time_remaining, winner
from hedgerow_grpc._client.replay import END, STATUS_LAG
from hedgerow_grpc._internals import HalfClosable, WriteQueue, pass_for_grpcios
from hedgerow_grpc.aio._client.progress import AsyncCallState, StreamCallState, UnaryCallState

AnyCallState = TypeVar("AnyCallState", bound=AsyncCallState)

_MIXED_STYLES = "The iterator and read/write APIs may not be mixed on a single RPC."


class _Rpc(Generic[AnyCallState]):
    def __init__(self, progress: AnyCallState) -> None:
        self._progress = progress

    def cancel(self) -> bool:
        return self._progress.cancel()

    def cancelled(self) -> bool:
        return self._progress.cancelled()

    def done(self) -> bool:
        return self._progress.cancelling or self._progress.end.done()

    def time_remaining(self) -> float | None:
        return time_remaining(self._progress.call)

    def add_done_callback(self, callback: Callable[[Self], None]) -> None:
        if self.done():
            callback(self)
        else:
            self._progress.end.add_done_callback(lambda task: callback(self))

    async def initial_metadata(self) -> grpc.aio.Metadata:
        return (await self._progress.status()).initial_metadata()

    async def trailing_metadata(self) -> grpc.aio.Metadata:
        return (await self._progress.status()).trailing_metadata()

    async def code(self) -> grpc.StatusCode:
        return (await self._progress.status()).code()

    async def details(self) -> str:
        return (await self._progress.status()).details() or ""

    async def debug_error_string(self) -> str | None:
        return (await self._progress.status()).debug_error_string()

    async def wait_for_connection(self) -> None:
        await self._progress.ended()
        self._progress.raise_for_status()


class _OneResponse(_Rpc[AnyCallState]):
    def __await__(self) -> Generator[Any, None, object]:
        return self._progress.response().__await__()


class _Stream(_Rpc[StreamCallState]):
    async def initial_metadata(self) -> grpc.aio.Metadata:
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
        if rpc is None:
            return await super().initial_metadata()
        metadata: grpc.aio.Metadata = await rpc.initial_metadata()
        return metadata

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
        if self.done():
            self._progress.raise_for_status()


class Writer(_Stream, HalfClosable):
    queue: WriteQueue | None = None  # of the writes that come through interceptors

    def _check_style(self) -> None:
        if self._progress.call.sender.request is not None:
            raise grpc.aio.UsageError(_MIXED_STYLES)

    def _half_closed(self) -> bool:
        replay = self._progress.call.sender.replay
        return (replay is not None and replay.complete) or (self.queue is not None and self.queue.ended)

    async def write(self, request: object) -> None:
        self._check_style()
        await self._progress.write(request)

    async def done_writing(self) -> None:
        self._check_style()
        await self._progress.done_writing()


class _Reader(_Stream):
    def __aiter__(self) -> AsyncIterator[object]:
        return self

    async def __anext__(self) -> object:
        if (message := await self._progress.read()) is END:
            raise StopAsyncIteration
        return message

    async def read(self) -> object:
        message = await self._progress.read()
        return grpc.aio.EOF if message is END else message

    def __del__(self) -> None:
        """As in grpcio, a response stream that is dropped is cancelled."""
        progress = self._progress
        if not progress.end.done():
            with contextlib.suppress(RuntimeError):  # the loop is closed
                progress.end.get_loop().call_soon_threadsafe(progress.cancel)


class UnaryUnary(_OneResponse[UnaryCallState], grpc.aio.UnaryUnaryCall):  # type: ignore[type-arg]
    pass


class UnaryStream(_Reader, grpc.aio.UnaryStreamCall):  # type: ignore[type-arg]
    pass


class StreamUnary(Writer, _OneResponse[StreamCallState], grpc.aio.StreamUnaryCall):  # type: ignore[type-arg]
    pass


class StreamStream(Writer, _Reader, grpc.aio.StreamStreamCall):  # type: ignore[type-arg]
    pass


pass_for_grpcios(StreamStream)
