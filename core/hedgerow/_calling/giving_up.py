"""What the caller, its handler and the log are told of a call that did not succeed."""

from hedgerow._base import clock
from hedgerow._base.errors import CircuitOpen, DeadlineExceeded
from hedgerow._base.outcome import UNAVAILABLE, GiveUp, Outcome, StopReason, Trouble, add_note, mark
from hedgerow._calling.endings import blames_the_caller, call_failure, declined_to_wait
from hedgerow._calling.record import CallRecord
from hedgerow._telemetry import log

WRITES = ("write", "keyed")
_NOT_SENT: dict[StopReason, str] = {
    "breaker": "the breaker of {} is open",
    "no_replica": "no address of {} is known",
    "line_full": "too many calls are waiting for {}",
}
_NO_TURN = "the call was not sent, as its turn at {} could not come in time"
_NO_CONNECTION = "the call was not sent, as no replica of {} was ready in time"


def unsent_error(call: CallRecord, reason: StopReason) -> Exception:
    """For a call that made no attempt."""
    kind = CircuitOpen if reason in _NOT_SENT else DeadlineExceeded
    late = "the deadline passed before the attempt could start"
    if (waits := call.engine.waits) is not None and waits.cause is not None:
        late = _NO_CONNECTION if waits.cause == "connection" else _NO_TURN
    return call.sender.own_error(kind, _NOT_SENT.get(reason, late).format(call.route.target.name))


def summarize(call: CallRecord, reason: StopReason, outcome: Outcome | None) -> GiveUp:
    now, attempts = clock.now(), call.engine.attempts
    wait = call.engine.hint_left(now) if outcome is None or outcome.wait is None else outcome.wait
    stop = reason == "server_stop" or (reason in ("attempts", "budget") and wait is None)
    return GiveUp(
        reason,
        _trouble(reason, outcome),
        wait,
        stop or (outcome is not None and outcome.stop),
        write=call.route.safety in WRITES,
        at=now,
        status=outcome.status if outcome else None,
        attempts=len(attempts),
        may_have_run=not all(each.outcome and each.outcome.did_nothing for each in attempts),
        declined_to_wait=reason == "deadline" and declined_to_wait(call, outcome),
    )


def announce(
    call: CallRecord, give_up: GiveUp, outcome: Outcome | None, error: Exception | None, value: object
) -> None:
    """Tell the error, the handler and the log why the call ended."""
    subject, reason = call.subject(), give_up.reason
    failure = call_failure(call, reason, outcome, error)
    if not blames_the_caller(call.route, outcome):
        log.gave_up(subject, reason, give_up.attempts, failure)
    if outcome is not None and outcome.result in ("local", "relayed"):
        return  # the dependency did not cause this error, and an inner call's mark must stay
    mark(error or value, give_up)
    if error is not None:
        limit = call.limits.describe() if "hedgerow.deadline.source" in failure else ""
        add_note(error, f"hedgerow: {subject.name} {log.explain(reason, give_up.attempts)}{limit}")
    rate_limited = outcome is not None and outcome.rate_limited
    if call.hop is not None:
        call.hop.latest = give_up
        call.hop.rate_limited |= rate_limited
        if give_up.trouble == "deadline":
            call.hop.timed_out(call.limits.source)
    if call.route.effect == "unknown" and failure.get("hedgerow.deadline.source") == "caller":
        log.advise(subject, log.UNDECLARED_CUT)
    if reason == "unsafe" and call.route.safety_fix is not None:
        log.undeclared(subject, "retried", call.route.safety_fix)
    elif reason == "unsafe" and rate_limited:
        log.advise(subject, log.RATE_LIMITED_WRITE)


def _trouble(reason: StopReason, outcome: Outcome | None) -> Trouble | None:
    if outcome is None:
        return "unavailable" if reason in _NOT_SENT else "deadline"
    if outcome.out_of_time:
        return "deadline"
    if outcome.result == "lost" or outcome.status in UNAVAILABLE or (outcome.rate_limited and outcome.status):
        return "unavailable"
    return None
