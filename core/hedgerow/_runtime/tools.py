"""Time and threads, in the forms that adapters use."""

import contextvars
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from hedgerow._base import clock
from hedgerow._base.shared import notice_fork
from hedgerow._runtime import alarm, timers, workers
from hedgerow._runtime.timers import Timer, from_finalizer

__all__ = ["Timer", "call_later", "from_finalizer", "in_thread", "now", "within"]


def now() -> float:
    """Seconds on the clock that deadlines use, which `hedgerow.testing` can move."""
    return clock.now()


def call_later(seconds: float, callback: Callable[[], object]) -> Timer:
    """Run `callback`, which must not block, on the one timer thread. The result has a `cancel()`."""
    notice_fork()
    return timers.call_later(min(seconds, clock.LONGEST), callback)


def in_thread(job: Callable[[], object]) -> None:
    """Start `job` at once, on a reused thread and in a copy of this context. It must not raise."""
    workers.submit(functools.partial(contextvars.copy_context().run, job))


def within(time_left: Callable[[], float], awaitable: Awaitable[Any]) -> Awaitable[Any]:
    """Await, but raise `DeadlineExceeded` once `time_left()` gives no more seconds."""
    return alarm.within(lambda: clock.now() + time_left(), awaitable)
