"""Finds the moment at which an async handler can be cancelled without harm."""

import asyncio
import math

from hedgerow.adapter import RequestDeadline
from hedgerow_http._stopping.internals import cancelling_would_harm, handlers_task

_POLL = 0.02


async def stoppable(deadline: RequestDeadline, task: asyncio.Task[object]) -> asyncio.Task[object] | None:
    """Wait until the handler that runs under `task` is to be cancelled. Give the task to cancel, if ever."""
    while (delay := deadline.cancel_delay()) < math.inf:
        if not delay:
            if not cancelling_would_harm(handler := handlers_task(task)):
                return handler
            deadline.expect_clean_up()  # what follows the wait is likely to be that
        await asyncio.sleep(delay or _POLL)
    return None
