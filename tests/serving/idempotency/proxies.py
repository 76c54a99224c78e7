"""Proxies that deliver a request and then, when `drops()` says so, lose its response."""

import asyncio
import contextlib
import itertools

import anyio.from_thread
import grpc


@contextlib.contextmanager
def in_a_thread(proxy):
    """For a proxy of Redis, which a server asks at start-up, from the test's own event loop."""
    with (
        anyio.from_thread.start_blocking_portal() as portal,
        portal.wrap_async_context_manager(proxy) as port,
    ):
        yield port


@contextlib.asynccontextmanager
async def tcp_proxy(ports, drops):
    """For protocols that take turns. `drops` is given the request. Yields the proxy's port."""
    turns, connections = itertools.count(), set()

    async def connect(client_reader, client_writer):
        connections.add(asyncio.current_task())
        request = bytearray()

        async def upload():
            with contextlib.suppress(OSError), contextlib.closing(writer):
                while data := await client_reader.read(65536):
                    request.extend(data)
                    writer.write(data)

        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(client_writer):
            reader, writer = await asyncio.open_connection("127.0.0.1", ports[next(turns) % len(ports)])
            uploading = asyncio.create_task(upload())
            with contextlib.closing(writer), contextlib.ExitStack() as ending:
                ending.callback(uploading.cancel)
                while (data := await reader.read(65536)) and not (request and drops(bytes(request))):
                    request.clear()
                    client_writer.write(data)

    async with await asyncio.start_server(connect, "127.0.0.1", 0) as server:
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            for connection in connections:
                connection.cancel()
            await asyncio.gather(*connections)


@contextlib.asynccontextmanager
async def grpc_proxy(ports, drops):
    """Calls share a connection, so this one works on calls, not on bytes."""
    options = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
    channels = [grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) for port in ports]
    turns = itertools.cycle(channel.unary_unary("/witness.Witness/Write") for channel in channels)

    async def forward(request, context):
        call = next(turns)(request, metadata=context.invocation_metadata())
        code = await call.code()
        if drops(request):
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the response was lost")
        context.set_trailing_metadata(tuple(await call.trailing_metadata()))
        return await (call if code is grpc.StatusCode.OK else context.abort(code, await call.details()))

    server = grpc.aio.server()
    handlers = {"Write": grpc.unary_unary_rpc_method_handler(forward)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("witness.Witness", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield port
    finally:
        await server.stop(0)
        for channel in channels:
            await channel.close()
