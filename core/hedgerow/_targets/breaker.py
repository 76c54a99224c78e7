"""One replica's circuit breaker. Shared by all calls; its lock is never held during one."""

import logging
import threading
from typing import Literal

from hedgerow._policy.settings import Breaker
from hedgerow._targets.window import Window

logger = logging.getLogger("hedgerow")


class Circuit:
    """Each admission gets the current epoch. Any transition starts a new one, and older results are void."""

    def __init__(self, replica: str, settings: Breaker) -> None:
        self.replica = replica
        self._settings = settings
        self._epoch = self._streak = 0
        self._blocked_at = self._probe_at = 0.0
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._close()

    def allows(self, now: float) -> bool:
        return self.state == "closed" or now >= self._probe_at

    def admit(self, now: float) -> int:
        """Its target's lock makes this one step with `allows`."""
        with self._lock:
            if self.state != "closed":
                # A probe that never ends is replaced after another cooldown.
                self._block("half_open", now)
            return self._epoch

    def probe_within(self, seconds: float) -> None:
        """Shorten the present cooldown."""
        if self.state == "open":
            self._probe_at = min(self._probe_at, self._blocked_at + seconds)

    def record(self, epoch: int, healthy: bool | None, now: float) -> None:
        """`healthy` is None for a call that says nothing about the replica."""
        with self._lock:
            if epoch != self._epoch:
                return
            before = self.state
            if before == "closed":
                if healthy is not None and self._trips(healthy, now):
                    self._block("open", now)
            elif healthy:
                self._close()
            elif healthy is None:
                self._probe_at = now
            else:
                self._block("open", now)
            after = self.state
        if after != before:
            fields = {"hedgerow.replica": self.replica, "hedgerow.breaker.state": after}
            logger.warning("the breaker of %s is %s", self.replica, after, extra=fields)

    def _trips(self, healthy: bool, now: float) -> bool:
        settings, window = self._settings, self._window
        window.add(now, healthy, not healthy)
        self._streak = 0 if healthy else self._streak + 1
        calls = window.good + window.bad
        return not healthy and (
            self._streak >= settings.consecutive
            or (calls >= settings.min_calls and window.bad >= settings.failure_ratio * calls)
        )

    def _close(self) -> None:
        self.state: Literal["closed", "half_open", "open"] = "closed"
        self._epoch += 1
        self._window = Window(self._settings.window)
        self._streak = 0
        self._blocked_at = self._probe_at = 0.0

    def _block(self, state: Literal["half_open", "open"], now: float) -> None:
        self.state = state
        self._epoch += 1
        self._blocked_at, self._probe_at = now, now + self._settings.cooldown
