"""The metric instruments, with a bound on the label sets that they can be given."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from hedgerow._base import clock
from hedgerow._targets.target import all_targets

Labels = dict[str, Any]

# Distinct operations (method, route, host and target together) that keep their own labels, on each side.
LABEL_SETS = 200
OTHER = "_OTHER"

_CLOSED_LABELS = ("rpc.system.name", "http.request.method", "url.scheme")
_OPEN_LABELS = (
    *("rpc.method", "http.route", "server.address", "server.port"),
    *("hedgerow.target", "hedgerow.replica"),
)
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0)
_BREAKER_STATES = {"closed": 0, "half_open": 1, "open": 2}


class LabelTable:
    def __init__(self) -> None:
        self._seen: set[tuple[object, ...]] = set()

    def __call__(self, attributes: Mapping[str, Any]) -> Labels:
        """The span attributes that may label a metric. Once the table is full, new values are `_OTHER`."""
        labels = {name: attributes[name] for name in _OPEN_LABELS if name in attributes}
        key = tuple(labels.values())
        if key not in self._seen:
            if len(self._seen) < LABEL_SETS:
                self._seen.add(key)
            else:
                labels = {name: OTHER for name in labels if name != "server.port"}
        labels.update((name, attributes[name]) for name in _CLOSED_LABELS if name in attributes)
        return labels


class Metrics:
    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter("hedgerow")
        histogram = functools.partial(
            meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_BUCKETS
        )
        self.client_labels = LabelTable()
        self.target_labels = LabelTable()
        self.server_labels = LabelTable()
        self._gauge_labels = LabelTable()
        # Those called with this provider that have labels of their own. The gauges name no others.
        self.targets: set[str] = set()
        self.rpc_client = histogram(
            "rpc.client.call.duration", description="gRPC calls, all attempts included"
        )
        self.http_client = histogram("http.client.request.duration", description="HTTP attempts")
        self.server = {
            "grpc": histogram("rpc.server.call.duration", description="gRPC calls served"),
            "http": histogram("http.server.request.duration", description="HTTP requests served"),
        }
        self.time_left = histogram(
            "hedgerow.deadline.remaining", description="Time left on a request's arrival"
        )
        self.attempts = meter.create_counter(
            "hedgerow.attempts", "{attempt}", "Attempts, by kind and outcome"
        )
        self.give_ups = meter.create_counter("hedgerow.give_ups", "{call}", "Failed calls, by stop reason")
        self.hedges_won = meter.create_counter("hedgerow.hedges.won", "{call}", "Calls that a hedge answered")
        self.fallbacks = meter.create_counter(
            "hedgerow.fallbacks", "{call}", "Calls that a fallback answered"
        )
        self.shed = meter.create_counter("hedgerow.shed", "{request}", "Requests refused for overload")
        self.replays = meter.create_counter("hedgerow.replays", "{request}", "Stored answers sent again")
        meter.create_observable_gauge(
            "hedgerow.budget.remaining", [self._observe_budgets], "{attempt}", "Retries that may start now"
        )
        meter.create_observable_gauge(
            "hedgerow.breaker.state", [self._observe_breakers], "", "0 closed, 1 half open, 2 open"
        )

    def _observe_budgets(self, options: CallbackOptions) -> Iterable[Observation]:
        now = clock.now()
        accounts = [
            (a.left(now), target.name) for target in all_targets() for a in list(target.accounts.values())
        ]
        # Of those that share labels the last is kept, so the emptiest comes last.
        for left, target in sorted(accounts, reverse=True):
            yield Observation(left, self._gauge({"hedgerow.target": target}))

    def _observe_breakers(self, options: CallbackOptions) -> Iterable[Observation]:
        states = [
            (_BREAKER_STATES[circuit.state], target.name, replica.address)
            for target in all_targets()
            for replica in list(target.replicas.values())
            for circuit in list(replica.circuits.values())
        ]
        for state, target, address in sorted(states):
            yield Observation(state, self._gauge({"hedgerow.target": target, "hedgerow.replica": address}))

    def _gauge(self, labels: Labels) -> Labels:
        return (
            self._gauge_labels(labels)
            if labels["hedgerow.target"] in self.targets
            else dict.fromkeys(labels, OTHER)
        )


# A provider takes each gauge once, and its label tables must outlive any one client.
metrics_of = functools.lru_cache(maxsize=16)(Metrics)
