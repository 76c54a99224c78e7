"""Finds the moment at which an async handler can be cancelled without harm."""

import asyncio

from hedgerow.adapter import Request
from hedgerow_http._stopping.internals import cancelling_would_harm, handlers_task

_POLL = 0.02


async def stoppable(request: Request, task: asyncio.Task[object]) -> asyncio.Task[object]:
    """Wait until the handler that runs under `task` may be cancelled, and give the task to cancel."""
    while True:
        innermost = handlers_task(task)
        if cancelling_would_harm(innermost):
            request.spare()  # what follows the wait is likely to be its clean-up
            await asyncio.sleep(request.stop_delay() or _POLL)
        elif delay := request.stop_delay():
            await asyncio.sleep(delay)
        else:
            return innermost
