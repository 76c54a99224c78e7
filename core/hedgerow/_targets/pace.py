"""How fast a line lets its calls go, learned from what the dependency admits. No I/O and no clock.

- The rate is a little over that of recent admissions, and twice it or more while almost none is rejected.
- Rejections in a row stretch the interval, up to a second, and one admission undoes that. So a quota that has
  run out, or a server that is down, gets only probes, and full speed returns as soon as it does.
"""

import math
from collections.abc import Hashable

SLOWEST = 1.0

# The rate as a multiple of that of admissions: while this share of calls is rejected, and while none is.
_STEADY_GAIN, _REJECTED_SHARE, _FULL_GAIN = 1.2, 0.1, 2.0
# While none is rejected, each of the first admissions adds this much more, so that a line starts quickly.
_HEAD_START, _FIRST_ADMISSIONS = 6.0, 15
# More rejections in a row than this mean that the quota has run out, and not that the rate is too high.
_COUNTED_IN_A_ROW = 2
# The longest interval doubles from this with each rejection in a row, unless calls were told to wait longer.
_FIRST_PROBE, _MOST_DOUBLINGS = 0.05, 20
# Calls that are exactly a limiter's wait apart reach it a moment too early half the time.
_OVER_THE_WAIT = 1.1
# A rejection is expected within twice the time that the last one took, plus this.
_LEAST_REJECTION_TIME = 0.02
# This many rejections in a row, with no call admitted for `SLOWEST` seconds, are a ban.
_BAN = 5
# Pacing stops this long after the end of the last wait.
_CALM = 10.0


class Pace:
    """Its line's lock guards it."""

    def __init__(self) -> None:
        self.admitted_at = self.wait_ends = self._counted_at = -math.inf
        self._admissions = self._rejections = 0.0  # they fade by a factor of e each second, so they are rates
        self._streak = 0  # rejections of paced calls since the last admission
        self._all_rejections = 0  # of any call
        self._longest_wait = 0.0
        self._rejection_time = _LEAST_REJECTION_TIME
        self._unanswered: dict[Hashable, float] = {}  # when each turn was given, oldest first

    def banned_until(self, now: float) -> float:
        return (
            self.wait_ends if self._all_rejections >= _BAN and now - self.admitted_at > SLOWEST else -math.inf
        )

    def interval(self, now: float) -> float:
        """The seconds between two calls."""
        if now < self.banned_until(now):
            return SLOWEST
        if now > self.wait_ends + _CALM:
            return 0.0
        admissions = self._admissions + 1  # so that a line with no history starts to move
        clean = max(1 - self._rejections / admissions / _REJECTED_SHARE, 0.0)
        more = (_FULL_GAIN - _STEADY_GAIN) * admissions + _HEAD_START * min(admissions, _FIRST_ADMISSIONS)
        rate = _STEADY_GAIN * admissions + clean**2 * more
        stretch = 2.0 ** min(self._streak, _MOST_DOUBLINGS)
        return min(max(stretch / 4, 1) / rate, max(self._longest_wait, _FIRST_PROBE * stretch), SLOWEST)

    def sent(self, turn: Hashable, now: float) -> None:
        """A limiter rejects at once, so a call that it has not rejected soon counts as admitted.

        Without this, the pace of slow work would be that of its answers, whatever the quota.
        """
        self._unanswered[turn] = now

    def settle(self, now: float) -> float:
        """Count the calls that can no longer be rejected. Give the instant at which the next cannot."""
        while self._unanswered:
            turn, sent_at = next(iter(self._unanswered.items()))
            if now < sent_at + self._rejection_time:
                return sent_at + self._rejection_time
            self.admitted(turn, sent_at + self._rejection_time)
        return math.inf

    def admitted(self, turn: Hashable, now: float) -> None:
        """`turn` is None for a call that was not given to `sent`. No call counts twice."""
        if turn is None or self._unanswered.pop(turn, None) is not None:
            self._fade(now)
            self._admissions += 1
            self._streak, self._all_rejections, self.admitted_at = 0, 0, self._counted_at

    def rejected(self, turn: Hashable, wait: float, seconds: float, now: float, *, slows: bool) -> None:
        """A call was rejected after so many `seconds`, and is to `wait`. It `slows` a pace that let it go."""
        self._unanswered.pop(turn, None)
        self.settle(now)
        self._fade(now)
        self._longest_wait = max(self._longest_wait, _OVER_THE_WAIT * wait)
        self._rejection_time, self.wait_ends = _LEAST_REJECTION_TIME + 2 * seconds, now + wait
        self._all_rejections += 1
        if slows:
            self._rejections += self._streak < _COUNTED_IN_A_ROW
            self._streak += 1

    def _fade(self, now: float) -> None:
        if now > self._counted_at:
            kept, self._counted_at = math.exp(self._counted_at - now), now
            self._admissions *= kept
            self._rejections *= kept
