"""What an HTTP method says about a request."""

import os
import re
import urllib.parse

from hedgerow.adapter import Safety

DECLARED_SAFETY: dict[str, Safety] = {
    **dict.fromkeys(("GET", "HEAD", "OPTIONS", "TRACE", "QUERY"), "read"),
    **dict.fromkeys(("PUT", "DELETE"), "idempotent"),
}

_KNOWN = frozenset(
    map(str.strip, os.environ.get("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS", "").split(","))
) - {""} or frozenset({*DECLARED_SAFETY, "POST", "PATCH", "CONNECT"})

_TOKEN = re.compile(r"(?=.*[a-zA-Z])(?=.*[0-9]).{20}", re.DOTALL)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def span_name(method: str, route: str | None = None) -> str:
    name = method if method in _KNOWN else "HTTP"
    return name if route is None else f"{name} {route}"


def method_attributes(method: str) -> dict[str, object]:
    if method in _KNOWN:
        return {"http.request.method": method}
    return {"http.request.method": "_OTHER", "http.request.method_original": method}


def redacted_path(path: str) -> str:
    """A path without the segments that look like tokens, as a webhook's or a reset link's do."""
    return "/".join("REDACTED" if len(part) >= 20 and _is_token(part) else part for part in path.split("/"))


def _is_token(segment: str) -> bool:
    return bool(_TOKEN.match(urllib.parse.unquote(segment))) and not _UUID.fullmatch(segment)


def redacted(query: str) -> str:
    """A query with its names and none of its values. A lone word may itself be a token, with padding."""
    parts = (part.partition("=") for part in query.split("&"))
    return "&".join(f"{name}=REDACTED" if value.strip("=") else "REDACTED" for name, _, value in parts)
