"""What `hedgerow check` works out: whether a policy has the time it may need, and can take effect."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hedgerow._base.clock import NEVER
from hedgerow._calling.limits import LONGEST_WAIT
from hedgerow._calling.route import Operation, Route
from hedgerow._calling.sender import DEFAULT_TIMEOUT
from hedgerow._policy.backoff import backoff
from hedgerow._policy.patterns import Match, mistakes
from hedgerow._policy.settings import Policy, Retry

# Later waits are not added up one by one, but each counted as the longest of them.
_COUNTED_WAITS = 1000


class Limit(NamedTuple):
    seconds: float
    source: str

    def __str__(self) -> str:
        return f"{self.source} of {duration(self.seconds)}"


@dataclass(frozen=True)
class Verdict:
    """`worst_case` leaves out waits that a server asks for, since no file can know them."""

    pattern: str
    policy: Policy
    hedged: bool
    attempts: int
    waits: float
    worst_case: float
    formula: str
    problems: list[str]


def duration(seconds: float) -> str:
    return f"{seconds * 1000:g}ms" if 0 < seconds < 1 else f"{seconds:g}s"


def check_chain(
    files: Sequence[tuple[str, Mapping[str, Policy]]], deadline: float | None
) -> list[list[Verdict]]:
    """Judge each file under `deadline` and under the time that the files before it hand down."""
    given = None if deadline is None else Limit(deadline, "the deadline")
    outer: Limit | None = None
    verdicts = []
    for name, policies in files:
        verdicts.append([_judge(Match(*item), given, outer) for item in policies.items()])
        # No file says which call leads to which, so only the most generous limit proves a fault.
        outer = _shortest(outer, max(_handed_down(name, policies), default=None))
    return verdicts


def _shortest(*limits: Limit | None) -> Limit | None:
    return min(filter(None, limits), key=lambda limit: limit.seconds, default=None)


def _handed_down(name: str, policies: Mapping[str, Policy]) -> Iterator[Limit]:
    for pattern, policy in policies.items():
        stated = policy.attempt_timeout
        seconds = min(policy.timeout or NEVER, NEVER if stated is None or stated == "auto" else stated)
        if seconds < NEVER:
            setting = "timeout" if seconds == policy.timeout else "attempt_timeout"
            yield Limit(seconds, f'the outer {setting} ({name}, "{pattern}")')


def _backoffs(retry: Retry, attempts: int) -> tuple[int, float]:
    """How many of the attempts can start, and the longest that the waits between them take in all."""
    total, max_wait = 0.0, NEVER if retry.max_wait is None else retry.max_wait
    for number in range(1, attempts):
        if backoff(retry, number, 0.0) > max_wait:
            return number, total
        if number > _COUNTED_WAITS:
            longest = max(backoff(retry, number, 1.0), backoff(retry, attempts - 1, 1.0))
            return attempts, total + (attempts - number) * min(longest, max_wait)
        total += min(backoff(retry, number, 1.0), max_wait)
    return attempts, total


def _schedule(route: Route) -> tuple[int, int, float]:
    """The most attempts, how many of them may run end to end, and the waits between their starts."""
    if route.retry:
        # A hedge can always be skipped, and its turn then goes to a retry, which ends later.
        in_turn, waits = _backoffs(route.retry, route.attempts)
        hedges = route.hedge.attempts - 1 if route.hedge else 0
        if in_turn == route.attempts or not hedges:
            return in_turn, in_turn, waits
        attempts = min(in_turn + hedges, route.attempts)
        return attempts, attempts, waits
    delay = route.hedge.delay if route.hedge else 0.0
    if delay is None or delay >= route.attempt_timeout:
        # A learned delay may be just short of the attempt's limit; a longer one never comes.
        attempts = route.attempts if delay is None else 1
        return attempts, attempts, 0.0
    return route.attempts, 1, (route.attempts - 1) * delay


def _without_effect(match: Match, route: Route) -> Iterator[str]:
    policy = match.policy
    yield from mistakes(match)
    if policy.attempt_timeout == "auto" and (
        route.tail_latency is None or route.attempts == 1 or not route.retry
    ):
        yield 'attempt_timeout "auto" has no effect unless the call is safe to repeat, and has retries'
    if policy.hedge is not None and policy.rate_limit is not None and policy.rate_limit.rate is not None:
        yield "no hedge is ever sent, since calls are paced to rate_limit.rate"
    if policy.hedge is None or route.non_fatal:  # non-fatal codes start attempts without a timed hedge
        return
    if route.hedge is None:
        yield f'hedge has no effect with safety "{route.safety}", since only reads are hedged'
    elif (delay := route.hedge.delay) is not None:
        limit = min(
            Limit(policy.timeout or NEVER, "its timeout"), Limit(route.attempt_timeout, "its attempt_timeout")
        )
        if delay >= limit.seconds:
            yield f"no hedge is ever sent, since its delay of {duration(delay)} is not under {limit}"


def _judge(match: Match, given: Limit | None, outer: Limit | None) -> Verdict:
    policy = match.policy
    # The file does not say what a method declares. Assume a read, which is repeated the most.
    route = Route(Operation(match.pattern, "hedgerow check", declared="read"), match, "hedgerow check")
    attempts, in_turn, waits = _schedule(route)
    waits = round(waits, 9)
    own = None if policy.timeout is None else Limit(policy.timeout, "its timeout")
    limit = _shortest(own, given, outer)

    problems = list(_without_effect(match, route))
    too_long = own and outer and own.seconds >= outer.seconds
    if too_long:
        problems.append(f"{own} is not shorter than {outer}")
    if route.unlimited_attempts:
        assert route.retry is not None
        # Unlimited attempts stop at the time limit, so they always fit it.
        default = Limit(DEFAULT_TIMEOUT, "the default timeout") if route.has_default_timeout else None
        last_attempt = route.attempt_timeout if route.attempt_timeout < NEVER else 0.0
        waiting = LONGEST_WAIT if route.retry.max_wait is None else route.retry.max_wait
        unlimited = Limit(waiting + 2 * last_attempt, "the longest wait, and its first and last attempts")
        worst_case, formula = limit or default or unlimited
        waits = worst_case
    elif route.attempt_timeout < NEVER:
        worst_case = round(in_turn * route.attempt_timeout + waits, 9)
        formula = f"{in_turn} x {duration(route.attempt_timeout)}"
        if waits:
            formula += f" + {duration(waits)} of waits"
        if limit and worst_case > limit.seconds:
            problems.append(f"the worst case, {duration(worst_case)} ({formula}), does not fit {limit}")
    else:
        limit = limit or Limit(DEFAULT_TIMEOUT, "the default timeout")
        # One slow attempt may take all the time there is.
        worst_case, formula = own or limit
        if waits >= limit.seconds:
            problems.append(f"the waits alone, up to {duration(waits)}, do not fit {limit}")
        if worst_case > limit.seconds and not too_long:
            problems.append(f"{own} does not fit {limit}")
    hedged = route.hedge is not None
    return Verdict(match.pattern, policy, hedged, attempts, waits, worst_case, formula, problems)
