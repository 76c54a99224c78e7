"""The metric instruments of one provider."""

import functools

from opentelemetry.metrics import MeterProvider

from hedgerow._telemetry.gauges import Gauges
from hedgerow._telemetry.labels import LABEL_SETS, REPLICA_SERIES, REPLICA_SETS, Bounded, LabelTable

# The instrumentation scope: its name and version.
SCOPE = ("hedgerow", "0.3.0")

# Those that the semantic conventions advise. Our own reach further: calls wait, and replicas can be near.
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0)
_OWN_BUCKETS = (0.001, 0.0025, *_BUCKETS, 30.0, 60.0)


class Metrics:
    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter(*SCOPE)
        conventional = functools.partial(
            meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_BUCKETS
        )
        histogram = functools.partial(conventional, explicit_bucket_boundaries_advisory=_OWN_BUCKETS)
        counter = meter.create_counter
        self.client_labels = LabelTable()
        self.target_labels = LabelTable(REPLICA_SETS)
        self.server_labels = LabelTable()
        self.error_types = Bounded(LABEL_SETS)
        self.replica_series = Bounded(REPLICA_SERIES)
        self.gauges = Gauges(meter)

        self.rpc_client = conventional(
            "rpc.client.call.duration", description="gRPC calls, with all attempts"
        )
        self.http_client = conventional("http.client.request.duration", description="HTTP attempts")
        self.call_duration = histogram("hedgerow.call.duration", description="Calls, with attempts and waits")
        self.attempt_duration = histogram(
            "hedgerow.attempt.duration", description="Attempts, cancelled or not"
        )
        self.line_wait = histogram(
            "hedgerow.line.wait.duration", description="Time that a call spent in line"
        )
        self.attempts = counter("hedgerow.attempts", "{attempt}", "Attempts, by kind and outcome")
        self.give_ups = counter("hedgerow.give_ups", "{call}", "Failed calls, by stop reason")
        self.hedges_won = counter("hedgerow.hedges.won", "{call}", "Calls that a hedge answered")
        self.hedges_skipped = counter(
            "hedgerow.hedges.skipped", "{call}", "Hedges that were due and not sent"
        )
        self.fallbacks = counter("hedgerow.fallbacks", "{call}", "Calls that a fallback answered")

        self.server = {
            "grpc": conventional("rpc.server.call.duration", description="gRPC calls served"),
            "http": conventional("http.server.request.duration", description="HTTP requests served"),
        }
        self.time_left = histogram(
            "hedgerow.deadline.remaining", description="Time left on a request's arrival"
        )
        self.shed = counter("hedgerow.shed", "{request}", "Requests refused for overload")
        self.replays = counter("hedgerow.replays", "{request}", "Stored answers sent again")


# A provider takes each gauge once, and its label tables must outlive any one client.
metrics_of = functools.lru_cache(maxsize=16)(Metrics)
