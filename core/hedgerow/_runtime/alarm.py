"""Cancel the current asyncio task at an instant that may move."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any

from hedgerow._base import clock
from hedgerow._base.errors import DeadlineExceeded


class Alarm:
    """Like `asyncio.timeout`, but it asks `instant()` again before it rings, since deadlines can lapse."""

    def __init__(self, instant: Callable[[], float]) -> None:
        self._instant = instant
        self._timer: asyncio.TimerHandle | None = None
        self.rang = False

    def __enter__(self) -> "Alarm":
        left = self._instant() - clock.now()
        if left < clock.NEVER:
            task = asyncio.current_task()
            assert task is not None
            self._task = task
            self._cancelling = task.cancelling()
            self._timer = asyncio.get_running_loop().call_later(min(left, clock.LONGEST), self._check)
        return self

    def _check(self) -> None:
        left = self._instant() - clock.now()
        if left <= 0:
            self.rang = True
            self._task.cancel()
        elif left < clock.NEVER:
            self._timer = asyncio.get_running_loop().call_later(min(left, clock.LONGEST), self._check)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
            if self.rang and self._task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
                raise DeadlineExceeded("the deadline passed") from error


@types.coroutine
def within(time_left: Callable[[], float], awaitable: Awaitable[Any]) -> Generator[Any, None, Any]:
    """Await, but raise `DeadlineExceeded` once `time_left()` has run out.

    The first step is taken by hand, so that no timer is set for a chunk that has already arrived. A timer for
    every chunk would triple the CPU that Hedgerow adds to a streamed body.
    """
    steps = awaitable.__await__()
    try:
        waiting = steps.send(None)
        with Alarm(lambda: clock.now() + time_left()):
            while True:
                try:
                    yield waiting
                except BaseException as error:
                    waiting = steps.throw(error)
                else:
                    waiting = steps.send(None)
    except StopIteration as done:
        return done.value
