"""The engine with no driver, for tests that keep its time themselves."""

from hedgerow._base.clock import NEVER
from hedgerow._calling.engine import Engine
from hedgerow._calling.route import Operation, Route
from hedgerow._policy.patterns import Match
from hedgerow._targets.discovery import Replicas


def route_of(policy, safety="read", replicas=1, *, protocol="function", target="t"):
    if isinstance(replicas, int):
        replicas = Replicas([f"r{number}" for number in range(replicas)])
    return Route(Operation("m", target, protocol, safety, replicas), Match("*", policy), target)


def engine_of(route, deadline=NEVER, inherited=0, *, wake=lambda: None, tenant=None, in_handler=False):
    return Engine(route, deadline, inherited, wake, lambda: tenant, in_handler)
