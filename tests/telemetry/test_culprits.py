"""The metrics name what is at fault, and blame nothing else."""

import asyncio
import contextlib
import importlib.metadata
import logging
import socket
import ssl
import threading

import grpc
import httpx
import pytest
import trustme
from opentelemetry.metrics import NoOpMeterProvider

import hedgerow
import hedgerow_grpc.aio
import hedgerow_http
from hedgerow import Breaker, Budget, Hedge, Policy, Retry
from hedgerow._telemetry.labels import LABEL_SETS, OTHER, REPLICA_SETS, LabelTable
from hedgerow._telemetry.metrics import metrics_of
from tests.support import adapters, eventually
from tests.support.witness import DOWN, HANG, GrpcWitness, HttpWitness, Step
from tests.telemetry import connected

some_adapters = pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-aio", "httpx-async", "requests"])
both_protocols = pytest.mark.parametrize("adapter", ["grpc-aio", "httpx-async"])
AT_ONCE = Retry(initial_backoff=0)


@some_adapters
async def test_a_hung_replica_is_named_and_its_neighbour_is_not_blamed(
    adapter, connect, witness, new_witness, meters, first_replica_first
):
    witness.script(then=HANG)
    healthy, policy = new_witness(), {adapters.pattern(adapter, "read"): Policy(hedge=Hedge(delay=0.2))}
    client = connect(
        policy, [witness.address, healthy.address], target="stock", meter_provider=meters.provider
    )
    await connected(client)
    assert (await client.read()).answer == "ok"

    attempts = {
        each.attributes["hedgerow.replica"]: each for each in meters.points("hedgerow.attempt.duration")
    }
    hung, well = attempts[witness.address], attempts[healthy.address]
    assert hung.attributes["hedgerow.attempt.outcome"] == "cancelled" and hung.sum >= 0.2
    assert well.attributes["hedgerow.attempt.kind"] == "hedge"
    (call,) = meters.points("hedgerow.call.duration")
    assert call.sum >= 0.2 and call.attributes["hedgerow.operation"] == adapters.pattern(adapter, "read")
    if adapter in adapters.GRPC:
        assert meters.by("rpc.client.call.duration", "server.address", "server.port") == {("stock", None): 1}


@pytest.mark.parametrize("adapter", ["grpc-plain"])
async def test_a_breakers_refusal_is_charged_to_no_replica(connect, witness, new_witness, meters):
    other = new_witness()
    for each in (witness, other):
        each.script(then=DOWN)
    policy = Policy(retry=AT_ONCE, breaker=Breaker(consecutive=1))
    client = connect(policy, [witness.address, other.address], target="stock", meter_provider=meters.provider)
    await connected(client)
    await client.read(), await client.read()
    assert meters.by("hedgerow.give_ups", "hedgerow.call.stop_reason") == {"attempts": 1, "breaker": 1}
    assert meters.by("rpc.client.call.duration", "server.address") == {"stock": 2}
    arrived = {each.address: each.count for each in (witness, other)}
    assert meters.by("hedgerow.attempt.duration", "hedgerow.replica") == arrived


@some_adapters
async def test_a_hedge_that_the_budget_refuses_is_counted(connect, witness, meters, spans):
    witness.script(Step(delay=0.1))
    policy = Policy(hedge=Hedge(delay=0.02), budget=Budget(ratio=0.1, reserve=0))
    await connect(policy, meter_provider=meters.provider).read()
    assert witness.count == 1
    assert meters.by("hedgerow.hedges.skipped", "hedgerow.hedge.skip_reason") == {"budget": 1}
    assert spans.calls[0].attributes["hedgerow.hedge.skip_reason"] == "budget"


@pytest.mark.parametrize("adapter", ["httpx"])
@pytest.mark.parametrize(("delay", "skipped"), [(0.02, {"body": 1}), (30, {})])
async def test_a_call_that_cannot_be_hedged_counts_only_if_a_hedge_was_due(
    connect, witness, meters, delay, skipped
):
    witness.script(Step(delay=0.05))
    await connect(Policy(hedge=Hedge(delay=delay)), meter_provider=meters.provider).read(body=iter([b"a"]))
    assert meters.by("hedgerow.hedges.skipped", "hedgerow.hedge.skip_reason") == skipped


@both_protocols
async def test_an_answer_that_blames_the_caller_is_no_give_up(adapter, connect, witness, meters, caplog):
    caplog.set_level(logging.INFO, "hedgerow")
    witness.script(Step("not_found"), Step("internal"))
    client = connect(meter_provider=meters.provider)
    await client.read(), await client.read()
    absent, broken = ("NOT_FOUND", "INTERNAL") if adapter in adapters.GRPC else ("404", "500")
    assert meters.by("hedgerow.give_ups", "error.type") == {broken: 1}
    assert meters.by("hedgerow.call.duration", "error.type") == {absent: 1, broken: 1}
    assert [vars(record)["error.type"] for record in caplog.records if record.name == "hedgerow"] == [broken]


@pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-aio", "httpx", "httpx-async", "aiohttp", "requests"])
async def test_a_refusal_a_failed_handshake_and_an_unavailable_server_differ(
    adapter, connect, witness, dead_address, meters, spans
):
    witness.script(then=DOWN)
    options = {"meter_provider": meters.provider}
    await connect(Policy(retry=None), **options).read()
    await connect(Policy(retry=None), [dead_address], **options).read()

    certificate = trustme.CA().issue_cert("127.0.0.1")
    if adapter in adapters.GRPC:
        pair = (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())
        stranger = GrpcWitness(grpc.ssl_server_credentials([pair]))
        options["credentials"] = grpc.ssl_channel_credentials(trustme.CA().cert_pem.bytes())
    else:
        certificate.configure_cert(serving := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        stranger = HttpWitness(serving)
        if adapter.startswith("httpx"):  # the others verify as they are
            trusting_none = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            options["client"] = adapters.plain_http_client(adapter, verify=trusting_none)
    try:
        await connect(Policy(retry=None), [stranger.address], **options).read()
    finally:
        stranger.close()

    expected = ["UNAVAILABLE" if adapter in adapters.GRPC else "503", "connection_refused", "tls_failed"]
    assert [span.attributes["error.type"] for span in spans.attempts] == expected
    assert meters.by("hedgerow.give_ups", "error.type") == dict.fromkeys(expected, 1)


@pytest.mark.parametrize("adapter", ["httpx", "requests"])
async def test_a_name_that_does_not_resolve_has_a_type_of_its_own(connect, spans, monkeypatch):
    def unknown(*arguments):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    await connect(Policy(retry=None)).read()
    assert spans.attempts[0].attributes["error.type"] == "dns_failed"


class NoSuchName(asyncio.DatagramProtocol):
    def connection_made(self, transport):
        self._transport = transport

    def datagram_received(self, query, sender):
        self._transport.sendto(query[:2] + b"\x81\x83" + query[4:], sender)  # the flags of NXDOMAIN


async def test_grpc_tells_an_unknown_name_from_a_server_that_hangs_up(spans):
    loop = asyncio.get_running_loop()
    resolver, _ = await loop.create_datagram_endpoint(NoSuchName, local_addr=("127.0.0.1", 0))
    with contextlib.closing(resolver):
        async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0) as rude:
            for address in (
                f"dns://127.0.0.1:{resolver.get_extra_info('sockname')[1]}/gone.invalid:1",
                f"127.0.0.1:{rude.sockets[0].getsockname()[1]}",
            ):
                plain = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
                async with hedgerow_grpc.aio.intercept_channel(
                    plain, Policy(retry=None), tracer_provider=spans.provider
                ) as channel:
                    with pytest.raises(grpc.RpcError):
                        await channel.unary_unary("/shop.Stock/Get")(b"")
    assert [span.attributes["error.type"] for span in spans.attempts] == ["dns_failed", "connect_failed"]


@both_protocols
@pytest.mark.parametrize(("timeout", "wait", "source"), [(10, 20, "policy"), (300, 60, None)])
async def test_a_deadline_is_not_blamed_for_a_wait_over_max_wait(
    connect, witness, spans, timeout, wait, source
):
    witness.script(Step("unavailable", wait=wait))
    await connect(Policy(timeout=timeout, retry=Retry(max_wait=30))).read()
    assert spans.reasons == ["deadline"]
    assert spans.calls[0].attributes.get("hedgerow.deadline.source") == source


@both_protocols
async def test_a_timeout_says_which_limit_it_met(adapter, connect, witness, meters, spans, caplog):
    witness.script(then=HANG)
    await connect(Policy(timeout=0.1), meter_provider=meters.provider).read()
    with hedgerow.deadline(0.1):
        error = (await connect(Policy(timeout=5), meter_provider=meters.provider).read()).error
    for name in ("hedgerow.give_ups", "hedgerow.attempt.duration"):
        assert meters.by(name, "hedgerow.deadline.source") == {"policy": 1, "block": 1}
    assert [span.attributes["hedgerow.deadline.source"] for span in spans.calls] == ["policy", "block"]
    assert "a deadline() block" in error.__notes__[0] and "a deadline() block" in caplog.messages[-1]


@both_protocols
async def test_an_attempts_own_timeout_is_the_policys(connect, witness, meters):
    witness.script(HANG)
    with hedgerow.deadline(9):
        await connect(Policy(attempt_timeout=0.3, retry=AT_ONCE), meter_provider=meters.provider).read()
    assert meters.by("hedgerow.attempt.duration", "hedgerow.deadline.source") == {"policy": 1, None: 1}


@both_protocols
async def test_calls_in_line_are_counted_and_timed(connect, witness, meters, spans):
    witness.script(then=Step("rate_limited", wait=20))
    client = connect(Policy(timeout=60), target="vendor", meter_provider=meters.provider)
    calls = [asyncio.create_task(client.read()) for _ in range(3)]

    def waiting():
        return meters.by("hedgerow.line.waiting", "hedgerow.target", "hedgerow.line.cause")[
            "vendor", "rate_limit"
        ]

    await eventually(lambda: witness.count == 3 and waiting() == 3)
    await asyncio.sleep(0.05)
    for call in calls:
        call.cancel()
    await eventually(lambda: len(spans.calls) == 3)
    assert waiting() == 0
    (waits,) = meters.points("hedgerow.line.wait.duration")
    assert waits.count == 3 and waits.min >= 0.05 and waits.attributes["hedgerow.line.cause"] == "rate_limit"
    assert sum(span.attributes["hedgerow.line.wait"] for span in spans.calls) == pytest.approx(waits.sum)


@pytest.mark.parametrize("adapter", ["httpx-async"])
async def test_a_replica_that_is_left_out_is_named_until_it_leaves_the_set(
    connect, witness, new_witness, meters, first_replica_first
):
    witness.script(then=Step("unavailable", wait=20))
    others = [new_witness().address, new_witness().address]

    def left_out():
        found = meters.by("hedgerow.replica.left_out", "hedgerow.replica", "hedgerow.replica.reason")
        return [labels for labels, value in found.items() if value]

    client = connect(Policy(), [witness.address, *others], target="stock", meter_provider=meters.provider)
    assert (await client.read()).answer == "ok"
    assert left_out() == [(witness.address, "wait_hint")]
    (replicas,) = metrics_of(meters.provider).gauges.replica_sets
    replicas.addresses = tuple(others)  # as a resolver would, within 2 s
    assert left_out() == []


@both_protocols
async def test_exemplars_name_the_span_that_they_measure(adapter, connect, witness, meters, spans):
    witness.script(DOWN)
    with spans.provider.get_tracer("test").start_as_current_span("parent"):
        await connect(Policy(retry=AT_ONCE), meter_provider=meters.provider).read()
    named = {
        metric.name: {each.span_id for point in metric.data.data_points for each in point.exemplars}
        for metric in meters.metrics()
    }
    attempts, calls = ({span.context.span_id for span in each} for each in (spans.attempts, spans.calls))
    assert named["hedgerow.attempt.duration"] == attempts and named["hedgerow.call.duration"] == calls
    if adapter in adapters.GRPC:
        assert named["rpc.client.call.duration"] == calls
    else:
        assert named["http.client.request.duration"] == attempts


def test_protect_is_measured_under_a_versioned_scope_whatever_it_raises(meters, spans):
    providers = {"meter_provider": meters.provider, "tracer_provider": spans.provider}

    @hedgerow.protect(Policy(retry=None), on=OSError, safety="read", target="disk", **providers)
    def fail(number):
        raise type(f"Error{number}", (OSError,), {})

    for number in range(LABEL_SETS + 50):
        with pytest.raises(OSError):
            fail(number)
    assert meters.by("hedgerow.call.duration", "hedgerow.target") == {"disk": LABEL_SETS + 50}
    assert meters.by("hedgerow.call.duration", "error.type")[OTHER] == 50
    scopes = [meters.scopes()[0].scope, spans.ended[0].instrumentation_scope]
    assert {(each.name, each.version) for each in scopes} == {
        ("hedgerow", importlib.metadata.version("hedgerow"))
    }


def test_replicas_that_come_and_go_do_not_crowd_out_targets():
    table = LabelTable(REPLICA_SETS)
    given = [
        table({"hedgerow.target": "stock", "hedgerow.replica": f"pod-{number}"}) for number in range(5000)
    ]
    assert len({each["hedgerow.replica"] for each in given}) == REPLICA_SETS + 1
    new = {"hedgerow.target": "payments", "hedgerow.replica": "pod"}
    assert table(new) == new | {"hedgerow.replica": OTHER}


def test_replicas_leave_room_under_the_sdks_own_limit_for_a_new_failure(meters):
    transport = httpx.MockTransport(lambda request: httpx.Response(int(request.url.path[1:])))
    options = {"target": "stock", "meter_provider": meters.provider}
    with hedgerow_http.intercept_client(
        httpx.Client(transport=transport), Policy(retry=None), **options
    ) as client:
        for pod in range(50):
            for status in range(200, 241):
                client.get(f"http://pod-{pod}.test/{status}")
        client.get("http://pod-0.test/429")
    found = meters.by("hedgerow.attempt.duration", "hedgerow.target", "error.type")
    assert found == {("stock", None): 2050, ("stock", "429"): 1}


def test_an_export_goes_on_while_a_providers_instruments_are_made(meters):
    """An export holds a lock of the SDK while it reads the gauges, and a new instrument waits for it."""
    metrics_of(meters.provider).replays.add(1)
    export = threading.Thread(target=meters.metrics)

    class WaitsForTheExport(NoOpMeterProvider):
        def get_meter(self, *scope):
            export.start()
            export.join(10)
            assert not export.is_alive()
            return super().get_meter(*scope)

    metrics_of(WaitsForTheExport())
