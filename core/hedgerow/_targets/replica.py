"""What is known of one address of a target. Its target's lock guards it."""

import math

from hedgerow._base.shared import kept
from hedgerow._policy.settings import Breaker
from hedgerow._targets.breaker import Circuit

# The seconds in which a latency fades by a factor of e. A replica that was 100 times slower than the rest
# is tried again after about five of them.
_FADE = 1.0
# Differences in latency below this are noise.
_LEAST_LATENCY = 0.001
# A replica is left out after this many failures in a row, first for one pause and at most for the other.
_FAILURES, _FIRST_PAUSE, _LONGEST_PAUSE = 3, 1.0, 4.0
_KEPT_CIRCUITS = 16


class Replica:
    def __init__(self, address: str) -> None:
        self.address = address
        self.circuits: dict[Breaker, Circuit] = {}
        self.reset()

    def reset(self) -> None:
        self.in_flight = self._failures = 0
        self.held_until = -math.inf  # by its own wait hint
        self.ready = True  # when it was last asked
        self.peak = 0.0  # its latency when it was last heard from
        self._heard_at = self._probe_at = -math.inf
        for circuit in list(self.circuits.values()):
            circuit.reset()

    def circuit(self, settings: Breaker) -> Circuit:
        return self.circuits.get(settings) or kept(
            self.circuits, settings, lambda: Circuit(self.address, settings), _KEPT_CIRCUITS
        )

    @property
    def failing(self) -> bool:
        return self._failures >= _FAILURES

    def left_out(self, now: float) -> bool:
        return self.failing and now < self._probe_at

    def latency(self, now: float) -> float:
        """Finagle's peak EWMA. An idle replica's fades, so that it is tried again; silence adds to it."""
        silence = now - self._heard_at
        return max(self.peak, silence) if self.in_flight else self.peak * math.exp(-silence / _FADE)

    def cost(self, now: float) -> float:
        if self.failing and now >= self._probe_at:
            return 0.0  # its probe is due
        return (self.latency(now) + _LEAST_LATENCY) * (self.in_flight + 1)

    def started(self, now: float) -> None:
        if not self.in_flight:
            self.peak, self._heard_at = self.latency(now), now
        self.in_flight += 1
        if self.failing:
            self._pause(now)

    def ended(self, seconds: float, healthy: bool | None, now: float) -> None:
        """`healthy` is None for an attempt that says nothing but that it took at least this long."""
        self.in_flight = max(self.in_flight - 1, 0)
        if healthy or seconds > self.peak:
            weight = 0.0 if seconds > self.peak else math.exp((self._heard_at - now) / _FADE)
            self.peak, self._heard_at = weight * self.peak + (1 - weight) * seconds, now
        if healthy is False:
            self._failures += 1
            self._pause(now)
        elif healthy:
            self._failures = 0

    def _pause(self, now: float) -> None:
        pause = _FIRST_PAUSE * (1 + self._failures - _FAILURES)
        self._probe_at = now + min(pause, _LONGEST_PAUSE)
