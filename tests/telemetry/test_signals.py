"""Promise 6: spans, metrics and logs."""

import asyncio
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from fastapi import APIRouter, FastAPI
from opentelemetry import context, propagate, trace
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from opentelemetry.instrumentation.grpc import (
    GrpcAioInstrumentorClient,
    GrpcInstrumentorClient,
    server_interceptor,
)
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from starlette.responses import Response

import hedgerow_grpc
import hedgerow_http
from hedgerow import Breaker, Budget, Hedge, Policy, Retry, Shedding
from hedgerow._base import shared
from hedgerow._telemetry.labels import LABEL_SETS
from protos.witness_pb2 import Note
from tests.grpc.test_streams import drain
from tests.support import adapters, eventually
from tests.support.servers import KINDS, serving, uvicorn_serving
from tests.support.witness import DOWN, OK, Step


def check_three_attempts(adapter, spans):
    (call,), attempts = spans.calls, spans.attempts
    assert call.kind is trace.SpanKind.INTERNAL and call.status.status_code is trace.StatusCode.UNSET
    assert call.attributes["hedgerow.call.attempts"] == 3
    assert all(span.kind is trace.SpanKind.CLIENT and span.parent == call.context for span in attempts)
    assert len({span.context.trace_id for span in spans.ended}) == 1

    def column(name):
        return [span.attributes.get(name) for span in attempts]

    name = "witness.Witness/Read" if adapter in adapters.GRPC else "GET"
    assert [span.name for span in attempts] == [name, f"{name} (retry)", f"{name} (retry)"]
    assert column("hedgerow.deadline.source") == ["policy"] * 3
    assert column("hedgerow.attempt.number") == [1, 2, 3]
    assert column("hedgerow.attempt.kind") == ["first", "retry", "retry"]
    assert column("hedgerow.attempt.outcome") == ["failed", "failed", "ok"]
    assert sorted(column("hedgerow.deadline.remaining"), reverse=True) == column(
        "hedgerow.deadline.remaining"
    )
    assert attempts[1].start_time - attempts[0].end_time >= 0.045e9
    if adapter in adapters.GRPC:
        assert column("rpc.status_code") == ["UNAVAILABLE", "UNAVAILABLE", "OK"]
        assert column("rpc.method") == ["witness.Witness/Read"] * 3
    else:
        assert column("http.request.resend_count") == [None, 1, 2]
        assert column("error.type") == ["503", "503", None]


async def test_each_attempt_is_a_span_that_sends_its_own_context(adapter, connect, witness, spans):
    witness.script(Step("unavailable", wait=0.05), DOWN)
    await connect(Policy(timeout=9)).read(headers={"traceparent": "stale"})
    check_three_attempts(adapter, spans)
    sent = [int(arrival.headers["traceparent"].split("-")[2], 16) for arrival in witness.arrivals]
    assert sent == [span.context.span_id for span in spans.attempts]
    assert "interceptor" in adapter or spans.attempts[0].attributes["server.port"] == witness.port


@pytest.mark.parametrize("adapter", ["httpx", "httpx-async", "grpc-plain", "grpc-future", "grpc-aio"])
async def test_the_stock_client_instrumentation_joins_the_same_trace(
    adapter, connect, witness, spans, monkeypatch
):
    # The blocking gRPC instrumentor ignores the provider that it is given.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", spans.provider)
    kinds = {
        "httpx": HTTPXClientInstrumentor,
        "aio": GrpcAioInstrumentorClient,
        "grpc": GrpcInstrumentorClient,
    }
    stock = next(kind for name, kind in kinds.items() if name in adapter)()
    stock.instrument(tracer_provider=spans.provider)
    try:
        witness.script(Step("unavailable", wait=0.05), DOWN, OK, DOWN, Step(messages=2))
        client = connect(Policy(timeout=9))
        assert (await client.read()).answer == "ok"
        await eventually(spans.all_ended)
        check_three_attempts(adapter, spans)
        theirs = [span for span in spans.ended if span.instrumentation_scope.name != "hedgerow"]
        assert {span.parent.span_id for span in theirs} == {span.context.span_id for span in spans.attempts}
        if adapter in adapters.GRPC:
            assert await drain(client.stub.Download(Note())) == ["1", "2"]
    finally:
        stock.uninstrument()


@pytest.mark.parametrize("adapter", ["grpc-plain", "httpx"])
async def test_baggage_trace_state_and_other_propagators_are_honoured(connect, witness, monkeypatch):
    client, header = connect(), {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    for incoming in (header, header | {"tracestate": "a=b"}, header | {"baggage": "c=d"}):
        token = context.attach(propagate.extract(incoming))
        await client.read()
        context.detach(token)
        sent = witness.arrivals[-1].headers
        assert re.fullmatch("00-1{32}-[0-9a-f]{16}-01", sent["traceparent"])
        assert all(sent.get(name) == incoming.get(name) for name in ("tracestate", "baggage"))
    monkeypatch.setattr(propagate, "_HTTP_TEXT_FORMAT", CompositePropagator([]))
    await client.read()
    assert "traceparent" not in witness.arrivals[-1].headers


def server_spans(spans):
    return [span for span in spans.ended if span.kind is trace.SpanKind.SERVER]


@pytest.mark.parametrize("stock_outside", [True, False])
async def test_the_stock_asgi_instrumentation_doubles_no_server_span(spans, stock_outside):
    layers = [hedgerow_http.HedgerowMiddleware, OpenTelemetryMiddleware]
    app = Response()
    for layer in layers if stock_outside else reversed(layers):
        app = layer(app, tracer_provider=spans.provider)
    async with uvicorn_serving(app) as origin, httpx.AsyncClient(verify=False) as client:
        for _ in range(2):
            await client.get(origin)
    assert len(server_spans(spans)) == len({span.context.trace_id for span in spans.ended}) == 2


async def test_the_stock_grpc_instrumentation_doubles_no_server_span(spans):
    options = {"tracer_provider": spans.provider}
    interceptors = [server_interceptor(**options), hedgerow_grpc.ServerInterceptor(**options)]
    server = grpc.server(ThreadPoolExecutor(1), interceptors=interceptors)
    handlers = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: request)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Test", handlers)])
    raw = grpc.insecure_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    with hedgerow_grpc.intercept_channel(raw, **options) as channel:
        assert channel.unary_unary("/test.Test/Echo")(b"a") == b"a"
    server.stop(1).wait()
    assert [span.parent.span_id for span in server_spans(spans)] == [spans.attempts[0].context.span_id]


async def test_no_secret_reaches_a_span_metric_or_log(adapter, connect, witness, spans, meters, caplog):
    caplog.set_level(logging.DEBUG, "hedgerow")
    witness.script(then=DOWN)
    options = {} if adapter in adapters.GRPC else {"path": "/read?token=secret&secret&secret=="}
    to = [witness.address.replace("//", "//" if adapter == "aiohttp" else "//me:secret@")]  # it refuses both
    headers = {"authorization": "secret", "idempotency-key": "secret"}
    await connect(to=to, meter_provider=meters.provider, target="http://me:secret@stock?secret").read(
        "secret", headers=headers, **options
    )
    logged = [record.message for record in caplog.records if record.name == "hedgerow"]
    assert ["retrying" in line for line in logged] == [True, True, False] and "(attempts)" in logged[2]
    records = [vars(record) for record in caplog.records if record.name == "hedgerow"]
    for record in records:
        del record["pathname"]
    assert "secret" not in str([records, [span.to_json() for span in spans.ended], meters.metrics()])


@pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-aio", "httpx-async", "requests"])
async def test_client_metrics(adapter, connect, witness, meters):
    witness.script(Step(delay=5), OK, then=DOWN)
    policy = Policy(
        retry=Retry(initial_backoff=0),
        hedge=Hedge(delay=0.3),
        breaker=Breaker(consecutive=1),
        budget=Budget(ratio=0.1),
    )
    client = connect(policy, meter_provider=meters.provider, target="stock")
    for _ in range(3):
        await client.read()
    assert meters.by("hedgerow.attempts", "hedgerow.attempt.kind") == {"first": 2, "hedge": 1, "retry": 2}
    assert meters.by("hedgerow.give_ups", "hedgerow.call.stop_reason") == {"attempts": 1, "breaker": 1}
    assert meters.by("hedgerow.hedges.won", "hedgerow.target") == {"stock": 1}
    assert meters.by("hedgerow.budget.remaining", "hedgerow.target")["stock"] == pytest.approx(7.1)
    assert meters.by("hedgerow.breaker.state", "hedgerow.replica")[witness.address] == 2
    if adapter in adapters.GRPC:
        assert meters.by("rpc.client.call.duration", "rpc.status_code") == {"OK": 1, "UNAVAILABLE": 2}
    else:
        assert meters.by("http.client.request.duration", "http.response.status_code") == {200: 1, 503: 3}


@pytest.mark.parametrize("kind", KINDS)
async def test_server_metrics(kind, meters):
    running, release = threading.Event(), threading.Event()

    def work():
        running.set()
        release.wait(10)

    async with serving(
        kind, work, meter_provider=meters.provider, shedding=Shedding(max_concurrent=1)
    ) as ask:
        first = asyncio.create_task(ask())
        await eventually(running.is_set)
        await ask()
        release.set()
        await first
    name, refused = ("rpc.server.call", "UNAVAILABLE") if "grpc" in kind else ("http.server.request", "503")
    assert meters.by(f"{name}.duration", "error.type") == {None: 1, refused: 1}
    assert meters.by("hedgerow.shed", None) == {None: 1}


async def test_arbitrary_hosts_paths_and_methods_stay_bounded(meters, monkeypatch):
    monkeypatch.setattr(shared, "KEPT_ENTRIES", 10)
    transport = httpx.ASGITransport(
        hedgerow_http.HedgerowMiddleware(Response(), meter_provider=meters.provider)
    )
    client = hedgerow_http.intercept_client(
        httpx.AsyncClient(transport=transport), meter_provider=meters.provider
    )
    before = len(shared.everything())
    for number in range(1200):
        await client.request(f"M{number}", f"http://host{number}.test/{number}")
    assert len(shared.everything()) <= before + 1024 + 10
    assert len(meters.points("http.server.request.duration")) == 1
    for metric in meters.metrics():
        kinds = 3 if metric.name == "hedgerow.line.waiting" else 1
        assert len(metric.data.data_points) <= kinds * (LABEL_SETS + 1), metric.name
    assert sum(meters.by("hedgerow.attempts", None).values()) == 1200


@pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-aio", "httpx-async", "requests"])
@pytest.mark.parametrize("down", [False, True], ids=["stuck", "down"])
async def test_a_broken_exporter_neither_fails_nor_stalls_a_call(connect, caplog, down):
    exporting, release = threading.Event(), threading.Event()

    class Broken(SpanExporter):
        def export(self, spans):
            exporting.set()
            if down:
                raise ConnectionError
            release.wait()
            return SpanExportResult.FAILURE

    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(Broken(), max_queue_size=8, max_export_batch_size=2))
    client = connect(Policy(timeout=5), tracer_provider=provider)
    try:
        assert {(await client.read()).answer for _ in range(30)} == {"ok"} and exporting.wait(5)
    finally:
        release.set()
        provider.shutdown()
    caplog.clear()


async def test_a_route_keeps_its_prefixes_and_an_outer_span_hears_of_shedding(spans):
    app, inner, router = FastAPI(), FastAPI(), APIRouter()
    router.get("/{number}")(lambda number: None)
    router.get("")(lambda: None)
    for each in (app, inner):
        each.include_router(router, prefix="/items")
    app.mount("/shops/{shop}", inner)
    ours = hedgerow_http.HedgerowMiddleware(app, tracer_provider=spans.provider)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(ours), base_url="http://shop.test") as client:
        for path in ("/items/1", "/items", "/shops/oak/items/2"):
            assert (await client.get(path)).is_success
    assert [span.name for span in spans.ended] == [
        "GET /items/{number}",
        "GET /items",
        "GET /shops/{shop}/items/{number}",
    ]

    async def slow(scope, receive, send):
        await asyncio.sleep(0.1)
        await Response()(scope, receive, send)

    ours = hedgerow_http.HedgerowMiddleware(slow, shedding=Shedding(max_concurrent=1))
    transport = httpx.ASGITransport(OpenTelemetryMiddleware(ours, tracer_provider=spans.provider))
    async with httpx.AsyncClient(transport=transport) as client:
        await asyncio.gather(*(client.get("http://shop.test") for _ in range(2)))
    assert len(spans.having("hedgerow.request.shed")) == 1
