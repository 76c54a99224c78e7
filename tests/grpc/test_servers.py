"""What is particular to the gRPC servers."""

import asyncio
import threading
import time
import types

import grpc
import pytest
from grpc_health.v1 import health_pb2

import hedgerow
from hedgerow.adapter import Request, Server
from hedgerow_grpc._server.methods import safety_of
from hedgerow_grpc._server.served import Served
from hedgerow_grpc.aio._server.interceptor import _Handling
from protos import witness_pb2
from tests.support import Stopwatch, eventually
from tests.support.servers import grpc_serving

pytestmark = pytest.mark.usefixtures("no_stray_logs")


@pytest.fixture(params=["grpc", "grpc-aio", "grpc-aio-def"])
def kind(request):
    return request.param


def streaming(kind, produce):
    """A server-streaming handler of the server's kind, from a generator function."""

    async def awaiting(request, context):
        for message in produce():
            yield message
            await asyncio.sleep(0.001)

    def blocking(request, context):
        yield from produce()

    return {"Stream": grpc.unary_stream_rpc_method_handler(awaiting if kind == "grpc-aio" else blocking)}


async def test_an_unknown_method_is_unimplemented(kind):
    async with grpc_serving(kind, {}) as channel:
        assert await channel.unary_unary("/test.Test/Nothing")(b"").code() is grpc.StatusCode.UNIMPLEMENTED


async def test_a_stream_has_its_callers_deadline_and_not_the_servers(kind, spans):
    def produce():
        for _ in range(2):
            yield str(hedgerow.remaining()).encode()

    async with grpc_serving(
        kind, streaming(kind, produce), timeout=1, tracer_provider=spans.provider
    ) as channel:
        stream = channel.unary_stream("/test.Test/Stream")
        assert [message async for message in stream(b"")] == [b"None"] * 2
        assert [round(float(message)) async for message in stream(b"", timeout=5)] == [5, 5]
        await eventually(lambda: len(spans.ended) == 2)
    assert [span.attributes["rpc.status_code"] for span in spans.ended] == ["OK", "OK"]


async def test_an_uncaught_deadline_ends_a_stream(kind, caplog):
    def produce():
        yield b"1"
        raise hedgerow.DeadlineExceeded

    async with grpc_serving(kind, streaming(kind, produce)) as channel:
        call = channel.unary_stream("/test.Test/Stream")(b"")
        with pytest.raises(grpc.RpcError):
            while await call.read():
                pass
        assert await call.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    assert any(record.name.startswith("grpc") and record.exc_info for record in caplog.records)
    caplog.clear()


@pytest.mark.parametrize("bare", [False, True])
async def test_trailers_given_as_a_dict_are_refused_as_in_grpcio(bare, caplog):
    async def say(request, context):
        context.set_trailing_metadata({"id": "42"})
        return request

    async with grpc_serving(
        "grpc-aio", {"Say": grpc.unary_unary_rpc_method_handler(say)}, bare=bare
    ) as channel:
        call = channel.unary_unary("/test.Test/Say")(b"")
        assert (await call.code(), tuple(await call.trailing_metadata())) == (grpc.StatusCode.UNKNOWN, ())
    caplog.clear()


@pytest.mark.parametrize("kind", ["grpc", "grpc-aio"])
async def test_an_abandoned_stream_ends_its_span_once(kind, spans):
    def produce():
        with hedgerow.deadline(60):
            for _ in range(2000):
                yield b"x"
                time.sleep(0.001)

    async with grpc_serving(kind, streaming(kind, produce), tracer_provider=spans.provider) as channel:
        call = channel.unary_stream("/test.Test/Stream")(b"")
        await call.read()
        call.cancel()
        await eventually(lambda: spans.ended)
    assert [span.attributes["rpc.status_code"] for span in spans.ended] == ["CANCELLED"]


async def test_async_work_stops_at_the_servers_own_timeout():
    stopped = []

    async def slow(request, context):
        try:
            await asyncio.sleep(30)
        finally:
            stopped.append(hedgerow.remaining())

    async with grpc_serving(
        "grpc-aio", {"Slow": grpc.unary_unary_rpc_method_handler(slow)}, timeout=0.1
    ) as channel:
        assert await channel.unary_unary("/test.Test/Slow")(b"").code() is grpc.StatusCode.DEADLINE_EXCEEDED
    assert stopped == [0]


@pytest.mark.parametrize("limit", ["the caller's", "the server's"])
async def test_cancelling_waits_for_a_detached_block(limit):
    events = []

    async def audited(request, context):
        with hedgerow.detached():
            await asyncio.sleep(1)
            events.append("audited")
        try:
            await asyncio.sleep(30)
        finally:
            events.append("cancelled")

    theirs, own = (0.3, None) if limit == "the caller's" else (None, 0.3)
    async with grpc_serving(
        "grpc-aio", {"Do": grpc.unary_unary_rpc_method_handler(audited)}, timeout=own
    ) as channel:
        events.append((await channel.unary_unary("/test.Test/Do")(b"", timeout=theirs).code()).name)
        await eventually(lambda: len(events) == 3)
    assert events == ["DEADLINE_EXCEEDED", "audited", "cancelled"]


async def test_a_task_that_a_handler_leaves_behind_inherits_no_deadline():
    tasks = []

    async def later():
        await asyncio.sleep(0.1)
        return hedgerow.remaining()

    async def quick(request, context):
        tasks.append(asyncio.create_task(later()))
        return b""

    async with grpc_serving("grpc-aio", {"Quick": grpc.unary_unary_rpc_method_handler(quick)}) as channel:
        await channel.unary_unary("/test.Test/Quick")(b"", timeout=5)
    assert await tasks[0] is None


async def test_a_request_that_expires_in_the_pools_queue_does_not_run():
    runs = []

    def slow(requests, context):
        runs.append(1)
        time.sleep(0.5)
        return b""

    async with grpc_serving("grpc", {"Slow": grpc.stream_unary_rpc_method_handler(slow)}) as channel:
        method = channel.stream_unary("/test.Test/Slow")
        busy = [method(iter([])) for _ in range(4)]
        await eventually(lambda: len(runs) == 4)
        assert await method(iter([]), timeout=0.05).code() is not grpc.StatusCode.OK
        await asyncio.gather(*busy)
        await asyncio.sleep(0.1)
    assert len(runs) == 4


async def test_a_thread_keeps_its_deadline_when_its_handler_is_cancelled():
    seen = []

    def work():
        seen.append(hedgerow.remaining())
        time.sleep(0.3)
        seen.append(hedgerow.remaining())

    async def handler(request, context):
        await asyncio.to_thread(work)

    async with grpc_serving("grpc-aio", {"Do": grpc.unary_unary_rpc_method_handler(handler)}) as channel:
        call = channel.unary_unary("/test.Test/Do")(b"", timeout=5)
        await eventually(lambda: seen)
        call.cancel()
        await eventually(lambda: len(seen) == 2)
    assert seen[1] < seen[0]


async def test_cancelling_the_rpc_cancels_its_handler_in_the_same_turn():
    steps = []

    async def handler():
        for step in range(9):
            steps.append(step)
            await asyncio.sleep(0)

    handling = _Handling(Request(Server("grpc"), {}).deadline, handler())
    await asyncio.sleep(0)
    handling.cancel()
    await handling.stop()
    assert steps == [0]


async def test_a_handler_whose_streaming_flags_are_none(kind):
    class Echo(grpc.RpcMethodHandler):
        request_streaming = response_streaming = request_deserializer = response_serializer = None

        def unary_unary(self, request, context):
            return request

    async with grpc_serving(kind, {"Echo": Echo()}) as channel:
        assert await channel.unary_unary("/test.Test/Echo")(b"hi") == b"hi"


def test_a_proto_says_which_handlers_are_known_writes():
    service, silent = witness_pb2.DESCRIPTOR.services_by_name["Witness"], health_pb2.DESCRIPTOR.package
    levels = [safety_of(f"{service.full_name}/{name}") for name in ("Read", "Put", "Write")]
    assert levels == ["read", "idempotent", "write"]
    assert (safety_of(f"{silent}.Health/Check"), safety_of("test.Test/Do")) == (None, None)


@pytest.mark.parametrize(
    ("safety", "seconds", "fate"), [("write", 0.4, "finished"), ("write", 30, "cut"), ("read", 0.4, "cut")]
)
async def test_an_async_write_is_cancelled_only_when_the_grace_is_over(safety, seconds, fate):
    fates = []

    async def handler(request, context):
        try:
            await asyncio.sleep(seconds)
            fates.append("finished")
        except asyncio.CancelledError:
            fates.append("cut")
            raise

    handlers = {"Do": grpc.unary_unary_rpc_method_handler(handler)}
    async with grpc_serving("grpc-aio", handlers, safety={"test.Test/*": safety}, grace=0.6) as channel:
        await channel.channel_ready()
        call = channel.unary_unary("/test.Test/Do")(b"", timeout=0.2)
        assert await call.code() is grpc.StatusCode.DEADLINE_EXCEEDED
        await eventually(lambda: fates)
    assert fates == [fate]


@pytest.mark.parametrize("kind", ["grpc", "grpc-aio-def"])
@pytest.mark.parametrize(("timeout", "ended"), [(60, True), (None, False)])
async def test_a_cancelled_read_on_a_thread_is_out_of_time_if_its_caller_stated_any(kind, timeout, ended):
    seen = []

    def handler(request, context):
        seen.append(hedgerow.remaining())
        watch = Stopwatch()
        while watch.seconds < (3 if ended else 0.2) and hedgerow.remaining() != 0:
            time.sleep(0.005)
        seen.append(hedgerow.remaining())
        return b""

    handlers = {"Do": grpc.unary_unary_rpc_method_handler(handler)}
    async with grpc_serving(kind, handlers, safety={"*": "read"}) as channel:
        call = channel.unary_unary("/test.Test/Do")(b"", timeout=timeout)
        await eventually(lambda: seen)
        call.cancel()
        await eventually(lambda: len(seen) == 2)
    assert seen[1] == (0 if ended else None)


def test_repeats_of_a_key_are_read_up_to_a_limit():
    metadata = [("x-previous-attempts", "1")] * 40_000 + [("x-previous-attempts", "9")]
    details = types.SimpleNamespace(method="/test.Test/Do", invocation_metadata=metadata)
    served = Served(Server("grpc"), details, grpc.unary_unary_rpc_method_handler(print))
    assert served.hedgerow.deadline.previous_attempts == 1


async def test_a_read_that_learns_from_check_that_its_caller_left_is_no_server_error(spans, caplog):
    started = threading.Event()

    def read(request, context):
        started.set()
        while True:
            hedgerow.check()
            time.sleep(0.005)

    handlers = {"Read": grpc.unary_unary_rpc_method_handler(read)}
    options = {"safety": {"test.Test/Read": "read"}, "tracer_provider": spans.provider}
    async with grpc_serving("grpc", handlers, **options) as channel:
        call = channel.unary_unary("/test.Test/Read")(b"", timeout=20)
        await eventually(started.is_set)
        call.cancel()
        await eventually(lambda: spans.ended)
    assert spans.ended[0].attributes["rpc.status_code"] == "CANCELLED" and spans.ended[0].status.is_ok
    assert not caplog.records
