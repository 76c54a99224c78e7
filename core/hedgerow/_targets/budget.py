"""The accounts that retries and hedges are paid from. Each is shared by all calls to a target."""

import math
import threading

from hedgerow._policy.a6 import Throttle
from hedgerow._policy.settings import Budget
from hedgerow._targets.window import Window

# The share of successes that an adaptive budget lets be spent in vain. At 30% errors, retries that fail
# come to 0.12 of successes. At twice a server's capacity, this keeps the load under 1.15 times.
ADAPTIVE_RATIO = 0.14


class BudgetAccount:
    """A stated ratio: a ceiling on the repeats of the last window."""

    adaptive = False

    def __init__(self, settings: Budget) -> None:
        self._ratio = ADAPTIVE_RATIO if settings.ratio is None else settings.ratio
        self._settings = settings
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._window = Window(self._settings.window)
        self._uncounted = 0
        self._counted_at = self._count_by = -math.inf

    def succeeded(self, now: float) -> None:
        # Every call comes through here, so most skip the lock. A race can miscount a few.
        if now >= self._count_by:
            with self._lock:
                self._count(now)
        self._uncounted += 1

    def _count(self, now: float) -> None:
        successes, self._uncounted = self._uncounted, 0
        if successes:
            self._window.add(self._counted_at, successes)
        self._window.add(now)
        self._counted_at, self._count_by = now, now + self._settings.window / 100

    def failed(self) -> None:
        """A failure costs nothing here. Only gRFC A6's throttle charges for one."""

    def withdraw(self, now: float, *, optional: bool = False, credit: float = 0.0) -> bool:
        with self._lock:
            allowance = self._allowance(now)
            # An optional repeat, such as a hedge, may use only half, so that retries have the rest.
            if self._window.bad + 1 > (allowance / 2 if optional else allowance):
                return False
            self._window.add(now, bad=1)
            return True

    def refund(self, paid_at: float) -> None:
        with self._lock:
            self._window.forgive(paid_at)

    def left(self, now: float) -> float:
        with self._lock:
            return max(self._allowance(now) - self._window.bad, 0)

    def _allowance(self, now: float) -> float:
        self._count(now)
        return self._ratio * self._window.surely_good() + self._settings.reserve


class AdaptiveAccount(BudgetAccount):
    """A bucket that successes fill, up to the same allowance.

    What was spent never comes back all at once, as it does when it leaves a window. In a fleet that met one
    outage, every process would get it back together, and the load would pulse.
    """

    adaptive = True

    def reset(self) -> None:
        super().reset()
        self._balance = float(self._settings.reserve)

    def _count(self, now: float) -> None:
        settings, windows = self._settings, max(now - self._counted_at, 0.0) / self._settings.window
        earned = self._ratio * self._uncounted
        super()._count(now)
        # While nothing at all succeeds, the reserve is renewed only enough for a probe.
        renewal = settings.reserve if self._window.good else min(settings.reserve, 1)
        most = self._ratio * self._window.good + settings.reserve
        self._balance = min(self._balance + earned + renewal * min(windows, 1e9), most)

    def withdraw(self, now: float, *, optional: bool = False, credit: float = 0.0) -> bool:
        """It may be overdrawn by `credit`. The other accounts are ceilings, and give none."""
        with self._lock:
            half = self._allowance(now) / 2
            if self._balance + credit < 1 or (
                optional and max(self._window.bad, 2 * half - self._balance) + 1 > half
            ):
                return False
            self._window.add(now, bad=1)
            self._balance -= 1
            return True

    def refund(self, paid_at: float) -> None:
        with self._lock:
            self._window.forgive(paid_at)
            self._balance += 1

    def left(self, now: float) -> float:
        with self._lock:
            self._count(now)
            return max(self._balance, 0.0)


class ThrottleAccount:
    """gRFC A6's token counter, kept in thousandths so that sums are exact."""

    adaptive = False

    def __init__(self, settings: Throttle) -> None:
        self._full = round(settings.max_tokens * 1000)
        self._earned = round(settings.token_ratio * 1000)
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._tokens = self._full

    def succeeded(self, now: float) -> None:
        with self._lock:
            self._tokens = min(self._tokens + self._earned, self._full)

    def failed(self) -> None:
        with self._lock:
            self._tokens = max(self._tokens - 1000, 0)

    def withdraw(self, now: float, *, optional: bool = False, credit: float = 0.0) -> bool:
        return self._tokens > self._full / 2

    def refund(self, paid_at: float) -> None:
        """Withdrawing took nothing."""

    def left(self, now: float) -> float:
        return max(self._tokens - self._full / 2, 0) / 1000


Account = BudgetAccount | ThrottleAccount


def new_account(settings: Budget | Throttle) -> Account:
    if isinstance(settings, Throttle):
        return ThrottleAccount(settings)
    return AdaptiveAccount(settings) if settings.ratio is None else BudgetAccount(settings)
