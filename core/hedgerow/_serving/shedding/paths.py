"""Sorts requests into routes. Routing is yet to come, so a route must be guessed from the path."""

import dataclasses
import functools
import math
import re

from hedgerow._serving.shedding.routes import RouteLimit
from hedgerow._serving.shedding.rules import Peak

KEPT_PATHS, _DEEPEST = 1024, 8
# A path has a limit of its own once it gets this many requests in the time that they allow.
_BUSY = 12
_SEGMENT_WITH_DIGIT = re.compile("/[^/0-9]*[0-9][^/]*")


@dataclasses.dataclass(slots=True)
class Path:
    allowed: Peak  # by its callers with the longest deadlines
    limit: RouteLimit | None = None
    arrivals: float = 0.0
    arrived_at: float = -math.inf
    prompt_at: float = -math.inf  # when it last took on a request that it then answered promptly
    slow_at: float = -math.inf

    def is_unaffected(self, limit: RouteLimit) -> bool:
        """Whether all its answers have been prompt while the limit that it shares was in trouble."""
        return limit is not self.limit and self.slow_at < limit.since - limit.recent.latency < self.prompt_at


class Paths:
    """A path that is too rare to learn from, such as one with a name in it, shares its parent's limit."""

    def __init__(self) -> None:
        # By hash, since a path may be long.
        self.by_hash = functools.lru_cache(KEPT_PATHS)(lambda _: Path(Peak(memory=60)))
        self._known_queue = Peak()  # the slowest answer of any route with a queue, which others may share

    def find(self, route: str, now: float, allowed: float) -> tuple[Path, RouteLimit]:
        """`route` is a gRPC method, or an HTTP method and path, in which a digit marks a parameter."""
        route = _SEGMENT_WITH_DIGIT.sub("/*", route) if " " in route else route
        parts = route.rstrip("/").split("/", _DEEPEST)[:_DEEPEST]
        path = sharer = self.by_hash(hash("/".join(parts)))
        # The root is shared only by paths of one segment, so `/a/x` never meets `/b/x`.
        for depth in range(len(parts) - 1, 1 if len(parts) > 2 else 0, -1):
            sharer.arrivals = sharer.arrivals * math.exp(min(sharer.arrived_at - now, 0) / allowed) + 1
            sharer.arrived_at = now
            if sharer.limit is not None or sharer.arrivals >= _BUSY:
                break
            sharer = self.by_hash(hash("/".join(parts[:depth]) + "/"))
        sharer.limit = sharer.limit or RouteLimit(self._known_queue)
        return path, sharer.limit
