"""Hedgerow for `grpc.aio`."""

from hedgerow_grpc.aio._client.channel import intercept_channel
from hedgerow_grpc.aio._client.interceptor import client_interceptors
from hedgerow_grpc.aio._server.idempotency import IdempotencyInterceptor
from hedgerow_grpc.aio._server.interceptor import ServerInterceptor

__all__ = ["IdempotencyInterceptor", "ServerInterceptor", "client_interceptors", "intercept_channel"]
