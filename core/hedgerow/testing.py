"""Tools for the tests of code that uses Hedgerow. Each acts on the whole process."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from hedgerow._base import clock as _clock
from hedgerow._base.outcome import CANCELLED, StopReason
from hedgerow._base.shared import reset as _reset
from hedgerow._base.validation import check_number
from hedgerow._calling.call import AnyCall, observers
from hedgerow._calling.endings import outcome_name

__all__ = ["AttemptRecord", "VirtualClock", "record_attempts", "reset", "virtual_clock"]


def reset() -> None:
    """Forget all budgets, breakers, learned delays and one-time warnings, also of existing clients."""
    _reset()


class VirtualClock:
    """Runs with real time, and jumps over every wait between attempts. `waits` lists those waits."""

    def __init__(self) -> None:
        self.waits: list[float] = []
        self._offset = 0.0

    def now(self) -> float:
        return _clock.real_now() + self._offset

    def advance(self, seconds: float) -> None:
        """Jump ahead: past a deadline, a budget's window or a breaker's cooldown."""
        check_number("seconds", seconds)
        self._offset += seconds

    def _skip_to(self, instant: float) -> float:
        seconds = max(instant - self.now(), 0.0)
        self.waits.append(seconds)
        self._offset += seconds
        return 0.0


@contextlib.contextmanager
def virtual_clock() -> Iterator[VirtualClock]:
    """Make waits instant, though they still use up the deadline. Shared state is reset on leaving."""
    clock, saved = VirtualClock(), (_clock.now, _clock.wait_until)
    _clock.now, _clock.wait_until = clock.now, clock._skip_to
    try:
        yield clock
    finally:
        _clock.now, _clock.wait_until = saved
        reset()  # it holds instants that now lie in the future


@dataclass(frozen=True)
class AttemptRecord:
    """One attempt, as `record_attempts` gives it.

    Args:
        name: The gRPC method, the HTTP method with its pattern's path, or the function.
        target: The dependency's name.
        number: From 1.
        kind: "first", "retry" or "hedge".
        outcome: "ok", "failed" or "cancelled".
        status: The HTTP status or gRPC code, if one came.
        stop_reason: Why the attempt's call ended.
    """

    name: str
    target: str
    number: int
    kind: str
    outcome: str
    status: int | str | None
    stop_reason: StopReason


@contextlib.contextmanager
def record_attempts() -> Iterator[list[AttemptRecord]]:
    """Collect the attempts of every call that ends while the block runs."""
    records: list[AttemptRecord] = []

    def observe(call: AnyCall, reason: StopReason) -> None:
        for attempt in call.engine.attempts:
            outcome = attempt.outcome or CANCELLED
            which = (call.route.name, call.route.target.name, attempt.number, attempt.kind)
            records.append(AttemptRecord(*which, outcome_name(outcome), outcome.status, reason))

    observers.append(observe)
    try:
        yield records
    finally:
        observers.remove(observe)
