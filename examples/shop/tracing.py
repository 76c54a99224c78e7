"""The OpenTelemetry SDK's usual set-up. Hedgerow uses the global provider, or one that it is given."""

import os

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor


def tracer_provider(service):
    provider = TracerProvider(resource=Resource.create({"service.name": service}))
    if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
        # In batches, from a thread of its own: a backend that is slow or down holds up no call.
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider
