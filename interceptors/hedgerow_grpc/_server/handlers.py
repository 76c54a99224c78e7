"""Wrappers for handlers that run on a thread: those of a blocking server, and `def` ones under asyncio."""

import contextvars
from collections.abc import Iterator
from typing import Any

from hedgerow_grpc._server.methods import Behavior
from hedgerow_grpc._server.served import Served

# Stands for the end of a stream, or for no response at all.
END: Any = object()


def _caller_left(context: Any) -> bool:
    return hasattr(context, "is_active") and not context.is_active()


def _guarded(served: Served, step: Behavior, *args: Any) -> Any:
    """Under asyncio a failure raises nothing, so this gives `END` after it."""
    try:
        return step(*args)
    except Exception as error:
        answer = served.answer_for(error)
        if answer is None:
            raise
        served.fail_with(answer)
        return END


def _call(served: Served, behavior: Behavior, request: Any, context: Any, *more: Any) -> Any:
    served.begin(context)
    if refusal := served.hedgerow.start():
        served.abort_with(refusal)
        return END
    if served.hedgerow.stops_when_caller_leaves and hasattr(context, "is_active"):
        context.add_callback(served.hedgerow.caller_left)
    return _guarded(served, behavior, request, served, *more)


def wrap_blocking(served: Served, behavior: Behavior, response_streaming: bool) -> Behavior:
    """Each runs in a context of its own: one set in a pool's thread would leak into its next request."""

    def unary(request: Any, context: Any) -> Any:
        try:
            response = contextvars.copy_context().run(_call, served, behavior, request, context)
            served.returned()
            return None if response is END else response
        finally:
            served.end(caller_left=_caller_left(context))

    def stream(request: Any, context: Any) -> Iterator[Any]:
        run = contextvars.copy_context().run
        responses = END
        try:
            responses = run(_call, served, behavior, request, context)
            if responses is not END:
                iterator = iter(responses)
                while (response := run(_guarded, served, next, iterator, END)) is not END:
                    yield response
            served.returned()
        finally:
            try:
                if hasattr(responses, "close"):
                    run(responses.close)
            finally:
                served.end(caller_left=_caller_left(context))

    def non_blocking(request: Any, context: Any, send_response_callback: Behavior) -> None:
        def send(response: Any) -> None:
            if response is None:
                served.returned()
            send_response_callback(response)

        try:
            contextvars.copy_context().run(_call, served, behavior, request, context, send)
        finally:
            if not context.add_callback(served.end):
                served.end()

    wrapper: Any = stream if response_streaming else unary
    if response_streaming and getattr(behavior, "experimental_non_blocking", False):
        wrapper = non_blocking
        wrapper.experimental_non_blocking = True
    if hasattr(behavior, "experimental_thread_pool"):
        wrapper.experimental_thread_pool = behavior.experimental_thread_pool
    return wrapper  # type: ignore[no-any-return]
