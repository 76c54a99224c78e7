"""Attempts on an asyncio channel."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from types import CoroutineType
from typing import Any, Self

import grpc

from hedgerow.adapter import AsyncSender, Attempt, Call, OwnError, Reply, blend
from hedgerow_grpc._client.call import GrpcSender, Stamped
from hedgerow_grpc._client.errors import Finished
from hedgerow_grpc._client.replay import END, NO_MESSAGE, STATUS_LAG, Cursor, Replay, StreamSender
from hedgerow_grpc._status import SUCCESS, Pairs

# One of grpcio's four kinds of call, or what an inner interceptor gives in its place.
AsyncRpc = Any

_MASKED = "Internal error from Core"


class _Metadata(grpc.aio.Metadata, Stamped):
    def __init__(self, pairs: Pairs) -> None:
        super().__init__(*pairs)


class AsyncGrpcSender(GrpcSender[AsyncRpc], AsyncSender):
    stamp, plain = _Metadata, grpc.aio.Metadata.from_tuple

    def as_error(self, status: Finished, kind: OwnError | None = None) -> grpc.aio.AioRpcError:
        initial = grpc.aio.Metadata(*status.initial_metadata())
        trailing = grpc.aio.Metadata(*status.trailing_metadata())
        debug = status.debug_error_string()
        return blend(grpc.aio.AioRpcError, kind)(status.code(), initial, trailing, status.details(), debug)


class UnarySender(AsyncGrpcSender):
    async def send(self, attempt: Attempt) -> Reply:
        try:
            rpc = self.invoke(self.endpoint.lease(attempt), attempt, self.request)
            # An interceptor's continuation is a coroutine that gives the call.
            self.rpcs[attempt.number] = rpc = await rpc if isinstance(rpc, CoroutineType) else rpc
            try:
                return Reply(SUCCESS, await rpc)
            except BaseException:
                rpc.cancel()
                raise
        finally:
            self.endpoint.release(attempt)


async def status_of(rpc: AsyncRpc) -> grpc.aio.AioRpcError:
    return grpc.aio.AioRpcError(
        await rpc.code(),
        await rpc.initial_metadata(),
        await rpc.trailing_metadata(),
        await rpc.details(),
        await rpc.debug_error_string(),
    )


class AsyncStreamSender(StreamSender[AsyncRpc], AsyncGrpcSender):
    def prepare(self, call: Call[Self]) -> None:
        super().prepare(call)
        self.responses: AsyncIterator[object] | None = None
        self.written = 0  # messages that some attempt has sent
        self.half_closed = False  # by some attempt
        self.closed = self._expired = False
        self._changed = asyncio.Event()
        self._first_statuses: dict[AsyncRpc, grpc.aio.AioRpcError] = {}

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], object]) -> None:
        while not (self.closed or condition()):
            await self._changed.wait()

    async def _messages(self, replay: Replay, cursor: Cursor) -> AsyncIterator[object]:
        """Ends early only once its attempt is over, as ending tells the server that the upload is whole."""
        while replay.cursor is cursor and (message := replay.take(cursor)) is not END:
            if message is NO_MESSAGE:
                await self._changed.wait()
            else:
                yield message
                self.written = max(self.written, cursor.position)
                self.notify()
        self.half_closed |= replay.cursor is cursor
        self.notify()

    async def send(self, attempt: Attempt) -> Reply:
        try:
            return await self._first_response(attempt)
        except BaseException:
            self.endpoint.release(attempt)
            raise

    async def _first_response(self, attempt: Attempt) -> Reply:
        replay, self.attempts[attempt.number] = self.replay, attempt
        request = self._messages(replay, replay.begin(attempt)) if replay else self.request
        rpc = self.invoke(self.endpoint.lease(attempt), attempt, request)
        self.rpcs[attempt.number] = rpc = await rpc if isinstance(rpc, CoroutineType) else rpc
        self.notify()
        try:
            if replay is not None:
                rpc.add_done_callback(lambda _: self._keep_first_status(rpc))
            if self.endpoint.operation.response_streaming:
                self.responses = aiter(rpc)
            if await rpc.initial_metadata():
                value: object = NO_MESSAGE
            else:
                self.headed = attempt
                self.notify()
                value = await (rpc if self.responses is None else anext(self.responses, END))
        except grpc.aio.AioRpcError as error:
            if error.details() == _MASKED:
                raise await self.unmasked(rpc) from None
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and (lost := self.lost_status(rpc)):
                raise lost from None
            rpc.cancel()
            raise
        return Reply(SUCCESS, value, streaming=True)

    def expire(self, rpc: AsyncRpc) -> None:
        self._expired = rpc.cancel()

    def cancelled_by_expiry(self) -> bool:
        """Whether a `CancelledError` is grpcio's report of `expire`, and not meant for the current task."""
        task = asyncio.current_task()
        return self._expired and task is not None and not task.cancelling()

    def lost_status(self, rpc: AsyncRpc) -> Exception | None:
        """The status that a `CancelledError` stands for, if the caller did not ask for it."""
        if self.cancelled_by_expiry():
            return self.as_error(Finished(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"))
        # When closing the request stream meets an ended call, grpcio cancels it.
        task = asyncio.current_task()
        if self.half_closed and rpc.cancelled() and task is not None and not task.cancelling():
            return self.as_error(
                Finished(grpc.StatusCode.INTERNAL, "The call ended, and its status was lost.")
            )
        return None

    def _keep_first_status(self, rpc: AsyncRpc) -> None:
        # By the next turn of the loop it may be gone. The call is done, so the coroutine does not suspend.
        with contextlib.closing(status_of(rpc)) as reading:
            try:
                reading.send(None)
            except StopIteration as read:
                self._first_statuses[rpc] = read.value

    async def unmasked(self, rpc: AsyncRpc) -> grpc.aio.AioRpcError:
        """When a write meets an ended call, grpcio sets an error of its own, before or after the real one."""
        first = self._first_statuses.get(rpc)
        if first is not None and first.details() != _MASKED:
            return first
        for _ in range(int(STATUS_LAG / 0.002)):
            if await rpc.details() != _MASKED:
                break
            await asyncio.sleep(0.002)
        return await status_of(rpc)

    def retire(self, attempt: Attempt | None = None) -> None:
        super().retire(attempt)
        self.notify()
