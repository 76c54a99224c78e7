"""The private parts of asyncio, anyio and Starlette that cancelling a handler safely depends on.

None of them has a public way to ask what a task is waiting for. Where a part has moved, these functions find
nothing, and the request's own task is cancelled.
"""

import asyncio
import sys


def handlers_task(task: asyncio.Task[object]) -> asyncio.Task[object]:
    """The task in which the route runs, which is a new one inside each `@app.middleware("http")`.

    Cancelling an outer one goes through an anyio task group. That cancels the route again at every `await`,
    so its clean-up never runs: a query is left running on a connection that the pool has written off.
    """
    step: object = task.get_coro()
    while (frame := getattr(step, "cr_frame", None)) is not None:
        if frame.f_code.co_name == "call_next" and frame.f_globals["__name__"] == "starlette.middleware.base":
            for child in getattr(frame.f_locals.get("task_group"), "_tasks", ()):
                if not child.done():
                    return handlers_task(child)
        step = getattr(step, "cr_await", None)
    return task


def lost_its_route(error: BaseException) -> bool:
    """Whether this is how `@app.middleware("http")` reports that the task inside it was cancelled."""
    return type(error) is RuntimeError and error.args == ("No response returned.",)


def waits_for_thread(waiter: object) -> bool:
    """For a task or future. Cancelling it would close what the thread is using, such as a session.

    anyio shields the wait, but up to 4.16 its shield does not hold against asyncio's own cancellation.
    """
    state = getattr(sys.modules.get("anyio._backends._asyncio"), "_task_states", {}).get(waiter)
    if getattr(getattr(state, "cancel_scope", None), "shield", False):
        return True
    # `to_thread` and `run_in_executor` give a future that is chained to the executor's.
    for callback, _ in getattr(waiter, "_callbacks", None) or ():
        if getattr(callback, "__qualname__", "").startswith("_chain_future."):
            return True
    awaited = (getattr(waiter, "_fut_waiter", None), *getattr(waiter, "_children", ()))  # those of `gather`
    return any(waits_for_thread(each) for each in awaited if each is not None)
