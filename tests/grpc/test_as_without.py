"""Corners of grpcio's behaviour that an intercepted channel keeps."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.instrumentation.grpc import aio_client_interceptors

import hedgerow_grpc
from tests.support import adapters, free_port


@pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-interceptor", "grpc-aio", "grpc-aio-interceptors"])
async def test_a_method_may_have_no_service_name(adapter, connect):
    echo = {"Echo": grpc.unary_unary_rpc_method_handler(lambda request, context: request)}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("", echo)])
    channel = connect(to=[f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"]).client
    server.start()
    try:
        answer = channel.unary_unary("//Echo")(b"hello", timeout=10)
        assert (await answer if adapter in adapters.ASYNC else answer) == b"hello"
    finally:
        server.stop(None)


class Inner(grpc.aio.StreamUnaryClientInterceptor):
    def __init__(self, cancels):
        self._cancels = cancels

    async def intercept_stream_unary(self, continuation, details, requests):
        call = await continuation(details, requests)
        if self._cancels:
            call.cancel()
        return call


@pytest.mark.parametrize("cancels", [False, True])
@pytest.mark.parametrize("prepare", [lambda channel: channel, hedgerow_grpc.aio.intercept_channel])
async def test_behind_an_inner_interceptor_a_write_to_an_ended_call_is_an_invalid_state(prepare, cancels):
    plain = grpc.aio.insecure_channel(f"127.0.0.1:{free_port()}", interceptors=[Inner(cancels)])
    async with prepare(plain) as channel:
        call = channel.stream_unary("/files.Store/Upload")(timeout=10)
        with pytest.raises(asyncio.InvalidStateError):
            for _ in range(100):
                await call.write(b"part")
        assert (await call.code()).name == ("CANCELLED" if cancels else "UNAVAILABLE")


@pytest.mark.parametrize("ours", [list, hedgerow_grpc.aio.client_interceptors], ids=["bare", "intercepted"])
async def test_a_stream_takes_writes_behind_an_interceptor_that_wraps_its_responses(ours, spans):
    async def echo(requests, context):
        async for request in requests:
            yield request

    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("chat.Room", methods)])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    interceptors = [*aio_client_interceptors(spans.provider), *ours()]
    await server.start()
    try:
        async with grpc.aio.insecure_channel(address, interceptors=interceptors) as channel:
            call = channel.stream_stream("/chat.Room/Echo")(timeout=10)
            await call.write(b"hello")
            await call.done_writing()
            assert [await call.read(), await call.read()] == [b"hello", grpc.aio.EOF]
    finally:
        await server.stop(None)
