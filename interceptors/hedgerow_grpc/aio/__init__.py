"""Hedgerow for `grpc.aio`."""

from hedgerow_grpc.aio._channel import intercept_channel
from hedgerow_grpc.aio._client_interceptors import client_interceptors
from hedgerow_grpc.aio._idempotency import IdempotencyInterceptor
from hedgerow_grpc.aio._server import ServerInterceptor

__all__ = ["IdempotencyInterceptor", "ServerInterceptor", "client_interceptors", "intercept_channel"]
