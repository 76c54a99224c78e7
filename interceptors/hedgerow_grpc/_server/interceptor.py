"""The interceptor of a blocking server."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Unpack

import grpc

from hedgerow.adapter import Server, ServerOptions
from hedgerow.adapter._toolkit import check_keywords
from hedgerow_grpc._server.handlers import wrap_blocking
from hedgerow_grpc._server.methods import Handler, behavior_of, with_behavior
from hedgerow_grpc._server.served import Served


class ServerInterceptor(grpc.ServerInterceptor):
    """Gives handlers their caller's deadline, passes hints back, and makes a span for each request.

    Args:
        options: The keywords that every server takes, such as `timeout`.
    """

    def __init__(self, **options: Unpack[ServerOptions]) -> None:
        check_keywords("ServerInterceptor", options, ServerOptions)
        self._server = Server("grpc", **options)
        # A refusal must not wait in the queue that it is there to protect. The thread starts on first use.
        self._refusals = ThreadPoolExecutor(1, "hedgerow-refusals")

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Handler],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Handler:
        handler = continuation(handler_call_details)
        if handler is None:
            return None
        served, behavior = Served(self._server, handler_call_details, handler), behavior_of(handler)
        served.hedgerow.admit(pooled=not hasattr(behavior, "experimental_thread_pool"))
        if served.hedgerow.refusal is None:
            return with_behavior(handler, wrap_blocking(served, behavior, handler.response_streaming))
        refuse = wrap_blocking(served, behavior, False)
        vars(refuse)["experimental_thread_pool"] = self._refusals
        # As a stream, it does not hold the thread to wait for a request that it will not read.
        return grpc.stream_stream_rpc_method_handler(refuse)
