"""The interceptor of a blocking server."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Unpack

import grpc

from hedgerow._serving.request import Server, ServerOptions
from hedgerow_grpc._server.handlers import wrap_blocking
from hedgerow_grpc._server.served import Served, behavior_of, with_behavior


class ServerInterceptor(grpc.ServerInterceptor):
    """Gives handlers their caller's deadline, passes hints back, and makes a span for each request.

    `timeout` caps the time of a unary call. `shedding` refuses what the server cannot carry.
    `trust_headers=False` ignores the timeouts and attempt counts in a caller's metadata.
    """

    def __init__(self, **options: Unpack[ServerOptions]) -> None:
        self._server = Server("grpc", **options)
        # A refusal must not wait in the queue that it is there to protect. The thread starts on first use.
        self._refusals = ThreadPoolExecutor(1, "hedgerow-refusals")

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        if handler is None:
            return None
        served, behavior = Served(self._server, handler_call_details, handler), behavior_of(handler)
        if served.sheddable:
            served.hedgerow.admit(served.route, pooled=not hasattr(behavior, "experimental_thread_pool"))
        if not served.hedgerow.shed:
            return with_behavior(handler, wrap_blocking(served, behavior, handler.response_streaming))
        refuse: Any = wrap_blocking(served, behavior, False)
        refuse.experimental_thread_pool = self._refusals
        # As a stream, it does not hold the thread to wait for a request that it will not read.
        return grpc.stream_stream_rpc_method_handler(refuse)
