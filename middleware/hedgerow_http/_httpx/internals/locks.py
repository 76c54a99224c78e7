"""Wakes the tasks that a cancellation has stranded on the locks of an async connection.

Before anyio 4.14, a waiter that is cancelled stays in the queue until it next runs. If the lock is released
and asked for meanwhile, the newcomer queues behind it, and nobody wakes it or any that follow:
https://github.com/agronholm/anyio/pull/1145
"""

import asyncio
from typing import Any

from hedgerow.adapter._toolkit import repairs


def wake_stranded(connection: Any) -> None:
    """Call it once the cancelled task has run. With a later anyio it finds nothing to do."""
    library = type(connection).__module__.partition(".")[0]
    while connection is not None and f"{library} locks" not in repairs.left_off:
        for part in vars(connection).values():
            lock, places = getattr(part, "_anyio_lock", None), getattr(part, "_anyio_semaphore", None)
            if lock is not None and not lock.locked() and lock.statistics().tasks_waiting:
                lock._owner_task = asyncio.current_task()
                lock.release()
            if places is not None:
                for _ in range(min(places.value, places.statistics().tasks_waiting)):
                    places._value -= 1
                    places.release()
        connection = getattr(connection, "_connection", None)
