"""Replicas that a function gives, through every HTTP client."""

import asyncio
import itertools
import ssl
import threading

import aiohttp
import pytest
import requests
import trustme

import hedgerow
from hedgerow import ConfigError
from hedgerow_http import intercept_client
from tests.support import adapters, eventually, free_port
from tests.support.adapters import plain_http_client
from tests.support.witness import Step

# No request goes to this port: only the replicas' addresses are connected to.
NAME = f"localhost:{free_port()}"
SERVICE = f"https://{NAME}"


@pytest.fixture(params=adapters.HTTP)
def adapter(request):
    return request.param


@pytest.fixture(autouse=True)
def quick_lookups(monkeypatch):
    monkeypatch.setattr("hedgerow._targets.discovery.REFRESH", 0.02)


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def secure_witness(authority, new_witness):
    def make(name="localhost"):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(name).configure_cert(context)
        return new_witness(context)

    return make


@pytest.fixture
def resolving(adapter, connect, authority, tmp_path):
    def make(resolver):
        authority.cert_pem.write_to_path(path := str(tmp_path / "ca.pem"))
        context = ssl.create_default_context(cafile=path)
        if adapter == "requests":
            plain = requests.Session()
            plain.verify, plain.trust_env = path, False
            return connect(to=[SERVICE], client=plain, replicas=resolver, target=SERVICE)
        if adapter == "aiohttp":
            plain = aiohttp.ClientSession(SERVICE, connector=aiohttp.TCPConnector(ssl=context))
        else:
            plain = plain_http_client(adapter, base_url=SERVICE, verify=context)
        return connect(to=[SERVICE], client=plain, replicas=resolver)

    return make


async def test_replicas_come_and_go_under_load_with_no_failed_read(resolving, secure_witness):
    witnesses = [secure_witness() for _ in range(3)]
    current, answers, done = witnesses[:1], [], False
    client = resolving(lambda: [f"127.0.0.1:{each.port}" for each in current])

    async def caller():
        while not done and len(answers) < 5000:
            answers.append((await client.read()).answer)
            await asyncio.sleep(0.002)

    callers = asyncio.gather(*(caller() for _ in range(3)))
    for old, new in itertools.pairwise(witnesses):
        await eventually(lambda old=old: old.count)
        current = [new]
        await eventually(lambda new=new: new.count)
        old.script(then=Step(raw=b""))
    done = True
    await callers
    assert set(answers) == {"ok"}
    assert {arrival.headers["host"] for each in witnesses for arrival in each.arrivals} == {NAME}
    assert str((await client.read()).response.url) == f"{SERVICE}/read"


async def test_a_certificate_for_the_address_alone_is_refused(resolving, secure_witness):
    impostor = secure_witness("127.0.0.1")
    assert "localhost" in str((await resolving(lambda: [impostor.address]).read()).error)
    assert impostor.count == 0


async def test_the_last_good_answer_stands_when_lookups_fail(resolving, secure_witness, caplog):
    release, address = threading.Event(), secure_witness().address
    turns = [
        lambda: [address],
        lambda: 1 / 0,
        list,
        lambda: ["no port"],
        lambda: release.wait(10) and [address],
    ]
    client = resolving(lambda: turns.pop(0)() if turns else [address])
    while turns:
        assert (await client.read()).answer == "ok"
    assert (await client.read()).answer == "ok" and "ZeroDivisionError" in caplog.text
    release.set()
    caplog.clear()


async def test_dns_names_the_service_of_a_client_with_no_base_url(connect, witness, new_witness):
    other = new_witness()
    name = f"localhost:{witness.port}"
    client = connect(to=[f"http://{name}"], replicas=hedgerow.dns("localhost", witness.port))
    assert (await client.read()).answer == "ok" and witness.arrivals[0].headers["host"] == name
    for url in (f"http://{name}/", "https://localhost/"):
        assert client.client._hedgerow_describe(f"GET {url}")[1].operation.replicas
    client.origin = f"http://localhost:{other.port}"
    assert ((await client.read()).answer, other.count) == ("ok", 1)


def test_a_function_needs_the_services_name_and_cannot_be_async():
    async def resolver():
        return []

    with pytest.raises(ConfigError, match="base_url"):
        intercept_client(requests.Session(), replicas=list)
    with pytest.raises(ConfigError, match="plain function"):
        intercept_client(requests.Session(), replicas=resolver, target=SERVICE)
