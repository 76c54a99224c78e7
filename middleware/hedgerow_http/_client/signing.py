"""Signed requests. A server may refuse a signature that it has seen, so a repeat needs one of its own."""

import contextlib
from collections.abc import Mapping
from typing import Any


def is_signed(headers: Mapping[str, Any]) -> bool:
    if (value := headers.get("authorization")) is None or "signature" in headers:
        return "signature" in headers
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    return text.partition(" ")[0].lower() not in ("bearer", "basic")


def sign(auth: Any, request: Any) -> Any:
    """What a function, or the first step of one of httpx's flows, makes of the request."""
    if callable(auth):
        return auth(request)
    with contextlib.closing(auth.sync_auth_flow(request)) as flow:
        return next(flow)


async def sign_async(auth: Any, request: Any) -> Any:
    if callable(auth):
        return auth(request)
    async with contextlib.aclosing(auth.async_auth_flow(request)) as flow:
        return await anext(flow)
