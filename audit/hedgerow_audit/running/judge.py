"""The worst case and the faults of one call."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hedgerow_audit.report import HINT, WRITE, Layer, most_attempts, multiplication


class Call(NamedTuple):
    """It holds no path, header, statement or body, so no secret can reach the report."""

    library: str
    method: str
    host: str
    timeout: float | None  # 0 if it is unknown
    risks: Sequence[str] = ()  # which of the rules for writes and for HTTP apply
    layers: Sequence[Layer] = ()  # outermost first


def worst_case(call: Call) -> tuple[float, str]:
    """The seconds, and their arithmetic. What is unknown is left out, which gives a lower bound."""
    seconds = math.inf if call.timeout is None else call.timeout
    text = {math.inf: "no timeout", 0: "unknown timeout"}.get(seconds, f"{seconds:g} s timeout")
    for layer in reversed(call.layers):
        once, once_text = seconds, text
        if layer.attempts != 1:
            waits = {None: "unknown", math.inf: "unlimited"}.get(layer.waits, f"{layer.waits or 0:g} s of")
            text = f"({most_attempts(layer)} x {text} + {waits} waits)"
            seconds = (layer.attempts or 1) * (once or 1e-9) + (layer.waits or 0)
        if layer.stops_after + once < seconds:
            retrying = f"{layer.stops_after:g} s of retrying{' + an unknown wait' * (layer.waits is None)}"
            seconds, text = layer.stops_after + once, f"({retrying} + {once_text})"
        if layer.limit < seconds or (layer.limit < math.inf and "unknown" in text):
            seconds, text = layer.limit, f"Hedgerow's limit of {layer.limit:g} s"
    total = f"{'at least ' * ('unknown' in text)}{round(seconds, 3):g} s"
    return seconds, f"{text} = {total if seconds < math.inf else 'for ever'}"


def faults(call: Call) -> Iterator[tuple[str, str]]:
    """The rule and the detail."""
    if call.timeout is None and all(layer.limit == math.inf for layer in call.layers):
        yield "no-statement-timeout" if call.library in ("postgresql", "pool") else "no-timeout", call.library
    retrying = [layer for layer in call.layers if layer.attempts != 1 and layer.library != "unknown"]
    if len(retrying) > 1:
        yield "nested-retries", multiplication(retrying)
    # A layer that makes one attempt reads no hint.
    excused = {rule for layer in call.layers for rule in layer.excuses if layer in retrying or rule == WRITE}
    for layer in retrying:
        inside = call.layers[call.layers.index(layer) :]
        applies = {"silent-retry": not any(one.logs for one in inside), WRITE: WRITE in call.risks}
        applies[HINT] = HINT in call.risks and any(one.raises_statuses for one in inside)
        yield from ((rule, layer.library) for rule in {*layer.faults} - excused if applies.get(rule, True))
        if layer.attempts == layer.stops_after == math.inf and layer.library != "hedgerow":
            yield "endless-retry", layer.library
