"""Reads a request's headers or metadata, in time that is linear in their size."""

from collections.abc import Iterable

# Further values of one name are ignored. The application still gets them all.
MOST_REPEATS = 64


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
