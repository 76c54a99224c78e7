"""The trace context and baggage that an attempt sends. Callers choose their values, so all is checked."""

import functools
import ipaddress
import re

from opentelemetry import baggage, context, propagate
from opentelemetry.context import Context

# Hedgerow adds at most 4 KiB of headers, of which the deadline, count and key get 512 bytes.
_ROOM = 4096 - 512
# Servers limit the number of headers too, so each one is charged this much more than its length.
_HEADER_COST = 64
# The headers that are lists, whose entries can be left out one by one, and the longest that each may be.
_LISTS = {"tracestate": 512, "baggage": _ROOM}
# What both HTTP and gRPC's text metadata can carry.
_is_name = functools.lru_cache(16)(re.compile(r"[a-z0-9_.-]+(?<!-bin)").fullmatch)

_HOST_AND_PORT = re.compile(r"(\[.+]|[^:]+)(:[0-9]+)?")
# A lone number is an IP address in another notation.
_INSIDE_NAME = re.compile(r"(?!0x|[0-9]+$)[^.]+|.+\.(localhost|local|internal|svc)\.?")


def is_inside(address: str) -> bool:
    """Whether an origin, or a gRPC target such as "host:443", is on the application's own network."""
    if address.startswith(("unix:", "unix-abstract:")):
        return True
    if not (parts := _HOST_AND_PORT.fullmatch(address.rpartition("/")[2].lower())):
        return False
    host = parts[1].strip("[]")
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return bool(_INSIDE_NAME.fullmatch(host))


def inject_trace(headers: dict[str, str], traced: Context | None, with_baggage: bool) -> bool:
    """`traced` holds the attempt's span. Without an SDK there is none. Say whether baggage was held back."""
    if not (current := traced or context.get_current()):
        return False
    carried = baggage.get_all(current)
    offered: dict[str, str] = {}
    try:
        # The trace goes first, so that baggage cannot crowd it out.
        propagate.inject(offered, baggage.clear(current) if carried else current)
        if carried and with_baggage:
            propagate.inject(offered, current)
    except ValueError:  # such as text that cannot be encoded
        pass
    room = _ROOM
    for name, value in offered.items():
        name, value = name.lower(), value.strip()  # gRPC refuses capitals, as X-Ray's name has
        longest = room - _HEADER_COST - len(name)
        if name in _LISTS:
            value = _fitted(value, min(longest, _LISTS[name]))
        if 0 < len(value) <= longest and _is_name(name) and value.isascii() and value.isprintable():
            headers[name] = value
            room = longest - len(value)
    return bool(carried) and not with_baggage


def _fitted(entries: str, longest: int) -> str:
    kept = ""
    for entry in entries.split(","):
        if len(longer := f"{kept},{entry}" if kept else entry) <= longest:
            kept = longer
    return kept
