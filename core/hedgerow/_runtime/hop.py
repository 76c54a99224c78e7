"""What a handler's run means for the calls that it makes: their time limits, and how they ended."""

from typing import Literal, NamedTuple

from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import GiveUp
from hedgerow._runtime.keys import JobKeys

# How long the handler of a repeat leaves retrying to its caller. A long-lived stream must get its own back.
REPEAT_PERIOD = 10.0

# What is known of a call: that it only reads, that it writes, or neither. An SQL statement may have written
# too, but is told apart because a key is given back after statements that were never committed.
Effect = Literal["read", "write", "unknown", "statement"]
# Where a time limit comes from.
Source = Literal["caller", "server", "block", "policy", "call", "default"]


class Limit(NamedTuple):
    """Two instants. A call ends at the hard one. Of the soft one its server is only told."""

    hard: float = NEVER
    source: Source = "default"
    soft: float = NEVER
    soft_source: Source = "caller"

    def until(self, instant: float, source: Source) -> "Limit":
        """The same, under one more hard limit."""
        return self if instant >= self.hard else Limit(instant, source, self.soft, self.soft_source)

    def sooner(self) -> tuple[float, Source, Literal["hard", "soft"]]:
        if self.soft < self.hard:
            return self.soft, self.soft_source, "soft"
        return self.hard, self.source, "hard"


NO_LIMIT = Limit()


class Hop:
    """One run of a handler or a protected function. By itself it sets no limit.

    Every copy of the context holds this same object, so a change reaches all the run's tasks and threads.
    """

    # The handler may hand a gRPC stream on to its own caller, so the stream can outlive its deadline.
    relays_streams = False
    # Its user gave it a timeout that is meant for waiting too, as a job's or a protected function's is.
    has_time_to_wait = False
    keys: JobKeys | None = None  # of a job that has an ID

    def __init__(self, previous_attempts: int, now: float) -> None:
        self.previous_attempts = previous_attempts
        self.repeat_until = now + REPEAT_PERIOD if previous_attempts else -NEVER
        self.latest: GiveUp | None = None  # None if the latest call succeeded
        self.rate_limited = False  # some call was
        self.detached_blocks: list[None] = []  # one entry for each that is open; threads may share it
        self.possible_writes = 0  # commits, and calls that are not known reads

    def job(self) -> "Hop | None":
        """The job that this run is, or is part of."""
        return None

    def limit(self) -> Limit:
        """What the handler itself sees, through `remaining()` and `check()`."""
        return NO_LIMIT

    def limit_for(self, effect: Effect, started: float) -> Limit:
        """For a call that began at `started`. A running call asks again, since the answer may change."""
        return NO_LIMIT

    def sent(self, effect: Effect) -> None:
        """A call with this effect is leaving. A commit counts as a write."""
        if effect in ("write", "unknown"):
            self.possible_writes += 1

    def timed_out(self, source: Source) -> None:
        """A call, a statement or `check()` has failed for lack of time, under a limit from `source`."""

    def holds_a_request(self) -> bool:
        """Whether a wait here keeps a server's request, and perhaps its thread, waiting too."""
        return False
