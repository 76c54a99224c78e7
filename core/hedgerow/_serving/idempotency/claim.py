"""One request's claim on its key, as a state machine with no I/O or clock of its own.

    asking -> running -> storing -> over
       |         `-----> releasing -> over
       `-> over, or releasing if a write of ours may have reached the store

Nobody ever takes a record over. A lapsed lease changes only what repeats are told, so a slow owner can
still store its answer, and no fault of timing can cause a second run.
"""

import math
import os
from collections import deque
from concurrent.futures import Future
from typing import Literal, TypeVar

from hedgerow._serving.idempotency import answers, store
from hedgerow._serving.idempotency.answers import Answer, Problem
from hedgerow._serving.idempotency.identity import same_request
from hedgerow._serving.idempotency.store import Failure, Hold, Operation, Record, Release, Result
from hedgerow._telemetry.log import logger

Phase = Literal["asking", "running", "storing", "releasing", "over"]
# None means that the key is ours, and the handler runs.
Verdict = Answer | Problem | None
Value = TypeVar("Value")

_STORE_TIMEOUT = 5.0
_RETRY_PAUSE = 0.2
# After an outage every lease has lapsed. A living owner renews its own within this time.
_RECHECK_AFTER = 1.0
_SHORTEST_HINT = 0.5
_LONGEST_HINT = 10.0


def _uncancellable() -> "Future[Value]":
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()
    return future


class StoreHealth:
    """When the store last worked for this process. Not safe to share."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=8)

    def note(self, worked: bool, now: float) -> None:
        if not worked:
            self._times.clear()
        elif not self._times or now - self._times[-1] >= _RECHECK_AFTER / 4:
            self._times.append(now)

    def lapses_final_before(self, now: float) -> float:
        """The store has worked since this instant, so a living owner has renewed any older lease."""
        return max((seen for seen in self._times if seen <= now - _RECHECK_AFTER), default=-math.inf)


class Claim:
    """Not safe to share: the store worker's lock guards it. `due` is the time of its next operation."""

    def __init__(
        self, name: bytes, fingerprint: bytes, lease: float, ttl: float, time_left: float, now: float
    ) -> None:
        self.name = name
        self.phase: Phase = "asking"
        self.due = now
        self.answer: bytes | None = None
        self.decided: Future[Verdict] = _uncancellable()
        self.first_write: Future[None] = _uncancellable()  # done once the ending has been tried
        self._hold = Hold(name, os.urandom(store.OWNER_BYTES), fingerprint, lease, ttl)
        self._started = now
        self._time_left = time_left
        self.timeout = min(time_left, _STORE_TIMEOUT)
        self._try_until = now + self.timeout
        self._unconfirmed_holds = 0  # sent, and not known to have failed
        self._saw_lapse = False

    def operation(self) -> Operation:
        if self.phase == "releasing":
            return Release(self.name, self._hold.owner)
        self._unconfirmed_holds += self.phase == "asking"
        return self._hold._replace(answer=self.answer)

    def on_result(self, result: Result, now: float, final_before: float) -> None:
        """Take the result of an operation of the present phase. `final_before` is from `StoreHealth`."""
        if self.phase == "asking":
            self._on_reply(result, now, final_before)
        elif isinstance(result, Record):
            logger.error("the idempotency store lost a record, and its key was claimed again")
            self.phase = "over"
        elif result is None and self.phase == "running":
            self.due = now + self._hold.lease / 3
        elif result is None or (self.phase != "running" and now > self._try_until):
            self.phase = "over"
        else:
            self.due = now + _RETRY_PAUSE
        if self.phase not in ("asking", "running") and not self.first_write.done():
            self.first_write.set_result(None)

    def end(self, answer: bytes | None, now: float) -> None:
        """Store `answer`. None gives the key back, also if it was only asked for."""
        if self.phase == "asking" and not self._unconfirmed_holds:
            self.phase = "over"
        elif self.phase in ("asking", "running"):
            self.phase = "releasing" if answer is None else "storing"
            self.answer, self.due, self._try_until = answer, now, now + self._hold.ttl

    def as_record(self, now: float) -> Record:
        """What the store would say of this claim, if it were up to date."""
        return Record(
            store.FORMAT, self._hold.fingerprint, now - self._started, self._hold.lease, self.answer
        )

    def _on_reply(self, result: Result, now: float, final_before: float) -> None:
        if result is None:
            self.phase, self.due = "running", now + self._hold.lease / 3
            self.decided.set_result(None)
            return
        self._unconfirmed_holds -= not (isinstance(result, Failure) and result.maybe_applied)
        if isinstance(result, Failure):
            self.due = now + _RETRY_PAUSE
            if self.due >= self._try_until:
                self.decide(answers.NO_STORE, now)
            return
        verdict = self.judge(result)
        lapsed = verdict is answers.UNKNOWN and result.answer is None
        # The owner may be alive, and about to renew its lease after an outage that this process never saw.
        if not lapsed or self._saw_lapse or now + result.lease_left <= final_before:
            self.decide(verdict, now)
        elif now + _RECHECK_AFTER + _RETRY_PAUSE < self._try_until:
            self._saw_lapse, self.due = True, now + _RECHECK_AFTER
        else:  # too little time is left to check again, so the caller's retry will
            self.decide(answers.RUNNING._replace(wait=_RECHECK_AFTER), now)

    def decide(self, verdict: Answer | Problem, now: float) -> None:
        self.end(None, now)
        self.decided.set_result(verdict)

    def judge(self, record: Record) -> Answer | Problem:
        if record.format != store.FORMAT:
            return answers.UNREADABLE
        if not same_request(self._hold.fingerprint, record.fingerprint):
            other = answers.decode(record.answer or b"")
            redirected = isinstance(other, Answer) and other.status in (307, 308)
            return answers.REDIRECTED if redirected else answers.REUSED
        if record.answer is not None:
            return answers.decode(record.answer)
        if record.lease_left <= 0:
            return answers.UNKNOWN
        # Waiting for twice the request's age lets a few retries outlast a slow handler.
        wait = max(2 * record.age, min(_SHORTEST_HINT, self._time_left / 2))
        return answers.RUNNING._replace(wait=min(wait, _LONGEST_HINT))
