"""The trace context that an attempt sends."""

from opentelemetry import baggage, context, propagate
from opentelemetry.context import Context


def trace_headers(traced: Context | None) -> dict[str, str]:
    """`traced` holds the attempt's span. Without an SDK there is none, and nobody asked for baggage."""
    headers: dict[str, str] = {}
    if traced is not None:
        propagate.inject(headers, traced)
    elif current := context.get_current():
        propagate.inject(headers, baggage.clear(current))
    # gRPC refuses a name with capitals, as X-Ray's has.
    return {name.lower(): value for name, value in headers.items()}
