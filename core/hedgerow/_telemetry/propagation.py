"""The trace context that an attempt sends."""

import functools
from typing import Any, cast

from opentelemetry import baggage, context, propagate
from opentelemetry.context import Context
from opentelemetry.propagators.textmap import Setter, TextMapPropagator
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, TraceFlags, set_span_in_context


class _LowerCase(Setter[dict[str, str]]):
    """gRPC refuses a name with capitals, as X-Ray's has."""

    def set(self, carrier: dict[str, str], key: str, value: str) -> None:
        carrier[key.lower()] = value


_LOWER_CASE: Any = _LowerCase()


def _traceparent(span: SpanContext) -> str:
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"


@functools.lru_cache(1)
def _sends_only_traceparent(propagator: TextMapPropagator) -> bool:
    """Whether it does, as the default one does, when there is nothing to send but a span."""
    for flags in (TraceFlags.DEFAULT, TraceFlags.SAMPLED):
        span, headers = SpanContext(1, 2, False, TraceFlags(flags)), dict[str, str]()
        propagator.inject(headers, set_span_in_context(NonRecordingSpan(span), Context()), _LOWER_CASE)
        if headers != {"traceparent": _traceparent(span)}:
            return False
    return propagator.fields <= {"traceparent", "tracestate", "baggage"}


def inject_trace(headers: dict[str, str], traced: Context | None) -> None:
    """`traced` holds the attempt's span. Without an SDK there is none, and nobody asked for baggage."""
    if traced is not None:
        propagator = propagate.get_global_textmap()
        # Going through the default propagator for this one header costs a tenth of a traced call.
        if len(traced) == 1 and _sends_only_traceparent(propagator):
            (span,) = traced.values()
            if (ids := cast(Span, span).get_span_context()).is_valid and not ids.trace_state:
                headers["traceparent"] = _traceparent(ids)
                return
        propagator.inject(headers, traced, _LOWER_CASE)
    elif current := context.get_current():
        propagate.get_global_textmap().inject(headers, baggage.clear(current), _LOWER_CASE)
