"""Scripts the race between a client's first call and its first lookup."""

import contextlib
import sys
import threading
import time

from hedgerow._calling.engine import Engine


class HeldResolver:
    def __init__(self, addresses):
        self._addresses, self._released = addresses, threading.Event()

    def __call__(self):
        self._released.wait(10)
        return self._addresses

    @contextlib.contextmanager
    def answering_after(self, lines, replicas):
        """The lookup ends when this thread has run so many lines of choosing a replica, or waits."""
        seen, choosing = 0, False

        def answer():
            self._released.set()
            while not replicas._heard or replicas._lock.locked():
                time.sleep(0.001)

        def trace(frame, event, argument):
            nonlocal seen, choosing
            if frame.f_code is Engine._start.__code__:
                choosing = event != "return"
                seen = seen if choosing else lines + 1
            elif not choosing:
                return None
            seen += event == "line"
            if seen > lines and not self._released.is_set():
                answer()
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(before)
        assert self._released.is_set()
