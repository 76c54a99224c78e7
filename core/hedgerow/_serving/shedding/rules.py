"""What the limits have in common."""

import math

# Where neither the caller nor the server states a limit, a request is taken to have this many seconds.
DEFAULT_ALLOWED = 30.0
# While a server sheds, it takes on a request that needs at most this share of its time.
TARGET = 0.5
# A request that took more than this share was slow. It is above a half because the deadline that a handler
# sees is up to a tenth earlier than its caller's.
SLOW = 0.6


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
    """The longest of some recent durations. Each is remembered for three times its length."""

    def __init__(self) -> None:
        self._seconds, self._at = 0.0, -math.inf

    def note(self, now: float, seconds: float) -> None:
        if seconds > 0.8 * (longest := self.get(now)):
            self._seconds, self._at = max(seconds, longest), now

    def get(self, now: float) -> float:
        return self._seconds if now - self._at < 3 * self._seconds else 0
