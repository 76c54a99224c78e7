"""Hedgerow for ASGI applications and HTTP clients."""

from hedgerow_http._idempotency import IdempotencyMiddleware
from hedgerow_http._intercept import intercept_client
from hedgerow_http._middleware import HedgerowMiddleware

__all__ = ["HedgerowMiddleware", "IdempotencyMiddleware", "intercept_client"]
