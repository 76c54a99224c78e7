"""The span and the metrics of one incoming request."""

import functools
from collections.abc import Mapping
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.util.types import AttributeValue

from hedgerow._base import clock, wire
from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import Status
from hedgerow._serving.deadlines import RequestDeadline
from hedgerow._serving.server import Server
from hedgerow._telemetry.providers import end_span, result_attributes, type_name

Attributes = Mapping[str, AttributeValue]

_SERVER = trace.SpanKind.SERVER
_GRPC_SERVER_ERRORS = {
    "UNKNOWN",
    "DEADLINE_EXCEEDED",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
}


class _AnyCase(dict[str, str]):
    """Some propagators, such as X-Ray's, ask for a name with capitals."""

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key.lower(), default)


def _extract(headers: wire.Headers) -> context.Context:
    return propagate.extract(_AnyCase(headers))


@functools.lru_cache(1)
def _fields(propagator: TextMapPropagator) -> frozenset[str]:
    return frozenset(map(str.lower, propagator.fields))


def callers_context(headers: wire.Headers) -> context.Context | None:
    """The trace to pass on when there is no span of ours, if the caller sent one."""
    return None if _fields(propagate.get_global_textmap()).isdisjoint(headers) else _extract(headers)


def foreign_span(earlier: "RequestTelemetry | None") -> trace.Span | None:
    """The span that another instrumentation has made for this request.

    Servers carry context between requests, so the current span may also be ours from the `earlier` one.
    """
    span = trace.get_current_span()
    if span.is_recording() and getattr(span, "kind", None) is _SERVER:
        return None if earlier is not None and earlier.own_span is span else span
    return None


class RequestTelemetry:
    route: str | None = None
    name: str | None = None  # a better one for the span, once the route is known

    def __init__(
        self,
        server: Server,
        headers: wire.Headers,
        name: str,
        attributes: Attributes,
        arrived: float,
        foreign: trace.Span | None,
    ) -> None:
        self._server = server
        self._attributes: Attributes | None = attributes
        self._arrived = arrived
        self._time_left: float | None = None
        self._span = foreign
        self.own_span: trace.Span | None = None
        self.context: context.Context | None = None
        if foreign is None and (tracer := server.telemetry.tracer) is not None:
            parent = _extract(headers)
            self._span = self.own_span = tracer.start_span(name, parent, _SERVER, attributes)
            self.context = trace.set_span_in_context(self._span, parent)
        elif foreign is None:
            self.context = callers_context(headers)

    def limited(self, deadline: RequestDeadline, since: float) -> None:
        instant, source, kind = deadline.limit().sooner()
        if instant < NEVER:
            self._time_left = left = max(instant - since, 0.0)
            if self._span is not None and self._span.is_recording():
                self._span.set_attributes(
                    {
                        "hedgerow.deadline.remaining": left,
                        "hedgerow.deadline.source": source,
                        "hedgerow.deadline.kind": kind,
                    }
                )

    def mark(self, deadline: RequestDeadline, *, shed: bool, replayed: bool) -> None:
        """Before the response is sent, since another instrumentation ends its span on that."""
        if self._span is not None and self._span.is_recording():
            if deadline.is_write and self._time_left is not None:
                self._span.set_attribute("hedgerow.deadline.kind", "soft")
            if shed or replayed:
                self._span.set_attribute(f"hedgerow.request.{'shed' if shed else 'replayed'}", True)

    def end(self, status: Status | None, error: Exception | None, *, shed: bool, replayed: bool) -> None:
        attributes, self._attributes = self._attributes, None
        if attributes is None:
            return
        protocol, failure = self._server.protocol, None
        if status in _GRPC_SERVER_ERRORS or (isinstance(status, int) and status >= 500):
            failure = str(status)
        elif error is not None:
            failure = type_name(error)
        result = result_attributes(protocol, status, failure)
        routed = {} if self.route is None else {"http.route": self.route}
        if (metrics := self._server.telemetry.metrics) is not None:
            labels = metrics.server_labels({**attributes, **routed})
            # Exemplars name the span of the context that they are given.
            within = self.context if self._span is None else trace.set_span_in_context(self._span)
            metrics.server[protocol].record(clock.now() - self._arrived, labels | result, within)
            if self._time_left is not None:
                metrics.time_left.record(self._time_left, labels, within)
            if shed:
                metrics.shed.add(1, labels, within)
            if replayed:
                metrics.replays.add(1, labels, within)
        if self.own_span is not None:
            if self.name is not None:
                self.own_span.update_name(self.name)
            end_span(self.own_span, result | routed)
