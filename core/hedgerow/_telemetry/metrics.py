"""The metric instruments of one provider."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry.metrics import CallbackOptions, Histogram, MeterProvider, Observation

from hedgerow._telemetry.gauges import Gauges
from hedgerow._telemetry.labels import LABEL_SETS, REPLICA_SERIES, REPLICA_SETS, Bounded, LabelTable, Pairs

# The instrumentation scope: its name and version.
SCOPE = ("hedgerow", "0.3.0")

# The semantic conventions advise the first. Ours are wider, since calls can wait and replicas can be near.
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0)
_OWN_BUCKETS = (0.001, 0.0025, *_BUCKETS, 30.0, 60.0)


class Metrics:
    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter(*SCOPE)
        counter = meter.create_counter

        def seconds(name: str, description: str, buckets: Sequence[float] = _OWN_BUCKETS) -> Histogram:
            return meter.create_histogram(name, "s", description, explicit_bucket_boundaries_advisory=buckets)

        self.client_labels = LabelTable()
        self.target_labels = LabelTable(REPLICA_SETS)
        self.server_labels = LabelTable()
        self.error_types = Bounded(LABEL_SETS)
        self.replica_series = Bounded(REPLICA_SERIES)
        self.gauges = Gauges(meter)
        self.of_route: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()  # `RouteMetrics`

        self.rpc_client = seconds("rpc.client.call.duration", "gRPC calls, with all attempts", _BUCKETS)
        self.http_client = seconds("http.client.request.duration", "HTTP attempts", _BUCKETS)
        self.call_duration = seconds("hedgerow.call.duration", "Calls, with attempts and waits")
        self.attempt_duration = seconds("hedgerow.attempt.duration", "Attempts, cancelled or not")
        self.line_wait = seconds("hedgerow.line.wait.duration", "Time that a call spent in line")
        self.give_ups = counter("hedgerow.give_ups", "{call}", "Failed calls, by stop reason")
        self.hedges_won = counter("hedgerow.hedges.won", "{call}", "Calls that a hedge answered")
        self.hedges_skipped = counter(
            "hedgerow.hedges.skipped", "{call}", "Hedges that were due and not sent"
        )
        self.fallbacks = counter("hedgerow.fallbacks", "{call}", "Calls that a fallback answered")

        # Each recording costs about 20 µs, so attempts are counted here and read at each export.
        self.attempt_counts: dict[Pairs, dict[tuple[str, str], int]] = {}
        meter.create_observable_counter(
            "hedgerow.attempts", [self._count_attempts], "{attempt}", "Attempts, by kind and outcome"
        )

        self.server = {
            "grpc": seconds("rpc.server.call.duration", "gRPC calls served", _BUCKETS),
            "http": seconds("http.server.request.duration", "HTTP requests served", _BUCKETS),
        }
        self.time_left = seconds("hedgerow.deadline.remaining", "Time left on a request's arrival")
        self.shed = counter("hedgerow.shed", "{request}", "Requests refused for overload")
        self.replays = counter("hedgerow.replays", "{request}", "Stored answers sent again")

    def _count_attempts(self, options: CallbackOptions) -> Iterator[Observation]:
        for operation, counts in self.attempt_counts.copy().items():
            for (kind, outcome), count in counts.copy().items():
                ending = {"hedgerow.attempt.kind": kind, "hedgerow.attempt.outcome": outcome}
                yield Observation(count, dict(operation) | ending)


_of_provider: weakref.WeakKeyDictionary[MeterProvider, Metrics] = weakref.WeakKeyDictionary()
_creating = threading.Lock()


def metrics_of(provider: MeterProvider) -> Metrics:
    """A provider takes each observed instrument once, and its label tables must outlive any one client."""
    if provider not in _of_provider:
        with _creating:
            _of_provider[provider] = _of_provider.get(provider) or Metrics(provider)
    return _of_provider[provider]
