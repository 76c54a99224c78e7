"""`explain`: what a call would get, here and now, and why."""

from collections.abc import Iterator

from hedgerow._base import clock, repairs
from hedgerow._base.clock import NEVER
from hedgerow._base.errors import ConfigError
from hedgerow._calling import wording
from hedgerow._calling.automatic import instrumentation
from hedgerow._calling.check import duration
from hedgerow._calling.limits import Limits
from hedgerow._calling.route import Route
from hedgerow._calling.sender import Description
from hedgerow._runtime.scope import Scope, current_scope
from hedgerow._targets.replica import Replica
from hedgerow._telemetry.log import LIMITS

_REPLICAS_SHOWN = 20


def explain(client: object = None, call: str = "") -> str:
    """Describe the policy that a call would get here and now, and the state of its target. Nothing is sent.

    The text is for people, and its layout may change.

    Args:
        client: An intercepted HTTP or boto3 client or gRPC channel, or a function under `protect`.
            With none, it lists what `instrument` covers and what it left alone.
        call: Such as "GET /items/7", "GET https://shop.example/items/7" or "shop.Stock/Get".
            A protected function needs none.
    """
    if client is None:
        return instrumentation.describe()
    describe = getattr(client, "_hedgerow_describe", None)
    if describe is None:
        raise ConfigError(
            "explain needs an intercepted client or channel, or a protected function, "
            f"not this {type(client).__name__}"
        )
    if not isinstance(call, str):
        raise ConfigError(f"call must be text, such as 'GET /items/7' or 'shop.Stock/Get', not {call!r}")
    owner, description = describe(call)
    scope = current_scope.get()
    changes = scope.changes if description.operation.overridable else None
    route = owner.route(description.operation, description.path, changes)
    matched = route.pattern in owner.policies()
    rows = [("pattern", f'"{route.pattern}"' if matched else "none matches, so the defaults apply")]
    if changes:
        rows.append(("overridden", ", ".join(sorted(changes))))
    source = "from an override block" if changes and changes.get("safety") else _safety_source(route)
    rows.append(("safety", f"{route.safety}, {source}"))
    rows += [*_limits(route, description, scope), *_state(route, clock.now())]
    rows += [("repair", text) for text in list(repairs.left_off.values())]
    heading = f"{route.name} to {route.target.name}"
    return "\n".join([heading, *(f"  {name:<17}{text}" for name, text in rows)])


def _safety_source(route: Route) -> str:
    operation = route.operation
    if route.safety_stated or (operation.declared is not None and route.safety != operation.declared):
        return f'from the pattern "{route.pattern}"'
    if operation.declared is None:
        return "as nothing says that it is safe to repeat"
    sources = {
        "http": "from the HTTP method",
        "grpc": "from the .proto",
        "function": "from its name" if operation.overridable else "from protect(safety=...)",
    }
    return sources[operation.protocol]


def _limits(route: Route, description: Description, scope: Scope) -> Iterator[tuple[str, str]]:
    policy, now = route.policy, clock.now()
    limits = Limits(description, route, scope, now)
    left = max(limits.deadline - now, 0.0)
    limit = "none" if left == NEVER else f"{duration(round(left, 3))}, hard, from {LIMITS[limits.source]}"
    yield "time limit", limit
    instant, source, kind = limits.sooner()
    if kind == "soft":
        yield "deadline", f"{duration(round(max(instant - now, 0.0), 3))}, soft, from {LIMITS[source]}"
    if policy.attempt_timeout != "auto":
        yield "attempt timeout", wording.attempt_timeout(policy)
    elif route.tail_latency is None:
        yield "attempt timeout", "none, since this call is not safe to cut short and repeat"
    else:
        yield "attempt timeout", f"{wording.attempt_timeout(policy)}; {_learned(route.learned_timeout())}"
    only = "; only if the request is known not to have run" * (route.safety == "write")
    yield "retry", wording.retry(policy.retry) + only if policy.retry else "off"
    hedge = wording.hedge(policy, hedged=route.hedge is not None)
    yield "hedge", f"{hedge}; {_learned(route.hedge_delay())}" if route.hedge_latency else hedge
    yield "breaker", wording.breaker(policy)
    if policy.rate_limit is not None:
        yield "rate limit", wording.rate_limit(policy.rate_limit)
    if policy.fallback is not None:
        yield "fallback", "yes" if route.fallback else "none, since it does not cover this call"
    if description.operation.protocol != "function":
        why = "the policy" if policy.baggage is not None else "default, which sends it only to inside hosts"
        yield "baggage", f"{'sent' if route.baggage else 'held back'}, by {why}"


def _learned(seconds: float | None) -> str:
    return "not learned yet" if seconds is None else f"now {duration(round(seconds, 3))}"


def _state(route: Route, now: float) -> Iterator[tuple[str, str]]:
    left = "" if route.budget is None else f"{int(route.budget.left(now))} retries left, of "
    yield "budget", left + wording.budget(route.policy)

    lines = list(route.target.lines.open.values())
    for cause in sorted({line.key.cause for line in lines if line.tickets}):
        waiting = sum(len(line.tickets) for line in lines if line.key.cause == cause)
        yield "line", f"{waiting} waiting ({cause})"
    if not any(line.tickets for line in lines):
        yield "line", "no call waits"

    replicas = route.replicas()
    # Those in trouble come first, since a long list is cut short.
    for replica in sorted(replicas, key=lambda each: not _troubles(route, each, now))[:_REPLICAS_SHOWN]:
        text = f"{replica.address}: {', '.join(_troubles(route, replica, now)) or 'in use'}"
        if replicas[1:]:  # an only replica is not measured
            text += f"; {replica.in_flight} in flight, latency {duration(round(replica.latency, 3))}"
        yield "replica", text
    if not replicas or replicas[_REPLICAS_SHOWN:]:
        yield "replica", f"and {len(replicas) - _REPLICAS_SHOWN} more" if replicas else "no address is known"


def _troubles(route: Route, replica: Replica, now: float) -> list[str]:
    troubles = []
    if route.policy.breaker and (state := replica.circuit(route.policy.breaker).state) != "closed":
        troubles.append(f"breaker {state.replace('_', ' ')}")
    if replica.failing:
        troubles.append("keeps failing")
    if now < replica.held_until:
        troubles.append(f"asked for a wait of {duration(round(replica.held_until - now, 3))} more")
    if not route.discovery.is_ready(replica.address):
        troubles.append("not connected")
    return troubles
