"""Wrappers for handlers that run on a thread: those of a blocking server, and `def` ones under asyncio."""

import contextvars
from collections.abc import Iterator
from typing import Any

from hedgerow_grpc._server.methods import Behavior
from hedgerow_grpc._server.served import Served

# Stands for the end of a stream, or for no response at all.
END: Any = object()


def _step(served: Served, step: Behavior, *args: Any) -> Any:
    """Run a part of the handler. Under asyncio an abort raises nothing, so this gives `END` after one."""
    with served:
        if served.answer is None:
            return step(*args)
    served.abort_from_thread()
    return END


def wrap_blocking(served: Served, behavior: Behavior, response_streaming: bool) -> Behavior:
    """Each runs in a context of its own: one set in a pool's thread would leak into its next request."""

    def unary(request: Any, context: Any) -> Any:
        served.attach(context)
        try:
            response = contextvars.copy_context().run(_step, served, behavior, request, served)
            served.returned()
            return None if response is END else response
        finally:
            served.end()

    def stream(request: Any, context: Any) -> Iterator[Any]:
        served.attach(context)
        run, responses = contextvars.copy_context().run, END
        try:
            responses = run(_step, served, behavior, request, served)
            if responses is not END:
                iterator = iter(responses)
                while (response := run(_step, served, next, iterator, END)) is not END:
                    yield response
            served.returned()
        finally:
            try:
                if hasattr(responses, "close") and served.answer is None:
                    run(_step, served, responses.close)
            finally:
                served.end()

    def non_blocking(request: Any, context: Any, send_response_callback: Behavior) -> None:
        def send(response: Any) -> None:
            if response is None:
                served.returned()
            send_response_callback(response)

        def end() -> None:
            served.end(rpc_is_over=True)

        served.attach(context)
        try:
            contextvars.copy_context().run(_step, served, behavior, request, served, send)
        finally:
            if not context.add_callback(end):
                end()

    wrapper: Any = stream if response_streaming else unary
    if response_streaming and getattr(behavior, "experimental_non_blocking", False):
        wrapper = non_blocking
        wrapper.experimental_non_blocking = True
    if hasattr(behavior, "experimental_thread_pool"):
        wrapper.experimental_thread_pool = behavior.experimental_thread_pool
    return wrapper  # type: ignore[no-any-return]
