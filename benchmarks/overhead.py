"""CPU added to a call that succeeds at once, beside what Hedgerow replaces."""

import argparse
import asyncio
import functools
import http.client
import statistics
import time

import grpc
import httpx
import httpx_retries
import tenacity
from opentelemetry import propagate, trace
from opentelemetry.instrumentation import grpc as otel_grpc
from opentelemetry.instrumentation import httpx as otel_httpx
from opentelemetry.instrumentation.grpc import grpcext

import hedgerow_grpc
import hedgerow_http
from benchmarks import servers
from benchmarks.support import IMAGES, added, paired_rounds, print_table, pyplot, sdk, serving
from hedgerow import Hedge, Policy
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub

CALLS = 200
NOTE = Note(text="hello")
NEVER_HEDGES = Policy(hedge=Hedge(delay=1))
STARTED = {
    "rpc.system.name": "grpc",
    "rpc.method": "witness.Witness/Read",
    "server.address": "127.0.0.1",
    "server.port": 50051,
    "hedgerow.attempt.number": 1,
    "hedgerow.attempt.kind": "first",
    "hedgerow.deadline.remaining": 5.0,
}
ATTEMPT_ENDED = {"rpc.status_code": "OK", "hedgerow.attempt.outcome": "ok"}
CALL_ENDED = {"hedgerow.call.attempts": 1, "hedgerow.call.stop_reason": "ok"}
retrying = tenacity.retry(
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_random_exponential(0.05, max=2),
    retry=tenacity.retry_if_exception_type(grpc.RpcError),
    reraise=True,
)


async def cpu_per_call(call, asynchronous):
    started = time.process_time()
    for _ in range(CALLS):
        await call() if asynchronous else call()
    return (time.process_time() - started) / CALLS * 1e6


async def measure(calls, asynchronous, rounds):
    variants = {name: functools.partial(cpu_per_call, call, asynchronous) for name, call in calls.items()}
    return await paired_rounds(variants, rounds)


def grpc_calls(address, asynchronous):
    provider = sdk()
    tracer = provider.get_tracer("benchmark")
    plain = functools.partial((grpc.aio if asynchronous else grpc).insecure_channel, address)
    intercept = (hedgerow_grpc.aio if asynchronous else hedgerow_grpc).intercept_channel
    if asynchronous:
        instrumented = plain(interceptors=otel_grpc.aio_client_interceptors(provider))
    else:
        instrumented = grpcext.intercept_channel(plain(), otel_grpc.client_interceptor(provider))

    def reader(channel):
        read = WitnessStub(channel).Read

        async def awaiting(**options):
            return await read(NOTE, timeout=5, **options)

        return awaiting if asynchronous else lambda **options: read(NOTE, timeout=5, **options)

    bare = reader(plain())

    def by_hand(described):
        """The SDK's share: the two spans around a bare call, with or without what they must say."""

        def begin():
            outer = tracer.start_span("call")
            parent, headers = trace.set_span_in_context(outer), {}
            inner = tracer.start_span(
                "attempt", parent, trace.SpanKind.CLIENT, STARTED if described else None
            )
            propagate.inject(headers, trace.set_span_in_context(inner))
            if described:
                headers["x-request-timeout-ms"] = "4999"
            return outer, inner, tuple(headers.items())

        def end(outer, inner):
            if described:
                inner.set_attributes(ATTEMPT_ENDED), outer.set_attributes(CALL_ENDED)
            inner.end(), outer.end()

        def blocking():
            outer, inner, metadata = begin()
            bare(metadata=metadata)
            end(outer, inner)

        async def awaiting():
            outer, inner, metadata = begin()
            await bare(metadata=metadata)
            end(outer, inner)

        return awaiting if asynchronous else blocking

    return {
        "bare": bare,
        "traced": reader(intercept(plain(), tracer_provider=provider)),
        "traced peer": retrying(reader(instrumented)),
        "two spans": by_hand(described=False),
        "described spans": by_hand(described=True),
        "untraced": reader(intercept(plain())),
        "untraced peer": retrying(reader(plain())),
        "hedging": reader(intercept(plain(), NEVER_HEDGES)),
    }


def httpx_calls(address, asynchronous):
    provider = sdk()
    client = httpx.AsyncClient if asynchronous else httpx.Client
    if asynchronous:
        traced = otel_httpx.AsyncOpenTelemetryTransport(httpx.AsyncHTTPTransport(), tracer_provider=provider)
    else:
        traced = otel_httpx.SyncOpenTelemetryTransport(httpx.HTTPTransport(), tracer_provider=provider)
    clients = {
        "bare": client(),
        "traced": hedgerow_http.intercept_client(client(), tracer_provider=provider),
        "deadline": hedgerow_http.intercept_client(client(), Policy(timeout=5), tracer_provider=provider),
        "traced peer": client(transport=httpx_retries.RetryTransport(traced)),
        "untraced": hedgerow_http.intercept_client(client()),
        "hedging": hedgerow_http.intercept_client(client(), NEVER_HEDGES),
    }
    return {name: functools.partial(each.get, f"http://{address}/bare/1") for name, each in clients.items()}


async def asgi_costs(address, rounds):
    connection = http.client.HTTPConnection(address)
    headers = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "x-request-timeout-ms": "2000"}

    def get(path):
        connection.request("GET", path, headers=headers)
        return connection.getresponse().read()

    async def server_cpu(variant):
        started = float(get("/cpu"))
        for _ in range(CALLS):
            get(f"/{variant}/1")
        return (float(get("/cpu")) - started) / CALLS * 1e6

    names = {"bare": "bare", "traced": "hedgerow", "traced peer": "peer", "lean peer": "lean-peer"}
    return await paired_rounds(
        {name: functools.partial(server_cpu, path) for name, path in names.items()}, rounds
    )


async def run(rounds, only):
    costs = {}
    with serving(servers.grpc_leaf) as leaf, serving(servers.asgi_variants) as web:
        for name, calls, address, asynchronous in [
            ("gRPC sync", grpc_calls, leaf, False),
            ("gRPC aio", grpc_calls, leaf, True),
            ("httpx sync", httpx_calls, web, False),
            ("httpx async", httpx_calls, web, True),
        ]:
            if only in name:
                costs[name] = await measure(calls(address, asynchronous), asynchronous, rounds)
        if only in "ASGI":
            costs["ASGI"] = await asgi_costs(web, rounds)
    return costs


def comparisons(costs):
    peers = {
        "gRPC": "tenacity + instrumentation",
        "httpx": "httpx-retries + instrumentation",
        "ASGI": "instrumentation",
    }
    for name, rounds in costs.items():
        for label, ours, peer, theirs in [
            ("tracing on", "traced", peers[name.split()[0]], "traced peer"),
            ("tracing on, with a deadline", "deadline", "the same, which has none", "traced peer"),
            ("tracing on", "traced", "two bare spans", "two spans"),
            ("tracing on", "traced", "two spans, with their attributes", "described spans"),
            ("tracing on", "traced", "instrumentation, one span", "lean peer"),
            ("no SDK", "untraced", "tenacity", "untraced peer"),
            ("no SDK, hedging policy", "hedging", "Hedgerow without one", "untraced"),
        ]:
            if ours in rounds and theirs in rounds:
                bare = statistics.median(rounds["bare"])
                yield f"{name}, {label}", bare, added(rounds, ours), peer, added(rounds, theirs)


def plot(rows):
    rows = [row for row in rows if row[3].endswith(("instrumentation", "tenacity"))]
    figure, axes = pyplot().subplots(figsize=(8, 4.2), layout="constrained")
    places = range(len(rows))
    for shift, column, label, color in [
        (-0.2, 2, "Hedgerow", "tab:green"),
        (0.2, 4, "what it replaces", "silver"),
    ]:
        bars = axes.barh(
            [at + shift for at in places], [row[column] for row in rows], 0.4, label=label, color=color
        )
        axes.bar_label(bars, fmt="%.0f", padding=2)
    axes.set(yticks=places, yticklabels=[row[0] for row in rows], xlabel="added CPU per call (µs)")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(IMAGES / "overhead.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=61)
    parser.add_argument("--only", default="", help="gRPC, httpx or ASGI; makes no plot")
    options = parser.parse_args()
    rows = list(comparisons(asyncio.run(run(options.rounds, options.only))))
    print_table(
        ["Case", "Bare (µs)", "Hedgerow adds", "Peer", "Peer adds", "Ratio"],
        [
            (c, f"{b:.0f}", f"{ours:.0f}", p, f"{theirs:.0f}", f"{ours / theirs:.2f}x")
            for c, b, ours, p, theirs in rows
        ],
    )
    if not options.only:
        plot(rows)


if __name__ == "__main__":
    main()
