"""CPU added to a call that succeeds at once, beside what Hedgerow replaces."""

import argparse
import asyncio
import contextlib
import fnmatch
import functools
import http.client
import pathlib
import statistics
import sys
import time
from typing import NamedTuple
from unittest import mock

import grpc
import httpx
import httpx_retries
import tenacity
from opentelemetry import propagate, trace
from opentelemetry.instrumentation import grpc as otel_grpc
from opentelemetry.instrumentation import httpx as otel_httpx
from opentelemetry.instrumentation.grpc import grpcext
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import hedgerow_grpc
import hedgerow_http
from benchmarks import servers
from benchmarks.support import IMAGES, added, in_process, paired_rounds, print_table, pyplot, sdk, serving
from hedgerow import Hedge, Policy
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub

HERE = pathlib.Path(__file__).parent.parent
SOURCES = ("core", "interceptors", "middleware")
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
    "hedgerow.deadline.source": "call",
    "hedgerow.deadline.kind": "hard",
}
HTTP_STARTED = {
    "http.request.method": "GET",
    "server.address": "127.0.0.1",
    "server.port": 8000,
    "url.full": "http://127.0.0.1:8000/bare/1",
    "hedgerow.attempt.number": 1,
    "hedgerow.attempt.kind": "first",
}
OPERATION = {"hedgerow.target": "127.0.0.1:50051"} | dict.fromkeys(
    ("hedgerow.operation", "rpc.method"), STARTED["rpc.method"]
)
ATTEMPT = OPERATION | {"hedgerow.attempt.kind": "first", "hedgerow.attempt.outcome": "ok"}
DURATIONS = {
    "attempt": ATTEMPT | {"hedgerow.replica": "127.0.0.1:50051", "rpc.status_code": "OK"},
    "call": OPERATION | {"hedgerow.call.stop_reason": "ok"},
    "rpc": {name: STARTED[name] for name in STARTED if "hedgerow" not in name} | {"rpc.status_code": "OK"},
}
ATTEMPT_ENDED = {"rpc.status_code": "OK", "hedgerow.attempt.outcome": "ok"}
CALL_ENDED = {"hedgerow.call.attempts": 1, "hedgerow.call.stop_reason": "ok"}
retrying = tenacity.retry(
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_random_exponential(0.05, max=2),
    retry=tenacity.retry_if_exception_type(grpc.RpcError),
    reraise=True,
)


class Row(NamedTuple):
    """`variant` is the key of Hedgerow's call, `base` that of the call it adds to, and `peer` a rival's."""

    client: str
    variant: str
    case: str
    peer: str
    peer_name: str
    base: str = "bare"

    @property
    def name(self):
        return f"{self.client}/{self.variant}"


class Result(NamedTuple):
    """In microseconds: the bare call, and what Hedgerow, its peer and the other checkout add."""

    row: Row
    bare: float
    ours: float
    peer: float
    other: float | None


def grpc_rows(client):
    both = "tenacity + instrumentation"
    return [
        Row(client, "traced", "every span sampled", "traced-peer", both),
        Row(client, "no-call-spans", "the same with call_spans=False", "traced-peer", both),
        Row(client, "sampled", "1% sampled", "sampled-peer", both),
        Row(client, "untraced", "no SDK", "untraced-peer", "tenacity"),
        Row(client, "metrics", "metrics on, 1% sampled", "sampled-peer", f"{both}, with no metrics"),
        Row(client, "metrics", "what metrics add to 1% sampled", "recordings", "by hand", base="sampled"),
        Row(client, "hedging", "no SDK, hedging policy", "untraced-peer", "tenacity"),
        Row(client, "two-spans", "by hand: two spans", "traced-peer", both),
        Row(client, "one-span", "by hand: one span", "traced-peer", both),
        Row(client, "sampled-span", "by hand: one span, 1% sampled", "sampled-peer", both),
    ]


def httpx_rows(client):
    both = "httpx-retries + instrumentation"
    return [
        Row(client, "traced", "every span sampled", "traced-peer", both),
        Row(client, "no-call-spans", "the same with call_spans=False", "traced-peer", both),
        Row(client, "deadline", "every span sampled, with a deadline", "traced-peer", f"{both}, with none"),
        Row(client, "two-spans", "by hand: two spans", "traced-peer", both),
        Row(client, "untraced", "no SDK", "bare", "the bare call itself"),
        Row(client, "hedging", "no SDK, hedging policy", "bare", "the bare call itself"),
    ]


ROWS = [
    *grpc_rows("grpc-sync"),
    Row("grpc-sync", "future", "by hand: future().result()", "untraced-peer", "tenacity"),
    *grpc_rows("grpc-aio"),
    *httpx_rows("httpx-sync"),
    *httpx_rows("httpx-async"),
    Row("asgi", "traced", "every span sampled", "traced-peer", "instrumentation"),
    Row("asgi", "traced", "the same", "lean-peer", "instrumentation, with one span"),
]
PLOTTED = ("traced", "no-call-spans", "sampled", "untraced")
UNPLOTTED = ("bare", "lean-peer")


async def cpu_per_call(call, asynchronous):
    started = time.process_time()
    for _ in range(CALLS):
        await call() if asynchronous else call()
    return (time.process_time() - started) / CALLS * 1e6


def by_hand(send, asynchronous, provider, started, call_span=False):
    """The SDK's share: the spans and headers that a call must have, around a bare `send(headers)`."""
    tracer = provider.get_tracer("benchmark")

    def begin():
        outer = tracer.start_span("call") if call_span else None
        parent, headers = outer and trace.set_span_in_context(outer), {}
        inner = tracer.start_span("attempt", parent, trace.SpanKind.CLIENT, started)
        propagate.inject(headers, trace.set_span_in_context(inner))
        return outer, inner, headers

    def end(outer, inner):
        inner.set_attributes(ATTEMPT_ENDED), inner.end()
        if outer:
            outer.set_attributes(CALL_ENDED), outer.end()

    def blocking():
        outer, inner, headers = begin()
        send(headers)
        end(outer, inner)

    async def awaiting():
        outer, inner, headers = begin()
        await send(headers)
        end(outer, inner)

    return awaiting if asynchronous else blocking


def grpc_calls(address, asynchronous):
    provider, sampling = sdk(), sdk(share=0.01)
    meters = MeterProvider([InMemoryMetricReader()], shutdown_on_exit=False)
    plain = functools.partial((grpc.aio if asynchronous else grpc).insecure_channel, address)
    intercept = (hedgerow_grpc.aio if asynchronous else hedgerow_grpc).intercept_channel

    def instrumented(provider):
        if asynchronous:
            return plain(interceptors=otel_grpc.aio_client_interceptors(provider))
        return grpcext.intercept_channel(plain(), otel_grpc.client_interceptor(provider))

    def reader(channel):
        read = WitnessStub(channel).Read

        async def awaiting(**options):
            return await read(NOTE, timeout=5, **options)

        return awaiting if asynchronous else lambda **options: read(NOTE, timeout=5, **options)

    bare, method = reader(plain()), WitnessStub(plain()).Read

    def send(headers):
        return bare(metadata=(("x-request-timeout-ms", "4999"), *headers.items()))

    meter = meters.get_meter("benchmark")
    recordings = [(meter.create_histogram(name).record, labels) for name, labels in DURATIONS.items()]

    def recorded():
        """The SDK's share of metrics: the three recordings of a call, with labels that are ready."""
        for record, labels in recordings:
            record(0.001, labels)
        return bare()

    return {
        "bare": bare,
        "recordings": recorded,
        "traced": reader(intercept(plain(), tracer_provider=provider)),
        "no-call-spans": reader(intercept(plain(), tracer_provider=provider, call_spans=False)),
        "traced-peer": retrying(reader(instrumented(provider))),
        "sampled": reader(intercept(plain(), tracer_provider=sampling)),
        "metrics": reader(intercept(plain(), tracer_provider=sampling, meter_provider=meters)),
        "sampled-peer": retrying(reader(instrumented(sampling))),
        "two-spans": by_hand(send, asynchronous, provider, STARTED, call_span=True),
        "one-span": by_hand(send, asynchronous, provider, STARTED),
        "sampled-span": by_hand(send, asynchronous, sampling, STARTED),
        "future": lambda: method.future(NOTE, timeout=5).result(),
        "untraced": reader(intercept(plain())),
        "untraced-peer": retrying(reader(plain())),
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
        "no-call-spans": hedgerow_http.intercept_client(client(), tracer_provider=provider, call_spans=False),
        "deadline": hedgerow_http.intercept_client(client(), Policy(timeout=5), tracer_provider=provider),
        "traced-peer": client(transport=httpx_retries.RetryTransport(traced)),
        "untraced": hedgerow_http.intercept_client(client()),
        "hedging": hedgerow_http.intercept_client(client(), NEVER_HEDGES),
    }
    calls = {name: functools.partial(each.get, f"http://{address}/bare/1") for name, each in clients.items()}
    calls["two-spans"] = by_hand(
        lambda headers: calls["bare"](headers=headers), asynchronous, provider, HTTP_STARTED, call_span=True
    )
    return calls


def asgi_costs(address):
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

    paths = {"bare": "bare", "traced": "hedgerow", "traced-peer": "peer", "lean-peer": "lean-peer"}
    return {name: functools.partial(server_cpu, path) for name, path in paths.items()}


def costs_of(client, address):
    """For each variant, an async function that gives its cost in one round."""
    if client == "asgi":
        return asgi_costs(address)
    asynchronous = not client.endswith("-sync")
    calls = (grpc_calls if client.startswith("grpc") else httpx_calls)(address, asynchronous)
    return {name: functools.partial(cpu_per_call, call, asynchronous) for name, call in calls.items()}


def work(pipe, client, address):
    """Runs in a process of its own. It is sent a variant's name, and answers with its cost in one round."""

    async def answer():
        variants = costs_of(client, address)
        while True:
            pipe.send(await variants[pipe.recv()]())

    asyncio.run(answer())


@contextlib.contextmanager
def worker(client, checkout):
    """Gives an async function from a variant's name to its cost, with Hedgerow imported from `checkout`."""

    async def cost(name):
        pipe.send(name)
        return pipe.recv()

    with contextlib.ExitStack() as stack:
        # A new process starts with the import path of this one.
        with mock.patch("sys.path", [*(str(checkout / folder) for folder in SOURCES), *sys.path]):
            serve = servers.grpc_leaf if client.startswith("grpc") else servers.asgi_variants
            pipe = stack.enter_context(in_process(work, client, stack.enter_context(serving(serve))))
        yield cost


async def measure(rows, rounds, beside):
    results = []
    for client in dict.fromkeys(row.client for row in rows):
        chosen = [row for row in rows if row.client == client]
        needed = sorted({"bare", *(name for row in chosen for name in (row.variant, row.base, row.peer))})
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(worker(client, each)) for each in (HERE, beside) if each]
            variants = {(cost, name): functools.partial(cost, name) for cost in workers for name in needed}
            costs = await paired_rounds(variants, rounds)
        ours, *others = ({name: costs[cost, name] for name in needed} for cost in workers)
        bare = statistics.median(ours["bare"])
        for row in chosen:
            peer = bare if row.peer == "bare" else added(ours, row.peer)
            other = added(others[0], row.variant, row.base) if others else None
            results.append(Result(row, bare, added(ours, row.variant, row.base), peer, other))
    return results


def plot(results):
    results = [each for each in results if each.row.variant in PLOTTED and each.row.peer not in UNPLOTTED]
    figure, axes = pyplot().subplots(figsize=(8, 5.2), layout="constrained")
    places = range(len(results))
    for shift, column, label, color in [
        (-0.2, 2, "Hedgerow", "tab:green"),
        (0.2, 3, "what it replaces", "silver"),
    ]:
        bars = axes.barh(
            [at + shift for at in places], [each[column] for each in results], 0.4, label=label, color=color
        )
        axes.bar_label(bars, fmt="%.0f", padding=2)
    labels = [f"{row.client}, {row.case}" for row, *_ in results]
    axes.set(yticks=places, yticklabels=labels, xlabel="added CPU per call (µs)")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(IMAGES / "overhead.png")


def cells(row, bare, ours, peer, other):
    def compared(theirs):
        return f"{theirs:.0f}", f"{ours / theirs:.2f}x"

    case = f"{row.client}, {row.case}", f"{bare:.0f}", f"{ours:.0f}", row.peer_name
    return *case, *compared(peer), *(() if other is None else compared(other))


def main():
    names = ", ".join(dict.fromkeys(row.name for row in ROWS))
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"The rows are {names}.")
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument(
        "--rows", nargs="+", help="names or patterns, such as 'grpc-*/sampled'; makes no plot"
    )
    parser.add_argument("--beside", type=pathlib.Path, help="another checkout to measure in the same rounds")
    options = parser.parse_args()
    if options.beside and not all((options.beside / folder).is_dir() for folder in SOURCES):
        parser.error(f"{options.beside} is not a checkout of Hedgerow")
    for pattern in options.rows or ():
        if not any(fnmatch.fnmatch(row.name, pattern) for row in ROWS):
            parser.error(f"no row matches {pattern!r}; they are {names}")
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row.name, each) for each in options.rows or ["*"])]
    results = asyncio.run(measure(rows, options.rounds, options.beside))
    header = ["Case", "Bare (µs)", "Hedgerow adds", "Peer", "Peer adds", "Ratio"]
    if options.beside:
        header += ["The other checkout adds", "Ratio"]
    print_table(header, [cells(*result) for result in results])
    if not options.rows:
        plot(results)


if __name__ == "__main__":
    main()
