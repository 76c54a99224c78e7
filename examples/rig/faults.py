"""The faults that a service can be given, and its record of what arrived."""

import asyncio
import collections
import contextlib
import itertools
import threading
import time
from dataclasses import dataclass

import grpc

import hedgerow

KEPT_ARRIVALS = 20_000


@dataclass(frozen=True)
class Faults:
    """Each arrival meets the next word of `script`, which repeats.

    ok      is served
    fail    gets UNAVAILABLE
    stall   takes `seconds`, unless it is cancelled or out of time first
    limit   is served if fewer than `quota` were in this window of `seconds`, else told to wait that long
    lose    is served, but the answer never gets back
    dead    stands alone, and stops the inventory's server

    With `replica`, only that one of the inventory's meets the script. The edge can only limit and lose.
    """

    script: str = "ok"
    seconds: float = 0.0
    quota: int = 0
    replica: int | None = None

    def __post_init__(self):
        words = set(self.script.split())
        if not words or not (words <= {"ok", "fail", "stall", "limit", "lose"} or words == {"dead"}):
            raise ValueError(f"a script is dead, or ok, fail, stall, limit and lose, not {self.script!r}")

    def reach(self, replica):
        return self.replica in (None, replica)


@dataclass
class Arrival:
    sku: str
    fault: str
    time_left: float | None
    started: float
    ended: float | None = None
    cut_short: bool = False

    @property
    def seconds(self):
        return self.ended - self.started


class Witness:
    """Deals out the faults of one service, and keeps its latest arrivals. Shared between threads."""

    def __init__(self):
        self._lock = threading.Lock()
        self.reset(Faults())

    def reset(self, faults):
        with self._lock:
            self.faults = faults
            self._script = itertools.cycle(faults.script.split())
            self._arrivals = collections.deque(maxlen=KEPT_ARRIVALS)
            self._window_end = self._served = 0

    def arrivals(self):
        with self._lock:
            return list(self._arrivals)

    @contextlib.contextmanager
    def arrival(self, sku, replica=0):
        with self._lock:
            now, fault = time.monotonic(), next(self._script) if self.faults.reach(replica) else "ok"
            if fault == "limit" and self._within_quota(now):
                fault = "ok"
            arrival = Arrival(sku, fault, hedgerow.remaining(), now)
            self._arrivals.append(arrival)
        try:
            yield arrival
        except asyncio.CancelledError:
            arrival.cut_short = True
            raise
        finally:
            arrival.ended = time.monotonic()

    def _within_quota(self, now):
        if now >= self._window_end:
            self._window_end, self._served = now + self.faults.seconds, 0
        self._served += 1
        return self._served <= self.faults.quota

    def status_for(self, arrival, context):
        """What to abort a gRPC call with, if anything."""
        if arrival.fault == "limit":
            context.set_trailing_metadata([("grpc-retry-pushback-ms", f"{self.faults.seconds * 1000:.0f}")])
            return grpc.StatusCode.RESOURCE_EXHAUSTED, "too many requests"
        return (grpc.StatusCode.UNAVAILABLE, "down") if arrival.fault == "fail" else None
