"""A sleep that any thread may cut short."""

import asyncio
import contextlib
import functools
import queue
from collections.abc import Callable

from hedgerow._base import clock
from hedgerow._runtime import timers


class Waiter:
    """A `wake` that comes before the sleep is not lost."""

    _woken = False
    listener: Callable[[], object] | None = None

    def wake(self) -> None:
        """Never blocks."""
        self._woken = True
        if (listener := self.listener) is not None:
            listener()

    def sleep(self, seconds: float) -> None:
        news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.listener = functools.partial(news.put, None)
        try:
            if not self._woken:
                with contextlib.suppress(queue.Empty):
                    news.get(timeout=seconds)
        finally:
            self._woken, self.listener = False, None

    async def sleep_async(self, seconds: float) -> None:
        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def tell() -> None:
            with contextlib.suppress(RuntimeError):  # the loop was closed under its task
                loop.call_soon_threadsafe(news.set)

        self.listener = tell
        timer = timers.call_later(seconds, tell) if clock.is_frozen() else loop.call_later(seconds, news.set)
        try:
            if not self._woken:
                await news.wait()
        finally:
            timer.cancel()
            self._woken, self.listener = False, None
