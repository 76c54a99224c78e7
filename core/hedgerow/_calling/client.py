"""What every client entry point holds."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow._base.errors import ConfigError
from hedgerow._base.shared import notice_fork
from hedgerow._base.validation import check_flag
from hedgerow._calling.automatic import Automatic, instrumentation
from hedgerow._calling.route import Operation, Route
from hedgerow._policy.patterns import Match, Policies, PolicySource, PolicyTable, refuse_async_fallback
from hedgerow._policy.settings import Policy
from hedgerow._runtime.scope import current_scope
from hedgerow._runtime.waiter import Waiter
from hedgerow._telemetry import log
from hedgerow._telemetry.providers import Telemetry

# Routes that one client keeps worked out. What their targets have learned lives on without them.
KEPT_ROUTES = 1024

# Of a URL given as a target's name, which goes into telemetry: its user and password, and its query.
_SECRET_PARTS = re.compile(r"(?<=://)[^/]*@|\?.*")


def _route(table: PolicyTable, pattern: str | None, operation: Operation, target: str | None) -> Route:
    """`pattern` is None where the operation's name alone decides it."""
    match = table.for_grpc(operation.name) if pattern is None else table.matches.get(pattern, table.default)
    _report_mistakes(table, operation)
    return Route(operation, match, target or operation.target)


def _report_mistakes(table: PolicyTable, operation: Operation) -> None:
    for text in (*table.mistakes, *(table.near_misses(operation.name) if "/" in operation.name else ())):
        log.warn_once(_subject(operation), text)


def _subject(operation: Operation) -> log.Subject:
    return log.Subject(operation.label or operation.name, operation.target, None)


class ClientOptions(TypedDict, total=False):
    """The keywords that every client takes.

    Args:
        call_spans: False leaves out the span around each call's attempts.
        tracer_provider: In place of the global one.
        meter_provider: In place of the global one.
    """

    call_spans: bool
    tracer_provider: TracerProvider | None
    meter_provider: MeterProvider | None


class Client:
    """The policies and telemetry that the calls of one intercepted client share.

    Args:
        policy: One `Policy`, or a mapping from pattern to `Policy`.
        blocking: Its calls block a thread, so a fallback cannot be async.
        target: The dependency's name, in place of each operation's own.
        call_spans: False leaves out the span around each call's attempts.
        tracer_provider: In place of the global one.
        meter_provider: In place of the global one.
    """

    def __init__(
        self,
        policy: Policies = None,
        *,
        blocking: bool,
        target: str | None = None,
        call_spans: bool = True,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        if target is not None and not (isinstance(target, str) and target and target.isprintable()):
            raise ConfigError(f"target must be the dependency's name, not {target!r}")
        check_flag("call_spans", call_spans)
        self._source = policy if isinstance(policy, PolicySource) else PolicySource(PolicyTable(policy))
        self._target = _SECRET_PARTS.sub("", target) if target and "://" in target else target
        self._blocking = blocking
        self._routes = functools.lru_cache(KEPT_ROUTES)(_route)
        self.automatic = policy if isinstance(policy, Automatic) else None  # `instrument` made it
        self.call_spans = call_spans
        self.telemetry = instrumentation if self.automatic else Telemetry(tracer_provider, meter_provider)
        self.sleepers: set[Callable[[], Waiter | None]] = set()  # weak: a closed loop's tasks must go
        self.closed_error: Callable[[], Exception] | None = None
        if blocking:
            for each in self.policies().values():
                refuse_async_fallback(each)

    def policies(self) -> dict[str, Policy]:
        """Those in force now, by pattern."""
        return {pattern: match.policy for pattern, match in self._source.table.matches.items()}

    def policy_for(self, operation: Operation, path: str | None = None) -> Policy:
        """The policy that a call would get here and now, with any `override`."""
        return self.route(operation, path, current_scope.get().changes).policy

    def close(self, error: Callable[[], Exception]) -> None:
        """Make each call that waits between attempts, now or later, raise an `error()`."""
        self.closed_error = error
        for sleeper in self.sleepers.copy():
            if waiter := sleeper():
                waiter.wake()

    def route(self, operation: Operation, path: str | None, changes: Mapping[str, Any] | None) -> Route:
        notice_fork()
        table = self._source.table
        if not (changes and operation.overridable):
            pattern = None if path is None else table.for_http(operation.name, path, operation.target).pattern
            return self._routes(table, pattern, operation, self._target)
        name = operation.name
        match = table.for_grpc(name) if path is None else table.for_http(name, path, operation.target)
        _report_mistakes(table, operation)
        changes = dict(changes)
        if "budget" in changes and hasattr(match.policy, "throttle"):
            changes["throttle"] = None
        policy = dataclasses.replace(match.policy, **changes)
        if self.automatic and match.policy.safety == "keyed" and policy.safety is None:
            text = log.KEY_LEFT_TO_SDK.format(pattern=match.pattern, target=operation.target)
            log.warn_once(_subject(operation), text, f"{match.pattern} sdk key")
        if self._blocking:
            refuse_async_fallback(policy)
        return Route(
            operation, Match(match.pattern, policy), self._target or operation.target, frozenset(changes)
        )
