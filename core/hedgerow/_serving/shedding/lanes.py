"""Finds a queue inside the handlers, such as that of a connection pool, from their latency alone.

Slow is not overloaded. What marks a queue is that latency and backlog climb together while throughput stays
flat, or that they end in timeouts. Until then there is no limit at all. Each cut of the limit is then an
experiment: if latency does not follow it down, the service has become slower, and that is its new normal.
A queue delays everyone, so timeouts are no sign of one while later requests are answered as fast as usual.
"""

import math
import statistics
from collections import OrderedDict, deque
from typing import NamedTuple

from hedgerow._serving.shedding.backlogs import Door

# A period closes once it has lasted this long and has this many samples. It keeps only the newest.
_PERIOD, _FEWEST_SAMPLES, _MOST_SAMPLES = 0.25, 10, 256
# A backlog smaller than this comes about by chance.
_BACKLOG = 16
_LOWEST_LIMIT = 2.0
_STALL = 0.7
# Once a prompt answer has overtaken a timeout of its own route, those of the next moments are excused too.
_EXCUSE = 1.0
# While nothing is answered, probes are this share of the silence apart, so that they cannot sustain a queue.
_PROBE_GAP = 1 / 8
# The limit goes once nothing has been refused for this long.
_CALM = 3.0
# How long the usual latency takes to follow a rise that nothing else explains.
_DRIFT = 60.0
# Routes that are typically faster than the first bound, or slower than the second, have their own lanes.
_QUICK, _SLOW = 0.01, 1.0
# Latency within this of the usual is no cause for concern.
_SLACK = 0.05
# A route is strained after this many late answers in a row.
_STREAK = 4
KEPT_ROUTES = 1024


class _Period(NamedTuple):
    latency: float  # the median of the answers, or of the timeouts if there were only those
    rate: float  # answers a second
    carried: float  # the concurrency that those answers account for, by Little's law
    backlog: int


class Lane(Door):
    """The concurrency limit of routes of about the same speed."""

    def __init__(self) -> None:
        super().__init__()
        self.places: set[int] = set()
        self.limit = math.inf
        self.troubled_since = -math.inf  # while there is no trouble, every route is in the lane
        self._troubled_at = self._changed = -math.inf
        self._usual = 0.0  # the median latency with no queue, once known
        self._climb: list[_Period] = []  # each a step above the one before
        self._failing_for = 0.0
        self._before_cuts: tuple[float, float] | None = None  # the limit and the latency
        self._cuts_helped = False
        self._carried = 0.0  # the concurrency of calm times
        self._answered_at = self._probed_at = self._excused_until = -math.inf
        self._prompt_admitted = -math.inf  # the latest arrival that was answered about as fast as usual
        self._prompt_route = 0
        self._last_timeout = 0.0  # its latency
        self._was_silent = False
        self._opened: float | None = None
        self._answered = self._timed_out = self._excused = self._strained = 0
        self._answers: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self._timeouts: deque[float] = deque(maxlen=_MOST_SAMPLES)

    def relax(self, now: float) -> None:
        if now - max(self.refused_at, self._changed, self._troubled_at) > _CALM:
            self.limit, self.troubled_since = math.inf, -math.inf

    def has_room(self, now: float, repeat: bool) -> bool:
        if len(self.places) >= self.limit and (silence := self._silence(now)):
            # Hung requests may hold every place long after their dependency is back.
            self._was_silent = True
            if now - self._probed_at > max(self._usual, silence * _PROBE_GAP):
                self._probed_at = now
                return True
        return self.fits(len(self.places), self.limit, now, repeat)

    def _silence(self, now: float) -> float:
        """How long nothing has been answered, if that is more than chance."""
        seconds = now - self._answered_at
        return seconds if seconds > _STALL + 2 * self._usual else 0

    def _note_answer(self, route: int, admitted: float, now: float) -> None:
        if self._was_silent and self._silence(now) and admitted >= self._changed:
            self.places.clear()  # a probe has overtaken those still in flight, so they stand in no queue
        self._answered_at = now
        # A queue that ends in timeouts leaves its answers much closer to them than this.
        allowed = min((self._last_timeout - self._usual) / 4, self._usual + _SLACK)
        if now - admitted > self._usual + max(allowed, 0.1 * self._usual + 0.01):
            return
        if admitted > self._prompt_admitted:
            self._prompt_admitted, self._prompt_route = admitted, route
        if self._was_silent:  # the outage is over
            self.places.clear()
            self._was_silent, self._before_cuts, self._failing_for = False, None, 0
            self._set_limit(max(self.limit, 2 * self._carried + _BACKLOG / 2), now)
            self._clear_period()

    def record(self, route: int, admitted: float, now: float, timed_out: bool, *, strained: bool) -> None:
        latency = now - admitted
        self._last_timeout = latency if timed_out else self._last_timeout
        if not timed_out:
            self._note_answer(route, admitted, now)
        elif admitted < self._prompt_admitted:
            self._excused_until = max(self._excused_until, now + _EXCUSE * (route == self._prompt_route))
        elif self._was_silent and len(self.places) > self.limit:  # a probe, which the limit did not protect
            return
        # One from before a change says nothing of the present limit.
        if admitted < self._changed or (timed_out and not 0 < self._usual < latency):
            return
        if timed_out and now <= self._excused_until:
            self._excused += 1
        else:
            (self._timeouts if timed_out else self._answers).append(latency)
            self._timed_out += timed_out
            self._answered += not timed_out
        self._strained += strained
        if self._opened is None:
            self._opened = now
        if self.limit < math.inf and self._excused >= max(_FEWEST_SAMPLES, self._answered + self._timed_out):
            self._set_limit(math.inf, now)  # most places go to requests that no limit would save
            self._clear_period()
        if self._answered + self._timed_out < _FEWEST_SAMPLES:
            return
        if not self._usual:  # the very first answers have met no queue, even under overload
            self._usual = max(statistics.median(self._answers), 1e-6)
        # After a change the quickest answers come first, so the slower ones need time to be heard.
        if now - self._opened >= max(_PERIOD, self._usual):
            self._close_period(now, now - self._opened)
            self._clear_period()

    def _clear_period(self) -> None:
        self._opened = None
        self._answered = self._timed_out = self._excused = self._strained = 0
        self._answers.clear()
        self._timeouts.clear()

    def _close_period(self, now: float, seconds: float) -> None:
        rate = self._answered / seconds
        carried = rate * statistics.fmean(self._answers or [0])
        period = _Period(statistics.median(self._answers or self._timeouts), rate, carried, len(self.places))
        goal = 1.25 * self._usual + _SLACK
        self._was_silent &= not self._answers
        if self._timed_out > 0.1 * self._answered:
            goal = min(goal, (self._usual + statistics.median(self._timeouts)) / 2)
        failing = self._timed_out > self._answered + self._excused
        self._failing_for = self._failing_for + seconds if failing else 0
        if self.limit < math.inf:
            self._steer(period, goal, now, seconds)
        elif self._saturated(period, goal):
            carried = max(step.carried for step in (*self._climb, period))
            self._climb.clear()
            self._before_cuts, self._cuts_helped = (period.backlog, period.latency), False
            self._set_limit(min(carried, period.backlog) * max(goal / period.latency, 0.5), now)
            self._note_trouble(now)
        elif self._strained > 0.2 * (self._answered + self._timed_out):
            self._note_trouble(now)
        if self.limit == math.inf and period.latency <= goal and not self._timed_out:
            self._carried += (period.carried - self._carried) / 4
        if self._answers and period.latency < self._usual:
            self._usual += (period.latency - self._usual) / 4
        elif self._answers and self.limit == math.inf:
            self._usual += (period.latency - self._usual) * min(seconds / _DRIFT, 0.05)

    def _note_trouble(self, now: float) -> None:
        self._troubled_at = now
        if self.troubled_since == -math.inf:
            self.troubled_since = now

    def _saturated(self, period: _Period, goal: float) -> bool:
        climb, late = self._climb, period.latency > goal
        # Timeouts that come with no climb before them may be a stall, which passes by itself.
        if self._failing_for > (0 if len(climb) > 1 else _STALL) and late and period.backlog >= _BACKLOG:
            return True
        if not late:
            climb.clear()
        elif not climb or period.latency < 0.8 * climb[-1].latency or period.rate > 1.3 * climb[0].rate:
            climb[:] = [period]
        elif period.latency > 1.1 * climb[-1].latency and period.backlog > 1.1 * climb[-1].backlog:
            climb.append(period)
            del climb[2:-8]
            return (
                len(climb) > 3
                and period.latency > 1.5 * climb[1].latency
                and period.backlog > 1.5 * climb[1].backlog + _BACKLOG
            )
        return False

    def _steer(self, period: _Period, goal: float, now: float, seconds: float) -> None:
        gain = 0.5 if self._failing_for else goal / max(period.latency, 1e-6)
        limit, latency = self._before_cuts or (math.inf, math.inf)
        # Deadlines cap the latency of answers, so amid timeouts only the lowest limit settles the experiment.
        timing_out = self._timed_out > 0.1 * self._answered
        if gain >= 1:
            self._before_cuts, self._cuts_helped = None, True
            if self.refused_at >= now - seconds:
                self._set_limit(self.limit * min(1 + (gain - 1) / 2, 2) + 0.5, now)
        elif self._answers and period.latency < 0.8 * latency:
            self._before_cuts, self._cuts_helped = (self.limit, period.latency), True
            self._set_limit(self.limit * max(gain, 0.5), now)
        elif self._answers and self.limit <= max(0 if timing_out else 0.55 * limit, _LOWEST_LIMIT):
            self._usual, self._before_cuts = period.latency, None
            self._set_limit(limit if self._cuts_helped and not timing_out else math.inf, now)
        else:
            self._set_limit(self.limit * max(gain, 0.5), now)

    def _set_limit(self, limit: float, now: float) -> None:
        self.limit, self._changed = max(limit, _LOWEST_LIMIT), now


class _Habit:
    """What is known of one route."""

    __slots__ = ("samples", "typical", "streak", "strained_at")

    def __init__(self) -> None:
        self.samples = self.streak = 0
        self.typical = _QUICK  # the geometric mean of its latency
        self.strained_at = -math.inf


class Lanes:
    """Sorts routes by speed, so that long polls and cached answers neither hide a queue nor pay for it."""

    def __init__(self) -> None:
        self._lanes = (Lane(), Lane(), Lane())
        self._habits: OrderedDict[int, _Habit] = OrderedDict()

    def of(self, route: int, now: float) -> Lane | None:
        """None for a route that has kept its own pace while others in its lane have not."""
        habit = self._habits.get(route)
        lane = self._lanes[1] if habit is None else self._lane(habit)
        lane.relax(now)
        if habit and habit.samples >= _FEWEST_SAMPLES and habit.strained_at < lane.troubled_since - _CALM:
            return None
        return lane

    def record(self, route: int, admitted: float, now: float, timed_out: bool) -> None:
        latency = max(now - admitted, 1e-6)
        habit = self._habits.setdefault(route, _Habit())
        self._habits.move_to_end(route)
        if len(self._habits) > KEPT_ROUTES:
            self._habits.popitem(last=False)
        if timed_out and latency < 1.1 * habit.typical + 0.02:  # its caller was just impatient
            return
        late = timed_out or (habit.samples > 0 and latency > 2 * habit.typical + _SLACK)
        habit.streak = habit.streak + 1 if late else 0
        if habit.streak >= _STREAK:
            habit.strained_at = now
        # A queue must not carry a route out of the lane that limits it.
        if not timed_out and not (habit.samples and self._lane(habit).limit < math.inf):
            habit.samples = min(habit.samples + 1, 10_000)
            habit.typical *= (latency / habit.typical) ** (1 / habit.samples)
        if lane := self.of(route, now):
            lane.record(route, admitted, now, timed_out, strained=habit.streak >= _STREAK)

    def _lane(self, habit: _Habit) -> Lane:
        return self._lanes[(habit.typical >= _QUICK) + (habit.typical > _SLOW)]
