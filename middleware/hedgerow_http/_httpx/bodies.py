"""httpx's response bodies: read inside the attempt, or streamed under the call's deadline."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from hedgerow import DeadlineExceeded
from hedgerow.adapter import now
from hedgerow.adapter._toolkit import within
from hedgerow_http._client.progress import current_progress
from hedgerow_http._client.sender import READ_AHEAD_BYTES, READ_AHEAD_SECONDS, HttpSender, StreamedBody
from hedgerow_http._httpx.internals.pool import HttpcoreProgress, repair, repair_async


class Body(StreamedBody):
    """`ahead` holds the chunks that were read inside the attempt, and `whole` says that they are all."""

    whole = False

    def __init__(self, sender: HttpSender, progress: HttpcoreProgress, stream: Any, status: int) -> None:
        self._sender, self._progress, self._stream = sender, progress, stream
        self.ahead: list[bytes] = []
        if status == 101 and progress.deadline is not None:
            progress.deadline.cancel()  # the socket now belongs to another protocol
        if sender.answered(progress, status):
            self._room, self._until = float(READ_AHEAD_BYTES), now() + READ_AHEAD_SECONDS
        else:
            self._room, self._until = -1 if sender.exchange.streamed else math.inf, math.inf

    def _keep(self, chunk: bytes) -> bool:
        """Say whether to read on."""
        self.ahead.append(chunk)
        self._room -= len(chunk)
        return self._room >= 0 and (self._until == math.inf or now() < self._until)


class BlockingBody(Body):
    def read_ahead(self) -> None:
        self._chunks: Iterator[bytes] = iter(self._stream)
        if self._room < 0:
            return
        for chunk in self._chunks:
            if self._progress.time_left() <= 0:
                raise DeadlineExceeded
            if not self._keep(chunk):
                return
        self.whole = True
        self.close()

    def _next(self) -> bytes | None:
        progress = self._progress
        if progress.time_left() <= 0:
            raise DeadlineExceeded
        token = current_progress.set(progress)
        try:
            chunk = next(self._chunks, None)
        finally:
            current_progress.reset(token)
        if progress.deadline is not None and progress.deadline.expired:
            raise DeadlineExceeded  # a body of no stated length seems to end where it is cut
        return chunk

    def __iter__(self) -> Iterator[bytes]:
        while self.ahead:
            yield self.ahead.pop(0)
        try:
            while (chunk := self._next()) is not None:
                yield chunk
        except GeneratorExit:
            raise
        except BaseException as error:
            timeout = self._sender.body_failed(self._progress.attempt, error)
            self.close()
            repair(self._progress, error)
            if timeout is not None:
                raise timeout from error
            raise

    def close(self) -> None:
        if self._progress.deadline is not None:
            self._progress.deadline.cancel()
        try:
            self._stream.close()
        finally:
            self.settle()


class AsyncBody(Body):
    guard: Callable[[Awaitable[Any]], Awaitable[Any]]  # for each step that httpcore takes

    async def read_ahead(self) -> None:
        self._chunks: AsyncIterator[bytes] = aiter(self._stream)
        if self._room < 0:
            return
        async for chunk in self._chunks:
            if not self._keep(chunk):
                return
        self.whole = True
        await self._stream.aclose()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self.ahead:
            yield self.ahead.pop(0)
        attempt = self._progress.attempt
        try:
            while attempt.time_left() > 0:
                chunk = await within(attempt.time_left, _awaited(self.guard(anext(self._chunks, None))))
                if chunk is None:
                    return
                yield chunk
            raise DeadlineExceeded
        except GeneratorExit:
            raise
        except BaseException as error:
            timeout = self._sender.body_failed(attempt, error)
            await self.aclose()
            await repair_async(self._progress, error)
            if timeout is not None:
                raise timeout from error
            raise

    async def aclose(self) -> None:
        try:
            await self.guard(self._stream.aclose())
        except BaseException as error:
            await repair_async(self._progress, error)
            raise
        finally:
            self.settle()


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
