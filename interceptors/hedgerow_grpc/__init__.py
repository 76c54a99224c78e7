"""Hedgerow for grpcio's blocking API. `hedgerow_grpc.aio` has the same for `grpc.aio`."""

from hedgerow.adapter._toolkit import needs_extra

with needs_extra("grpc"):
    from hedgerow_grpc import aio
    from hedgerow_grpc._client.channel import intercept_channel
    from hedgerow_grpc._client.interceptor import ClientInterceptor
    from hedgerow_grpc._server.idempotency import IdempotencyInterceptor
    from hedgerow_grpc._server.interceptor import ServerInterceptor

__all__ = ["ClientInterceptor", "IdempotencyInterceptor", "ServerInterceptor", "aio", "intercept_channel"]
