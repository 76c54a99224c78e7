"""Reads a request's headers or metadata, in time that is linear in their size."""

import re
from collections.abc import Iterable

from hedgerow._base import wire
from hedgerow._base.clock import NEVER

# Further values of one name are ignored. The application still gets them all.
MOST_REPEATS = 64

_ENVOY_TIMEOUT = "x-envoy-expected-rq-timeout-ms"
_MILLISECONDS = re.compile(r"[0-9]{1,10}")


def read_headers(pairs: Iterable[tuple[str | bytes, object]]) -> dict[str, str]:
    """Turn a request's headers or metadata into what `Request` takes: lower-case names, and joined values.

    Args:
        pairs: Each name with one value. Bytes are read as Latin-1. A name keeps its first 64 values.
    """
    headers: dict[str, str] = {}
    repeated: dict[str, list[str]] = {}
    for raw_name, raw_value in pairs:
        name = (raw_name if isinstance(raw_name, str) else raw_name.decode("latin-1")).lower()
        value = raw_value.decode("latin-1") if isinstance(raw_value, (bytes, bytearray)) else str(raw_value)
        if name not in headers:
            headers[name] = value
        elif len(values := repeated.setdefault(name, [headers[name]])) < MOST_REPEATS:
            values.append(value)
    for name, values in repeated.items():
        headers[name] = ",".join(values)
    return headers


def read_timeouts(headers: wire.Headers) -> tuple[float, float]:
    """The seconds that the caller itself allows, and those that Envoy does."""
    if _ENVOY_TIMEOUT not in headers:
        return wire.read_timeout(headers), NEVER
    others = dict(headers)
    envoys = {wire.TIMEOUT: others.pop(_ENVOY_TIMEOUT)}
    return wire.read_timeout(others), wire.read_timeout(envoys)


def read_grace(headers: wire.Headers) -> float:
    """The seconds of grace that hops further up have already added to the caller's time."""
    if wire.GRACE not in headers:
        return 0.0
    parts = map(str.strip, headers[wire.GRACE].split(","))
    return max((int(part) for part in parts if _MILLISECONDS.fullmatch(part)), default=0) / 1000
