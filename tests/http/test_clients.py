"""What is particular to HTTP, through every HTTP adapter."""

import asyncio
import email.utils
import gc
import io
import ssl
import tempfile
import time

import aiohttp
import pytest
import requests
import trustme
from aiohttp import web

import hedgerow
import hedgerow_http
from hedgerow import Hedge, Policy, Retry
from hedgerow.testing import virtual_clock
from tests.support import Stopwatch, adapters, eventually
from tests.support.adapters import plain_http_client, pooled_http_client
from tests.support.servers import aiohttp_serving
from tests.support.witness import DOWN, HANG, Step

ENDLESS = Step(messages=1_000_000, gap=0.05)


@pytest.fixture(params=adapters.HTTP)
def adapter(request):
    return request.param


def redirect(status, location, delay=0):
    return Step(status, delay=delay, headers=[("location", location)])


def generated(adapter):
    async def awaiting():
        yield b"once"

    return awaiting() if adapter in adapters.ASYNC else iter([b"once"])


@pytest.mark.parametrize(
    "step",
    [
        Step(messages=100, gap=0.1),
        Step(raw=b"HTTP/1.1 200 OK\r\nx-padding: " + b"x" * 100, gap=0.1),
        Step(raw=b"HTTP/1.0 200 OK\r\n\r\n" + b"x" * 2000, gap=0.005),
    ],
    ids=["body", "headers", "body of no stated length"],
)
@pytest.mark.parametrize("reused", [False, True], ids=["new connection", "reused connection"])
async def test_a_trickle_ends_at_the_deadline(connect, witness, spans, step, reused):
    client = connect({"GET /read": Policy(timeout=0.5)})
    if reused:
        await client.put()
    witness.script(step)
    watch = Stopwatch()
    error = (await client.read()).error
    assert isinstance(error, hedgerow.DeadlineExceeded) and 0.45 < watch.seconds < 3
    await eventually(lambda: witness.arrivals[-1].cancelled)
    assert spans.reasons[-1] == "deadline" and spans.all_ended()


async def test_a_body_that_stalls_late_does_not_overrun(connect, witness):
    witness.script(Step(messages=3, gap=1.4))
    watch = Stopwatch()
    assert isinstance((await connect(Policy(timeout=1.5)).read()).error, hedgerow.DeadlineExceeded)
    assert watch.seconds < 2.7


async def test_an_upload_that_nobody_reads_ends_at_the_deadline(connect, witness):
    witness.script(Step(reads=0, delay=30))
    reply = await connect(Policy(timeout=0.5)).write(body=b"x" * 50_000_000)
    assert isinstance(reply.error, hedgerow.DeadlineExceeded) and witness.count == 1


async def test_a_healthy_body_outlasts_the_attempt_timeout(connect, witness):
    witness.script(Step(messages=2, gap=0.5))
    assert (await connect(Policy(attempt_timeout=0.3)).read()).text == "xx"


async def test_the_librarys_own_limit_stays(connect, witness):
    witness.script(HANG)
    client = connect(Policy(timeout=20, retry=None))
    error = (await client.read(timeout=0.6)).error
    theirs = aiohttp.SocketTimeoutError if client.name == "aiohttp" else client.library.ReadTimeout
    assert isinstance(error, theirs) and not isinstance(error, hedgerow.DeadlineExceeded)


async def test_one_deadline_covers_all_redirects(connect, witness):
    witness.script(then=redirect(307, "/again", delay=0.6))
    assert isinstance(
        (await connect({"GET /read": Policy(timeout=1.5)}).read()).error, hedgerow.DeadlineExceeded
    )
    assert witness.count <= 3 and witness.arrivals[1].timeout <= 0.9


async def test_a_write_is_not_repeated_when_its_redirect_fails(connect, witness, dead_address):
    witness.script(then=redirect(303, dead_address))
    assert (await connect().write("a")).answer == "error"
    assert witness.count == 1


@pytest.mark.parametrize(("kind", "arrivals"), [("write", 1), ("read", 3)])
async def test_a_dropped_connection_repeats_reads_only(connect, witness, kind, arrivals):
    witness.script(then=Step(raw=b""))
    assert (await connect().call(kind, "a")).answer == "error"
    assert witness.count == arrivals


BROKEN = Step(raw=b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf")


@pytest.mark.parametrize(("kind", "answer", "arrivals"), [("read", "ok", 2), ("write", "error", 1)])
async def test_a_body_that_breaks_is_retried_for_a_read(connect, witness, kind, answer, arrivals):
    witness.script(BROKEN)
    assert ((await connect().call(kind, "a")).answer, witness.count) == (answer, arrivals)


async def test_a_failed_response_whose_body_breaks_raises_the_librarys_error(connect, witness):
    witness.script(then=Step(raw=BROKEN.raw.replace(b"200", b"503")))
    assert ((await connect().read()).answer, witness.count) == ("error", 3)


async def test_a_streamed_body_that_breaks_is_not_retried(connect, witness, spans):
    witness.script(Step(raw=b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\nhalf\r\n", gap=0.001))
    client = connect()
    response = await client.open()
    with pytest.raises(client.library_error):
        await client.rest_of(response)
    await client.shut(response)
    assert (witness.count, spans.reasons) == (1, ["committed"])


async def test_a_hedged_call_whose_body_ends_at_once_ends_its_spans(connect, spans):
    async def answer(request):
        await (response := web.StreamResponse()).prepare(request)
        for _ in range(int(request.match_info["steps"])):
            await asyncio.sleep(0)
        await response.write_eof(b"x")
        return response

    app = web.Application()
    app.router.add_get("/{steps}", answer)
    async with aiohttp_serving(app) as origin:
        client = connect(Policy(hedge=Hedge(delay=5)), to=[origin])
        assert {(await client.read(path=f"/{steps}")).text for steps in range(8)} == {"x"}
        await client.close()
    assert spans.all_ended()


async def test_a_streamed_body_ends_at_the_deadline(connect, witness, spans):
    witness.script(ENDLESS)
    client = connect(Policy(timeout=0.3))
    with pytest.raises(hedgerow.DeadlineExceeded):
        await client.rest_of(await client.open())
    await eventually(lambda: witness.arrivals[0].cancelled and spans.reasons == ["deadline"])


@pytest.mark.parametrize("size", [5, 1_000_000], ids=["read ahead", "too long for that"])
async def test_a_failed_response_that_is_streamed_keeps_its_body(connect, witness, spans, size):
    witness.script(then=Step("unavailable", headers=[("set-cookie", "a=b")]))
    client = connect()
    response = await client.open("PUT", b"x" * size)
    assert spans.all_ended() == (size == 5) and "a" in response.cookies
    assert (await client.rest_of(response), witness.count) == (b"x" * size, 3)
    await eventually(spans.all_ended)


async def test_a_failed_response_whose_body_stalls_is_retried(connect, witness):
    witness.script(Step("unavailable", messages=5, gap=30))
    assert (await connect(Policy(attempt_timeout=0.2)).read()).answer == "ok"


async def test_a_429_with_no_hint_backs_off_from_a_second(connect, witness):
    witness.script(Step("rate_limited"), Step("rate_limited"))
    with virtual_clock() as clock:
        assert (await connect().read("a")).text == "a"
    assert [round(wait - 0.1) for wait in clock.waits] == [1, 2]


def date(offset):
    return email.utils.formatdate(time.time() + offset, usegmt=True)


@pytest.mark.parametrize(
    ("value", "least", "most"),
    [
        ("1", 0.99, 1.2),
        ("0.5", 0.49, 0.6),
        (3, 0.9, 3.6),
        ("3600", None, None),
        ("9" * 11, None, None),
        (60, None, None),
        (-60, 0, 0.05),
        ("-1", 0, 0.05),
        ("nan", 0, 0.05),
    ],
)
async def test_retry_after(connect, witness, value, least, most):
    witness.script(
        Step("unavailable", headers=[("Retry-After", value if isinstance(value, str) else date(value))])
    )
    with virtual_clock() as clock:
        reply = await connect(Policy(timeout=5)).read()
    if least is None:
        assert (reply.answer, clock.waits) == ("unavailable", [])
    else:
        # The real time that passes before the wait begins is part of it.
        skipped, real = sum(clock.waits), witness.arrivals[1].at - witness.arrivals[0].at
        assert reply.answer == "ok" and least <= skipped + real and skipped <= most


async def test_a_generated_body_is_sent_once(adapter, connect, witness, spans):
    witness.script(Step("unavailable", delay=0.1))
    reply = await connect(Policy(hedge=Hedge(delay=0.01))).read(body=generated(adapter))
    assert (reply.answer, witness.count, spans.reasons) == ("unavailable", 1, ["committed"])


async def test_a_generated_body_survives_a_refused_connection(adapter, connect, witness, dead_address):
    assert (await connect(to=[dead_address, witness.address]).write(body=generated(adapter))).text == "once"


async def test_files_are_sent_again_whole(adapter, connect, witness):
    witness.script(DOWN, Step(), DOWN)
    client = connect()
    await client.put(files={"file": io.BytesIO(b"contents")})
    assert witness.arrivals[0].body == witness.arrivals[1].body and "contents" in witness.arrivals[1].body[0]
    if "async" not in adapter:
        assert (await client.put(body=io.BytesIO(b"contents"))).text == "contents"


async def test_a_pool_of_one_is_enough_and_its_wait_is_bounded(adapter, connect, witness):
    slow = ENDLESS
    witness.script(Step("unavailable", messages=5), Step(), HANG, slow, Step(), slow)
    client = connect(Policy(timeout=0.5), client=pooled_http_client(adapter, 1))
    assert [(await client.read()).answer for _ in range(4)] == ["ok", "error", "error", "ok"]
    with hedgerow.override(timeout=30):
        holder = await client.open()
    assert isinstance((await client.read()).error, hedgerow.DeadlineExceeded) and witness.count == 6
    await client.shut(holder)


async def test_connections_are_reused_after_the_deadline_of_their_last_request(connect, witness):
    client = connect(Policy(timeout=0.3, retry=None))
    await client.read()
    witness.script(Step(delay=0.6))
    with hedgerow.override(timeout=5):
        assert (await client.read()).answer == "ok"


@pytest.mark.parametrize("dropped", [False, True], ids=["closed", "dropped"])
async def test_the_spans_of_a_streamed_response_end_with_it(adapter, connect, witness, spans, dropped):
    if dropped and adapter == "aiohttp":
        pytest.skip("aiohttp's connection keeps its response alive")
    witness.script(ENDLESS)
    client = connect()
    response = await client.open()
    assert not spans.ended
    if dropped:
        del response
        await eventually(lambda: gc.collect() >= 0 and spans.ended)
    else:
        await client.shut(response)
    await eventually(lambda: spans.reasons == ["ok"] and spans.all_ended())


async def test_a_private_ca_and_a_client_certificate_survive(adapter, connect, new_witness, tmp_path):
    authority = trustme.CA()
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    serving.verify_mode = ssl.CERT_REQUIRED
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(serving)
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(
        own := str(tmp_path / "own.pem")
    )
    if adapter == "requests":
        plain = requests.Session()
        plain.verify, plain.cert, plain.trust_env = ca, own, False
    else:
        calling = ssl.create_default_context(cafile=ca)
        calling.load_cert_chain(own)
        if adapter == "aiohttp":
            plain = aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=calling))
        else:
            plain = plain_http_client(adapter, verify=calling)
    secure = new_witness(serving)
    secure.script(DOWN, Step(), Step(messages=100, gap=0.1), Step(raw=b"HTTP/1.1 200 OK" * 9, gap=0.1))
    client = connect(Policy(timeout=1), to=[secure.address], client=plain)
    assert (await client.read()).answer == "ok"
    for _ in range(2):
        assert isinstance((await client.read()).error, hedgerow.DeadlineExceeded)


async def test_proxied_calls_get_the_policy_with_auth_and_hooks(adapter, connect, witness, dead_address):
    statuses = []

    def hook(response, **settings):
        statuses.append(response.status_code)

    async def async_hook(response):
        hook(response)

    if adapter == "requests":
        plain = requests.Session()
        plain.proxies, plain.auth, plain.trust_env = {"http": witness.address}, ("me", "pw"), False
        plain.hooks["response"].append(hook)
    elif adapter == "aiohttp":

        async def middleware(request, handler):
            request.headers["authorization"] = "me"
            statuses.append((response := await handler(request)).status)
            return response

        plain = aiohttp.ClientSession(proxy=witness.address, middlewares=[middleware])
    else:
        hooks = {"response": [async_hook if "async" in adapter else hook]}
        plain = plain_http_client(adapter, proxy=witness.address, auth=("me", "pw"), event_hooks=hooks)
    witness.script(DOWN)
    assert (await connect(to=[dead_address], client=plain).read()).answer == "ok"
    assert [arrival.method for arrival in witness.arrivals] == [f"GET {dead_address}/read"] * 2
    assert all("authorization" in arrival.headers for arrival in witness.arrivals) and statuses == [200]


@pytest.mark.parametrize("adapter", ["httpx", "httpx2"])
def test_replicas_stand_for_the_base_url_only(adapter, new_witness, dead_address):
    one, two, other = new_witness(), new_witness(), new_witness()
    plain = plain_http_client(adapter, base_url=f"{dead_address}/v1")
    with hedgerow_http.intercept_client(plain, replicas=[one.address, two.address]) as client:
        for url in ("/a?b=c", "/a?b=c", other.address):
            assert client.get(url).is_success
    seen = [
        (arrival.method, arrival.headers["host"] == f"127.0.0.1:{witness.port}")
        for witness in (one, two)
        for arrival in witness.arrivals
    ]
    assert seen == [("GET /v1/a?b=c", True)] * 2
    assert other.count == 1


async def test_the_most_specific_pattern_wins(connect, witness):
    timeouts = {"*": 10, "* /items/*": 20, "GET /items/*": 30, "GET /items/*/tags": 40, "GET /items/new": 50}
    client = connect({pattern: Policy(timeout=seconds) for pattern, seconds in timeouts.items()})
    for kind, path in [
        *[("read", "/itemsx"), ("put", "/items/1"), ("read", "/items/1/2/tags")],
        *[("read", "/items/1/tags"), ("read", "/items/new?page=2")],
    ]:
        await client.call(kind, "", path)
    assert [round(arrival.timeout, -1) for arrival in witness.arrivals] == list(timeouts.values())


async def test_misuse_is_a_config_error(adapter, connect):
    plain = plain_http_client(adapter)
    with pytest.raises(hedgerow.ConfigError, match="already intercepted"):
        hedgerow_http.intercept_client(connect().client)
    for replicas in (
        "http://a",
        [],
        ["a:80"],
        ["http://a/v1"],
        ["http://me:pw@a"],
        ["http://a", "https://b"],
    ):
        with pytest.raises(hedgerow.ConfigError, match="replicas"):
            hedgerow_http.intercept_client(plain, replicas=replicas)
    assert (await connect(client=plain).read()).answer == "ok"
    with pytest.raises(hedgerow.ConfigError, match=r"requests\.Session"):
        hedgerow_http.intercept_client(object())


@pytest.mark.parametrize("adapter", ["requests"])
def test_urllib3s_own_retries_are_refused(witness):
    retrying = requests.adapters.HTTPAdapter(max_retries=2)
    early, late = (
        requests.Session(),
        hedgerow_http.intercept_client(requests.Session(), Policy(retry=Retry())),
    )
    early.mount("http://", retrying)
    with pytest.raises(hedgerow.ConfigError, match="max_retries"):
        hedgerow_http.intercept_client(early)
    with pytest.raises(hedgerow.ConfigError, match="max_retries"):
        late.mount("http://", retrying)
    late.get_adapter("http://").max_retries = retrying.max_retries
    with pytest.raises(hedgerow.ConfigError, match="max_retries"):
        late.get(witness.address)
    assert witness.count == 0


@pytest.mark.parametrize("adapter", ["httpx", "httpx2", "requests"])
async def test_a_slow_generated_upload_stops_at_the_deadline(connect, witness):
    made = []

    def chunks():
        for number in range(30):
            made.append(number)
            yield b"x"
            time.sleep(0.1)

    assert isinstance(
        (await connect(Policy(timeout=0.3)).write(body=chunks())).error, hedgerow.DeadlineExceeded
    )
    assert len(made) < 10 and not any(arrival.body for arrival in witness.arrivals)


async def test_a_replicas_redirect_to_itself_keeps_the_credentials(
    connect, witness, new_witness, first_replica_first
):
    replicas = [witness, new_witness()]
    client = connect(to=[replica.address for replica in replicas])
    witness.script(DOWN)
    replicas[1].script(redirect(307, f"{replicas[1].address}/read/"))
    assert (await client.read(headers={"authorization": "me"})).answer == "ok"
    last = max((arrival for each in replicas for arrival in each.arrivals), key=lambda arrival: arrival.at)
    assert (last.method, last.headers["authorization"]) == ("GET /read/", "me")


async def test_a_temporary_file_is_sent_again(adapter, connect, witness):
    witness.script(DOWN)
    with tempfile.NamedTemporaryFile() as file:
        file = file.file if adapter == "aiohttp" else file  # it takes only real file objects
        file.write(b"contents")
        file.seek(0)
        body = {"files": {"file": file}} if "async" in adapter else {"body": file}
        assert "contents" in (await connect().put(**body)).text


@pytest.mark.parametrize("adapter", ["requests"])
async def test_a_dropped_response_closes_its_socket_long_before_the_deadline(connect, witness, spans):
    witness.script(Step(messages=100, gap=0.1))
    await connect(Policy(timeout=600)).open()
    await eventually(lambda: witness.arrivals[0].cancelled and spans.all_ended())


async def test_a_hedge_that_lost_while_it_waited_for_the_pool_is_not_sent(adapter, connect, witness):
    witness.script(Step(delay=0.3))
    client = connect(Policy(timeout=5, hedge=Hedge(delay=0.02)), client=pooled_http_client(adapter, 1))
    assert (await client.read()).answer == "ok"
    await asyncio.sleep(0.2)
    assert witness.count == 1 and (await client.put()).answer == "ok"
