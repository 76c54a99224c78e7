"""Decides which requests a server takes on."""

import random

from hedgerow._settings import Shedding


class Permit:
    """One admitted request's place."""

    def __init__(self, limiter: "Limiter") -> None:
        self._limiter = limiter

    def release(self, now: float) -> None:
        self._limiter.places.discard(id(self))

    def __del__(self) -> None:
        # grpcio drops a queued handler without calling it when its caller has left.
        self._limiter.places.discard(id(self))


class Limiter:
    def __init__(self, settings: Shedding) -> None:
        self._limit = settings.max_concurrent or 1000
        self.places: set[int] = set()

    def admit(self, now: float, *, repeat: bool) -> Permit | None:
        if len(self.places) >= self._limit:
            return None
        permit = Permit(self)
        self.places.add(id(permit))
        return permit

    def wait_hint(self) -> float:
        return random.uniform(0.1, 0.3)
