"""The thread that talks to a store for every claim of this process.

It is a thread of its own, so a blocked event loop or a full pool costs no lease. Whatever is due goes to
the store together, so concurrent requests share a round trip or a flush to disk.
"""

import contextlib
import threading
import time
import weakref

from hedgerow._base.shared import on_fork
from hedgerow._serving.idempotency import answers
from hedgerow._serving.idempotency.claim import Claim, Phase, Sightings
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

_Batch = list[tuple[Claim, Phase, Operation]]


class Keeper:
    """Safe to share. Its thread and its connection exist only while there are keyed requests."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.reset()
        _keepers.add(self)

    def reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._open: set[Claim] = set()
        self._due: dict[Claim, None] = {}  # in order
        self._owned: dict[bytes, Claim] = {}
        self._sightings = Sightings()
        self._unstored_bytes = 0
        self._running = False
        self._next_tick = self._next_warning = 0.0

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
                if not self._running:
                    threading.Thread(target=self._run, name="hedgerow-idempotency", daemon=True).start()
                    self._running = True
                self._open.add(claim)
                self._hurry(claim)

    def end(self, claim: Claim, answer: bytes | None) -> bool:
        """As `Claim.end`. True if that leaves something to write."""
        with self._changed:
            if claim not in self._open or claim.phase not in ("asking", "running"):
                return False
            claim.end(answer, time.monotonic())
            self._unstored_bytes += len(claim.answer or b"")
            self._file(claim)
            if claim in self._open:
                self._hurry(claim)
            return claim in self._open

    def _hurry(self, claim: Claim) -> None:
        self._due[claim] = None
        self._changed.notify()

    def _file(self, claim: Claim) -> None:
        """Bring the tables into line with the claim's phase."""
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
                self._running = bool(self._open)
                return self._running
        results: list[Result]
        try:
            results = self._store.apply([operation for _, _, operation in batch])
        except Exception as error:  # every lease of the process depends on this thread
            results = [Failure(type(error).__name__, maybe_applied=True)] * len(batch)
        with self._changed:
            now = time.monotonic()
            self._sightings.note(not any(isinstance(result, Failure) for result in results), now)
            settled = self._sightings.settled(now)
            for (claim, phase, _), result in zip(batch, results, strict=True):
                if isinstance(result, Failure):
                    self._warn(result.cause, now)
                if claim.phase == phase:
                    claim.heard(result, now, settled)
                    self._file(claim)
        return True

    def _next_batch(self) -> _Batch:
        """Empty when there has been nothing to do for a while."""
        with self._changed:
            while True:
                now = time.monotonic()
                if now >= self._next_tick:
                    self._next_tick = now + _TICK
                    self._due.update((claim, None) for claim in self._open if claim.due <= now)
                if self._due:
                    return self._take_due()
                if self._open:
                    self._changed.wait(self._next_tick - now)
                elif not self._changed.wait(_IDLE_SECONDS):
                    return []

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


_keepers: weakref.WeakSet[Keeper] = weakref.WeakSet()


def _forget_parents_claims() -> None:
    for keeper in _keepers:
        keeper.reset()


on_fork(_forget_parents_claims)
