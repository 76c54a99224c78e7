"""Metrics for Prometheus to scrape. Hedgerow uses the global provider, or one that it is given."""

import prometheus_client
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.resources import Resource


def serve_metrics(service, port):
    """Give the provider, and the server that shows its metrics on loopback."""
    provider = MeterProvider([PrometheusMetricReader()], Resource.create({"service.name": service}))
    server, _ = prometheus_client.start_http_server(port, "127.0.0.1")
    return provider, server
