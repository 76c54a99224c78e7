"""What is particular to gRPC."""

import asyncio
import json

import grpc
import pytest
from google.protobuf.struct_pb2 import Struct, Value

import hedgerow
from protos.witness_pb2 import Note
from tests.serving.idempotency.servers import grpc_package, grpc_serving
from tests.serving.idempotency.test_protocol import settled
from tests.support import eventually

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
blocking_kinds = pytest.mark.parametrize("kind", ["grpc", "grpc-aio-def"])
aio_only = pytest.mark.parametrize("kind", ["grpc-aio"])

KEY = [("idempotency-key", "k")]


@pytest.fixture
def serve(stack, kind, store):
    def start(handlers, order=list, **outer):
        package = grpc_package(kind)
        keyed = package.IdempotencyInterceptor(store=store.url, caller=lambda context: 1)
        layers = list(order([package.ServerInterceptor(**outer), keyed]))
        return stack.enter_async_context(grpc_serving(kind, handlers, layers))

    return start


def writing(behavior, deserialize=Note.FromString, serialize=Note.SerializeToString):
    return {"Write": grpc.unary_unary_rpc_method_handler(behavior, deserialize, serialize)}


def write(server, data):
    return server.channel.unary_unary("/witness.Witness/Write")(data, metadata=KEY)


@blocking_kinds
async def test_a_repeat_has_the_same_code_details_and_metadata(serve):
    def behavior(request, context):
        context.send_initial_metadata([("first", "1")])
        context.set_trailing_metadata([("last-bin", b"\x00\xff")])
        context.set_code(grpc.StatusCode.ALREADY_EXISTS)
        context.set_details("déjà")

    server = await serve(writing(behavior))
    for got, replayed in [(await server.ask(), False), (await server.ask(), True)]:
        assert (got.answer, got.text, got.replayed) == ("ALREADY_EXISTS", "déjà", replayed)
        assert (got.headers["first"], got.headers["last-bin"]) == ("1", b"\x00\xff")


@blocking_kinds
async def test_the_order_of_a_maps_entries_does_not_matter(serve):
    server = await serve(
        writing(lambda request, context: request, Struct.FromString, Struct.SerializeToString)
    )
    a, b = (Struct(fields={name: Value(number_value=1)}).SerializeToString() for name in "ab")
    assert Struct.FromString(await write(server, a + b)) == Struct.FromString(await write(server, b + a))
    assert await write(server, a).code() is grpc.StatusCode.INVALID_ARGUMENT


@blocking_kinds
async def test_messages_need_not_be_protobuf(serve, work):
    server = await serve(
        writing(lambda text, context: [work(text)], json.loads, lambda x: json.dumps(x).encode())
    )
    assert [await write(server, b'"tea"') for _ in range(2)] == [b'["tea #1"]'] * 2
    assert await write(server, b'"jam"').code() is grpc.StatusCode.INVALID_ARGUMENT


@blocking_kinds
async def test_a_handler_is_not_told_that_its_caller_left(serve, work):
    ended = []

    def behavior(request, context):
        context.add_callback(lambda: ended.append(True))
        work(request.text)
        return Note(text=f"{context.is_active()} {context.time_remaining() > 1e9} {ended}")

    server = await serve(writing(behavior))
    (await work.hold(server.ask())).cancel()
    await asyncio.sleep(0.1)
    work.proceed.set()
    assert (await settled(server)).text == "True True []"
    await eventually(lambda: ended)


@aio_only
async def test_an_async_handler_keeps_its_place_after_its_caller_left(serve, work):
    async def behavior(request, context):
        await context.send_initial_metadata([("first", "1")])
        await asyncio.to_thread(work, request.text)
        return Note(text=f"{context.cancelled()} {context.done()} {context.time_remaining()}")

    server = await serve(writing(behavior), shedding=hedgerow.Shedding(max_concurrent=1))
    (await work.hold(server.ask())).cancel()
    await asyncio.sleep(0.1)
    assert (await server.ask("another")).unprocessed
    work.proceed.set()
    for _ in range(500):
        if not (got := await server.ask()).unprocessed:
            break
        await asyncio.sleep(0.01)
    assert (got.text, got.headers["first"], len(work.runs)) == ("False False None", "1", 1)


@blocking_kinds
async def test_a_keyed_stream_is_refused_unless_it_is_safe_anyway(serve, work):
    handler = grpc.stream_unary_rpc_method_handler(lambda requests, context: work(*requests).encode())
    server = await serve({"Append": handler, "Upload": handler})

    def code(method, metadata):
        return server.channel.stream_unary(f"/witness.Witness/{method}")([b"a"], metadata=metadata).code()

    assert await server.channel.unary_unary("/witness.Witness/Append")(b"", metadata=KEY).code() is (
        grpc.StatusCode.UNIMPLEMENTED
    )
    assert work.runs == []
    assert await code("Append", ()) is await code("Upload", KEY) is grpc.StatusCode.OK


@blocking_kinds
async def test_reads_and_unknown_methods_pass(start, work):
    server = await start()
    assert [(await server.ask(method="read")).text for _ in range(2)] == ["tea #1", "tea #2"]
    assert (await server.ask(method="missing")).answer == "UNIMPLEMENTED"


@blocking_kinds
async def test_the_wrong_order_is_an_error(serve, work, caplog):
    server = await serve(writing(lambda request, context: Note(text=work(""))), reversed)
    assert (await server.ask()).means("unknown") and work.runs == []
    assert "after ServerInterceptor" in caplog.text
