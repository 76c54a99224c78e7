"""Tells a queue inside the handlers from handlers that are sometimes slow, without refusing anything.

In a queue, latency is proportional to the number in flight, so the quick answers predict which requests will
miss their deadlines, and no quick answer comes between those misses. A slow tail shows neither. More misses
than any tail would give are enough too. The weights were fitted to the workloads of `benchmarks.shedding`.
"""

import math

from hedgerow._serving.shedding.rules import SLOW, TARGET


class QueueEvidence:
    """A running score, which misses raise and answers lower. An answer counts by its duration."""

    def __init__(self) -> None:
        self._score = self._excess_misses = self._latency_sum = self._in_flight_sum = 0.0

    def answered(self, latency: float, allowed: float, in_flight: int) -> None:
        share = min(latency / allowed, 1)
        self._excess_misses = max(self._excess_misses - 0.6, 0)
        # A slow answer may only lower the prediction, or slow handlers would predict themselves.
        if share <= TARGET or latency < self._predict(in_flight):
            weight = share * min(300 * share, 1)  # cache hits may be very many
            self._latency_sum += weight * (latency - self._latency_sum / 4)
            self._in_flight_sum += weight * (in_flight - self._in_flight_sum / 4)
        if share < 1:  # a later one was for a caller with a longer deadline
            kept = max(1 - 8 * share, 0) if share < SLOW else 1
            self._score = max(kept * self._score - min(3 * share, 1), 0)

    def missed(self, allowed: float, in_flight: int) -> None:
        self._excess_misses += 1  # this grows while over 3 in 8 requests miss
        self._score += 1 / 3 + 4 * min(max(self._predict(in_flight) / allowed - 0.65, 0), 1)

    def suffices(self, in_flight: float) -> bool:
        """A busy route has more runs of bad luck, and its requests come sooner, so it needs more."""
        score, misses = 9 + 1.6 * math.sqrt(in_flight), 45 + in_flight
        # Both are capped, so that a past hang is soon forgotten.
        self._score, self._excess_misses = min(self._score, 1.5 * score), min(self._excess_misses, misses)
        return self._score >= score or self._excess_misses >= misses

    def _predict(self, in_flight: int) -> float:
        return in_flight * self._latency_sum / self._in_flight_sum if self._in_flight_sum else 0
