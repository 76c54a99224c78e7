"""Finds the moment at which an async handler can be cancelled without harm."""

import asyncio
import math
import sys

from hedgerow.adapter import RequestDeadline
from hedgerow.adapter._toolkit import repairs
from hedgerow_http._stopping.internals import cancelling_would_harm, handlers_task

_POLL = 0.02


def can_cancel() -> bool:
    """Whether it can be seen what a handler waits for. If not, cancelling it might do harm."""
    libraries = (each for each in ("asyncio", "anyio", "starlette") if each in sys.modules)
    return all(repairs.works(f"{each} cancellation") for each in libraries)


async def stoppable(deadline: RequestDeadline, task: asyncio.Task[object]) -> asyncio.Task[object] | None:
    """Wait until the handler that runs under `task` is to be cancelled. Give the task to cancel, if ever."""
    while can_cancel() and (delay := deadline.cancel_delay()) < math.inf:
        if not delay:
            if not cancelling_would_harm(handler := handlers_task(task)):
                return handler
            deadline.expect_clean_up()  # after the wait, the handler probably only cleans up
        await asyncio.sleep(delay or _POLL)
    return None
