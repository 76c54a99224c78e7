"""Our servers behind Envoy, which has a timeout and retries of its own."""

import asyncio
import json
import sys
from pathlib import Path

import grpc
import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import hedgerow
from hedgerow import Policy
from hedgerow_http import HedgerowMiddleware
from tests.support import adapters, free_port, program, wait_for_port
from tests.support.servers import grpc_serving, serving, uvicorn_serving
from tests.support.witness import DOWN

FILTERS = "type.googleapis.com/envoy.extensions.filters"
HTTP_OPTIONS = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions"
RETRIES = {"retry_on": "5xx,unavailable", "num_retries": 2}
ISTIO_RETRIES = {
    "retry_on": "connect-failure,refused-stream,unavailable,cancelled,retriable-status-codes",
    "retriable_status_codes": [503],
    "num_retries": 2,
}

pytestmark = [
    pytest.mark.parametrize("kind", ["grpc", "grpc-aio", "asgi"]),
    pytest.mark.parametrize("adapter", ["grpc-plain"], ids=[""]),
]


def loopback(port):
    return {"socket_address": {"address": "127.0.0.1", "port_value": port}}


def configuration(port, upstream, version, route):
    """It has no admin port."""
    host = {
        "name": "service",
        "domains": ["*"],
        "include_request_attempt_count": True,
        "routes": [{"match": {"prefix": "/"}, "route": {"cluster": "service", **route}}],
    }
    manager = {
        "@type": f"{FILTERS}.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "service",
        "route_config": {"virtual_hosts": [host]},
        "http_filters": [{"name": "router", "typed_config": {"@type": f"{FILTERS}.http.router.v3.Router"}}],
    }
    protocol = {"@type": f"type.googleapis.com/{HTTP_OPTIONS}", "explicit_http_config": {version: {}}}
    cluster = {
        "name": "service",
        "load_assignment": {
            "cluster_name": "service",
            "endpoints": [{"lb_endpoints": [{"endpoint": {"address": loopback(upstream)}}]}],
        },
        "typed_extension_protocol_options": {HTTP_OPTIONS: protocol},
    }
    listener = {
        "address": loopback(port),
        "filter_chains": [{"filters": [{"name": "manager", "typed_config": manager}]}],
    }
    return {"static_resources": {"listeners": [listener], "clusters": [cluster]}}


@pytest.fixture
def envoy(kind, service, launch, tmp_path):
    """Puts Envoy before the service or `upstream`, with these settings on its route. Gives its address."""

    async def start(upstream=None, **route):
        port, path = free_port(), tmp_path / "envoy.json"
        version = "http_protocol_options" if kind == "asgi" else "http2_protocol_options"
        target = service.port if upstream is None else int(upstream.rpartition(":")[2])
        path.write_text(json.dumps(configuration(port, target, version, route)))
        binary = program("envoy", Path(sys.executable).parent)
        launch(binary, "-c", path, "--concurrency", "1", "--disable-hot-restart", "--log-level", "error")
        await asyncio.to_thread(wait_for_port, port)
        return f"127.0.0.1:{port}"

    return start


async def plain_read(kind, address):
    """The status that a client without Hedgerow or a timeout gets."""
    if kind == "asgi":
        async with httpx.AsyncClient(verify=False, timeout=None) as client:
            return (await client.get(f"http://{address}/read")).status_code
    async with grpc.aio.insecure_channel(address) as channel:
        return (await channel.unary_unary("/witness.Witness/Read")(b"").code()).name


@pytest.mark.parametrize(
    "route",
    [{"timeout": "5s"}, {"timeout": "60s", "retry_policy": {**RETRIES, "per_try_timeout": "5s"}}],
    ids=["route", "per-try"],
)
async def test_its_timeout_is_adopted(kind, envoy, service, witness, route):
    assert await plain_read(kind, await envoy(**route)) in (200, "OK")
    assert 4 < witness.arrivals[0].timeout <= service.time_left[0] <= 4.98


async def test_a_route_without_a_timeout_gives_no_deadline(kind, envoy, service):
    assert await plain_read(kind, await envoy(timeout="0s")) in (200, "OK")
    assert service.time_left == [None]


async def test_its_retries_suppress_ours(kind, envoy, service, witness):
    service.own_failures = 1
    witness.script(then=DOWN)
    assert await plain_read(kind, await envoy(retry_policy=RETRIES)) in (503, "UNAVAILABLE")
    assert [arrival.headers["x-previous-attempts"] for arrival in witness.arrivals] == ["1", "2"]


async def test_our_deadline_and_our_stop_pass_through_it(kind, envoy, service, witness):
    witness.script(then=DOWN)
    address = await envoy(timeout="60s")
    if kind == "asgi":
        client = adapters.HttpAdapter("httpx-async", [f"http://{address}"], Policy(timeout=5))
    else:
        client = adapters.GrpcAdapter("grpc-aio", [address], Policy(timeout=5))
    reply = await client.read()
    await client.close()
    assert (reply.answer, len(service.starts), witness.count) == ("unavailable", 1, 3)
    assert 3 < service.time_left[0] <= 4.98


@pytest.mark.parametrize("bare", [False, True], ids=["hedgerow", "control"])
async def test_istios_retries_do_not_repeat_a_write(kind, envoy, service, witness, bare):
    witness.script(then=DOWN)
    async with serving("asgi-around" if kind == "asgi" else kind, service.run, bare=bare) as ask:
        address = await envoy(ask.address, retry_policy=ISTIO_RETRIES)
        if kind == "asgi":
            async with httpx.AsyncClient(verify=False) as client:
                status = (await client.post(f"http://{address}/work/1")).status_code
        else:
            async with grpc.aio.insecure_channel(address) as channel:
                status = (await channel.unary_unary("/test.Test/Change")(b"").code()).name
    assert status in (500, "UNKNOWN") and len(service.starts) == 1


async def test_a_stream_or_upload_may_outlast_its_timeout(kind, envoy):
    """Envoy counts from the request's end, so the handler must still have time then."""

    async def slowly():
        for _ in range(3):
            await asyncio.sleep(0.3)
            yield b"x"

    def blocking(requests, context):
        return b"".join(hedgerow.check() or request for request in requests)

    async def awaiting(requests, context):
        return b"".join([hedgerow.check() or request async for request in requests])

    async def upload(request):
        body = await request.body()
        return Response(body if 0 < hedgerow.remaining() < 0.6 else "no time")

    if kind == "asgi":
        app = HedgerowMiddleware(Starlette(routes=[Route("/", upload, methods=["POST"])]))
        async with uvicorn_serving(app) as origin, httpx.AsyncClient(verify=False) as client:
            address = await envoy(origin, timeout="0.6s")
            assert (await client.post(f"http://{address}/", content=slowly())).content == b"xxx"
        return
    handler = grpc.stream_unary_rpc_method_handler(blocking if kind == "grpc" else awaiting)
    async with (
        grpc_serving(kind, {"Upload": handler}) as direct,
        grpc.aio.insecure_channel(await envoy(direct.address, timeout="0.6s")) as channel,
    ):
        assert await channel.stream_unary("/test.Test/Upload")(slowly()) == b"xxx"
