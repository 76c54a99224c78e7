"""Acts on the engine's decisions for calls that block a thread or return a future."""

import contextvars
import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

from opentelemetry import context

from hedgerow._base import clock
from hedgerow._base.clock import LONGEST, NEVER
from hedgerow._base.errors import ConfigError
from hedgerow._calling.attempt import LiveAttempt
from hedgerow._calling.call import Call
from hedgerow._calling.fallback import FallingBack
from hedgerow._calling.sender import BlockingSender, CallbackSender, Failure, Reply
from hedgerow._policy.patterns import ASYNC_FALLBACK
from hedgerow._runtime import timers, workers


def run(call: Call[BlockingSender]) -> Any:
    """Make the call, and give its answer or raise its error. Only attempts that may be hedged use threads."""
    engine, sender = call.engine, call.sender
    if call.route.hedge is not None and engine.unhedged is None:
        if not isinstance(sender, CallbackSender):
            # Also while the delay is still being learned, so that the thread never changes under a program.
            if (places := call.route.target.race_places).acquire(blocking=False):
                return BackgroundCall(call, on_idle=places.release).attend()
            engine.unhedged = "threads"
        elif call.route.hedge_delay() is not None:
            return BackgroundCall(call).attend()
        else:
            engine.unhedged = "learning"
    call.begin()
    try:
        while engine.reason is None:
            if (attempt := call.start_attempt()) is not None:
                for value in call.end_attempt(attempt, _send(call, attempt)):
                    sender.discard(value)
            elif engine.reason is None:
                _sleep(call, call.pause())
    except BaseException:
        for value in call.abandon():
            sender.discard(value)
        raise
    return call.result() if engine.reason == "ok" else _deliver(call)


def _send(call: Call[BlockingSender], attempt: LiveAttempt) -> Reply | Failure:
    token = attempt.attach()
    try:
        return call.sender.send(attempt)
    except Exception as error:
        return call.failed(attempt, error)
    finally:
        if token is not None:
            context.detach(token)


def _sleep(call: Call[BlockingSender], seconds: float) -> None:
    client = call.client
    client.sleepers.add(sleeper := weakref.ref(call.waiter))
    try:
        if client.closed_error is None or call.engine.running:
            call.waiter.sleep(seconds)
    finally:
        client.sleepers.discard(sleeper)
    if client.closed_error is not None and call.engine.reason is None and not call.engine.running:
        raise client.closed_error()


def _deliver(call: Call[BlockingSender]) -> Any:
    for value in call.needless_replies():
        call.sender.discard(value)
    try:
        return call.result()
    except Exception as error:
        if not call.falls_back():
            raise
        with FallingBack(call, error) as fallback:
            if inspect.iscoroutine(value := fallback(error)):  # a lambda hid that it is async
                value.close()
                raise ConfigError(ASYNC_FALLBACK) from error
            return value


def send_in_thread(send: Callable[[], Reply | None], done: Callable[[Reply | Exception], None]) -> None:
    """Give `done` its reply or error. If `send` gives None, it has arranged for `done` to be called."""

    def work() -> None:
        result: Reply | Exception | None
        try:
            result = send()
        except Exception as error:
            result = error
        except BaseException as error:  # even SystemExit must not leave the caller waiting
            result = RuntimeError(f"the attempt ended with {error!r}")
        if result is not None:
            done(result)

    workers.in_thread(work)


class BackgroundCall:
    """A call that runs while its caller does something else. Safe to use from any thread.

    It moves on the threads that end its attempts, and on one timer thread. No attempt starts under its lock.

    Args:
        call: The call to make.
        on_idle: Called once the call has finished, and every attempt has returned.
    """

    def __init__(self, call: Call[BlockingSender], on_idle: Callable[[], None] | None = None) -> None:
        self._call = call
        self._context = contextvars.copy_context()
        self._lock = threading.Lock()
        self._timer: timers.Timer | None = None
        self._attended = self._finished = False
        self._on_finish: Callable[[], None] | None = None
        self._on_idle = on_idle
        self._unreturned = 0

    def attend(self) -> Any:
        """Make the call with this thread keeping its time, and give its `result`."""
        call, self._attended = self._call, True
        try:
            call.begin()
            while (seconds := self._step()) is not None:
                _sleep(call, seconds)
        except BaseException:
            if not self.cancel():
                self._abandon()
            raise
        return self.result()

    def launch(self, on_finish: Callable[[], None]) -> None:
        """Start the call. `on_finish` is called once, in the caller's context, unless `cancel` gave True."""
        self._on_finish = on_finish
        self._call.waiter.listener = functools.partial(timers.call_later, 0, self._move)
        try:
            self._call.begin()
            self._move()
        except BaseException:
            self.cancel()
            raise

    @property
    def falls_back(self) -> bool:
        """Whether `result` will run the user's fallback, which may block."""
        return self._call.falls_back()

    def result(self) -> Any:
        """Once it has finished: its answer, or its error. Ask once."""
        return _deliver(self._call)

    def cancel(self) -> bool:
        """False if it had already finished."""
        engine = self._call.engine
        with self._lock:
            if cancelled := engine.reason is None:
                engine.cancel(clock.now())
                self._on_finish = None
        self._move()
        if cancelled:
            self._abandon()
        return cancelled

    def _abandon(self) -> None:
        for value in self._call.abandon():
            self._call.sender.discard(value)

    def _move(self) -> None:
        self._context.copy().run(self._step)

    def _step(self) -> float | None:
        """Do all that is due. Give the seconds until more may be, or None once the call has finished."""
        call, engine = self._call, self._call.engine
        while True:
            needless: list[Any] = []
            with self._lock:
                if self._timer is not None:
                    self._timer.cancel()
                if engine.reason is not None:
                    break
                due = {attempt: attempt.due() for attempt in self._running()}
                overdue = next((attempt for attempt in due if due[attempt] <= clock.now()), None)
                attempt = None if overdue else call.start_attempt()
                if overdue is not None:
                    overdue.abandoned = True
                    needless = call.end_attempt(overdue, call.timed_out(overdue))
                elif attempt is not None:
                    self._unreturned += 1
                elif engine.reason is None:
                    seconds = max(min(call.pause(), min(due.values(), default=NEVER) - clock.now()), 0.0)
                    if not self._attended and seconds < LONGEST:
                        self._timer = timers.call_later(seconds, self._move)
                    return seconds
            for value in needless:
                call.sender.discard(value)
            if overdue is not None:
                overdue.cancel()
            elif attempt is not None:
                self._start(attempt)
        self._finish()
        return None

    def _running(self) -> list[LiveAttempt]:
        attempts = self._call.attempts
        return [attempts[state.number] for state in self._call.engine.running if state.number in attempts]

    def _start(self, attempt: LiveAttempt) -> None:
        sender, done = self._call.sender, functools.partial(self._returned, attempt)
        token = attempt.attach()
        try:
            if isinstance(sender, CallbackSender):
                sender.start(attempt, done)
            else:
                send_in_thread(functools.partial(sender.send, attempt), done)
        except Exception as error:
            self._returned(attempt, error)
        finally:
            if token is not None:
                context.detach(token)

    def _returned(self, attempt: LiveAttempt, returned: Reply | Exception) -> None:
        call = self._call
        result = returned if isinstance(returned, Reply) else call.failed(attempt, returned)
        with self._lock:
            self._unreturned -= 1
            if late := attempt.state.outcome is not None:
                needless = [result.value] if isinstance(result, Reply) else []
            else:
                needless = call.end_attempt(attempt, result)
        for value in needless:
            call.sender.discard(value)
        if late:
            self._release()
        elif self._attended:
            call.waiter.wake()
        else:
            self._move()

    def _finish(self) -> None:
        with self._lock:
            if self._finished:
                return
            self._finished, self._call.waiter.listener = True, None
            losers = self._running()
            on_finish, self._on_finish = self._on_finish, None
        for loser in losers:
            loser.cancel()
        self._release()
        if on_finish is not None:
            on_finish()

    def _release(self) -> None:
        with self._lock:
            if self._on_idle is None or self._unreturned or not self._finished:
                return
            on_idle, self._on_idle = self._on_idle, None
        on_idle()
