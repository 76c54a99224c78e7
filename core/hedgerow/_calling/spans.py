"""The spans of one call. Nothing is worked out for a span that is not sampled, beyond what samplers read."""

import functools
import time
from typing import Any

from opentelemetry import context, trace

from hedgerow._base import clock
from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import Outcome, Status, StopReason
from hedgerow._calling import endings
from hedgerow._calling.attempt import LiveAttempt
from hedgerow._calling.automatic import ALREADY_TRACED
from hedgerow._calling.meters import RouteMetrics
from hedgerow._calling.record import CallRecord
from hedgerow._telemetry.providers import Protocol, Telemetry, end_span, result_attributes


@functools.lru_cache(512)
def _succeeded(protocol: Protocol, status: Status | None) -> dict[str, Any]:
    return result_attributes(protocol, status, None) | {"hedgerow.attempt.outcome": "ok"}


class CallTelemetry:
    def __init__(self, call: CallRecord, telemetry: Telemetry) -> None:
        self._tracer = tracer = telemetry.tracer
        self._span: trace.Span | None = None  # its own, if it is sampled
        self._dropped = False  # it has its own, which is not
        # With `call_spans=False`, the attempt that is the last so far stays open for the call's attributes.
        self._last: tuple[trace.Span, dict[str, Any], int] | None = None
        self._metrics: RouteMetrics | None = None
        if (metrics := telemetry.metrics) is not None:
            self._metrics = metrics.of_route.get(call.route) or RouteMetrics(call.route, metrics)
        if tracer is not None:
            self._parent = context.get_current()  # the SDK would look it up three times
            if call.client.call_spans:
                span = tracer.start_span("call " + call.route.name, self._parent)
                self._parent = call.context = trace.set_span_in_context(span, self._parent)
                if span.is_recording():
                    self._span = span
                else:
                    self._dropped = True

    def attempt_started(self, call: CallRecord, attempt: LiveAttempt) -> None:
        if self._tracer is None:
            return
        if self._dropped and attempt.number == 1:  # the sampler has just decided on the same call
            attempt.context = self._parent
            return
        state, name = attempt.state, call.route.name
        if attempt.number > 1:
            name = f"{name} ({state.kind})"
            if not trace.get_current_span(self._parent).get_span_context().is_valid and call.context:
                self._parent = call.context  # the first attempt's span keeps them in one trace
        attributes = call.sender.describe(attempt.replica, attempt.number)
        if self._span is not None:
            _add_start(attributes, call, attempt)
        span = self._tracer.start_span(name, self._parent, trace.SpanKind.CLIENT, attributes)
        attempt.context = trace.set_span_in_context(span, self._parent)
        if call.client.automatic:
            attempt.context = context.set_value(ALREADY_TRACED, True, attempt.context)
        if not call.client.call_spans:
            call.context = attempt.context
        if span.is_recording():
            attempt.span = span
            if self._span is None:
                span.set_attributes(_add_start({}, call, attempt))

    def attempt_ended(self, call: CallRecord, attempt: LiveAttempt, outcome: Outcome) -> None:
        if self._metrics is not None:
            self._metrics.attempt_ended(call, attempt, outcome)
        if (span := attempt.span) is None:
            return
        if outcome.result == "ok":
            result = _succeeded(call.route.operation.protocol, outcome.status)
        else:
            result = endings.attempt_result(call, attempt, outcome)
            result["hedgerow.attempt.outcome"] = endings.outcome_name(outcome)
            if outcome.wait is not None:
                result["hedgerow.attempt.wait_hint"] = outcome.wait
            if source := endings.timeout_source(call, attempt.state, outcome, clock.now()):
                result["hedgerow.deadline.source"] = source
        # A hedge's loser ends after the attempt that answers, and does not take its place.
        lost = outcome.result == "cancelled" and call.engine.last not in (None, attempt.state)
        if call.client.call_spans or lost:
            end_span(span, result)
            return
        call.context = attempt.context
        earlier, self._last = self._last, (span, result, time.time_ns())
        if earlier is not None:
            end_span(*earlier)

    def call_ended(
        self,
        call: CallRecord,
        reason: StopReason,
        outcome: Outcome | None,
        error: Exception | None,
        fell_back: bool,
    ) -> None:
        span = self._span
        if self._tracer is not None and call.context is None:  # there is no attempt's span to use
            began = time.time_ns() - int((clock.now() - call.limits.started) * 1e9)
            span = self._tracer.start_span("call " + call.route.name, self._parent, start_time=began)
            call.context = trace.set_span_in_context(span, self._parent)
        if self._metrics is not None:
            self._metrics.call_ended(call, reason, outcome, error, fell_back)
        if span is not None:
            end_span(span, _ending(call, reason, outcome, error, fell_back))
        elif self._last is not None:
            span, result, ended = self._last
            end_span(span, _ending(call, reason, outcome, error, fell_back) | result, ended)


def _add_start(attributes: dict[str, Any], call: CallRecord, attempt: LiveAttempt) -> dict[str, Any]:
    attributes["hedgerow.attempt.number"] = attempt.number
    attributes["hedgerow.attempt.kind"] = attempt.state.kind
    instant, source, kind = call.limits.sooner()
    if instant < NEVER:
        attributes["hedgerow.deadline.remaining"] = max(instant - attempt.state.started, 0.0)
        attributes["hedgerow.deadline.source"] = source
        attributes["hedgerow.deadline.kind"] = kind
    return attributes


def _ending(
    call: CallRecord, reason: StopReason, outcome: Outcome | None, error: Exception | None, fell_back: bool
) -> dict[str, Any]:
    engine = call.engine
    attributes: dict[str, Any] = {
        "hedgerow.call.attempts": len(engine.attempts),
        "hedgerow.call.stop_reason": reason,
    }
    if reason != "ok":
        attributes["hedgerow.target"] = call.route.target.name
        attributes |= endings.call_failure(call, reason, outcome, error)
    if fell_back:
        attributes["hedgerow.call.fallback"] = True
        attributes.pop("error.type", None)
    if engine.unhedged is not None and (skipped := endings.skipped_hedge(call)):
        attributes["hedgerow.hedge.skip_reason"] = skipped
    if engine.waits is not None and engine.waits.in_line:
        attributes["hedgerow.line.wait"] = sum(engine.waits.in_line.values())
    return attributes
