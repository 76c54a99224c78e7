"""What every client entry point holds."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypedDict

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from hedgerow._base.errors import ConfigError
from hedgerow._policy.patterns import Match, Policies, PolicyTable, refuse_async_fallback
from hedgerow._telemetry.providers import Telemetry

# Routes that one client keeps worked out. Their shared state lives on without them.
KEPT_ROUTES = 1024


class ClientOptions(TypedDict, total=False):
    target: str | None
    tracer_provider: TracerProvider | None
    meter_provider: MeterProvider | None


class Client:
    def __init__(
        self,
        policies: Policies,
        *,
        blocking: bool,
        target: str | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        if target is not None and not (isinstance(target, str) and target and target.isprintable()):
            raise ConfigError(f"target must be the dependency's name, not {target!r}")
        self.table = PolicyTable(policies)
        self.target = target
        self.telemetry = Telemetry(tracer_provider, meter_provider)
        self._blocking = blocking
        if blocking:
            for match in self.table.matches.values():
                refuse_async_fallback(match.policy)

    def overridden(self, match: Match, changes: Mapping[str, Any], own_pattern: str) -> Match:
        """An override that states a safety counts as a pattern that names this very call."""
        changes = dict(changes)
        if "budget" in changes and hasattr(match.policy, "throttle"):
            changes["throttle"] = None
        policy = dataclasses.replace(match.policy, **changes)
        if self._blocking:
            refuse_async_fallback(policy)
        return Match(own_pattern if "safety" in changes else match.pattern, policy)
