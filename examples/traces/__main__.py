"""Draws a retried and a hedged trace of the shop, and sends them to any OTEL_EXPORTER_OTLP_ENDPOINT."""

import os
import sys

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import SpanExportResult
from rich.console import Console

from examples.demo.waterfall import waterfall
from examples.rig import processes
from examples.rig.chain import running_chain
from examples.rig.faults import Faults

REQUESTS = {
    "Retried": ("GET /products/spade", Faults("fail fail ok")),
    "Hedged": ("GET /delivery/spade", Faults("stall ok", seconds=1.0)),
}


def backend_takes_spans():
    try:
        return OTLPSpanExporter(timeout=3).export([]) is SpanExportResult.SUCCESS
    except OSError:  # older exporters raise
        return False


async def main():
    console = Console(highlight=False)
    exporting = bool(os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"))
    # The services export in the background, where a failure would go unseen.
    if exporting and not backend_takes_spans():
        sys.exit("The backend at OTEL_EXPORTER_OTLP_ENDPOINT takes no spans. It must speak OTLP over HTTP.")
    async with running_chain() as chain:  # its processes export their last spans as they end
        for name, (request, faults) in REQUESTS.items():
            await chain.run([request], inventory=faults)
            spans = chain.spans()
            console.print(f"[bold]{name}:[/] trace {spans[0].trace}", waterfall(spans), "")
    if exporting:
        console.print("Search your backend for these ids.")
    else:
        console.print("To see them in a backend, set OTEL_EXPORTER_OTLP_ENDPOINT; see docs/backends.md.")


if __name__ == "__main__":
    processes.run(main())
