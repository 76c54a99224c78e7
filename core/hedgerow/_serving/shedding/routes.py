"""The queue inside the handlers, such as that of a connection pool, of which only latency can be seen.

A route begins to shed when its latency is over the target, an answer came slowly, and `QueueEvidence` blames
the misses on a queue. It stops when refusals have ceased, or when fewer requests in flight prove no quicker.
"""

import dataclasses
import math

from hedgerow._serving.shedding.evidence import QueueEvidence
from hedgerow._serving.shedding.rules import SLOW, TARGET, Peak, Refusals

# These times are multiples of the time that the route's requests allow.
_MEMORY = 0.5  # of the recent means
_DRAIN = 2  # for the queue that was there when the shedding began
_REVIEW = 3  # between two looks at whether the shedding helps
_CALM = 3  # with no refusal, which ends the shedding
_TRUST = 40  # for which a review's finding stands
# Latency is clearly higher than another at this many times as much.
_HIGHER = 1.2
# The target rises for handlers that need half the time with no queue, but only to this share of it.
_HIGHEST_TARGET = 0.75


@dataclasses.dataclass(slots=True)
class Means:
    latency: float = 0.0
    allowed: float = 1.0
    in_flight: float = 1.0  # when each started, itself included
    missed: float = 0.0
    weight: float = 0.0
    faded_at: float = 0.0

    def add(self, latency: float, allowed: float, in_flight: float, missed: bool) -> None:
        if missed and self.latency:  # it may have been cut off, so it cannot show that more would fit
            in_flight = max(min(in_flight, latency * self.in_flight / self.latency), 1)
        # By duration, so that cache hits count for nothing. Capped, so that the slowest do not dominate.
        weight = min(latency, allowed / 3, self.allowed / 3)
        self.weight += weight
        share = weight / self.weight
        self.latency += share * (latency - self.latency)
        # The harmonic mean, so that a few long deadlines do not hide the misses of the rest.
        self.allowed = 1 / (share / allowed + (1 - share) / self.allowed)
        self.in_flight += share * (in_flight - self.in_flight)
        self.missed += share * (missed - self.missed)

    def fade(self, now: float) -> None:
        """More slowly where few requests are in flight, since they give few samples."""
        memory = _MEMORY * self.allowed * (1 + 4 / self.in_flight)
        self.weight *= math.exp(min(self.faded_at - now, 0) / memory)
        self.faded_at = now


class RouteLimit:
    def __init__(self, known_queue: Peak) -> None:
        self.shedding, self.since = False, -math.inf  # when it last began to shed
        self.running, self.recent, self._refusals = 0, Means(), Refusals()
        self._evidence, self._slow_answers, self._known_queue = QueueEvidence(), Peak(), known_queue
        self._slowest = 0.0  # of the answers since the shedding began
        self._latest_answer = 0.0  # its latency
        self._admitted_at = self._period_began = self._trusted_until = -math.inf
        self._period, self._in_flight_before = Means(), (0.0, 0.0)  # in the two periods before this one
        self._own_latency = 0.0  # with no queue, if a review has found it

    def admits(self, now: float, allowed: float, *, repeat: bool) -> bool:
        recent, refusals = self.recent, self._refusals
        self.shedding &= now - max(refusals.latest, self.since) <= _CALM * recent.allowed
        at_risk = self.shedding and self._slowest > SLOW * allowed
        # Some request must go on, even if those that run never end, or nothing more would be learned.
        if at_risk and self.running and now - self._admitted_at < recent.allowed:
            room = recent.in_flight * self._target(allowed) / recent.latency + 0.4  # so that 1 can become 2
            if not refusals.fits(self.running + 1, room, now, repeat=repeat):
                return False
        self._admitted_at = now
        return True

    def _target(self, allowed: float) -> float:
        return min(max(TARGET * allowed, _HIGHER * self._own_latency), _HIGHEST_TARGET * allowed)

    def record(self, now: float, latency: float, allowed: float, in_flight: int, *, timed_out: bool) -> None:
        shedding = self.shedding
        # To outlast a deadline that was only assumed is grounds for shedding, but not for keeping it up.
        missed = timed_out or (not shedding and latency >= max(allowed, _HIGHER * self._own_latency))
        usual = min(allowed, self.recent.allowed) if self.recent.weight else allowed
        if missed:
            self._evidence.missed(allowed, in_flight)
        else:
            self._evidence.answered(latency, usual, in_flight)
            self._latest_answer = latency
        if missed and self._latest_answer > SLOW * allowed:
            # The queue may have outgrown every deadline, so remember the last slow answer while misses go on.
            self._slow_answers.note(now, self._latest_answer)
        elif not missed and latency > SLOW * usual:
            self._slow_answers.note(now, latency)
            self._slowest = max(self._slowest, latency)
        if shedding and now - latency < self.since:  # one from before says nothing of the limit
            return
        self.recent.fade(now)
        self.recent.add(latency, allowed, in_flight, missed)
        if not shedding:
            self._look_for_a_queue(now)
        elif now >= self._period_began:
            self._period.add(latency, allowed, in_flight, missed)
            # Only on an answer: while there is none, whoever is refused would have missed too.
            if not missed and now - self._period_began > _REVIEW * self.recent.allowed:
                self._review(now)

    def _look_for_a_queue(self, now: float) -> None:
        recent, elsewhere = self.recent, self._known_queue.get(now)
        tolerated_misses = 0.95 if now < self._trusted_until else 0.5
        if recent.missed > tolerated_misses or self._own_latency > 4 * recent.latency:
            self._own_latency = 0
        slowest = max(self._slow_answers.get(now), elsewhere)
        if (
            (self._evidence.suffices(recent.in_flight) or (elsewhere and recent.missed > 0.3))
            and recent.latency > max(TARGET * recent.allowed, _HIGHER * self._own_latency)
            and slowest > SLOW * recent.allowed
        ):
            self.shedding, self.since, self._slowest = True, now, slowest
            self._known_queue.note(now, self._slow_answers.get(now))
            self._period_began = now + _DRAIN * recent.allowed
            self._period, self._in_flight_before = Means(), (0, recent.in_flight)

    def _review(self, now: float) -> None:
        """In a queue, latency would have come down to the target, and the limit stopped falling."""
        period, (earliest, earlier) = self._period, self._in_flight_before
        self._period, self._period_began, self._in_flight_before = Means(), now, (earlier, period.in_flight)
        falling = period.in_flight < 0.9 * earlier and earlier < 0.9 * earliest
        too_high = self._target(period.allowed) * (1 if falling else _HIGHER)
        if period.latency <= too_high or self.recent.latency <= max(too_high, 0.9 * period.latency):
            self._known_queue.note(now, self._slowest)
        elif not self._known_queue.get(now):  # or else other routes may be what keeps the queue long
            self.shedding, self._own_latency = False, max(period.latency, self.recent.latency)
            self._trusted_until = now + _TRUST * period.allowed
