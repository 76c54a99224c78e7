"""What the limits have in common."""

import math

# Where neither the caller nor the server states a limit, a request is taken to have this many seconds.
# Common proxies give up then, so long polls tend to end sooner.
DEFAULT_ALLOWED = 60.0
# While a server sheds, it takes on a request that needs at most this share of its time.
TARGET = 0.5
# A request that took more than this share was slow. It is above a half because the deadline that a handler
# sees is up to a tenth earlier than its caller's.
SLOW = 0.6


def allowed_time(arrived: float, deadline: float) -> float:
    return max(deadline - arrived, 1e-6) if deadline < math.inf else DEFAULT_ALLOWED


class Refusals:
    """Refuses what does not fit, and repeats before first attempts."""

    def __init__(self) -> None:
        self.latest = self._latest_first_attempt = -math.inf

    def fits(self, need: float, room: float, now: float, *, repeat: bool) -> bool:
        """For a second after a first attempt was refused, repeats get only half the room."""
        if need <= (room / 2 if repeat and now - self._latest_first_attempt < 1 else room):
            return True
        self.latest = now
        if not repeat:
            self._latest_first_attempt = now
        return False


class Peak:
    """The longest of some recent durations. It is remembered for three times its length, or `memory`."""

    def __init__(self, memory: float = 0) -> None:
        self._seconds, self._at, self._memory = 0.0, -math.inf, memory

    def note(self, now: float, seconds: float) -> None:
        if seconds > 0.8 * (longest := self.get(now)):
            self._seconds, self._at = max(seconds, longest), now

    def get(self, now: float) -> float:
        return self._seconds if now - self._at < max(3 * self._seconds, self._memory) else 0
