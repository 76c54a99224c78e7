"""ASGI's types, and the answers that Hedgerow gives itself."""

import http
import json
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]


def as_headers(raw: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]},{value}" if name in headers else value
    return headers


def encoded(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers]


async def send_problem(send: Send, status: int, detail: str, headers: Iterable[tuple[str, str]] = ()) -> None:
    """Answer with an RFC 9457 problem."""
    body = json.dumps({"title": http.HTTPStatus(status).phrase, "status": status, "detail": detail}).encode()
    own = [("content-type", "application/problem+json"), ("content-length", str(len(body)))]
    await send({"type": "http.response.start", "status": status, "headers": encoded([*own, *headers])})
    await send({"type": "http.response.body", "body": body})
