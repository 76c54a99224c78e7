"""Acts on the engine's decisions for asyncio calls."""

import asyncio
import inspect
import weakref
from typing import Any

from opentelemetry import context

from hedgerow._calling.attempt import LiveAttempt
from hedgerow._calling.call import Call
from hedgerow._calling.fallback import FallingBack
from hedgerow._calling.sender import AsyncSender, Failure, Reply
from hedgerow._runtime.alarm import Alarm
from hedgerow._runtime.timers import from_finalizer

_Task = asyncio.Task[Reply | Failure]

# How long a winner waits for the cancelled losers to unwind. One that resists cleans up after itself.
_UNWIND_SECONDS = 0.1

# The event loop holds its tasks only weakly.
_unwinding: set[_Task] = set()


async def run_async(call: Call[AsyncSender]) -> Any:
    """Make the call in this task, and give its answer or raise its error. Cancelling this cancels it."""
    engine = call.engine
    call.begin()
    try:
        if call.route.hedge is not None and engine.unhedged is None:
            if call.route.hedge_delay() is None:
                engine.unhedged = "learning"
            else:
                await _race(call)
        while engine.reason is None:
            if (attempt := call.start_attempt()) is not None:
                for value in call.end_attempt(attempt, await _send(call, attempt)):
                    await call.sender.discard(value)
            elif engine.reason is None:
                await _sleep(call)
        for value in call.needless_replies() if engine.reason != "ok" else ():
            await call.sender.discard(value)
    except GeneratorExit:  # its loop was closed under it, and the collector has found it
        from_finalizer(call.abandon)
        raise
    except BaseException:
        for value in call.abandon():
            await call.sender.discard(value)
        raise
    try:
        return call.result()
    except Exception as error:
        if not call.falls_back():
            raise
        with FallingBack(call, error) as fallback:
            value = fallback(error)
            return await value if inspect.isawaitable(value) else value


async def _sleep(call: Call[AsyncSender]) -> None:
    client = call.client
    client.sleepers.add(sleeper := weakref.ref(call.waiter))
    try:
        if client.closed_error is None:
            await call.waiter.sleep_async(call.pause())
    finally:
        client.sleepers.discard(sleeper)
    if client.closed_error is not None:
        raise client.closed_error()


async def _send(call: Call[AsyncSender], attempt: LiveAttempt) -> Reply | Failure:
    token = attempt.attach()
    alarm = Alarm(attempt.due)
    try:
        with alarm:
            return await call.sender.send(attempt)
    except Exception as error:
        return call.timed_out(attempt) if alarm.rang else call.failed(attempt, error)
    finally:
        if token is not None:
            context.detach(token)


async def _compete(call: Call[AsyncSender], attempt: LiveAttempt) -> Reply | Failure:
    result = await _send(call, attempt)
    if attempt.abandoned and isinstance(result, Reply):  # a loser that finished in spite of its cancellation
        await call.sender.discard(result.value)
    return result


async def _race(call: Call[AsyncSender]) -> None:
    engine = call.engine
    tasks: dict[_Task, LiveAttempt] = {}
    try:
        while engine.reason is None:
            if ended := next((task for task in tasks if task.done()), None):
                for value in call.end_attempt(tasks.pop(ended), ended.result()):
                    await call.sender.discard(value)
            elif started := call.start_attempt():
                tasks[asyncio.create_task(_compete(call, started))] = started
            elif tasks:
                await asyncio.wait(tasks, timeout=call.pause(), return_when=asyncio.FIRST_COMPLETED)
            elif engine.reason is None:
                await _sleep(call)
    finally:
        if tasks:
            await _drop(call, tasks)


async def _drop(call: Call[AsyncSender], tasks: dict[_Task, LiveAttempt]) -> None:
    running = [task for task in tasks if task.cancel()]
    for task in running:
        tasks[task].abandoned = True
        _unwinding.add(task)
        task.add_done_callback(_unwinding.discard)
    for task in tasks:
        if task not in running and not task.cancelled() and isinstance(result := task.result(), Reply):
            await call.sender.discard(result.value)
    if running:
        await asyncio.wait(running, timeout=_UNWIND_SECONDS)
