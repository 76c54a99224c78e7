"""The interceptor of a blocking server."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow import Shedding
from hedgerow.adapter import Safety, Server
from hedgerow_grpc._server.handlers import wrap_blocking
from hedgerow_grpc._server.methods import Handler, behavior_of, with_behavior
from hedgerow_grpc._server.served import Served


class ServerInterceptor(grpc.ServerInterceptor):
    """Gives handlers their caller's deadline, passes hints back, and makes a span for each request.

    Args:
        timeout: A cap in seconds on a unary call's time, and its limit when the caller gave none.
        grace: How many seconds past `timeout` the calls of a write, and clean-up, may run.
        safety: Maps a pattern such as "pkg.Service/Get" to its handlers' level, in place of the .proto's.
        cancel_writes: Keep hard deadlines hard for writes too, and cancel any handler whose time is up.
        cancel_on_disconnect: End a read's deadline when its caller cancels, even if it stated no timeout.
        shedding: Refuse the requests that the server cannot carry.
        trust_headers: False ignores what callers' metadata says of time, attempts and safety.
        tracer_provider: Makes the spans. None uses the global one.
        meter_provider: Makes the metrics. None uses the global one.
    """

    def __init__(
        self,
        *,
        timeout: float | None = None,
        grace: float = 10.0,
        safety: Mapping[str, Safety] | None = None,
        cancel_writes: bool = False,
        cancel_on_disconnect: bool = False,
        shedding: Shedding | None = None,
        trust_headers: bool = True,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        self._server = Server(
            "grpc",
            timeout=timeout,
            grace=grace,
            safety=safety,
            cancel_writes=cancel_writes,
            cancel_on_disconnect=cancel_on_disconnect,
            shedding=shedding,
            trust_headers=trust_headers,
            tracer_provider=tracer_provider,
            meter_provider=meter_provider,
        )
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
