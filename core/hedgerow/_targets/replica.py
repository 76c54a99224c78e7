"""What is known of one address of a target. Its target's lock guards it.

- Any answer but a success raises its share of failures. Only the comparison with the others matters, so
  a 404 counts only against a replica that gives more of them than the rest.
- Only successes and timeouts teach its latency, so failing fast attracts no calls.
- What is known fades as the target's other replicas are called, and not with time. So a sick replica is
  probed by a small share of the calls, however rarely they come.
"""

import math

from hedgerow._base.shared import kept
from hedgerow._policy.settings import Breaker
from hedgerow._targets.breaker import Circuit

# What is known fades by a factor of e in this many rounds. A round is one call for each replica.
_FADE = 30
# The weight of the latest attempt in the share of failures, and in the latency.
_FAILURE_WEIGHT, _LATENCY_WEIGHT = 0.1, 0.4
# The cost is divided by this power of the share of successes.
_POWER = 8
# One failure alone means nothing. Turning calls away for it would only overload the other replicas.
_TOLERATED = _FAILURE_WEIGHT
# Nor does one slow answer, such as a long poll's. It counts as at most this many times the latency so far.
_OUTLIER = 3.0
# Differences in latency below this are noise.
_NOISE = 0.002
# It counts as failing when its share of failures is this far above its target's.
_FAILING = 0.25
_KEPT_CIRCUITS = 16


class Replica:
    def __init__(self, address: str) -> None:
        self.address = address
        self.circuits: dict[Breaker, Circuit] = {}
        self.reset()

    def reset(self) -> None:
        self.in_flight = 0
        self.held_until = -math.inf  # by its own wait hint
        self.ready = True  # when it was last asked
        self.latency = 0.0
        self.failing = False  # far more often than the others
        self._failures = 0.0
        self._heard_in = -math.inf  # the round
        for circuit in list(self.circuits.values()):
            circuit.reset()

    def circuit(self, settings: Breaker) -> Circuit:
        return self.circuits.get(settings) or kept(
            self.circuits, settings, lambda: Circuit(self.address, settings), _KEPT_CIRCUITS
        )

    def penalty(self, usual_latency: float, usual_failures: float, rounds: float) -> float:
        """How many times worse it is than a replica that does as well as is usual for its target."""
        # One that keeps failing gets one probe at a time, since it may hang.
        weight = 1.0 if self.in_flight and self.failing else self._weight(rounds)
        excess = max(weight * self._failures - _TOLERATED - usual_failures, 0.0)
        return self._slowness(usual_latency, weight) / (1 - excess) ** _POWER

    def learn(
        self, succeeded: bool | None, seconds: float | None, usual: tuple[float, float], rounds: float
    ) -> None:
        (usual_latency, usual_failures), weight = usual, self._weight(rounds)
        if seconds is not None and usual_latency:
            before = self._slowness(usual_latency, weight) * (usual_latency + _NOISE)
            self.latency = before * min((seconds + _NOISE) / before, _OUTLIER) ** _LATENCY_WEIGHT
        # A failure confirms all that had faded, so a replica that stays sick is probed ever more rarely.
        self._failures *= 1.0 if succeeded is False else weight
        if succeeded is not None:
            self._failures += _FAILURE_WEIGHT * ((not succeeded) - self._failures)
        self.failing, self._heard_in = self._failures - usual_failures >= _FAILING, rounds

    def _weight(self, rounds: float) -> float:
        return math.exp((self._heard_in - rounds) / _FADE)

    def _slowness(self, usual_latency: float, weight: float) -> float:
        return math.pow(self.latency / (usual_latency + _NOISE), weight) if self.latency else 1.0
