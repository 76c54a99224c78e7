"""Corners in which an intercepted channel must do as grpcio's own does."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.cloud import language_v2
from google.cloud.language_v2.services.language_service import transports
from opentelemetry import propagate
from opentelemetry.propagators.aws import AwsXRayPropagator

import hedgerow
import hedgerow_grpc
from hedgerow import Breaker, Hedge, Policy, RateLimit
from hedgerow.adapter._toolkit import wire
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub
from tests.grpc.test_streams import ASYNC, BLOCKING, ask, drain, notes, take, upload
from tests.support import adapters, eventually
from tests.support.witness import DOWN, HANG, Step

TOO_LARGE = grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.fixture(params=BLOCKING + ASYNC)
def adapter(request):
    return request.param


OPEN_AND_CLOSE = """
import sys, grpc, hedgerow, hedgerow_grpc

class Lazy(grpc.UnaryStreamClientInterceptor):
    def intercept_unary_stream(self, continuation, details, request):
        yield from continuation(details, request)

policy = hedgerow.Policy(attempt_timeout=5)  # so that even the first attempt opens on another thread
for intercept in (
    lambda raw: hedgerow_grpc.intercept_channel(grpc.intercept_channel(raw, Lazy()), policy),
    lambda raw: grpc.intercept_channel(raw, hedgerow_grpc.ClientInterceptor(policy)),
    lambda raw: grpc.intercept_channel(raw, hedgerow_grpc.ClientInterceptor(), Lazy()),
):
    for _ in range(20):
        with intercept(grpc.insecure_channel(sys.argv[1])) as channel:
            call = channel.unary_stream("/witness.Witness/Download", _registered_method=True)(b"")
        assert call.code() is grpc.StatusCode.CANCELLED, call.details()
"""


@pytest.mark.parametrize("adapter", ["grpc-plain"])
def test_closing_a_channel_as_a_stream_opens_does_not_crash(witness):
    witness.script(then=HANG)
    ran = subprocess.run(
        [sys.executable, "-c", OPEN_AND_CLOSE, witness.address], capture_output=True, timeout=60
    )
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-aio"])
async def test_a_call_on_a_closed_channel_fails_when_it_is_made(adapter, connect):
    client = connect()
    await client.close()
    stub = WitnessStub(client.client)
    for method in (stub.Read, stub.Download, stub.Upload, stub.Chat):
        with pytest.raises(ValueError if adapter in BLOCKING else grpc.aio.UsageError, match="closed"):
            getattr(method, "future", method)(notes(1))


@pytest.mark.parametrize("adapter", ["grpc-interceptor-future"])
async def test_a_retry_that_finds_the_channel_closed_is_cancelled(connect, witness, spans):
    witness.script(Step("unavailable", wait=0.3))
    client = connect()
    future = client.stub.Read.future(Note())
    await eventually(lambda: spans.attempts)
    await client.close()
    assert await ask(future.code) is grpc.StatusCode.CANCELLED


@pytest.mark.parametrize("adapter", BLOCKING)
@pytest.mark.parametrize("message", [None, threading.Lock()], ids=["None", "not a message"])
async def test_a_message_that_cannot_be_serialized_is_internal(adapter, connect, witness, caplog, message):
    with grpc.insecure_channel(witness.address) as bare:
        for stub in (WitnessStub(bare), connect().stub):
            assert await upload(stub.Upload, iter([Note(), message])) is grpc.StatusCode.INTERNAL
    if adapter == "grpc-plain":
        for method in (stub.Read.future, stub.Download):
            with pytest.raises(grpc.RpcError, match="serializing"):
                method(message)
    caplog.clear()


@pytest.mark.parametrize("answer", ["ok", "not_found"])
async def test_a_stream_runs_until_its_only_message_is_read(connect, witness, spans, answer):
    witness.script(then=Step(answer, messages=1))
    stub, done = connect().stub, []
    read, cancelled, expiring = stub.Download(Note()), stub.Download(Note()), stub.Download(Note(), timeout=1)
    read.add_done_callback(done.append)
    await eventually(lambda: len(spans.calls) == 3)
    assert not read.done() and not done and await take(read) == "1"
    await eventually(lambda: read.done() and done)
    assert cancelled.cancel()
    with pytest.raises((grpc.RpcError, asyncio.CancelledError)):
        await take(cancelled)
    await eventually(expiring.done)


@pytest.mark.parametrize("adapter", BLOCKING)
async def test_closing_drops_the_message_that_was_read_ahead(connect, witness):
    witness.script(Step(messages=1000, gap=0.05))
    client = connect()
    call = client.stub.Download(Note())
    await ask(call.initial_metadata)
    await client.close()
    assert await ask(call.code) is grpc.StatusCode.CANCELLED
    assert await drain(call) == [grpc.StatusCode.CANCELLED]


@pytest.mark.parametrize("adapter", ASYNC)
async def test_a_waiting_reader_gets_no_message_after_cancel(connect, witness):
    witness.script(then=Step(messages=100_000))
    stub = connect().stub
    for turns in range(1, 15):
        call, seen = stub.Download(Note()), []

        async def read(call=call, seen=seen):
            async for note in call:
                seen.append(note)

        reader = asyncio.create_task(read())
        await eventually(lambda seen=seen: seen)
        for _ in range(turns):
            await asyncio.sleep(0)
        before = len(seen)
        assert call.cancel()
        await asyncio.wait([reader], timeout=5)
        assert reader.cancelled() and len(seen) == before


@pytest.mark.parametrize("adapter", ASYNC)
async def test_writes_may_reuse_one_message_and_none_follows_done_writing(connect):
    call = connect().stub.Upload()
    for note in notes(20):
        await call.write(note)
    await call.done_writing()
    with pytest.raises(asyncio.InvalidStateError):
        await call.write(Note())
    assert (await call).text == "+".join(map(str, range(20)))


@pytest.mark.parametrize("adapter", ASYNC)
@pytest.mark.parametrize(
    "step", [Step("not_found", headers=[("x-why", "1")]), HANG], ids=["status", "deadline"]
)
async def test_trailers_are_metadata(connect, witness, step):
    witness.script(then=step)
    stub = connect().stub
    for call in (stub.Read(Note(), timeout=0.3), stub.Download(Note(), timeout=0.3)):
        assert type(await call.trailing_metadata()) is grpc.aio.Metadata
        assert type(await call.initial_metadata()) is grpc.aio.Metadata


@pytest.mark.parametrize("adapter", ["grpc-aio"])
@pytest.mark.parametrize("replicas", [1, 2])
async def test_closing_during_a_state_wait(connect, witness, dead_address, replicas):
    async def outcomes(channel):
        idle = asyncio.create_task(channel.wait_for_state_change(channel.get_state()))
        await asyncio.sleep(0.01)
        await channel.close()
        later = [channel.channel_ready(), channel.wait_for_state_change(grpc.ChannelConnectivity.IDLE)]
        results = await asyncio.wait_for(asyncio.gather(idle, *later, return_exceptions=True), 5)
        return [*map(type, results), channel.get_state()]

    bare = await outcomes(grpc.aio.insecure_channel(dead_address))
    assert await outcomes(connect(to=[dead_address] * replicas).client) == bare


@pytest.mark.parametrize("adapter", adapters.GRPC)
async def test_xray_headers_are_sent_in_lower_case(connect, witness, monkeypatch):
    monkeypatch.setattr(propagate, "get_global_textmap", AwsXRayPropagator)
    client = connect()
    assert (await client.read("a")).text == "a" and await drain(client.stub.Chat(notes(1))) == ["0"]
    assert all(arrival.headers["x-amzn-trace-id"].startswith("Root=1-") for arrival in witness.arrivals)


@pytest.mark.parametrize(("refused", "runs"), [("/witness.Witness/Write", 2), ("/below.Below/Write", 1)])
async def test_a_relayed_refusal_proves_nothing(connect, witness, refused, runs):
    digest = (wire.REFUSED, wire.request_digest("POST", refused))
    witness.script(Step("unavailable", unprocessed=True, headers=[digest]))
    await connect().write()
    assert witness.count == runs


async def test_an_answer_over_the_size_limit_is_one_run_and_a_final_error(connect, witness, spans):
    client = connect(Policy(breaker=Breaker(consecutive=1)))
    # The witness joins an upload's texts, so the answer is over the limit though no request is.
    halves = [Note(text="x" * 2_200_000)] * 2
    assert await upload(connect(replay_limit=10**7).stub.Upload, iter(halves)) is TOO_LARGE
    assert await upload(client.stub.Upload, iter(halves)) is TOO_LARGE
    assert (witness.count, spans.reasons) == (2, ["not_retryable"] * 2)
    assert (await client.read()).answer == "ok"


@pytest.mark.parametrize("adapter", ["grpc-interceptor"])
async def test_client_interceptor_ignores_a_hedge_that_it_could_not_refuse(connect, witness, tmp_path):
    (file := tmp_path / "policy.toml").write_text('["*"]\nhedge.delay = 0.001\n')
    witness.script(*[DOWN, Step(delay=0.1)] * 2)
    assert ((await connect(hedgerow.load(file, watch=True)).read()).answer, witness.count) == ("ok", 2)
    with hedgerow.override(hedge=Hedge(delay=0.001)):
        assert ((await connect().read()).answer, witness.count) == ("ok", 4)


@pytest.mark.parametrize("adapter", ["grpc-interceptor"])
async def test_a_blocking_call_that_waited_its_turn_holds_up_no_timer(connect, witness):
    witness.script(Step(), HANG, DOWN)
    client = connect(Policy(rate_limit=RateLimit(rate=10)))
    await client.read()
    stuck = asyncio.create_task(client.read())
    await eventually(lambda: witness.count == 2)
    assert (await asyncio.wait_for(connect(target="other").read(), 5)).answer == "ok"
    await client.close()
    await stuck


async def test_generated_google_clients_work_and_are_retried(adapter, spans):
    arrivals = []

    def analyze(request, context):
        arrivals.append(dict(context.invocation_metadata()))
        if len(arrivals) == 1:
            context.abort(grpc.StatusCode.UNAVAILABLE, "scripted")
        return language_v2.AnalyzeSentimentResponse.serialize({"language_code": "en"})

    service, server = "google.cloud.language.v2.LanguageService", grpc.server(ThreadPoolExecutor(1))
    handlers = {"AnalyzeSentiment": grpc.unary_unary_rpc_method_handler(analyze)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    policy = {f"{service}/*": Policy(safety="read", timeout=5)}
    channel = adapters.grpc_channel(adapter, [address], policy, tracer_provider=spans.provider)
    # Given a channel, a transport looks for no credentials.
    if adapter in ASYNC:
        transport = transports.LanguageServiceGrpcAsyncIOTransport(channel=channel, host=address)
        client = language_v2.LanguageServiceAsyncClient(transport=transport)
    else:
        transport = transports.LanguageServiceGrpcTransport(channel=channel, host=address)
        client = language_v2.LanguageServiceClient(transport=transport)
    try:
        answer = await ask(client.analyze_sentiment, {"document": {"content": "a"}})
    finally:
        await ask(channel.close)
        server.stop(0)
    assert (answer.language_code, len(spans.attempts)) == ("en", 2)
    assert arrivals[1][wire.PREVIOUS_ATTEMPTS] == "1" and "x-goog-api-client" in arrivals[1]


@pytest.mark.parametrize("adapter", ["grpc-aio"])
async def test_an_interceptor_that_a_google_client_appends_runs(connect, new_witness):
    class Counting(grpc.aio.UnaryUnaryClientInterceptor):
        calls = 0

        async def intercept_unary_unary(self, continuation, details, request):
            self.calls += 1
            return await continuation(details, request)

    client, counting = connect(to=[new_witness().address, new_witness().address]), Counting()
    client.client._unary_unary_interceptors.append(counting)
    assert [(await client.read()).answer, (await client.put()).answer, counting.calls] == ["ok", "ok", 2]


@pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-aio"])
async def test_a_method_is_described_for_explain(connect):
    interceptors = [hedgerow_grpc.ClientInterceptor(), *hedgerow_grpc.aio.client_interceptors()]
    for each in (connect().client, *interceptors):
        operation = each._hedgerow_describe("witness.Witness/Download")[1].operation
        assert (operation.declared, operation.request_streaming, operation.response_streaming) == (
            "read",
            False,
            True,
        )
        for text in ("GET /items", "Download", None):
            with pytest.raises(hedgerow.ConfigError, match=r"package\.Service/Method"):
                each._hedgerow_describe(text)
