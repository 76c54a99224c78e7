"""Keeps an outage from flooding the log: a warning is written once, and its repeats as a periodic count."""

import atexit
import logging
import threading
from collections.abc import Hashable, Mapping

from hedgerow._base import clock
from hedgerow._base.shared import shared
from hedgerow._runtime import timers, workers

logger = logging.getLogger("hedgerow")

Fields = Mapping[str, object]

# The seconds between two records of one warning.
PERIOD = 10.0
# Different warnings that are told apart within a period. Any further ones are counted together.
KEPT_WARNINGS = 100


class _Warning:
    def __init__(self, written_at: float) -> None:
        self.written_at = written_at
        self.repeats = 0
        self.latest: tuple[str, tuple[object, ...], Fields] = ("", (), {})
        self.timer: timers.Timer | None = None


class _Summaries:
    def __init__(self) -> None:
        self._warnings: dict[Hashable, _Warning] = {}
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        for warning in list(self._warnings.values()):
            warning.repeats = 0
            if warning.timer is not None:
                warning.timer.cancel()
        self._warnings = {}

    def warn(self, key: Hashable, message: str, *args: object, fields: Fields) -> None:
        """Warnings with one `key` are repeats of each other. A summary has the text of the latest."""
        if not logger.isEnabledFor(logging.WARNING):
            return
        now = clock.real_now()
        with self._lock:
            if key not in self._warnings and len(self._warnings) >= KEPT_WARNINGS:
                self._warnings = {
                    name: each for name, each in self._warnings.items() if _is_recent(each, now)
                }
                key = key if len(self._warnings) < KEPT_WARNINGS else None
            warning = self._warnings.get(key)
            if warning is not None and _is_recent(warning, now):
                warning.repeats += 1
                warning.latest = (message, args, fields)
                if warning.timer is None:
                    self._summarize_later(warning, now)
                return
            self._warnings[key] = _Warning(now)
        logger.warning(message, *args, extra=fields)

    def flush(self) -> None:
        for warning in list(self._warnings.values()):
            self._summarize(warning)

    def _summarize_later(self, warning: _Warning, now: float) -> None:
        # A handler may block, which the timers' thread must not.
        warning.timer = timers.call_later(
            warning.written_at + PERIOD - now, lambda: workers.submit(lambda: self._summarize(warning))
        )

    def _summarize(self, warning: _Warning) -> None:
        now = clock.real_now()
        with self._lock:
            repeats, seconds = warning.repeats, now - warning.written_at
            message, args, fields = warning.latest
            warning.repeats, warning.written_at, warning.timer = 0, now, None
        if repeats:
            fields = {**fields, "hedgerow.log.count": repeats}
            logger.warning("%d more in %.0f s, the latest: " + message, repeats, seconds, *args, extra=fields)


def _is_recent(warning: _Warning, now: float) -> bool:
    return warning.repeats > 0 or now < warning.written_at + PERIOD


_summaries = shared(_Summaries)
atexit.register(_summaries.flush)
warn = _summaries.warn
