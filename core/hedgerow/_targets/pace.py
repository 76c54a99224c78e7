"""How fast a line lets its calls go, learned from what the dependency admits. No I/O and no clock.

- The rate is a little over that of recent admissions, and several times it while almost none is refused.
- Refusals in a row stretch the interval, and one admission undoes that. So a quota that has run out, or a
  server that is down, gets only probes, and full speed returns as soon as it does.
- The interval is never over a second.
"""

import itertools
import math

SLOWEST = 1.0

# The seconds in which a count fades by a factor of e, so that the count of admissions is also their rate.
_MEMORY = 1.0
# The rate as a multiple of that of admissions: while this share of calls is refused, and while none is.
_STEADY_GAIN, _REFUSED_SHARE, _FULL_GAIN = 1.2, 0.1, 8.0
# The longest interval doubles from this with each refusal in a row, unless calls were told to wait longer.
_FIRST_PROBE = 0.05
_MOST_DOUBLINGS = 20
# Calls that are exactly a limiter's wait apart reach it a moment too early half the time.
_OVER_THE_WAIT = 1.1
# More refusals in a row than this say that the quota has run out for now, and not that the rate is too high.
_COUNTED_IN_A_ROW = 2
# A refusal is expected within twice the time that the last one took, plus this.
_LEAST_REFUSAL_TIME = 0.02

_turns = itertools.count()


class Pace:
    """Its line's lock guards it."""

    def __init__(self) -> None:
        self.admitted_at = -math.inf
        self._admissions = self._refusals = 0.0
        self._counted_at = -math.inf
        self._streak = 0  # refusals since the last admission
        self._longest_wait = 0.0
        self._refusal_time = _LEAST_REFUSAL_TIME
        self._unanswered: dict[int, float] = {}  # when each turn was given, oldest first

    @property
    def interval(self) -> float:
        """The seconds between two calls."""
        # One admission is assumed, so that a line with no history starts to move.
        admissions = self._admissions + 1
        clean = max(1 - self._refusals / admissions / _REFUSED_SHARE, 0.0)
        rate = (_STEADY_GAIN + (_FULL_GAIN - _STEADY_GAIN) * clean**2) * admissions / _MEMORY
        stretch = 2.0 ** min(self._streak, _MOST_DOUBLINGS)
        return min(max(stretch / 4, 1) / rate, max(self._longest_wait, _FIRST_PROBE * stretch), SLOWEST)

    def told_to_wait(self, wait: float, seconds: float) -> None:
        """Any call was refused, after so many `seconds`."""
        self._longest_wait = max(self._longest_wait, _OVER_THE_WAIT * wait)
        self._refusal_time = _LEAST_REFUSAL_TIME + 2 * seconds

    def sent(self, now: float) -> int:
        """A rate limiter refuses at once, so a call that it has not refused soon counts as admitted.

        Without this, the pace of slow work would be that of its answers, whatever the quota. The result is
        for `answered`.
        """
        self._unanswered[turn := next(_turns)] = now
        return turn

    def settle(self, now: float) -> float:
        """Count the calls that can no longer be refused. Give the instant at which the next cannot."""
        while self._unanswered:
            turn, sent_at = next(iter(self._unanswered.items()))
            if now < sent_at + self._refusal_time:
                return sent_at + self._refusal_time
            del self._unanswered[turn]
            self.admitted(sent_at + self._refusal_time)
        return math.inf

    def answered(self, turn: int) -> bool:
        """Whether the call was still to be counted."""
        return self._unanswered.pop(turn, None) is not None

    def admitted(self, now: float) -> None:
        self._fade(now)
        self._admissions += 1
        self._streak, self.admitted_at = 0, self._counted_at

    def refused(self, now: float) -> None:
        """A call was refused that this pace let go."""
        self._fade(now)
        self._refusals += self._streak < _COUNTED_IN_A_ROW
        self._streak += 1

    def _fade(self, now: float) -> None:
        if now > self._counted_at:
            kept, self._counted_at = math.exp((self._counted_at - now) / _MEMORY), now
            self._admissions *= kept
            self._refusals *= kept
