"""What spans, metrics and the log all say of how an attempt or a call ended."""

from typing import Any

from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import CALLERS_FAULT, Outcome, Status, StopReason
from hedgerow._calling.attempt import LiveAttempt
from hedgerow._calling.history import AttemptState
from hedgerow._calling.record import CallRecord
from hedgerow._calling.route import Route
from hedgerow._telemetry.failures import failure_name
from hedgerow._telemetry.providers import result_attributes

# The code that a gRPC caller sees when no server gave one, by the attempt's result or the stop reason.
_GRPC_CODES = {
    "timeout": "DEADLINE_EXCEEDED",
    "deadline": "DEADLINE_EXCEEDED",
    "cancelled": "CANCELLED",
    "breaker": "UNAVAILABLE",
    "line_full": "UNAVAILABLE",
    "no_replica": "UNAVAILABLE",
}
# These reasons are found only when a hedge is due. The others are set even if none would have been.
_FOUND_WHEN_DUE = ("rate_limit", "wait_hint", "budget", "breaker")


def outcome_name(outcome: Outcome) -> str:
    return outcome.result if outcome.result in ("ok", "cancelled") else "failed"


def status_of(route: Route, outcome: Outcome | None, reason: StopReason | None = None) -> Status | None:
    if outcome is not None and outcome.status is not None:
        return outcome.status
    codes = _GRPC_CODES if route.operation.protocol == "grpc" else {}
    return codes.get(outcome.result if outcome else reason or "")


def blames_the_caller(route: Route, outcome: Outcome | None) -> bool:
    """Such as 404. The dependency has done its job, so this is no give-up."""
    if outcome is None or outcome.status not in CALLERS_FAULT:
        return False
    return outcome.stop or not route.transient(outcome)


def attempt_result(call: CallRecord, attempt: LiveAttempt, outcome: Outcome) -> dict[str, Any]:
    """The conventional attributes."""
    protocol = call.route.operation.protocol
    failure = failure_name(protocol, outcome, attempt.error)
    return result_attributes(protocol, status_of(call.route, outcome), failure)


def timeout_source(call: CallRecord, attempt: AttemptState, outcome: Outcome, now: float) -> str | None:
    """Which limit cut the attempt off, if one on this side did."""
    if not outcome.out_of_time:
        return None
    if attempt.expires < NEVER and attempt.nearly_expired(now):
        return "policy" if attempt.expires < call.engine.deadline else call.limits.source
    if outcome.result != "timeout":
        return None
    return "policy" if call.route.first_response < NEVER else "call"  # the client library's own


def call_failure(
    call: CallRecord, reason: StopReason, outcome: Outcome | None, error: Exception | None
) -> dict[str, Any]:
    """For a call that did not succeed."""
    attributes: dict[str, Any] = {}
    if (failure := failure_name(call.route.operation.protocol, outcome, error)) is not None:
        attributes["error.type"] = failure
    if reason == "deadline" and call.engine.deadline < NEVER and not declined_to_wait(call, outcome):
        attributes["hedgerow.deadline.source"] = call.limits.source
    return attributes


def declined_to_wait(call: CallRecord, outcome: Outcome | None) -> bool:
    """For a call that ended for lack of time: whether no limit of its caller's stood in the way."""
    if call.engine.waits is not None and call.engine.waits.declined:
        return True
    return call.limits.source == "default" and outcome is not None and not outcome.out_of_time


def skipped_hedge(call: CallRecord) -> str | None:
    """Why a hedge that was due was not sent. A call that was answered before then missed nothing."""
    engine = call.engine
    if engine.unhedged is None or engine.unhedged in _FOUND_WHEN_DUE:
        return engine.unhedged
    delay = None if engine.unhedged == "learning" else call.route.hedge_delay()
    was_due = delay is not None and any(each.latency >= delay for each in engine.attempts)
    return engine.unhedged if was_due else None
