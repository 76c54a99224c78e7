"""The interceptor of an asyncio server."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Unpack

import grpc

from hedgerow import DeadlineExceeded
from hedgerow.adapter import RequestDeadline, Server, ServerOptions
from hedgerow.adapter._toolkit import check_keywords
from hedgerow_grpc._server.handlers import END, wrap_blocking
from hedgerow_grpc._server.methods import Behavior, Handler, behavior_of, with_behavior
from hedgerow_grpc._server.served import Served


async def _until_cutoff(served: Served, step: Awaitable[object]) -> object:
    """Gives `END`, and sets the answer, if the caller is to be answered in the handler's place."""
    alarm = served.hedgerow.deadline.alarm()
    try:
        with alarm:
            return await step
    except DeadlineExceeded:
        if not alarm.rang:
            raise
    served.answer = served.hedgerow.answer_late()
    return END


async def _finish(served: Served) -> None:
    if served.answer is None:
        return served.returned()
    served.hedgerow.record()
    try:
        await served.abort_with_answer()
    except grpc.aio.InternalError:  # the RPC ended first, and grpcio has yet to cancel this task
        raise asyncio.CancelledError from None


class _Handling(asyncio.Future[object]):
    """A handler in a task of its own, because grpcio cancels the RPC's even in the middle of a write."""

    def __init__(self, deadline: RequestDeadline, work: Coroutine[object, object, object]) -> None:
        super().__init__()
        self._deadline = deadline
        self._task = asyncio.create_task(work)
        self._task.add_done_callback(self._ended)
        self._told = False

    def _ended(self, task: asyncio.Task[object]) -> None:
        error = None if task.cancelled() else task.exception()
        if task.cancelled() or self.done():
            super().cancel()
        elif error is None:
            self.set_result(task.result())
        else:
            self.set_exception(error)

    def cancel(self, msg: object = None) -> bool:
        if not self.done():
            self._deadline.caller_left()
            # At once: a cancelled upload looks like a whole one until the handler is cancelled too.
            if not self._deadline.grace_delay():
                self._told = self._task.cancel()
        return super().cancel(msg)

    async def stop(self) -> BaseException | None:
        """Wait for the handler's end. Give the error that it ended with, if the RPC was over by then."""
        if self.done() and not self.cancelled():
            self.exception()  # it may have ended just as the RPC was cancelled, and nobody is left to tell
            return None
        try:
            while not (self._told or self._task.done()) and (delay := self._deadline.grace_delay()):
                await asyncio.wait([self._task], timeout=delay)
        finally:
            if not self._told:
                self._task.cancel()
        if not self._task.done():
            await asyncio.wait([self._task])
        return None if self._task.cancelled() else self._task.exception()


def _wrap_coroutine(served: Served, behavior: Behavior) -> Behavior:
    async def work(request: object) -> object:
        with served:  # in the handler's own task, since a busy loop may start that too late
            if served.answer is None:
                response = await behavior(request, served)
                served.hedgerow.deadline.end(interrupted=False)
                return response
        return None

    async def handle(request: object, context: object) -> object:
        served.attach(context)
        handling = _Handling(served.hedgerow.deadline, work(request))
        try:
            response = await _until_cutoff(served, handling)
            await _finish(served)
            return response
        finally:
            try:
                error = await handling.stop()
                if error is not None and not isinstance(error, grpc.aio.BaseError):
                    raise error  # its RPC is over, but grpcio's log and error trackers must still see it
            finally:
                served.end()

    return handle


def _wrap_generator(served: Served, behavior: Behavior) -> Behavior:
    async def step(responses: AsyncIterator[object]) -> object:
        with served:
            if served.answer is None:
                return await _until_cutoff(served, anext(responses, END))
        return END

    async def handle(request: object, context: object) -> AsyncIterator[object]:
        served.attach(context)
        responses = behavior(request, served)
        try:
            while (response := await step(responses)) is not END:
                yield response
            await _finish(served)
        finally:
            try:
                with served:
                    await responses.aclose()
            finally:
                served.end()

    return handle


class ServerInterceptor(grpc.aio.ServerInterceptor):
    """As `hedgerow_grpc.ServerInterceptor`, for `grpc.aio`.

    grpcio cancels an async handler whose caller has left. For a write, that is put off for the grace.

    Args:
        options: The keywords that every server takes, such as `timeout`.
    """

    def __init__(self, **options: Unpack[ServerOptions]) -> None:
        check_keywords("ServerInterceptor", options, ServerOptions)
        self._server = Server("grpc", **options)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Handler]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Handler:
        handler = await continuation(handler_call_details)
        if handler is None:
            return None
        served, behavior = Served(self._server, handler_call_details, handler), behavior_of(handler)
        request = served.hedgerow
        # grpcio tells the kinds of handler apart by these same tests, so each wrapper keeps its kind.
        generator, coroutine = inspect.isasyncgenfunction(behavior), inspect.iscoroutinefunction(behavior)
        await request.admit_on_loop(pooled=not (generator or coroutine))
        if generator:
            wrapper = _wrap_generator(served, behavior)
        elif coroutine or request.refusal:
            wrapper = _wrap_coroutine(served, behavior)
        else:
            wrapper = wrap_blocking(served, behavior, handler.response_streaming)
            if task := asyncio.current_task():
                # A thread is not told that its caller has left, and grpcio never closes a `def` generator.
                task.add_done_callback(lambda _: request.deadline.caller_left())
                if handler.response_streaming:
                    task.add_done_callback(lambda _: served.end())
        return with_behavior(handler, wrapper)
