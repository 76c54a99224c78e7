"""Acts on the engine's decisions for calls that block a thread or return a future."""

import abc
import contextvars
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from opentelemetry import context

from hedgerow._base import clock
from hedgerow._base.clock import LONGEST, NEVER
from hedgerow._base.outcome import Outcome
from hedgerow._base.shared import shared
from hedgerow._calling.call import Call
from hedgerow._calling.engine import Attempt
from hedgerow._runtime import timers, workers

# Calls that may hedge on threads at once, losers included. Further calls run unhedged on the caller's.
THREADED_RACES = 64


class _RacePool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.places = threading.Semaphore(THREADED_RACES)


_pool = shared(_RacePool)


class BlockingCall(Call):
    # `start` runs the attempt on a thread of its own.
    needs_threads = True

    @abc.abstractmethod
    def send(self, attempt: Attempt) -> Outcome:
        """Block until the attempt's first response, and put it in `attempt.value`."""

    def start(self, attempt: Attempt, done: Callable[[Outcome], None]) -> None:
        """Begin the attempt without blocking. `done` is called once, from any thread."""
        run = contextvars.copy_context().run

        def work() -> None:
            try:
                outcome = run(_send, self, attempt)
            except BaseException as error:  # even SystemExit must not leave the caller waiting
                outcome = self.failed(attempt, RuntimeError(f"the attempt ended with {error!r}"))
            done(outcome)

        workers.submit(work)

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def interrupt(self, attempt: Attempt) -> None:
        """Stop a running attempt, if that can be done."""

    def discard(self, attempt: Attempt) -> None:
        """Free an answer that the caller will not get."""


def _send(call: BlockingCall, attempt: Attempt) -> Outcome:
    token = None if attempt.context is None else context.attach(attempt.context)
    try:
        return call.send(attempt)
    except Exception as error:
        return call.failed(attempt, error)
    finally:
        if token is not None:
            context.detach(token)


def run(call: BlockingCall) -> Any:
    """Make the call on this thread."""
    engine = call.engine
    if engine.hedging:
        if not call.needs_threads:
            return Flight(call).attend()
        if (places := _pool.places).acquire(blocking=False):
            return Flight(call, on_idle=places.release).attend()
        engine.hedging = False
    call.begin()
    try:
        while engine.reason is None:
            attempt = call.start_attempt()
            if attempt is not None:
                if not call.end_attempt(attempt, _send(call, attempt)):
                    call.discard(attempt)
            elif engine.reason is None:
                call.sleep(call.pause())
    except BaseException:
        call.abandon()
        raise
    return call.result() if engine.reason == "ok" else deliver(call)


def deliver(call: Call) -> Any:
    try:
        return call.result()
    except Exception as error:
        fallback = call.engine.route.policy.fallback
        if fallback is None or not call.falls_back():
            raise
        served = False
        try:
            value = fallback(error)
            served = True
            return value
        finally:
            call.end_fallback(error, served=served)


class Flight:
    """A call whose attempts run elsewhere. Safe to use from any thread; no attempt starts under its lock.

    Either its caller `attend`s it, or it is `launch`ed and moves on the threads that end its attempts.
    """

    def __init__(self, call: BlockingCall, on_idle: Callable[[], None] | None = None) -> None:
        self._call = call
        self._context = contextvars.copy_context()
        self._lock = threading.Lock()
        self._timer: timers.Timer | None = None
        self._news: queue.SimpleQueue[None] | None = None
        self._on_finish: Callable[[], None] | None = None
        self._on_idle = on_idle
        self._times_attempts = not call.times_itself
        self._unreturned = 0
        self._finished = False

    def attend(self) -> Any:
        news = self._news = queue.SimpleQueue()
        self._times_attempts = True  # it costs nothing here, and this may be the thread that reports timeouts
        call = self._call
        try:
            call.begin()
            while (seconds := self._step()) is not None:
                try:
                    news.get(timeout=seconds)
                except queue.Empty:
                    continue
        except BaseException:
            self.cancel()
            if call.engine.last is not None:
                call.discard(call.engine.last)
            call.abandon()
            raise
        return deliver(call)

    def launch(self, on_finish: Callable[[], None]) -> None:
        """`on_finish` is called once, in the caller's context, unless `cancel` returned True."""
        self._on_finish = on_finish
        try:
            self._call.begin()
            self._move()
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> bool:
        call = self._call
        with self._lock:
            if call.engine.reason is not None:
                cancelled = False
            else:
                call.engine.cancel(clock.now())
                cancelled, self._on_finish = True, None
        self._move()
        if cancelled:
            call.abandon()
        return cancelled

    def _move(self) -> None:
        self._context.copy().run(self._step)

    def _step(self) -> float | None:
        """Do all that is due. Give the seconds until more may be, or None once the call has finished."""
        call, engine = self._call, self._call.engine
        while True:
            with self._lock:
                if self._timer is not None:
                    self._timer.cancel()
                overdue = self._overdue()
                attempt = None if overdue else call.start_attempt()
                if attempt is not None:
                    self._unreturned += 1
                elif overdue is None:
                    if engine.reason is not None:
                        break
                    seconds = self._pause()
                    if self._news is None and seconds < LONGEST:
                        self._timer = timers.call_later(seconds, self._move)
                    return seconds
            if overdue is not None:
                call.interrupt(overdue)
            elif attempt is not None:
                self._start(attempt)
        self._finish()
        return None

    def _overdue(self) -> Attempt | None:
        call = self._call
        if self._times_attempts and call.engine.reason is None:
            for attempt in call.engine.running:
                if call.expiry(attempt) <= clock.now():
                    call.end_attempt(attempt, call.timed_out(attempt))
                    return attempt
        return None

    def _pause(self) -> float:
        call = self._call
        expiry = min(map(call.expiry, call.engine.running), default=NEVER) if self._times_attempts else NEVER
        return max(min(call.pause(), expiry - clock.now()), 0.0)

    def _start(self, attempt: Attempt) -> None:
        call, done = self._call, functools.partial(self._returned, attempt)
        token = None if attempt.context is None else context.attach(attempt.context)
        try:
            call.start(attempt, done)
        except Exception as error:
            done(call.failed(attempt, error))
        finally:
            if token is not None:
                context.detach(token)
        if attempt.outcome is not None and attempt is not call.engine.last:  # it lost while it was starting
            call.interrupt(attempt)

    def _returned(self, attempt: Attempt, outcome: Outcome) -> None:
        call = self._call
        with self._lock:
            self._unreturned -= 1
            late = attempt.outcome is not None
            kept = not late and call.end_attempt(attempt, outcome)
        if not kept:
            call.discard(attempt)
        if late:
            self._release()
        elif self._news is not None:
            self._news.put(None)
        else:
            self._move()

    def _finish(self) -> None:
        with self._lock:
            if self._finished:
                return
            self._finished = True
            losers = list(self._call.engine.running)
            on_finish, self._on_finish = self._on_finish, None
        for loser in losers:
            self._call.interrupt(loser)
        self._release()
        if on_finish is not None:
            on_finish()

    def _release(self) -> None:
        with self._lock:
            if self._on_idle is None or self._unreturned or not self._finished:
                return
            on_idle, self._on_idle = self._on_idle, None
        on_idle()
