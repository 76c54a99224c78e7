"""The trace context that an attempt sends."""

from typing import Any

from opentelemetry import baggage, context, propagate
from opentelemetry.context import Context
from opentelemetry.propagators.textmap import Setter


class _LowerCase(Setter[dict[str, str]]):
    """gRPC refuses a name with capitals, as X-Ray's has."""

    def set(self, carrier: dict[str, str], key: str, value: str) -> None:
        carrier[key.lower()] = value


_LOWER_CASE: Any = _LowerCase()


def inject_trace(headers: dict[str, str], traced: Context | None) -> None:
    """`traced` holds the attempt's span. Without an SDK there is none, and nobody asked for baggage."""
    if traced is not None:
        propagate.get_global_textmap().inject(headers, traced, _LOWER_CASE)
    elif current := context.get_current():
        propagate.get_global_textmap().inject(headers, baggage.clear(current), _LOWER_CASE)
