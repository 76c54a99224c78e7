"""The example shop's three processes as one chain, and the programs that run them."""

import asyncio
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import httpx
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

import hedgerow_grpc
from examples.rig.chain import BY_HAND, HEDGEROW, NO_KEYS, Chain, running_chain
from examples.rig.faults import Faults
from examples.rig.processes import ROOT
from examples.shop.orders import INVENTORY_POLICY
from protos import shop_pb2, shop_pb2_grpc
from tests.support import eventually, free_port, wait_for_port

READ, HEDGED_READ, CHECKOUT = "GET /products/spade", "GET /delivery/spade", "POST /checkout/spade"
STALL = 10.0  # far longer than any pause of a busy machine


def distinct_reads(count):
    return [f"GET /products/item-{number}" for number in range(count)]


@pytest.fixture(scope="module", autouse=True)
def no_outside_backend():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("OTEL_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="module")
def chain(no_outside_backend):
    chain = Chain()
    try:
        asyncio.run(chain.start())
        yield chain
    finally:
        chain.stop()


async def get_within(chain, milliseconds):
    """A caller without Hedgerow, who waits for the edge's answer however late it is."""
    async with httpx.AsyncClient(base_url=chain.addresses[HEDGEROW]["edge"], trust_env=False) as client:
        return await client.get("/products/spade", headers={"x-request-timeout-ms": str(milliseconds)})


async def test_a_deadline_shrinks_at_each_hop(chain):
    faults = {"orders": Faults("stall", seconds=0.03), "inventory": Faults("stall", seconds=STALL)}
    run = await chain.run([READ], deadline=0.3, **faults)
    (edge,), (orders,), (inventory,) = run.edge, run.orders, run.inventory
    assert 0.3 > edge.time_left > orders.time_left
    assert orders.time_left - 0.03 > inventory.time_left > 0
    assert inventory.cut_short
    assert not run.successes


async def test_async_work_stops_at_the_deadline(chain):
    chain.reset(orders=Faults("stall", seconds=STALL))
    response = await get_within(chain, 300)
    arrivals = await chain.arrivals()
    assert response.status_code == 504
    (orders,) = arrivals["orders"]
    assert orders.cut_short
    assert orders.time_left <= orders.seconds < 2
    assert not arrivals["inventory"]


@pytest.mark.parametrize(("variant", "expected"), [(HEDGEROW, 3), (BY_HAND, 27)])
async def test_three_retrying_layers_and_a_dead_leaf(chain, variant, expected):
    run = await chain.run([READ], variant, inventory=Faults("fail"))
    assert len(run.inventory) == expected
    assert not run.successes


async def test_an_outage_adds_next_to_no_load(chain):
    run = await chain.run(distinct_reads(1000), at_once=8, inventory=Faults("fail"))
    arrivals = Counter(arrival.sku for arrival in run.inventory)
    assert len(arrivals) == 1000
    assert max(arrivals.values()) <= 3
    assert 1000 < len(run.inventory) <= 1050
    assert {answer.response.status_code for answer in run.answers} == {503}


@pytest.mark.parametrize("hop", ["orders", "inventory"])
async def test_one_error_in_ten_is_absorbed(chain, hop):
    script = ["fail"] * 120 + ["ok"] * 1080
    random.Random(0).shuffle(script)
    run = await chain.run(distinct_reads(1000), at_once=8, **{hop: Faults(" ".join(script))})
    arrivals = getattr(run, hop)
    assert sum(arrival.fault == "fail" for arrival in arrivals) >= 100
    assert run.successes >= 980
    assert len(arrivals) <= 1120


def assert_hedge_won(arrivals):
    loser, winner = arrivals
    assert loser.cut_short and not winner.cut_short
    assert winner.started < loser.ended < loser.started + 2


async def test_a_slow_read_is_hedged(chain):
    run = await chain.run([HEDGED_READ], inventory=Faults("stall ok", seconds=STALL))
    assert run.answers[0].response.json() == {"days": 1}
    assert_hedge_won(run.inventory)


async def test_a_blocking_caller_hedges_too(chain):
    chain.reset(inventory=Faults("stall ok", seconds=STALL))
    raw = grpc.insecure_channel(chain.addresses[HEDGEROW]["inventory"][0])
    with hedgerow_grpc.intercept_channel(raw, INVENTORY_POLICY) as channel:
        grpc.channel_ready_future(raw).result(10)
        assert shop_pb2_grpc.InventoryStub(channel).Locate(shop_pb2.Item(sku="spade")).nearby
        # Before the channel closes, since that would cancel the loser too.
        assert_hedge_won((await chain.arrivals())["inventory"])


@pytest.mark.parametrize(
    ("variant", "hop", "arrivals", "bought", "succeeds"),
    [
        pytest.param(NO_KEYS, "edge", 1, 1, False, id="an HTTP write"),
        pytest.param(NO_KEYS, "orders", 1, 1, False, id="a gRPC write"),
        pytest.param(HEDGEROW, "edge", 2, 1, True, id="a keyed HTTP write"),
        pytest.param(HEDGEROW, "inventory", 2, 1, True, id="a keyed gRPC write"),
        pytest.param(HEDGEROW, "orders", 1, 1, False, id="a gRPC write below a keyed one"),
        pytest.param(BY_HAND, "edge", 2, 2, True, id="but twice by hand"),
    ],
)
async def test_a_write_whose_answer_is_lost_runs_once(chain, variant, hop, arrivals, bought, succeeds):
    before = await chain.stock(variant)
    run = await chain.run([CHECKOUT], variant, **{hop: Faults("lose ok")})
    assert before - await chain.stock(variant) == bought
    assert len(getattr(run, hop)) == arrivals
    assert run.answers[0].ok == succeeds


async def test_a_sold_out_item_is_not_retried(chain):
    run = await chain.run(["POST /checkout/unicorn"])
    assert run.answers[0].response.status_code == 409
    assert len(run.edge) == 1


async def test_the_leafs_pushback_is_waited_out(chain):
    run = await chain.run([READ], inventory=Faults("limit ok", seconds=0.2))
    refused, served = run.inventory
    assert served.started - refused.ended >= 0.2
    assert run.successes == len(run.edge) == len(run.orders) == 1


async def test_pushback_that_does_not_fit_reaches_the_http_caller(chain):
    chain.reset(inventory=Faults("limit", seconds=0.2))
    response = await get_within(chain, 215)  # the edge's margin leaves less than the wait
    assert response.status_code == 503
    assert (response.headers["retry-after"], response.headers["retry-after-ms"]) == ("1", "200")
    assert len((await chain.arrivals())["inventory"]) == 1


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if (self.path, self.headers["content-type"]) == ("/v1/traces", "application/x-protobuf"):
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                service = attributes_of(batch.resource)["service.name"]
                self.server.spans += [(service, span) for scope in batch.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def attributes_of(message):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in message.attributes}


@pytest.fixture
def exported(monkeypatch):
    """Every (service, span) that a process started in this test sends by OTLP, decoded."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server.spans
        server.shutdown()


async def test_otlp_carries_one_trace_with_a_span_for_each_attempt(exported):
    async with running_chain() as chain:
        run = await chain.run([READ], inventory=Faults("fail fail ok"))
        (trace,) = {span.trace for span in chain.spans()}
    spans = sorted(
        (pair for pair in exported if pair[1].trace_id.hex() == trace),
        key=lambda pair: pair[1].start_time_unix_nano,
    )

    def outline(parent=b"", depth=0):
        for service, span in spans:
            if span.parent_span_id == parent:
                yield depth, service, Span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"), span.name
                yield from outline(span.span_id, depth + 1)

    product, stock = "shop.Orders/GetProduct", "shop.Inventory/GetStock"
    assert len(spans) == 13
    assert list(outline()) == [
        (0, "shopper", "INTERNAL", "call GET"),
        (1, "shopper", "CLIENT", "GET"),
        (2, "edge", "SERVER", "GET /products/{sku}"),
        (3, "edge", "INTERNAL", f"call {product}"),
        (4, "edge", "CLIENT", product),
        (5, "orders", "SERVER", product),
        (6, "orders", "INTERNAL", f"call {stock}"),
        *[(7, "orders", "CLIENT", stock), (8, "inventory", "SERVER", stock)],
        *[(7, "orders", "CLIENT", f"{stock} (retry)"), (8, "inventory", "SERVER", stock)] * 2,
    ]
    attempts = [span for service, span in spans if (service, span.kind) == ("orders", Span.SPAN_KIND_CLIENT)]
    assert len(attempts) == len(run.inventory)
    assert [
        [attributes_of(span)[f"hedgerow.attempt.{name}"] for name in ("number", "kind", "outcome")]
        for span in attempts
    ] == [[1, "first", "failed"], [2, "retry", "failed"], [3, "retry", "ok"]]
    assert [span.status.code == Status.STATUS_CODE_ERROR for span in attempts] == [True, True, False]


@contextlib.contextmanager
def program(module, *arguments, folder):
    """Runs in `folder`, which also takes its temporary files, as a process group like a terminal's job."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(folder), "COLUMNS": "80"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    command = [sys.executable, "-m", module, *arguments]
    with psutil.Popen(command, cwd=folder, env=environment, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def read_until(process, text):
    assert any(text in line for line in process.stdout), f"it ended before printing {text!r}"


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_the_demo_plays_every_scene(tmp_path, exported):
    with program("examples.demo", folder=tmp_path) as demo:
        read_until(demo, "An outage")
        services = demo.children()
        output = demo.stdout.read()
        assert demo.wait() == 0, output
    for row in (
        r"Most for one request +27 +[23]\n",
        r"Cancelled there +0 +[1-9]",
        r"Jobs stopped early +0 of \d+ +(\d+) of \1\n",
        r"Succeeded +\d+ of 200 +200 of 200 +200 of 200",
        r"Attempts on the dead one +[2-9]\d +\d\n",
        r"Taken from stock +37 +30 +30",
        r"Hangs +1 +0\s+Orders booked +6 of 6 +6 of 6\s+Booked twice +3 +0\n",
        r"orders +#\d hedge +ok",
    ):
        assert re.search(row, re.sub(r" +\n", "\n", output)), output
    assert "Traceback" not in output
    trace = re.search(r"trace ([0-9a-f]{32})", output)[1]
    senders = {service for service, span in exported if span.trace_id.hex() == trace}
    assert senders == {"shopper", "edge", "orders", "inventory"}
    assert len(services) == 3 and not any(map(alive, services))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("moment", ["starting", "playing"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
async def test_a_stopped_demo_leaves_nothing(tmp_path, name, moment):
    with program("examples.demo", folder=tmp_path) as demo:
        await eventually(lambda: len(demo.children()) == 3, 60)
        services = demo.children()
        if moment == "playing":
            read_until(demo, "An outage")
            await asyncio.sleep(0.5)
        os.killpg(demo.pid, signal.Signals[name])  # as a terminal sends Ctrl-C
        status = demo.wait(30)
        if name == "SIGKILL":
            await eventually(lambda: not any(map(alive, services)), 30)
        else:
            assert status == 130
            assert not any(map(alive, services))
        assert "Traceback" not in demo.stdout.read()
    assert not list(tmp_path.iterdir())


def test_the_services_run_on_their_own(tmp_path, monkeypatch):
    ports = {"inventory": free_port(), "orders": free_port(), "edge": free_port()}
    monkeypatch.setenv("INVENTORY_ADDRESS", f"127.0.0.1:{ports['inventory']}")
    monkeypatch.setenv("ORDERS_ADDRESS", f"127.0.0.1:{ports['orders']}")
    monkeypatch.setenv("EDGE_PORT", str(ports["edge"]))
    with contextlib.ExitStack() as stack:
        for service in ports:
            monkeypatch.setenv("METRICS_PORT", str(metrics_port := free_port()))
            stack.enter_context(program(f"examples.shop.{service}", folder=tmp_path))
        for port in ports.values():
            wait_for_port(port)
        with httpx.Client(base_url=f"http://127.0.0.1:{ports['edge']}", trust_env=False) as client:
            first, second = (client.post("/checkout/spade", headers={"idempotency-key": "k"}) for _ in "12")
            assert (first.status_code, first.json()) == (201, second.json())
            assert client.get("/products/spade").json() == {"sku": "spade", "in_stock": 999}
            assert 'hedgerow_target="orders"' in client.get(f"http://127.0.0.1:{metrics_port}/metrics").text


def test_traces_go_to_the_backend_that_is_set(tmp_path, exported):
    with program("examples.traces", folder=tmp_path) as traces:
        output = traces.stdout.read()
        assert traces.wait() == 0, output
    sent = Counter(span.trace_id.hex() for _, span in exported)
    assert [sent[trace] for trace in re.findall(r"trace ([0-9a-f]{32})", output)] == [13, 11]


def test_traces_says_when_the_backend_is_not_there(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with program("examples.traces", folder=tmp_path) as traces:
        output = traces.stdout.read()
        assert traces.wait() == 1
    assert "takes no spans" in output and "Traceback" not in output
