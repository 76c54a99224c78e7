"""The one source of time. Read these through the module: `hedgerow.testing` replaces them."""

import functools
import time
from collections.abc import Callable

NEVER = float("inf")

# Longer limits overflow timers and wire formats, and no caller can tell the difference.
LONGEST = 9_999_999.0


def kept_back(seconds: float) -> float:
    """How long before its deadline a layer gives up, so that its error still arrives in time."""
    return min(0.1 * seconds, 0.02)


def real_wait_until(instant: float) -> float:
    return instant - now()


# Wrapped, so that freezegun does not find and stop it: a wait on a stopped clock would never end.
real_now = functools.partial(time.monotonic)
now: Callable[[], float] = real_now


def is_frozen() -> bool:
    """Whether a test's tool has replaced the clock that event loops read."""
    return time.monotonic is not real_now.func


# The real seconds to sleep for a wait between attempts that ends at the given instant.
wait_until: Callable[[float], float] = real_wait_until
