"""One thread for the timers of all blocking calls. It exists only while there are some."""

import _thread
import contextlib
import heapq
import itertools
import logging
import threading
from collections.abc import Callable

from hedgerow._base.clock import real_now
from hedgerow._base.shared import on_fork

_IDLE_SECONDS = 0.5
_LEAST_SWEEP = 256


class Timer:
    def __init__(self, callback: Callable[[], object]) -> None:
        self.callback: Callable[[], object] | None = callback

    def cancel(self) -> None:
        """The callback will not run, unless it has begun."""
        self.callback = None


class _Timers:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._sweep_at = _LEAST_SWEEP
        self._running = False
        self._wakes_at = 0.0

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        """`callback` must not block."""
        timer, due = Timer(callback), real_now() + seconds
        with self._changed:
            if len(self._heap) >= self._sweep_at:
                self._heap = sorted(entry for entry in self._heap if entry[2].callback is not None)
                self._sweep_at = max(2 * len(self._heap), _LEAST_SWEEP)
            heapq.heappush(self._heap, (due, next(self._order), timer))
            if not self._running:
                threading.Thread(
                    target=self._run, args=[self._changed], name="hedgerow-timers", daemon=True
                ).start()
                self._running = True
            elif due < self._wakes_at:
                self._changed.notify()
        return timer

    def _run(self, changed: threading.Condition) -> None:
        while (timer := self._next_due(changed)) is not None:
            _fire(timer)

    def _next_due(self, changed: threading.Condition) -> Timer | None:
        with changed:
            idle = False
            while changed is self._changed:  # a thread from before gevent's patch outlives the reset
                heap, now = self._heap, real_now()
                while heap and heap[0][2].callback is None:
                    heapq.heappop(heap)
                    idle = False
                if heap and heap[0][0] <= now:
                    return heapq.heappop(heap)[2]
                if idle and not heap:
                    self._running = False
                    return None
                idle = not heap
                # Waking now and then notices cancelled timers, so that cancelling needs no lock.
                self._wakes_at = min(heap[0][0], now + _IDLE_SECONDS) if heap else now + _IDLE_SECONDS
                changed.wait(self._wakes_at - now)
        return None


def _fire(timer: Timer) -> None:
    callback, timer.callback = timer.callback, None
    try:
        if callback is not None:
            callback()
    except BaseException:  # even SystemExit: every blocking call's deadline depends on this thread
        logging.getLogger("hedgerow").exception("a timer failed")


_timers = _Timers()
on_fork(_timers.reset)
call_later = _timers.call_later


def from_finalizer(callback: Callable[[], object]) -> None:
    """Run clean-up for a `__del__`, which may have interrupted a thread that holds the locks it needs."""
    with contextlib.suppress(RuntimeError):  # the interpreter is exiting
        _thread.start_new_thread(callback, ())
