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
    ids = span.get_span_context()
    if (
        len(parent) == 1
        and propagate.get_global_textmap() is _default
        and ids.is_valid
        and not ids.trace_state
    ):
        headers["traceparent"] = f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"
    else:
        propagate.inject(headers, trace.set_span_in_context(span, parent))
