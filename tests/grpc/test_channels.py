"""Intercepted channels keep all that grpcio's own can do."""

import asyncio
import contextlib
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme
from google.protobuf import any_pb2, duration_pb2
from google.rpc import error_details_pb2, status_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc
from opentelemetry import trace

import hedgerow
import hedgerow_grpc
from hedgerow import Breaker, Hedge, Policy
from hedgerow.testing import virtual_clock
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub
from tests.grpc.test_streams import ask, drain, notes, upload
from tests.support import Stopwatch, adapters, eventually, free_port
from tests.support.witness import DOWN, HANG, GrpcWitness, Step

FUTURES = ["grpc-future", "grpc-interceptor-future"]


@pytest.fixture(params=adapters.GRPC)
def adapter(request):
    return request.param


async def test_an_error_keeps_its_code_details_and_trailers(connect, witness):
    witness.script(then=Step("unavailable", headers=[("x-why", "tired")]))
    error = (await connect().read()).error
    assert (error.code(), error.details()) == (grpc.StatusCode.UNAVAILABLE, "scripted")
    assert ("x-why", "tired") in list(error.trailing_metadata())
    assert error.__notes__ == [
        "hedgerow: witness.Witness/Read gave up after 3 attempts (attempts): no attempts are left"
    ]


async def test_the_calls_own_timeout_counts_and_zero_fails_locally(connect, witness):
    client = connect(Policy(timeout=60))
    await client.read(timeout=2)
    assert witness.arrivals[0].timeout <= 2 and witness.arrivals[0].native_timeout < 2.2
    for timeout in (0, -1, float("nan")):
        assert isinstance((await client.read(timeout=timeout)).error, hedgerow.DeadlineExceeded)
    assert witness.count == 1


async def test_an_undeclared_method_warns_once_and_names_the_fix(connect, witness, caplog):
    witness.script(then=DOWN)
    for _ in range(3):
        await connect().write()
    (warning,) = caplog.records
    assert "witness.Witness/Write" in warning.message and "idempotency_level" in warning.message


def retry_info(seconds):
    detail = any_pb2.Any()
    detail.Pack(error_details_pb2.RetryInfo(retry_delay=duration_pb2.Duration(seconds=seconds)))
    return ("grpc-status-details-bin", status_pb2.Status(code=8, details=[detail]).SerializeToString())


@pytest.mark.parametrize(
    ("trailer", "waits"),
    [
        (retry_info(2), [2]),
        (retry_info(2**62), []),
        (retry_info(-5), []),
        (("grpc-status-details-bin", b"\xff\xff\xff"), []),
        (("grpc-retry-pushback-ms", "3000"), [3]),
        (("grpc-retry-pushback-ms", "soon"), []),
        (("grpc-retry-pushback-ms", "9" * 30), []),
    ],
)
async def test_resource_exhausted_is_retried_only_after_a_usable_hint(connect, witness, trailer, waits):
    witness.script(Step("rate_limited", headers=[trailer]))
    with virtual_clock() as clock:
        await connect().read()
    assert [int(wait + 0.1) for wait in clock.waits] == waits and witness.count == 1 + len(waits)


async def test_the_callers_own_mistake_is_not_the_servers(connect, witness, spans):
    client = connect(Policy(breaker=Breaker(consecutive=1), fallback=lambda error: Note()))
    try:
        answer = (await client.read(headers={"Bad Key": "1"})).answer
    except (grpc.aio.InternalError, ValueError):
        answer = "internal"
    assert answer == "internal" and spans.all_ended()
    assert (await client.read("a")).text == "a"


@pytest.mark.parametrize("adapter", FUTURES)
async def test_a_future_returns_at_once_and_keeps_its_request(connect, witness):
    witness.script(Step("unavailable", wait=1))
    note, watch, done = Note(text="first"), Stopwatch(), []
    future = connect().stub.Read.future(note)
    note.text = "changed"
    future.add_done_callback(done.append)
    assert watch.seconds < 0.9 and future.running() and 0 < future.time_remaining() <= 300
    with pytest.raises(grpc.FutureTimeoutError):
        future.result(timeout=0.01)
    assert (future.result().text, future.code(), future.exception()) == ("first", grpc.StatusCode.OK, None)
    await eventually(lambda: done == [future])


@pytest.mark.parametrize("adapter", FUTURES)
@pytest.mark.parametrize("step", [HANG, Step("unavailable", wait=0.5)], ids=["in an attempt", "in a wait"])
@pytest.mark.parametrize("dropped", [False, True])
async def test_cancelling_or_dropping_a_future_ends_it(connect, witness, spans, step, dropped):
    witness.script(step)
    future = connect().stub.Read.future(Note())
    await eventually(lambda: witness.count)
    if dropped:
        del future
        gc.collect(0)
    else:
        assert future.cancel() and future.cancelled() and future.code() is grpc.StatusCode.CANCELLED
        with pytest.raises(grpc.FutureCancelledError):
            future.result()
    await asyncio.sleep(0.7)
    assert (witness.count, witness.arrivals[0].cancelled, spans.reasons) == (1, step is HANG, ["cancelled"])


@pytest.mark.parametrize("adapter", FUTURES)
async def test_dropping_ends_a_future_whose_attempt_failed_as_it_was_made(
    connect, witness, spans, monkeypatch
):
    def once_it_has_ended(rpc, callback):
        rpc.code()
        callback(rpc)

    monkeypatch.setattr("grpc._channel._MultiThreadedRendezvous.add_done_callback", once_it_has_ended)
    witness.script(Step("unavailable", wait=2))
    connect().stub.Read.future(Note())
    await eventually(lambda: spans.reasons)
    assert (witness.count, spans.reasons) == (1, ["cancelled"])


@pytest.mark.parametrize("adapter", ["grpc-aio", "grpc-aio-interceptors"])
async def test_an_aio_call_starts_unawaited_and_can_be_cancelled_at_any_point(connect, witness, spans):
    stub = connect().stub
    unawaited = stub.Read(Note(text="a"))
    await eventually(unawaited.done)
    assert (await unawaited).text == (await unawaited).text == "a"

    witness.script(then=HANG)
    for delay in (None, 0, 0.2):
        call = stub.Read(Note())
        call.cancel() if delay is None else asyncio.get_running_loop().call_later(delay, call.cancel)
        with pytest.raises(asyncio.CancelledError):
            await call
        assert call.cancelled() and await call.code() is grpc.StatusCode.CANCELLED
        assert asyncio.current_task().cancelling() == 0
    await eventually(lambda: witness.arrivals[-1].cancelled and spans.all_ended())


@pytest.mark.parametrize("adapter", ["grpc-future", "grpc-aio", "grpc-aio-interceptors"])
async def test_closing_the_channel_ends_a_call_that_waits_to_retry(connect, witness, spans):
    witness.script(Step("unavailable", wait=20))
    client = connect()
    method = client.stub.Read
    call = getattr(method, "future", method)(Note())
    await eventually(lambda: spans.attempts)
    await client.close()
    assert await asyncio.wait_for(ask(call.code), 5) is grpc.StatusCode.CANCELLED
    await eventually(spans.all_ended)


@pytest.mark.parametrize("adapter", ["grpc-future"])
async def test_hedging_takes_no_thread_for_each_call(connect, witness):
    witness.script(then=Step(delay=1.5))
    stub = connect(Policy(hedge=Hedge(delay=0.05), budget=None)).stub

    def client_threads():
        return sum(not thread.name.startswith("ThreadPoolExecutor") for thread in threading.enumerate())

    before = client_threads()
    futures = [stub.Read.future(Note()) for _ in range(25)]
    await eventually(lambda: witness.count == 50)
    assert client_threads() - before <= 2
    assert all(future.exception() is None for future in futures)


async def test_tls_call_credentials_and_compression_reach_every_attempt(connect, new_witness):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    pair = (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())
    secure = new_witness(grpc.ssl_server_credentials([pair]))
    secure.script(DOWN)
    client = connect(
        to=[secure.address], credentials=grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    )
    options = {"credentials": grpc.access_token_call_credentials("t"), "compression": grpc.Compression.Gzip}
    assert (await client.read("a" * 5000, **options)).text == "a" * 5000
    assert [arrival.headers["authorization"] for arrival in secure.arrivals] == ["Bearer t"] * 2


async def test_wait_for_ready_waits_for_a_server_that_starts_late(connect, new_witness, spans):
    port = free_port()
    call = asyncio.create_task(connect(to=[f"127.0.0.1:{port}"]).write(wait_for_ready=True))
    await asyncio.sleep(0.2)
    new_witness(port=port)
    assert (await call).answer == "ok" and len(spans.attempts) == 1


class Tagging(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    def __init__(self, tag):
        self.tag, self.calls = tag, 0

    def intercept_unary_unary(self, continuation, details, request):
        self.calls += 1
        return continuation(details._replace(metadata=[*(details.metadata or ()), (self.tag, "1")]), request)

    def intercept_unary_stream(self, continuation, details, request):
        yield from self.intercept_unary_unary(continuation, details, request)


@pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-interceptor"])
async def test_stock_interceptors_work_inside_and_outside(adapter, witness, spans):
    inner, outer = Tagging("inner"), Tagging("outer")
    channel = grpc.intercept_channel(grpc.insecure_channel(witness.address), inner)
    if adapter == "grpc-plain":
        policy = Policy(hedge=Hedge(delay=5))
        channel = hedgerow_grpc.intercept_channel(channel, policy, tracer_provider=spans.provider)
    else:
        channel = grpc.intercept_channel(
            channel, hedgerow_grpc.ClientInterceptor(tracer_provider=spans.provider)
        )
    witness.script(DOWN, Step(), DOWN, Step(messages=2))
    with grpc.intercept_channel(channel, outer) as channel:
        stub = WitnessStub(channel)
        assert stub.Read(Note(text="a")).text == "a"
        assert [note.text for note in stub.Download(Note())] == ["1", "2"]
        with pytest.raises(hedgerow.DeadlineExceeded):
            stub.Read(Note(), timeout=0)
    assert (outer.calls, inner.calls, spans.all_ended()) == (3, 4, True)
    assert all({"inner", "outer"} <= arrival.headers.keys() for arrival in witness.arrivals)


class AsyncTagging(grpc.aio.UnaryUnaryClientInterceptor):
    def __init__(self):
        self.codes = []

    async def intercept_unary_unary(self, continuation, details, request):
        details.metadata.add("tag", "1")
        call = await continuation(details, request)
        with contextlib.suppress(grpc.RpcError):
            await call
        self.codes.append((await call.code()).name)
        return call


@pytest.mark.parametrize("adapter", ["grpc-aio"])
async def test_stock_aio_interceptors_work_inside_and_outside(witness):
    inner, outer = AsyncTagging(), AsyncTagging()
    witness.script(DOWN, Step(), HANG)
    interceptors = [outer, *hedgerow_grpc.aio.client_interceptors(Policy(hedge=Hedge(delay=0.3))), inner]
    async with grpc.aio.insecure_channel(witness.address, interceptors=interceptors) as channel:
        for _ in range(2):
            assert (await WitnessStub(channel).Read(Note(text="a"))).text == "a"
        await eventually(lambda: witness.arrivals[2].cancelled)
    assert (outer.codes, inner.codes) == (["OK", "OK"], ["UNAVAILABLE", "OK", "OK"])


@pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-interceptor", "grpc-aio", "grpc-aio-interceptors"])
@pytest.mark.parametrize("api", [grpc, grpc.aio], ids=["blocking server", "aio server"])
async def test_health_and_reflection(connect, api):
    blocking = api is grpc
    interceptor = (hedgerow_grpc if blocking else hedgerow_grpc.aio).ServerInterceptor()
    server = api.server(ThreadPoolExecutor(4), interceptors=[interceptor])
    health_pb2_grpc.add_HealthServicer_to_server(
        (health if blocking else health.aio).HealthServicer(), server
    )
    reflection.enable_server_reflection(["witness.Witness"], server)
    channel = connect(to=[f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"]).client
    await ask(server.start)

    async def first(call):
        message = await (call.read() if hasattr(call, "read") else asyncio.to_thread(next, call))
        call.cancel()
        return message

    try:
        stub, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
        check = (
            asyncio.to_thread(stub.Check, request) if hasattr(stub.Check, "future") else stub.Check(request)
        )
        assert (await check).status == (await first(stub.Watch(request))).status == 1
        questions = iter([reflection_pb2.ServerReflectionRequest(list_services="")])
        answer = await first(
            reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(questions)
        )
        assert answer.list_services_response.service[0].name == "witness.Witness"
    finally:
        await ask(server.stop, 0)


@pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-aio"])
async def test_streams_go_to_another_replica_and_one_ready_replica_is_enough(adapter, connect, witness):
    client = connect(to=[f"127.0.0.1:{free_port()}", witness.address])
    if adapter == "grpc-aio":
        await asyncio.wait_for(client.client.channel_ready(), 5)
        assert client.client.get_state() is grpc.ChannelConnectivity.READY
    else:
        grpc.channel_ready_future(client.client).result(timeout=5)
    assert await drain(client.stub.Chat(notes(2))) == ["0", "1"]
    assert await upload(client.stub.Upload, notes(2)) == "0+1"


async def test_misuse_is_a_config_error():
    witness = GrpcWitness()
    raw, raw_aio = grpc.insecure_channel(witness.address), grpc.aio.insecure_channel(witness.address)
    wrapped, stock = hedgerow_grpc.intercept_channel(raw), hedgerow_grpc.ClientInterceptor()
    registered = grpc.aio.insecure_channel(
        witness.address, interceptors=hedgerow_grpc.aio.client_interceptors()
    )
    for misuse, message in [
        (lambda: hedgerow_grpc.intercept_channel(wrapped), "already intercepted"),
        (lambda: hedgerow_grpc.intercept_channel(grpc.intercept_channel(raw, stock)), "already intercepted"),
        (lambda: WitnessStub(grpc.intercept_channel(wrapped, stock)).Read(Note()), "already intercepted"),
        (lambda: hedgerow_grpc.aio.intercept_channel(registered), "already intercepted"),
        (lambda: hedgerow_grpc.intercept_channel(raw_aio), "must be a grpc.Channel"),
        (lambda: hedgerow_grpc.aio.intercept_channel([]), "must be a grpc.aio.Channel"),
        (lambda: hedgerow_grpc.intercept_channel(raw, replay_limit=-1), "replay_limit"),
        (lambda: hedgerow_grpc.ClientInterceptor(Policy(hedge=Hedge())), "intercept_channel"),
        (lambda: hedgerow_grpc.ServerInterceptor(timeout=0), "timeout"),
    ]:
        with pytest.raises(hedgerow.ConfigError, match=message):
            misuse()
    witness.close()
    assert witness.count == 0


class Waiting(grpc.UnaryUnaryClientInterceptor):
    def intercept_unary_unary(self, continuation, details, request):
        call = continuation(details, request)
        call.code()
        return call


@pytest.mark.parametrize("adapter", ["grpc-future"])
async def test_an_inner_interceptor_that_waits_holds_up_no_hedge_and_no_other_call(connect, witness):
    inner = grpc.intercept_channel(grpc.insecure_channel(witness.address), Waiting())
    with hedgerow_grpc.intercept_channel(inner) as channel:
        witness.script(HANG, Step(), DOWN, HANG, DOWN)
        with hedgerow.override(hedge=Hedge(delay=0.2), timeout=10):
            assert WitnessStub(channel).Read(Note(text="a")).text == "a"
        stuck = WitnessStub(channel).Read.future(Note())
        await eventually(lambda: witness.count == 4)
        assert (await connect(Policy(timeout=5)).read()).answer == "ok" and stuck.running()


@pytest.mark.parametrize("adapter", FUTURES)
async def test_a_done_callback_that_blocks_or_exits_affects_no_other_call(connect, witness):
    stub, release, heard = connect(Policy(timeout=5)).stub, threading.Event(), []
    witness.script(Step(delay=0.05), Step(delay=0.05), Step(), DOWN)
    blocked, exiting = stub.Read.future(Note()), stub.Read.future(Note())
    blocked.add_done_callback(lambda future: (heard.append("blocks"), release.wait(10)))
    exiting.add_done_callback(lambda future: (heard.append("exits"), sys.exit(1)))
    exiting.add_done_callback(lambda future: heard.append(stub.Read.future(Note(text="next")).result().text))
    try:
        await eventually(lambda: sorted(heard) == ["blocks", "exits", "next"])
        retried = stub.Read.future(Note(text="a"))
        assert retried.result(timeout=5).text == "a" and witness.count == 5
    finally:
        release.set()


@pytest.mark.parametrize("adapter", ["grpc-plain"])
async def test_closing_the_channel_wakes_a_blocking_call(connect, witness, spans):
    witness.script(Step("unavailable", wait=20))
    client = connect()
    call = asyncio.create_task(client.read())
    await eventually(lambda: spans.attempts)
    await client.close()
    assert (await asyncio.wait_for(call, 5)).answer == "CANCELLED" and spans.all_ended()


@pytest.mark.parametrize("adapter", ["grpc-aio"])
@pytest.mark.parametrize("added", ["to the inner channel", "as a generated Google client does"])
async def test_an_inner_aio_interceptor_finds_the_attempts_span_current(witness, spans, added):
    class Noting(grpc.aio.UnaryUnaryClientInterceptor):
        async def intercept_unary_unary(self, continuation, details, request):
            current.append(trace.get_current_span().get_span_context())
            return await continuation(details, request)

    current, inside = [], added == "to the inner channel"
    inner = grpc.aio.insecure_channel(witness.address, interceptors=[Noting()] * inside)
    async with hedgerow_grpc.aio.intercept_channel(inner, tracer_provider=spans.provider) as channel:
        channel._unary_unary_interceptors.extend([Noting()] * (not inside))
        await WitnessStub(channel).Read(Note())
    assert current == [span.context for span in spans.attempts] != []


@pytest.mark.parametrize("adapter", ["grpc-plain"])
def test_a_dict_of_metadata_is_sent_by_its_keys(witness):
    with hedgerow_grpc.intercept_channel(grpc.insecure_channel(witness.address)) as channel:
        WitnessStub(channel).Read(Note(), metadata={"id": "7"})
    assert witness.arrivals[0].headers["id"] == "7"
