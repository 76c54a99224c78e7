"""The thread that talks to a store for every claim of this process.

It is a thread of its own, so a blocked event loop or a full pool costs no lease. Whatever is due goes to
the store together, so concurrent requests share a round trip or a flush to disk. It is no daemon, so a
process that exits waits for it to store the last answers.
"""

import asyncio
import contextlib
import math
import threading
import time

from hedgerow._base.shared import on_fork
from hedgerow._serving.idempotency import answers
from hedgerow._serving.idempotency.claim import Claim, Phase, StoreHealth
from hedgerow._serving.idempotency.store import Failure, Operation, Result, Store
from hedgerow._telemetry.log import logger

# Past either limit new keys are refused, and nothing that is already held is dropped.
MOST_CLAIMS = 10_000
MOST_UNSTORED_BYTES = 256 * 2**20

_BATCH_OPERATIONS = 128
_BATCH_BYTES = 2**20
_TICK = 0.05
_IDLE_SECONDS = 10.0
_WARN_EVERY = 10.0
# How long a process that is stopping waits for running handlers, and then for the store.
_STOP_HANDLERS_SECONDS = 60.0
_STOP_STORE_SECONDS = 10.0
_THREAD_NAME = "hedgerow-idempotency"

_ENDING: tuple[Phase, ...] = ("storing", "releasing")
_Batch = list[tuple[Claim, Phase, Operation]]


class StoreWorker:
    """Safe to share. Its thread and its connection exist only while there are keyed requests."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.reset()
        on_fork(self.reset)

    def reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._open: set[Claim] = set()
        self._due: dict[Claim, None] = {}  # in order
        self._owned: dict[bytes, Claim] = {}
        self._health = StoreHealth()
        self._unstored_bytes = 0
        self._running = False
        self._next_tick = self._next_warning = 0.0
        self._exit_at = math.inf

    def ask(self, claim: Claim) -> None:
        """The verdict comes in `claim.decided`."""
        with self._changed:
            now = time.monotonic()
            if owner := self._owned.get(claim.name):
                # Even an answer that the store has not taken yet can be replayed from here.
                claim.decide(claim.judge(owner.as_record(now)), now)
            elif len(self._open) >= MOST_CLAIMS or self._unstored_bytes >= MOST_UNSTORED_BYTES:
                self._warn("too many keys or answers are waiting for it", now)
                claim.decide(answers.NO_STORE, now)
            else:
                self._run_soon(claim)
                self._open.add(claim)

    def end(self, claim: Claim, answer: bytes | None) -> bool:
        """As `Claim.end`. True if that leaves something to write."""
        with self._changed:
            if claim not in self._open or claim.phase not in ("asking", "running"):
                return False
            claim.end(answer, time.monotonic())
            self._unstored_bytes += len(claim.answer or b"")
            self._update_tables(claim)
            if claim in self._open:
                self._run_soon(claim)
            return claim in self._open

    async def drain(self) -> None:
        """For a server that is stopping: wait for keyed handlers, and then for the store."""
        for phases, seconds in ((("running",), _STOP_HANDLERS_SECONDS), (_ENDING, _STOP_STORE_SECONDS)):
            give_up = time.monotonic() + seconds
            while time.monotonic() < give_up:
                with self._changed:
                    if not self._count(phases):
                        break
                await asyncio.sleep(_TICK)
        with self._changed:
            self._report_unstored()

    def _count(self, phases: tuple[Phase, ...]) -> int:
        return sum(claim.phase in phases for claim in self._open)

    def _report_unstored(self) -> None:
        if count := self._count(_ENDING):
            logger.error("stopping before the idempotency store has the outcome of %d requests", count)

    def _must_exit(self, now: float) -> bool:
        """Whether the process is waiting only for this thread, and has waited long enough."""
        if threading.main_thread().is_alive() or any(map(_keeps_process_alive, threading.enumerate())):
            return False
        self._exit_at = min(self._exit_at, now + _STOP_STORE_SECONDS)
        return now >= self._exit_at or not self._count(("asking", *_ENDING))

    def _run_soon(self, claim: Claim) -> None:
        if not self._running:
            threading.Thread(target=self._run, name=_THREAD_NAME, daemon=False).start()
            self._running, self._exit_at = True, math.inf
        self._due[claim] = None
        self._changed.notify()

    def _update_tables(self, claim: Claim) -> None:
        if claim.phase == "running":
            self._owned[claim.name] = claim
        elif claim.phase != "storing" and self._owned.get(claim.name) is claim:
            del self._owned[claim.name]
        if claim.phase == "over":
            self._open.remove(claim)
            self._due.pop(claim, None)
            self._unstored_bytes -= len(claim.answer or b"")
            claim.answer = None

    def _run(self) -> None:
        while self._serve_batch():
            pass

    def _serve_batch(self) -> bool:
        if not (batch := self._next_batch()):
            with contextlib.suppress(Exception):
                self._store.disconnect()
            with self._changed:
                self._running = bool(self._open) and not self._must_exit(time.monotonic())
                if not self._running:
                    self._report_unstored()
                return self._running
        results: list[Result]
        try:
            results = self._store.apply([operation for _, _, operation in batch])
        except Exception as error:  # every lease of the process depends on this thread
            results = [Failure(type(error).__name__, maybe_applied=True)] * len(batch)
        with self._changed:
            now = time.monotonic()
            self._health.note(not any(isinstance(result, Failure) for result in results), now)
            final_before = self._health.lapses_final_before(now)
            for (claim, phase, _), result in zip(batch, results, strict=True):
                if isinstance(result, Failure):
                    self._warn(result.cause, now)
                if claim.phase == phase:
                    claim.on_result(result, now, final_before)
                    self._update_tables(claim)
        return True

    def _next_batch(self) -> _Batch:
        """Empty when there has been nothing to do for a while, or the process is exiting."""
        idle_at = time.monotonic() + _IDLE_SECONDS
        with self._changed:
            while True:
                now = time.monotonic()
                if now >= self._next_tick:
                    if self._must_exit(now) or (now >= idle_at and not self._open):
                        return []
                    self._next_tick = now + _TICK
                    self._due.update((claim, None) for claim in self._open if claim.due <= now)
                if self._due:
                    return self._take_due()
                self._changed.wait(self._next_tick - now)

    def _take_due(self) -> _Batch:
        batch: _Batch = []
        size = 0
        while self._due and len(batch) < _BATCH_OPERATIONS and size < _BATCH_BYTES:
            claim = next(iter(self._due))
            del self._due[claim]
            batch.append((claim, claim.phase, claim.operation()))
            size += len(claim.answer or b"")
        return batch

    def _warn(self, cause: str, now: float) -> None:
        if now >= self._next_warning:
            self._next_warning = now + _WARN_EVERY
            logger.warning("the idempotency store is unavailable: %s", cause)


def _keeps_process_alive(thread: threading.Thread) -> bool:
    return thread.is_alive() and not thread.daemon and thread.name != _THREAD_NAME
