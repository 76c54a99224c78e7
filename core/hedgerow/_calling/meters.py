"""The metrics of calls. Each is recorded in the context of its span, which an exemplar then names."""

import functools
from collections import defaultdict
from typing import Any

from hedgerow._base import clock
from hedgerow._base.outcome import Outcome, StopReason
from hedgerow._calling import endings
from hedgerow._calling.attempt import LiveAttempt
from hedgerow._calling.record import CallRecord
from hedgerow._calling.route import Route
from hedgerow._telemetry.failures import failure_name
from hedgerow._telemetry.labels import OTHER, REPLICA_SERIES, Labels, Pairs
from hedgerow._telemetry.metrics import Metrics
from hedgerow._telemetry.providers import Protocol, result_attributes


@functools.lru_cache(REPLICA_SERIES)
def _attempt_labels(metrics: Metrics, operation: Pairs, protocol: Protocol, *ending: Any) -> Labels:
    """Nearly all attempts end in one of a few ways, so their labels are worked out once."""
    replica, kind, outcome, status, error_type, source = ending
    where = metrics.target_labels({**dict(operation), "hedgerow.replica": replica})
    labels = {**where, "hedgerow.attempt.kind": kind, "hedgerow.attempt.outcome": outcome}
    labels |= result_attributes(protocol, status, error_type)
    if source is not None:
        labels["hedgerow.deadline.source"] = source
    if labels["hedgerow.replica"] != OTHER and not metrics.replica_series.admits(tuple(labels.values())):
        labels["hedgerow.replica"] = OTHER
    return labels


class RouteMetrics:
    def __init__(self, route: Route, metrics: Metrics) -> None:
        self._metrics, self._protocol = metrics, route.operation.protocol
        operation = {"hedgerow.target": route.target.name, "hedgerow.operation": route.name}
        if self._protocol == "grpc":
            operation["rpc.method"] = route.name
        self._operation, self._labels = tuple(operation.items()), metrics.target_labels(operation)
        self._counts = metrics.attempt_counts.setdefault(tuple(self._labels.items()), defaultdict(int))
        self._server_labels: Labels | None = None
        metrics.gauges.targets.add(self._labels["hedgerow.target"])
        if route.operation.replicas is not None:
            metrics.gauges.replica_sets[route.operation.replicas] = route.target.name
        metrics.of_route[route] = self

    def attempt_ended(self, call: CallRecord, attempt: LiveAttempt, outcome: Outcome) -> None:
        metrics, state, now, within = self._metrics, attempt.state, clock.now(), attempt.context
        ending = state.kind, endings.outcome_name(outcome)
        result = endings.status_of(call.route, outcome), self._error_type(outcome, attempt.error)
        source = endings.timeout_source(call, state, outcome, now)
        self._counts[ending] += 1
        labels = _attempt_labels(
            metrics, self._operation, self._protocol, attempt.replica, *ending, *result, source
        )
        metrics.attempt_duration.record(now - state.started, labels, within)
        if self._protocol == "http" and outcome.result != "cancelled":
            labels = metrics.client_labels(call.sender.describe(attempt.replica, attempt.number))
            labels = labels | result_attributes("http", *result)
            metrics.http_client.record(now - state.started, labels, within)

    def call_ended(
        self,
        call: CallRecord,
        reason: StopReason,
        outcome: Outcome | None,
        error: Exception | None,
        fell_back: bool,
    ) -> None:
        metrics, engine, route, own = self._metrics, call.engine, call.route, self._labels
        seconds, within = clock.now() - call.limits.started, call.context
        ending = {**own, "hedgerow.call.stop_reason": reason}
        if reason != "ok":
            ending |= endings.call_failure(call, reason, outcome, error)
            if "error.type" in ending:
                ending["error.type"] = self._error_type(outcome, error)
        metrics.call_duration.record(seconds, ending, within)
        if self._protocol == "grpc":
            # A whole call is charged to no one of several replicas: the last one tried is often healthy.
            self._server_labels = self._server_labels or metrics.client_labels(
                call.sender.describe(route.discovery.known_as or route.target.name, 1)
            )
            status = endings.status_of(route, outcome, reason)
            result = result_attributes("grpc", status, ending.get("error.type"))
            metrics.rpc_client.record(seconds, self._server_labels | result, within)
        if reason == "ok":
            if engine.last is not None and engine.last.kind == "hedge":
                metrics.hedges_won.add(1, own, within)
        elif not endings.blames_the_caller(route, outcome):
            metrics.give_ups.add(1, ending, within)
        if fell_back:
            metrics.fallbacks.add(1, own, within)
        if skipped := endings.skipped_hedge(call):
            metrics.hedges_skipped.add(1, own | {"hedgerow.hedge.skip_reason": skipped}, within)
        for cause, waited in engine.waits.in_line.items() if engine.waits else ():
            metrics.line_wait.record(waited, own | {"hedgerow.line.cause": cause}, within)

    def _error_type(self, outcome: Outcome | None, error: Exception | None) -> str | None:
        name = failure_name(self._protocol, outcome, error)
        return name if name is None or self._metrics.error_types.admits(name) else OTHER
