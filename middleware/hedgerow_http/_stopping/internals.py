"""The private parts of asyncio, anyio and Starlette that cancelling a handler safely depends on.

None of them has a public way to ask what a task is waiting for. Where a part has moved, nothing is cancelled.
"""

import asyncio
import sys
from collections.abc import Iterator
from types import FrameType


def suspended_frames(task: asyncio.Task[object]) -> Iterator[FrameType]:
    """From the task's own coroutine down to the one that is waiting."""
    step: object = task.get_coro()
    while (frame := getattr(step, "cr_frame", None)) is not None:
        yield frame
        step = getattr(step, "cr_await", None)


def handlers_task(task: asyncio.Task[object]) -> asyncio.Task[object]:
    """The task in which the route runs, which is a new one inside each `@app.middleware("http")`.

    Cancelling an outer one goes through an anyio task group. That cancels the route again at every `await`,
    so its clean-up never runs: a query is left running on a connection that the pool has discarded.
    """
    for frame in suspended_frames(task):
        if frame.f_code.co_name == "call_next" and frame.f_globals["__name__"] == "starlette.middleware.base":
            for child in getattr(frame.f_locals.get("task_group"), "_tasks", ()):
                if not child.done():
                    return handlers_task(child)
    return task


def lost_its_route(error: BaseException) -> bool:
    """Whether this is how `@app.middleware("http")` reports that the task inside it was cancelled."""
    return type(error) is RuntimeError and error.args == ("No response returned.",)


def cancelling_would_harm(task: asyncio.Task[object]) -> bool:
    """Whether the task, itself or through others, waits for a thread or for work that may be shared."""
    waiters: list[object] = [task]
    seen: set[int] = set()  # a task in a group may hold that group too
    while waiters:
        if id(waiter := waiters.pop()) not in seen:
            seen.add(id(waiter))
            if _stands_for_thread(waiter) or _awaits_shared_work(waiter):
                return True
            waiters += _awaited_by(waiter)
    return False


def _awaits_shared_work(waiter: object) -> bool:
    """A cancellation passes to whatever is awaited. A cached task would then fail every later request."""
    awaited = getattr(waiter, "_fut_waiter", None)
    owners = (getattr(callback, "__self__", None) for callback in _callbacks(awaited))
    return isinstance(awaited, asyncio.Task) or sum(isinstance(owner, asyncio.Task) for owner in owners) > 1


def _callbacks(future: object) -> list[object]:
    return [callback for callback, _ in getattr(future, "_callbacks", None) or ()]


def _stands_for_thread(waiter: object) -> bool:
    """Cancelling the wait would close what the thread is using, such as a session."""
    # anyio shields the wait, but up to 4.16 its shield does not hold against asyncio's own cancellation.
    state = getattr(sys.modules.get("anyio._backends._asyncio"), "_task_states", {}).get(waiter)
    if getattr(getattr(state, "cancel_scope", None), "shield", False):
        return True
    # Django runs a `def` view through asgiref, which shields its wait too.
    frames = suspended_frames(waiter) if isinstance(waiter, asyncio.Task) else ()
    if any(frame.f_globals.get("__name__") == "asgiref.sync" for frame in frames):
        return True
    # `to_thread` and `run_in_executor` give a future that is chained to the executor's.
    return any(getattr(each, "__qualname__", "").startswith("_chain_future.") for each in _callbacks(waiter))


def _awaited_by(waiter: object) -> Iterator[object]:
    yield from getattr(waiter, "_children", ())  # those of `gather`
    if not isinstance(waiter, asyncio.Task):
        return
    if (future := getattr(waiter, "_fut_waiter", None)) is not None:
        yield future
    for frame in suspended_frames(waiter):
        in_asyncio = frame.f_globals.get("__name__") == "asyncio.tasks"  # in `wait` or `wait_for`
        for value in list(frame.f_locals.values()):
            if type(value).__name__ == "TaskGroup":  # asyncio's or anyio's
                yield from getattr(value, "_tasks", ())
            elif in_asyncio:
                yield from filter(asyncio.isfuture, value if type(value) is set else [value])
