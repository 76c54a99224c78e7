"""A learned percentile of the latency of one method of one target."""

import math
import threading
from collections import deque

_LEAST_SAMPLES = 20
_KEPT_SAMPLES = 1000
_SHORTEST = 0.001


class Latency:
    def __init__(self, percentile: float) -> None:
        self._fraction = percentile / 100
        self._needed = max(_LEAST_SAMPLES, round(1 / (1 - self._fraction)))
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._samples: deque[float] = deque(maxlen=max(_KEPT_SAMPLES, self._needed))
        self._until_update = self._needed
        self.seconds: float | None = None

    def answered(self, seconds: float) -> None:
        with self._lock:
            self._samples.append(seconds)
            self._until_update -= 1
            if self._until_update == 0:
                ordered = sorted(self._samples)
                self.seconds = max(ordered[math.ceil(self._fraction * len(ordered)) - 1], _SHORTEST)
                self._until_update = len(ordered) // 10

    def unanswered(self, seconds: float) -> None:
        """An attempt was cut short. Dropping the slow ones would shrink the percentile with every cut."""
        if self.seconds is not None and seconds >= self.seconds:
            self.answered(seconds)
