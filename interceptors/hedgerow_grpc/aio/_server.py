"""The interceptor of an asyncio server."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator
from typing import Any, Unpack

import grpc

from hedgerow._alarm import Alarm
from hedgerow._serving import Server, ServerOptions
from hedgerow_grpc._handlers import Behavior, wrap_blocking
from hedgerow_grpc._replay import END
from hedgerow_grpc._served import Served, behavior_of, with_behavior


async def _guarded(served: Served, step: Behavior, *args: Any) -> Any:
    try:
        with Alarm(lambda: served.hedgerow.cutoff):
            return await step(*args)
    except Exception as error:
        answer = served.answer_for(error)
        if answer is None:
            raise
        await served.abort(*answer)


async def _result(task: asyncio.Task[Any]) -> Any:
    await asyncio.wait([task])
    return task.result()


async def _stop(served: Served, task: asyncio.Task[Any]) -> None:
    # Its caller has had an answer, or has left. Retrieving an error keeps asyncio from logging it.
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    try:
        await served.hedgerow.detached_work()
    finally:
        task.cancel()
    await asyncio.wait([task])


def _wrap_coroutine(served: Served, behavior: Behavior) -> Behavior:
    async def handle(request: Any, context: Any) -> Any:
        task = None
        try:
            if refusal := served.begin(context):
                await served.refuse(refusal)
            # In a task of its own, because grpcio cancels this one even in the middle of `detached()`.
            task = asyncio.create_task(behavior(request, served))
            response = await _guarded(served, _result, task)
            served.returned()
            return response
        finally:
            try:
                if task is not None and not task.done():
                    await _stop(served, task)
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
        return with_behavior(handler, wrapper)
