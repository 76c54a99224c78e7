"""The spans and metrics of one call."""

import functools
from typing import TYPE_CHECKING, Any

from opentelemetry import context, trace

from hedgerow._base import clock
from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import Outcome, Status, StopReason
from hedgerow._telemetry.providers import Protocol, Telemetry, end_span, result_attributes, type_name

if TYPE_CHECKING:
    from hedgerow._calling.attempt import LiveAttempt
    from hedgerow._calling.call import AnyCall

_CLIENT = trace.SpanKind.CLIENT
# The code that a gRPC caller sees when no server gave one, by the attempt's result or the stop reason.
_GRPC_CODES = {
    "timeout": "DEADLINE_EXCEEDED",
    "deadline": "DEADLINE_EXCEEDED",
    "cancelled": "CANCELLED",
    "breaker": "UNAVAILABLE",
    "line_full": "UNAVAILABLE",
    "no_replica": "UNAVAILABLE",
}


def _status(call: "AnyCall", outcome: Outcome) -> Status | None:
    return outcome.status or (
        _GRPC_CODES.get(outcome.result) if call.route.operation.protocol == "grpc" else None
    )


@functools.lru_cache(512)
def _succeeded(protocol: Protocol, status: Status | None) -> dict[str, Any]:
    return result_attributes(protocol, status, None) | {"hedgerow.attempt.outcome": "ok"}


def outcome_name(outcome: Outcome) -> str:
    return outcome.result if outcome.result in ("ok", "cancelled") else "failed"


def failure_name(outcome: Outcome | None, error: BaseException | None) -> str | None:
    if outcome is not None and outcome.result in ("ok", "cancelled"):
        return None
    if outcome is not None and outcome.status is not None and (outcome.result == "status" or error is None):
        return str(outcome.status)
    return None if error is None else type_name(error)


class CallTelemetry:
    __slots__ = ("_tracer", "_metrics", "_span", "context", "_started")

    def __init__(self, call: "AnyCall", telemetry: Telemetry, now: float) -> None:
        self._tracer = telemetry.tracer
        self._metrics = telemetry.metrics
        self._started = now
        if self._tracer is not None:
            parent = context.get_current()  # the SDK would look it up three times
            self._span = self._tracer.start_span("call " + call.route.name, parent)
            self.context = trace.set_span_in_context(self._span, parent)

    def attempt_started(self, call: "AnyCall", attempt: "LiveAttempt") -> None:
        if self._tracer is None:
            return
        attributes = call.sender.describe(attempt.replica, attempt.number)
        attributes["hedgerow.attempt.number"] = attempt.number
        attributes["hedgerow.attempt.kind"] = attempt.state.kind
        if call.engine.deadline < NEVER:
            attributes["hedgerow.deadline.remaining"] = call.engine.deadline - attempt.state.started
        attempt.span = self._tracer.start_span(call.route.name, self.context, _CLIENT, attributes)
        attempt.context = trace.set_span_in_context(attempt.span, self.context)

    def attempt_ended(self, call: "AnyCall", attempt: "LiveAttempt", outcome: Outcome) -> None:
        if (
            outcome.result == "ok" and self._metrics is None and attempt.span is not None
        ):  # the common case, kept short
            attempt.span.set_attributes(_succeeded(call.route.operation.protocol, outcome.status))
            attempt.span.end()
            return
        name, failure = outcome_name(outcome), failure_name(outcome, attempt.error)
        result = result_attributes(call.route.operation.protocol, _status(call, outcome), failure)
        if (metrics := self._metrics) is not None:
            described = call.sender.describe(attempt.replica, attempt.number)
            if call.route.operation.protocol == "http" and outcome.result != "cancelled":
                seconds = clock.now() - attempt.state.started
                metrics.http_client.record(seconds, metrics.client_labels(described) | result)
            kind = {"hedgerow.attempt.kind": attempt.state.kind, "hedgerow.attempt.outcome": name}
            metrics.attempts.add(1, self._own_labels(call) | kind)
        if attempt.span is not None:
            result["hedgerow.attempt.outcome"] = name
            if outcome.wait is not None:
                result["hedgerow.attempt.wait_hint"] = outcome.wait
            end_span(attempt.span, result)

    def call_ended(
        self,
        call: "AnyCall",
        reason: StopReason,
        outcome: Outcome | None,
        error: Exception | None,
        fell_back: bool,
    ) -> None:
        failure = None if reason == "ok" else failure_name(outcome, error)
        if self._metrics is not None:
            self._count(call, reason, outcome, failure, fell_back)
        if self._tracer is not None:
            attributes: dict[str, Any] = {
                "hedgerow.call.attempts": len(call.engine.attempts),
                "hedgerow.call.stop_reason": reason,
            }
            if reason != "ok":
                attributes["hedgerow.target"] = call.route.target.name
            if fell_back:
                attributes["hedgerow.call.fallback"] = True
            elif failure is not None:
                attributes["error.type"] = failure
            end_span(self._span, attributes)

    def _own_labels(self, call: "AnyCall") -> dict[str, Any]:
        assert self._metrics is not None
        attributes = {"hedgerow.target": call.route.target.name}
        if call.route.operation.protocol == "grpc":
            attributes["rpc.method"] = call.route.name
        labels = self._metrics.target_labels(attributes)
        self._metrics.targets.add(labels["hedgerow.target"])
        return labels

    def _count(
        self,
        call: "AnyCall",
        reason: StopReason,
        outcome: Outcome | None,
        failure: str | None,
        fell_back: bool,
    ) -> None:
        metrics, last = self._metrics, call.engine.last
        assert metrics is not None
        if call.route.operation.protocol == "grpc":
            labels = metrics.client_labels(call.sender.describe(last.replica.address if last else None, 1))
            code = _GRPC_CODES.get(reason) if outcome is None else _status(call, outcome)
            labels |= result_attributes("grpc", code, failure)
            metrics.rpc_client.record(clock.now() - self._started, labels)
        if reason != "ok":
            metrics.give_ups.add(1, self._own_labels(call) | {"hedgerow.call.stop_reason": reason})
        elif last is not None and last.kind == "hedge":
            metrics.hedges_won.add(1, self._own_labels(call))
        if fell_back:
            metrics.fallbacks.add(1, self._own_labels(call))
