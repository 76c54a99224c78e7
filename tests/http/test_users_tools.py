"""A client that was intercepted at import still works with the tools of its users' tests."""

import asyncio
import contextlib
import copy
import functools
import gc
import pickle
import sys
import types
import weakref
from unittest import mock

import freezegun
import httpx
import psutil
import pytest
import requests
import requests_mock
import respx
from aiohttp import web

import hedgerow
from hedgerow import ConfigError, Policy
from hedgerow_http import intercept_client
from tests.support import adapters
from tests.support.servers import aiohttp_serving
from tests.support.witness import DOWN, HANG

on_requests = pytest.mark.parametrize("adapter", ["requests"])


@pytest.fixture(params=adapters.HTTP)
def adapter(request):
    return request.param


async def test_a_frozen_clock_stops_neither_a_retry_nor_a_deadline(connect, witness):
    client = connect(Policy(timeout=1, attempt_timeout=0.2))
    witness.script(DOWN, HANG)
    with freezegun.freeze_time("2030-01-01", real_asyncio=True, ignore=["tests.support"]):
        assert ((await client.read()).answer, witness.count) == ("ok", 3)


async def test_a_retry_ends_when_the_event_loops_clock_is_frozen_too(connect, witness):
    client = connect(Policy(timeout=5))
    witness.script(DOWN)
    with freezegun.freeze_time("2030-01-01", ignore=["tests.support"]):
        assert ((await client.read()).answer, witness.count) == ("ok", 2)


@pytest.mark.parametrize("adapter", ["httpx", "httpx-async"])
@pytest.mark.parametrize("using", ["httpcore", "httpx"])
async def test_respx(connect, witness, using):
    client = connect(Policy(timeout=5))
    with respx.mock(using=using) as router:
        router.post("/write").respond(text="mocked")
        router.get("/read").side_effect = [httpx.Response(503), httpx.Response(200, text="retried")]
        assert [(await client.write()).text, (await client.read()).text] == ["mocked", "retried"]
    assert ((await client.write("real")).text, witness.count) == ("real", 1)


@on_requests
async def test_requests_mock(connect, witness):
    client = connect(Policy(timeout=5))
    with requests_mock.Mocker() as mocker:
        mocker.post("/write", text="mocked")
        mocker.get("/read", [{"status_code": 503}, {"text": "retried"}])
        assert [(await client.write()).text, (await client.read()).text] == ["mocked", "retried"]
    with requests_mock.Mocker(session=client.client) as mocker:
        mocker.post("/write", text="mocked")
        assert (await client.write()).text == "mocked"
    witness.script(DOWN)
    assert ((await client.read("real")).text, witness.count) == ("real", 2)


async def test_a_method_that_is_patched_on_the_class_later_is_used(adapter, connect, witness):
    client = connect()
    kind = next(each for each in reversed(type(client.client).__mro__) if hasattr(each, "request"))
    name = "_request" if adapter == "aiohttp" else "send"
    with mock.patch.object(kind, name, side_effect=KeyError), pytest.raises(KeyError):
        await client.write()
    assert witness.count == 0


@on_requests
def test_a_session_keeps_its_public_ways(witness):
    class Own(requests.adapters.HTTPAdapter):
        pass

    session, own = intercept_client(requests.Session(), Policy(timeout=5)), Own()
    session.mount("http://", own)
    assert session.get_adapter(witness.address) is own
    response = session.get(witness.address)
    witness.script(DOWN)
    assert response.connection.send(response.request, False, 5).ok
    for same in (copy.copy(session), pickle.loads(pickle.dumps(intercept_client(requests.Session())))):
        assert type(same) is requests.Session and same.headers == session.headers
    assert type(type(session)()) is requests.Session


@on_requests
def test_an_adapter_gets_the_callers_timeout_and_may_put_its_own_in_place_of_none(witness):
    given = []

    class WithDefault(requests.adapters.HTTPAdapter):
        def send(self, request, timeout, **options):
            given.append(timeout)
            return super().send(request, timeout=timeout or 0.05, **options)

    with intercept_client(requests.Session()) as session:
        session.mount("http://", WithDefault())
        assert session.get(witness.address, timeout=7).ok and session.get(witness.address, timeout=(6, 7)).ok
        witness.script(then=HANG)
        for body in (b"in memory", iter([b"streamed"])):
            with pytest.raises(requests.ReadTimeout, match=r"0\.05"):
                session.post(witness.address, data=body)
    assert given == [7, (6, 7), None, None]


@on_requests
def test_a_streamed_upload_with_no_limit_still_ends(witness, monkeypatch):
    monkeypatch.setattr("hedgerow_http._requests.session.DEFAULT_TIMEOUT", 0.05)
    witness.script(HANG)
    with intercept_client(requests.Session()) as session, pytest.raises(requests.ReadTimeout):
        session.post(witness.address, data=iter([b"streamed"]))


@pytest.mark.parametrize("prepare", [lambda session: session, intercept_client], ids=["bare", "intercepted"])
def test_a_port_that_is_no_number_is_left_to_the_adapter(prepare):
    session, adapter = prepare(requests.Session()), requests_mock.Adapter()
    adapter.client = "its own"
    adapter.register_uri("GET", "mock://image:latest/", text="found")
    adapter.register_uri("GET", "mock://moved/", status_code=302, headers={"location": "http://127.0.0.1:x/"})
    session.mount("mock://", adapter)
    response = session.get("mock://image:latest/")
    assert (response.text, response.connection.client) == ("found", "its own")
    with pytest.raises(requests.exceptions.InvalidURL):
        session.get("mock://moved/")


def test_a_subclass_of_an_httpx_client_keeps_its_own_arguments():
    class Tagging(httpx.Client):
        def send(self, request, tag, **options):
            return tag, super().send(request, **options).status_code

    client = intercept_client(Tagging(transport=httpx.MockTransport(lambda _: httpx.Response(200))))
    assert client.send(client.build_request("GET", "http://catalog.test"), "tag") == ("tag", 200)


@pytest.mark.parametrize("kind", [httpx.Client, requests.Session])
def test_a_send_that_was_patched_on_the_client_before_is_used_and_can_be_removed(kind, witness):
    with kind() as client:
        with mock.patch.object(client, "send", wraps=client.send) as patched:
            intercept_client(client)
            witness.script(DOWN)
            assert client.get(witness.address).status_code == 200
        witness.script(DOWN)
        assert client.get(witness.address).status_code == 200
    assert (patched.call_count, witness.count) == (1, 4)


@pytest.mark.parametrize("kind", [httpx.Client, requests.Session])
def test_a_client_with_a_send_of_its_own_is_freed(kind):
    client = kind()
    client.send = functools.partial(client.send)
    kept, client = weakref.ref(intercept_client(client)), None
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("kind", [httpx.Client, requests.Session])
def test_a_users_base_class_is_not_told_of_a_new_subclass(kind):
    class Api(kind):
        def __init_subclass__(cls, service):
            cls.service = service

    class Billing(Api, service="billing"):
        pass

    assert intercept_client(Billing()).service == "billing"


@pytest.mark.parametrize("kind", [httpx.Client, httpx.AsyncClient])
async def test_a_copy_of_an_httpx_client_uses_its_own_credentials_and_closes_alone(kind):
    seen = []

    def answer(request):
        seen.append(request.headers["authorization"])
        return httpx.Response(503 if len(seen) % 2 else 200)

    async def done(result):
        return await result if kind is httpx.AsyncClient else result

    original = intercept_client(kind(transport=httpx.MockTransport(answer), auth=("a", "a")))
    other = copy.copy(original)
    other.auth = ("b", "b")
    assert (await done(other.get("http://catalog.test"))).is_success
    await done(other.aclose() if kind is httpx.AsyncClient else other.close())
    assert (await done(original.get("http://catalog.test"))).is_success
    assert seen == ["Basic Yjpi"] * 2 + ["Basic YTph"] * 2


@on_requests
async def test_a_write_that_an_adapter_sends_by_hand_is_not_repeated(connect, witness):
    class ByHand(requests.adapters.HTTPAdapter):
        def send(self, request, **options):
            with contextlib.closing(self.get_connection_with_tls_context(request, True)._get_conn()) as own:
                own.putrequest("POST", "/")
                own.endheaders()
                own.sock.recv(1)
            raise requests.ConnectionError

    plain = requests.Session()
    plain.mount("http://", ByHand())
    assert ((await connect(client=plain).write()).answer, witness.count) == ("error", 1)


@pytest.mark.parametrize("status", [200, 404])
async def test_bodies_of_every_framing_arrive_as_they_do_without_hedgerow(connect, status):
    text, ports = "some text " * 2000, set()

    async def answer(request):
        ports.add(request.transport.get_extra_info("peername")[1])
        response = web.Response(
            status=status, text="" if "empty" in request.path else text + await request.text()
        )
        if "gzip" in request.path:
            response.enable_compression(web.ContentCoding.gzip)
        if "chunked" in request.path:
            response.enable_chunked_encoding()
        return response

    app = web.Application()
    app.router.add_route("*", "/{any}", answer)
    async with aiohttp_serving(app) as origin:
        client = connect(Policy(timeout=10), to=[origin])
        for path in ("/plain", "/gzip", "/chunked", "/gzip-chunked"):
            assert (await client.read(path=path)).text == text
        assert [(await client.call("HEAD", "", "/plain")).text, (await client.read(path="/empty")).text] == [
            "",
            "",
        ]
        assert (await client.put("!", headers={"expect": "100-continue"})).text == f"{text}!"
        await client.close()
    assert len(ports) == 1


@pytest.mark.parametrize("adapter", ["aiohttp", "httpx"])
async def test_a_websocket_outlasts_the_limit_on_its_handshake(adapter, connect):
    async def late(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await asyncio.sleep(0.7)
        await socket.send_str("late")
        return socket

    app = web.Application()
    app.router.add_get("/", late)
    async with aiohttp_serving(app) as origin:
        client = connect(Policy(timeout=0.5), to=[origin])
        if adapter == "aiohttp":
            async with client.client.ws_connect(origin) as socket:
                assert await socket.receive_str() == "late"
        else:
            headers = {"connection": "upgrade", "upgrade": "websocket", "sec-websocket-version": "13"}
            response = await client.open(headers={**headers, "sec-websocket-key": "A" * 22 + "=="})
            assert b"late" in await asyncio.to_thread(response.extensions["network_stream"].read, 100)
            await client.shut(response)


@on_requests
@pytest.mark.parametrize("ends", ["closed", "dropped"])
def test_a_session_that_ends_closes_its_sockets_at_once(witness, ends):
    def sockets():
        return [each for each in psutil.Process().net_connections() if each.raddr[1:] == (witness.port,)]

    session = intercept_client(requests.Session(), Policy(timeout=5))
    session.get(witness.address)
    assert sockets()
    if ends == "closed":
        session.close()
    else:
        del session
    assert not sockets()


def test_httpx_1_is_refused_and_does_not_stand_in_the_way_of_others(monkeypatch):
    library = types.ModuleType("httpx")
    library.Client = type("Client", (), {})
    monkeypatch.setitem(sys.modules, "httpx", library)
    intercept_client(requests.Session())
    with pytest.raises(ConfigError, match="version of httpx"):
        intercept_client(library.Client())


async def test_a_call_is_described_from_its_text(connect, witness):
    describe = connect(
        {"GET /items/*": Policy(timeout=7)}, replicas=[witness.address]
    ).client._hedgerow_describe
    for text in ("GET /items/7?a=b", f"GET {witness.address}/items/7"):
        client, description = describe(text)
        assert client.policy_for(description.operation, description.path).timeout == 7
        assert description.operation.target == witness.address
    for text in ("/items/7", "GET", "GET items", "GET http://a:b/", None):
        with pytest.raises(hedgerow.ConfigError):
            describe(text)
