"""A hook on the server's shutdown, whether or not the application speaks ASGI's lifespan protocol."""

import logging
from collections.abc import Awaitable, Callable

from hedgerow import ConfigError
from hedgerow_http._asgi.messages import App, Message, Receive, Scope, Send


async def run_lifespan(
    app: App, scope: Scope, receive: Receive, send: Send, *, before_shutdown: Callable[[], Awaitable[None]]
) -> None:
    """`before_shutdown` runs before the application hears of the shutdown, and so before it closes pools."""
    app_listens = False

    async def next_event() -> Message:
        nonlocal app_listens
        app_listens = True
        if (event := await receive())["type"] == "lifespan.shutdown":
            await before_shutdown()
        return event

    try:
        await app(scope, next_event, send)
    except Exception as error:
        # Raising at once is how an application such as Django's declines the protocol.
        if app_listens or isinstance(error, ConfigError):
            raise
        logging.getLogger("hedgerow").info("the application declined lifespan with %s", type(error).__name__)
    if not app_listens:
        for _ in ("startup", "shutdown"):
            await send({"type": f"{(await next_event())['type']}.complete"})
