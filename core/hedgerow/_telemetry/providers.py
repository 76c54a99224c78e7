"""Finds the tracer and the metrics of an entry point. Without an SDK there are none, and no cost."""

import math
from typing import Any, Literal

from opentelemetry import metrics, trace

from hedgerow._base import clock
from hedgerow._base.outcome import Status
from hedgerow._base.validation import check_kind
from hedgerow._telemetry.metrics import SCOPE, Metrics, metrics_of

Protocol = Literal["grpc", "http", "function"]

_STATUS_ATTRIBUTE = {"grpc": "rpc.status_code", "http": "http.response.status_code"}
_LOOK_EVERY = 0.01


class Telemetry:
    """Where no provider is given, the global one is used as soon as the application sets it."""

    def __init__(
        self, tracer_provider: trace.TracerProvider | None, meter_provider: metrics.MeterProvider | None
    ) -> None:
        check_kind("tracer_provider", tracer_provider, trace.TracerProvider)
        check_kind("meter_provider", meter_provider, metrics.MeterProvider)
        self._tracer_provider = tracer_provider
        self._meter_provider = meter_provider
        self._providers_seen: object = None
        self._look_again_at = -math.inf
        self.tracer: trace.Tracer | None = None
        self.metrics: Metrics | None = None

    def active(self) -> bool:
        """Bring `tracer` and `metrics` up to date, and say whether there is either."""
        # The getters search the environment while no provider is set, so they are asked only now and then.
        if (now := clock.real_now()) >= self._look_again_at:
            tracers = self._tracer_provider or trace.get_tracer_provider()
            meters = self._meter_provider or metrics.get_meter_provider()
            if (tracers, meters) != self._providers_seen:
                if not isinstance(tracers, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
                    self.tracer = tracers.get_tracer(*SCOPE)
                # The API's own providers, the placeholder and the no-op, record nothing.
                if not type(meters).__module__.startswith("opentelemetry.metrics."):
                    self.metrics = metrics_of(meters)
            self._providers_seen, self._look_again_at = (tracers, meters), now + _LOOK_EVERY
        return self.tracer is not None or self.metrics is not None


def result_attributes(protocol: Protocol, status: Status | None, error_type: str | None) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    if status is not None and protocol in _STATUS_ATTRIBUTE:  # of any other, `error.type` tells the status
        attributes[_STATUS_ATTRIBUTE[protocol]] = status
    if error_type is not None:
        attributes["error.type"] = error_type
    return attributes


def type_name(error: BaseException) -> str:
    """All that telemetry says of an exception, whose message may hold a URL or a body."""
    kind = vars(type(error)).get("_hedgerow_kind", type(error))  # see `blend`
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def end_span(span: trace.Span, attributes: dict[str, Any], at: int | None = None) -> None:
    span.set_attributes(attributes)
    if "error.type" in attributes:
        span.set_status(trace.StatusCode.ERROR)
    span.end(at)
