"""Threads for blocking attempts. One is reused if it is idle, and ends when it has been so for a while."""

import queue
import threading
from collections.abc import Callable

from hedgerow._base.shared import on_fork

_IDLE_SECONDS = 0.5

Job = Callable[[], object]

# The inbox of each idle thread. Whoever removes an inbox from here decides what that thread does next.
_idle: list[queue.SimpleQueue[Job]] = []


def _forget_threads() -> None:
    global _idle
    _idle = []  # a new list, which a thread from before gevent's patch will not join


on_fork(_forget_threads)


def submit(job: Job) -> None:
    """Start `job` at once. It must not raise."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_work, args=[inbox, _idle], name="hedgerow-attempt", daemon=True).start()
    inbox.put(job)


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
