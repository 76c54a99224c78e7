"""Puts an attempt's trace context in its headers."""

from opentelemetry import propagate, trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_DEFAULT_PARTS = [TraceContextTextMapPropagator, W3CBaggagePropagator]

_initial = propagate.get_global_textmap()
_default = _initial if list(map(type, getattr(_initial, "_propagators", ()))) == _DEFAULT_PARTS else None


def inject_span(headers: dict[str, str], span: trace.Span, parent: Context) -> None:
    """As the global propagator would. With the default one and nothing but a span, that is one header."""
    trace_id, span_id, _, flags, state, valid = span.get_span_context()
    if valid and not state and len(parent) == 1 and propagate.get_global_textmap() is _default:
        headers["traceparent"] = "00-%032x-%016x-%02x" % (trace_id, span_id, flags)  # noqa: UP031 (faster)
    else:
        propagate.inject(headers, trace.set_span_in_context(span, parent))
