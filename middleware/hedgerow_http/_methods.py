"""What an HTTP method says about a request."""

import os
import re
from urllib.parse import unquote

from hedgerow.adapter import Safety

DECLARED_SAFETY: dict[str, Safety] = {
    **dict.fromkeys(("GET", "HEAD", "OPTIONS", "TRACE", "QUERY"), "read"),
    **dict.fromkeys(("PUT", "DELETE"), "idempotent"),
}

_KNOWN = frozenset(
    map(str.strip, os.environ.get("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS", "").split(","))
) - {""} or frozenset({*DECLARED_SAFETY, "POST", "PATCH", "CONNECT"})

_UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# At least 20 characters, with a letter and a digit among them.
_TOKEN = re.compile(f"(?=.{{20}})(?=.*[a-z])(?=.*[0-9])(?!{_UUID}$)", re.IGNORECASE | re.DOTALL)
_LONG_SEGMENT = re.compile("[^/]{20,}")


def span_name(method: str, route: str | None = None) -> str:
    name = method if method in _KNOWN else "HTTP"
    return name if route is None else f"{name} {route}"


def method_attributes(method: str) -> dict[str, object]:
    if method in _KNOWN:
        return {"http.request.method": method}
    return {"http.request.method": "_OTHER", "http.request.method_original": method}


def redacted_path(path: str) -> str:
    """A path without the segments that look like tokens, as a webhook's or a reset link's do."""
    return _LONG_SEGMENT.sub(lambda part: "REDACTED" if _TOKEN.match(unquote(part[0])) else part[0], path)


def redacted(query: str) -> str:
    """A query with its names and none of its values. A lone word may itself be a token, with padding."""
    parts = (part.partition("=") for part in query.split("&"))
    return "&".join(f"{name}=REDACTED" if value.strip("=") else "REDACTED" for name, _, value in parts)
