"""Draws one trace in the terminal."""

from rich.bar import Bar
from rich.table import Table
from rich.text import Text

_COLOURS = {"ok": "green", "failed": "red", "cancelled": "yellow"}


def _in_order(spans, parent=None, depth=0):
    for span in sorted((span for span in spans if span.parent == parent), key=lambda span: span.started):
        yield span, depth
        yield from _in_order(spans, span.id, depth + 1)


def _describe(span):
    """The span's label, result and colour."""
    attributes = span.attributes
    name = span.name.removeprefix("call ").removeprefix("shop.")
    status = str(attributes.get("rpc.status_code") or attributes.get("http.response.status_code", ""))
    if span.kind == "SERVER":
        return f"serve {name.rpartition('/')[2] if 'rpc.method' in attributes else name}", status, "dim"
    if span.kind == "INTERNAL":
        return f"call {name.rpartition('/')[2]}", attributes["hedgerow.call.stop_reason"], "blue"
    outcome = attributes["hedgerow.attempt.outcome"]
    label = f"#{attributes['hedgerow.attempt.number']} {attributes['hedgerow.attempt.kind']}"
    return label, status if outcome == "failed" else outcome, _COLOURS[outcome]


def waterfall(spans):
    start = min(span.started for span in spans)
    length = max(span.ended for span in spans) - start
    table = Table(box=None, expand=True, padding=(0, 1, 0, 0))
    for heading in ("Process", "Span", "Result"):
        table.add_column(heading, no_wrap=True)
    table.add_column("ms", justify="right", no_wrap=True)
    table.add_column(ratio=1)
    for span, depth in _in_order(spans):
        label, result, colour = _describe(span)
        begin = span.started - start
        end = max(span.ended - start, begin + length / 50)  # the shortest would not show
        table.add_row(
            span.service,
            Text(" " * depth + label, colour),
            Text(result, colour),
            f"{(span.ended - span.started) * 1000:.0f}",
            Bar(length * 1.02, begin, end, color="bright_black" if colour == "dim" else colour),
        )
    return table
