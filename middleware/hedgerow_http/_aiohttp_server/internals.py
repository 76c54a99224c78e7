"""The one private part of aiohttp that its server's middleware needs."""

from collections.abc import Callable

from aiohttp import web

from hedgerow import ConfigError


def check_supported() -> None:
    if not hasattr(web.Request, "_prepare_hook"):
        raise ConfigError("aiohttp_middleware does not support this version of aiohttp")


def before_response(request: web.Request, callback: Callable[[web.StreamResponse], None]) -> None:
    """Call back just before a response's headers go, as they do when a handler starts a stream.

    The public `on_response_prepare` signal is frozen before a middleware first sees its application.
    """
    signals = request._prepare_hook

    async def hook(response: web.StreamResponse) -> None:
        callback(response)
        await signals(response)

    vars(request)["_prepare_hook"] = hook


def calls_back(request: web.Request) -> bool:
    return "_prepare_hook" in vars(request)


def stop_calling_back(request: web.Request) -> None:
    vars(request).pop("_prepare_hook", None)
