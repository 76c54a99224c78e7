"""Hedgerow for HTTP servers and clients."""

from hedgerow_http._aiohttp_server.middleware import aiohttp_middleware
from hedgerow_http._asgi.idempotency import IdempotencyMiddleware
from hedgerow_http._asgi.middleware import HedgerowMiddleware
from hedgerow_http._intercept import intercept_client
from hedgerow_http._wsgi.middleware import WSGIMiddleware

__all__ = [
    "HedgerowMiddleware",
    "IdempotencyMiddleware",
    "WSGIMiddleware",
    "aiohttp_middleware",
    "intercept_client",
]
