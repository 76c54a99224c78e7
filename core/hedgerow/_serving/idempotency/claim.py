"""One request's dealings with its key, as a state machine with no I/O or clock of its own.

    asking -> running -> storing -> over
       |         `-----> releasing -> over
       `-> over, or releasing if a hold of ours may have landed

Nobody ever takes a record over. A lapsed lease changes only what repeats are told, so a slow owner can
still store its answer, and no fault of timing can cause a second run.
"""

import math
import os
from collections import deque
from concurrent.futures import Future
from typing import Literal, TypeVar

from hedgerow._serving.idempotency import answers
from hedgerow._serving.idempotency.answers import Answer, Problem
from hedgerow._serving.idempotency.identity import same_request
from hedgerow._serving.idempotency.store import FORMAT, Failure, Hold, Operation, Record, Release, Result
from hedgerow._telemetry.log import logger

Phase = Literal["asking", "running", "storing", "releasing", "over"]
# None means that the key is ours, and the handler runs.
Verdict = Answer | Problem | None
Value = TypeVar("Value")

_STORE_PATIENCE = 5.0
_RETRY_PAUSE = 0.2
# After an outage every lease has lapsed. A living owner renews its own within this time.
_SECOND_LOOK = 1.0
_SHORTEST_HINT = 0.5
_LONGEST_HINT = 10.0


def _uncancellable() -> "Future[Value]":
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()
    return future


class Sightings:
    """When the store last worked for this process. Not safe to share."""

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=8)

    def note(self, worked: bool, now: float) -> None:
        if not worked:
            self._times.clear()
        elif not self._times or now - self._times[-1] >= _SECOND_LOOK / 4:
            self._times.append(now)

    def settled(self, now: float) -> float:
        """A lease that had lapsed by this instant would have been renewed since, if its owner lived."""
        return max((seen for seen in self._times if seen <= now - _SECOND_LOOK), default=-math.inf)


class Claim:
    """Not safe to share: the keeper's lock guards it. `due` is when its next operation is."""

    def __init__(
        self, name: bytes, fingerprint: bytes, lease: float, ttl: float, time_left: float, now: float
    ) -> None:
        self.name = name
        self.phase: Phase = "asking"
        self.due = now
        self.answer: bytes | None = None
        self.decided: Future[Verdict] = _uncancellable()
        self.first_write: Future[None] = _uncancellable()  # of its ending, whether or not that succeeded
        self._hold = Hold(name, os.urandom(16), fingerprint, lease, ttl)
        self._started = now
        self._time_left = time_left
        self.patience = min(time_left, _STORE_PATIENCE)
        self._try_until = now + self.patience
        self._holds_in_doubt = 0
        self._saw_lapse = False

    def operation(self) -> Operation:
        if self.phase == "releasing":
            return Release(self.name, self._hold.owner)
        self._holds_in_doubt += self.phase == "asking"
        return self._hold._replace(answer=self.answer)

    def heard(self, result: Result, now: float, settled: float) -> None:
        """The result of an operation of the present phase. `settled` is from `Sightings`."""
        if self.phase == "asking":
            self._asked(result, now, settled)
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
        if self.phase == "asking" and not self._holds_in_doubt:
            self.phase = "over"
        elif self.phase in ("asking", "running"):
            self.phase = "releasing" if answer is None else "storing"
            self.answer, self.due, self._try_until = answer, now, now + self._hold.ttl

    def as_record(self, now: float) -> Record:
        """What the store would say of this claim, if it were up to date."""
        return Record(FORMAT, self._hold.fingerprint, now - self._started, self._hold.lease, self.answer)

    def _asked(self, result: Result, now: float, settled: float) -> None:
        if result is None:
            self.phase, self.due = "running", now + self._hold.lease / 3
            self.decided.set_result(None)
            return
        self._holds_in_doubt -= not (isinstance(result, Failure) and result.maybe_applied)
        if isinstance(result, Failure):
            self.due = now + _RETRY_PAUSE
            if self.due >= self._try_until:
                self.decide(answers.NO_STORE, now)
            return
        verdict = self.judge(result)
        lapsed = verdict is answers.UNKNOWN and result.answer is None
        # However old the lapse, an outage that this process never saw may have ended just now.
        if not lapsed or self._saw_lapse or now + result.lease_left <= settled:
            self.decide(verdict, now)
        elif now + _SECOND_LOOK + _RETRY_PAUSE < self._try_until:
            self._saw_lapse, self.due = True, now + _SECOND_LOOK
        else:  # the caller's next attempt is the second look
            self.decide(answers.RUNNING._replace(wait=_SECOND_LOOK), now)

    def decide(self, verdict: Answer | Problem, now: float) -> None:
        self.end(None, now)
        self.decided.set_result(verdict)

    def judge(self, record: Record) -> Answer | Problem:
        if record.format != FORMAT:
            return answers.UNREADABLE
        if not same_request(self._hold.fingerprint, record.fingerprint):
            other = answers.decode(record.answer or b"")
            return (
                answers.REDIRECTED
                if isinstance(other, Answer) and other.status in (307, 308)
                else answers.REUSED
            )
        if record.answer is not None:
            return answers.decode(record.answer)
        if record.lease_left <= 0:
            return answers.UNKNOWN
        # Each wait triples the age at which the caller looks again, so that a few attempts go far.
        wait = max(2 * record.age, min(_SHORTEST_HINT, self._time_left / 2))
        return answers.RUNNING._replace(wait=min(wait, _LONGEST_HINT))
