"""Hedgerow for ASGI applications and HTTP clients."""

from hedgerow_http._asgi.idempotency import IdempotencyMiddleware
from hedgerow_http._asgi.middleware import HedgerowMiddleware
from hedgerow_http._intercept import intercept_client

__all__ = ["HedgerowMiddleware", "IdempotencyMiddleware", "intercept_client"]
