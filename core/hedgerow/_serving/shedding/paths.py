"""Sorts requests into routes. Routing is yet to come, so a route must be guessed from the path."""

import math
import re
from collections import OrderedDict

from hedgerow._serving.shedding.routes import RouteLimit
from hedgerow._serving.shedding.rules import Peak

KEPT_PATHS = 1024
_DEEPEST = 8
# A path has a limit of its own once it gets this many requests in the time that they allow.
_BUSY = 12
_SEGMENT_WITH_DIGIT = re.compile("/[^/0-9]*[0-9][^/]*")


class Path:
    __slots__ = ("limit", "prompt_at", "slow_at", "_arrivals", "_arrived_at")

    def __init__(self) -> None:
        self.limit: RouteLimit | None = None
        self.prompt_at = self.slow_at = -math.inf
        self._arrivals = self._arrived_at = 0.0

    def count(self, now: float, allowed: float) -> float:
        self._arrivals = self._arrivals * math.exp(min(self._arrived_at - now, 0) / allowed) + 1
        self._arrived_at = now
        return self._arrivals

    def is_spared(self, limit: RouteLimit) -> bool:
        """Whether all its answers have been prompt while the limit that it shares was in trouble."""
        return limit is not self.limit and self.slow_at < limit.since - limit.recent.latency < self.prompt_at


class Paths:
    """A path that is too rare to learn from, such as one with a name in it, shares its parent's limit."""

    def __init__(self) -> None:
        self.known: OrderedDict[int, Path] = OrderedDict()
        self._slow_answers = Peak()  # of routes that began to shed, since others may share their queue

    def find(self, route: str, now: float, allowed: float) -> tuple[Path, RouteLimit]:
        """`route` is an HTTP method and path, or a gRPC method."""
        if " " in route:
            route = _SEGMENT_WITH_DIGIT.sub("/*", route)
        parts = route.rstrip("/").split("/", _DEEPEST)[:_DEEPEST]
        path = sharer = self._get(*parts)
        # The first segment is shared only by paths that have no other, so `/a/x` never meets `/b/x`.
        for depth in range(len(parts) - 1, 1 if len(parts) > 2 else 0, -1):
            if sharer.limit is not None or sharer.count(now, allowed) >= _BUSY:
                break
            sharer = self._get(*parts[:depth], "")
        if sharer.limit is None:
            sharer.limit = RouteLimit(self._slow_answers)
        return path, sharer.limit

    def _get(self, *parts: str) -> Path:
        key = hash(parts)  # a path may be long
        if (path := self.known.get(key)) is None:
            path = self.known[key] = Path()
            if len(self.known) > KEPT_PATHS:
                self.known.popitem(last=False)
        self.known.move_to_end(key)
        return path
