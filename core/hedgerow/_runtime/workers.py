"""Threads for blocking attempts. One is reused if it is idle, and ends when it has been so for a while."""

import contextvars
import functools
import queue
import threading
from collections.abc import Callable

from hedgerow._base.shared import on_fork

_NAME, _IDLE_SECONDS = "hedgerow-attempt", 0.5

Job = Callable[[], object]


class _Workers:
    def __init__(self) -> None:
        self.reset()
        on_fork(self.reset)

    def reset(self) -> None:
        # The inbox of each idle thread. Whoever removes an inbox from here decides what its thread does next.
        # It is a new list, which a thread from before gevent's patch will not join.
        self._idle: list[queue.SimpleQueue[Job]] = []

    def submit(self, job: Job) -> None:
        """Start `job` at once. It must not raise."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=_work, args=[inbox, self._idle], name=_NAME, daemon=True).start()
        inbox.put(job)


submit = _Workers().submit


def in_thread(job: Job) -> None:
    """As `submit`, in a copy of this context."""
    submit(functools.partial(contextvars.copy_context().run, job))


def _work(inbox: queue.SimpleQueue[Job], idle: list[queue.SimpleQueue[Job]]) -> None:
    job = inbox.get()
    while True:
        job()
        del job
        idle.append(inbox)
        try:
            job = inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            try:
                idle.remove(inbox)
                return
            except ValueError:  # a job is on its way
                job = inbox.get()
