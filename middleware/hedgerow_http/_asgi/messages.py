"""ASGI's types, and the answers that Hedgerow gives itself."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from hedgerow_http._serving import problem

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

_DEEPEST_PREFIX = 16


def encoded(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def decoded(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


def route_template(scope: Scope) -> str | None:
    """The route that Starlette or FastAPI matched. Its own path lacks the prefixes of mounts and routers."""
    route = scope.get("route")
    template, expression = getattr(route, "path", None), getattr(route, "path_regex", None)
    if not isinstance(template, str) or expression is None:
        return None
    segments = scope["path"].removeprefix(scope.get("app_root_path", "")).split("/")
    for depth in range(1, min(len(segments), _DEEPEST_PREFIX) + 1):
        if found := expression.match("/".join(["", *segments[depth:]])):
            prefix = segments[:depth]
            for name, value in scope.get("path_params", {}).items():
                if name not in found.groupdict():
                    if str(value) not in prefix:  # no value from a path may be left in it
                        return template
                    prefix[prefix.index(str(value))] = f"{{{name}}}"
            return "/".join(prefix) + template
    return template


async def send_problem(send: Send, status: int, detail: str, headers: Iterable[tuple[str, str]] = ()) -> None:
    own, body = problem(status, detail)
    await send_whole(send, status, [*own, *headers], body)


async def send_whole(send: Send, status: int | str, headers: Iterable[tuple[str, str]], body: bytes) -> None:
    await send({"type": "http.response.start", "status": status, "headers": encoded(headers)})
    await send({"type": "http.response.body", "body": body})
