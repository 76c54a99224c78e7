"""Finds the moment at which an async handler can be cancelled without harm."""

import asyncio

from hedgerow.adapter import Request
from hedgerow_http._stopping.internals import cancelling_would_harm, handlers_task

_POLL = 0.02


def stop_delay(request: Request, task: asyncio.Task[object]) -> float:
    """0 if the handler that runs under `task` may be cancelled now. Otherwise, when to ask again."""
    if cancelling_would_harm(handlers_task(task)):
        request.spare()  # what follows the wait is likely to be its clean-up
        return request.stop_delay() or _POLL
    return request.stop_delay()


async def stoppable(request: Request, task: asyncio.Task[object]) -> asyncio.Task[object]:
    """Wait until the handler that runs under `task` may be cancelled, and give the task to cancel."""
    while delay := stop_delay(request, task):
        await asyncio.sleep(delay)
    return handlers_task(task)
