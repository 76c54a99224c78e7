"""The metrics of calls. Each is recorded in the context of its span, which an exemplar then names."""

from hedgerow._base import clock
from hedgerow._base.outcome import Outcome, StopReason
from hedgerow._calling import endings
from hedgerow._calling.attempt import LiveAttempt
from hedgerow._calling.record import CallRecord
from hedgerow._calling.route import Route
from hedgerow._telemetry.labels import OTHER, Labels
from hedgerow._telemetry.metrics import Metrics
from hedgerow._telemetry.providers import result_attributes


class RouteMetrics:
    def __init__(self, route: Route, metrics: Metrics) -> None:
        self._metrics = metrics
        self._operation = {"hedgerow.target": route.target.name, "hedgerow.operation": route.name}
        if route.operation.protocol == "grpc":
            self._operation["rpc.method"] = route.name
        self._labels = metrics.target_labels(self._operation)
        metrics.gauges.targets.add(self._labels["hedgerow.target"])
        if route.operation.replicas is not None:
            metrics.gauges.replica_sets[route.operation.replicas] = route.target.name
        metrics.of_route[route] = self

    def attempt_ended(self, call: CallRecord, attempt: LiveAttempt, outcome: Outcome) -> None:
        metrics, state, now, within = self._metrics, attempt.state, clock.now(), attempt.context
        result = self._bounded(endings.attempt_result(call, attempt, outcome))
        if call.route.operation.protocol == "http" and outcome.result != "cancelled":
            labels = metrics.client_labels(call.sender.describe(attempt.replica, attempt.number))
            metrics.http_client.record(now - state.started, labels | result, within)
        kind = {
            "hedgerow.attempt.kind": state.kind,
            "hedgerow.attempt.outcome": endings.outcome_name(outcome),
        }
        metrics.attempts.add(1, self._labels | kind, within)
        where = metrics.target_labels(self._operation | {"hedgerow.replica": attempt.replica})
        labels = {**where, **kind, **result}
        if source := endings.timeout_source(call, state, outcome, now):
            labels["hedgerow.deadline.source"] = source
        if labels["hedgerow.replica"] != OTHER and not metrics.replica_series.admits(tuple(labels.values())):
            labels["hedgerow.replica"] = OTHER
        metrics.attempt_duration.record(now - state.started, labels, within)

    def call_ended(
        self,
        call: CallRecord,
        seconds: float,
        reason: StopReason,
        outcome: Outcome | None,
        error: Exception | None,
        fell_back: bool,
    ) -> None:
        metrics, engine, route, own = self._metrics, call.engine, call.route, self._labels
        within = call.context
        failure = {} if reason == "ok" else self._bounded(endings.call_failure(call, reason, outcome, error))
        ending = {**own, **failure, "hedgerow.call.stop_reason": reason}
        metrics.call_duration.record(seconds, ending, within)
        if route.operation.protocol == "grpc":
            result = result_attributes(
                "grpc", endings.status_of(route, outcome, reason), failure.get("error.type")
            )
            # A whole call is charged to no one of several replicas: the last one tried is often healthy.
            server = call.sender.describe(route.discovery.known_as or route.target.name, 1)
            metrics.rpc_client.record(seconds, metrics.client_labels(server) | result, within)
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

    def _bounded(self, result: Labels) -> Labels:
        if "error.type" in result and not self._metrics.error_types.admits(result["error.type"]):
            result["error.type"] = OTHER
        return result
