"""Notices a process that is short of CPU, since its figures then say more of the machine than of retries."""

import asyncio
import time

_TICK, _LEAST_STALL = 0.05, 0.02


class Stalls:
    """Counts the seconds for which the running event loop was held up, and the CPU that the process used."""

    def __init__(self):
        self.seconds, self._cpu = 0.0, time.process_time()
        self._task = asyncio.create_task(self._watch())

    @property
    def cpu(self):
        return time.process_time() - self._cpu

    async def _watch(self):
        while True:
            due = time.monotonic() + _TICK
            await asyncio.sleep(_TICK)
            if (late := time.monotonic() - due) > _LEAST_STALL:
                self.seconds += late
