"""Keeps a process's latest spans, so that a trace can be shown with no backend."""

import collections
from dataclasses import dataclass

from opentelemetry.sdk.trace import SpanProcessor

KEPT_SPANS = 1000


@dataclass
class Span:
    service: str
    name: str
    kind: str
    trace: str
    id: int
    parent: int | None
    started: float
    ended: float
    attributes: dict


class RecentSpans(SpanProcessor):
    def __init__(self):
        self._spans = collections.deque(maxlen=KEPT_SPANS)

    def on_end(self, span):
        self._spans.append(span)

    def take(self):
        return [_plain(self._spans.popleft()) for _ in range(len(self._spans))]


def _plain(span):
    return Span(
        service=span.resource.attributes["service.name"],
        name=span.name,
        kind=span.kind.name,
        trace=f"{span.context.trace_id:032x}",
        id=span.context.span_id,
        parent=span.parent and span.parent.span_id,
        started=span.start_time / 1e9,
        ended=span.end_time / 1e9,
        attributes=dict(span.attributes),
    )
