"""The interceptor of an asyncio server."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Coroutine
from typing import Any, Unpack

import grpc

from hedgerow._runtime.alarm import Alarm
from hedgerow._serving.request import Request, Server, ServerOptions
from hedgerow_grpc._client.replay import END
from hedgerow_grpc._server.handlers import Behavior, wrap_blocking
from hedgerow_grpc._server.served import Served, behavior_of, with_behavior


async def _guarded(served: Served, step: Behavior, *args: Any) -> Any:
    try:
        with Alarm(lambda: served.hedgerow.cutoff):
            return await step(*args)
    except Exception as error:
        answer = served.answer_for(error)
        if answer is None:
            raise
        await served.abort(*answer)


class _Handling(asyncio.Future[Any]):
    """A handler in a task of its own, because grpcio cancels the RPC's even in the middle of `detached()`."""

    def __init__(self, request: Request, work: Coroutine[Any, Any, Any]) -> None:
        super().__init__()
        self._request = request
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(self._ended)
        self._told = False

    def _ended(self, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        if task.cancelled() or self.done():
            super().cancel()
        elif error is None:
            self.set_result(task.result())
        else:
            self.set_exception(error)

    def cancel(self, msg: Any = None) -> bool:
        # At once: a cancelled upload looks like a whole one until the handler is cancelled too.
        if not self._request.detached_blocks:
            self._told = self._task.cancel()
        return super().cancel(msg)

    async def stop(self) -> None:
        if self.done() and not self.cancelled():
            self.exception()  # it may have ended just as the RPC was cancelled, and nobody is left to tell
        if not self._task.done():
            try:
                await self._request.detached_work()
            finally:
                if not self._told:
                    self._task.cancel()
            await asyncio.wait([self._task])


def _wrap_coroutine(served: Served, behavior: Behavior) -> Behavior:
    async def handle(request: Any, context: Any) -> Any:
        handling = None
        try:
            if refusal := served.begin(context):
                await served.refuse(refusal)
            handling = _Handling(served.hedgerow, behavior(request, served))
            response = await _guarded(served, lambda: handling)
            served.returned()
            return response
        finally:
            try:
                if handling is not None:
                    await handling.stop()
            finally:
                served.end()
                served.hedgerow.leave()

    return handle


def _wrap_generator(served: Served, behavior: Behavior) -> Behavior:
    # The request stays ambient to the end of the RPC's task: a generator may be closed from another.
    async def handle(request: Any, context: Any) -> AsyncIterator[Any]:
        try:
            if refusal := served.begin(context):
                await served.refuse(refusal)
            async with contextlib.aclosing(behavior(request, served)) as responses:
                while (response := await _guarded(served, anext, responses, END)) is not END:
                    yield response
            served.returned()
        finally:
            served.end()

    return handle


class ServerInterceptor(grpc.aio.ServerInterceptor):
    """As `hedgerow_grpc.ServerInterceptor`. It also cancels an async handler when its time is up."""

    def __init__(self, **options: Unpack[ServerOptions]) -> None:
        self._server = Server("grpc", **options)

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None:
            return None
        served, behavior = Served(self._server, handler_call_details, handler), behavior_of(handler)
        # grpcio tells the kinds of handler apart by these same tests, so each wrapper keeps its kind.
        generator, coroutine = inspect.isasyncgenfunction(behavior), inspect.iscoroutinefunction(behavior)
        if served.sheddable:
            await served.hedgerow.admit_on_loop(served.route, pooled=not (generator or coroutine))
        if generator:
            wrapper = _wrap_generator(served, behavior)
        elif coroutine or served.hedgerow.shed:
            wrapper = _wrap_coroutine(served, behavior)
        else:
            wrapper = wrap_blocking(served, behavior, handler.response_streaming)
            if handler.response_streaming and (task := asyncio.current_task()):
                # grpcio never closes a `def` generator whose caller has left.
                task.add_done_callback(lambda _: served.end())
        return with_behavior(handler, wrapper)
