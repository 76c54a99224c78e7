"""Acts on the engine's decisions for asyncio calls."""

import abc
import asyncio
import functools
import inspect
from typing import Any

from opentelemetry import context

from hedgerow._base.outcome import Outcome
from hedgerow._calling.call import Call
from hedgerow._calling.engine import Attempt
from hedgerow._runtime.alarm import Alarm

# How long a winner waits for the cancelled losers to unwind. One that resists cleans up after itself.
_UNWIND_SECONDS = 0.1

# The event loop holds its tasks only weakly.
_unwinding: set[asyncio.Task[Outcome]] = set()


class AsyncCall(Call):
    @abc.abstractmethod
    async def send(self, attempt: Attempt) -> Outcome:
        """Wait for the attempt's first response, and put it in `attempt.value`. Cancelling stops it."""

    async def discard(self, attempt: Attempt) -> None:
        """Free an answer that the caller will not get."""


async def run(call: AsyncCall) -> Any:
    engine = call.engine
    call.begin()
    try:
        if engine.hedging:
            await _race(call)
        while engine.reason is None:
            attempt = call.start_attempt()
            if attempt is not None:
                if not call.end_attempt(attempt, await _send(call, attempt)):
                    await call.discard(attempt)
            elif engine.reason is None:
                await asyncio.sleep(call.pause())
    except BaseException:
        call.abandon()
        if engine.last is not None:
            await call.discard(engine.last)
        raise
    try:
        return call.result()
    except Exception as error:
        fallback = engine.route.policy.fallback
        if fallback is None or not call.falls_back():
            raise
        served = False
        try:
            value = fallback(error)
            if inspect.isawaitable(value):
                value = await value
            served = True
            return value
        finally:
            call.end_fallback(error, served=served)


async def _send(call: AsyncCall, attempt: Attempt) -> Outcome:
    token = None if attempt.context is None else context.attach(attempt.context)
    alarm = None if call.times_itself else Alarm(functools.partial(call.expiry, attempt))
    try:
        if alarm is None:
            return await call.send(attempt)
        with alarm:
            return await call.send(attempt)
    except Exception as error:
        return call.timed_out(attempt) if alarm is not None and alarm.rang else call.failed(attempt, error)
    finally:
        if token is not None:
            context.detach(token)


async def _compete(call: AsyncCall, attempt: Attempt) -> Outcome:
    outcome = await _send(call, attempt)
    if attempt.outcome is not None:  # it lost, yet went on
        await call.discard(attempt)
    return outcome


async def _race(call: AsyncCall) -> None:
    engine = call.engine
    tasks: dict[asyncio.Task[Outcome], Attempt] = {}
    try:
        while engine.reason is None:
            if ended := next((task for task in tasks if task.done()), None):
                attempt = tasks.pop(ended)
                if not call.end_attempt(attempt, ended.result()):
                    await call.discard(attempt)
            elif started := call.start_attempt():
                tasks[asyncio.create_task(_compete(call, started))] = started
            elif tasks:
                await asyncio.wait(tasks, timeout=call.pause(), return_when=asyncio.FIRST_COMPLETED)
            elif engine.reason is None:
                await asyncio.sleep(call.pause())
    finally:
        if engine.reason is None:
            call.abandon()
        if tasks:
            await _drop(call, tasks)


async def _drop(call: AsyncCall, tasks: dict[asyncio.Task[Outcome], Attempt]) -> None:
    running = [task for task in tasks if task.cancel()]
    for task in running:
        _unwinding.add(task)
        task.add_done_callback(_unwinding.discard)
    for task, attempt in tasks.items():
        if task not in running:
            await call.discard(attempt)
    if running:
        await asyncio.wait(running, timeout=_UNWIND_SECONDS)
