"""Vendors' ways to say wait, stop and retry, and their real SDKs on an intercepted client."""

import asyncio
import importlib
import inspect
import time
from email.utils import formatdate

import pytest

import hedgerow
from hedgerow import Policy
from hedgerow.testing import virtual_clock
from hedgerow_http import intercept_client
from tests.support import adapters
from tests.support.servers import serving
from tests.support.witness import DOWN, HANG, Step

every_client = pytest.mark.parametrize("adapter", adapters.HTTP)
one_client = pytest.mark.parametrize("adapter", ["httpx"])


@one_client
@pytest.mark.parametrize(
    ("status", "headers", "wait"),
    [
        (529, {}, 0),
        (403, {"retry-after": "2"}, 2),
        (403, {}, None),
        (500, {"x-should-retry": "true"}, 0),
        (409, {"stripe-should-retry": "true"}, 0),
        (503, {"stripe-should-retry": "false"}, None),
        (503, {"x-ms-retry-after-ms": "3000"}, 3),
        (503, {"x-amz-retry-after": "3000"}, 3),
        (429, {"x-ratelimit-reset": "4"}, 4),
        (429, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": lambda: time.time() + 5}, 5),
        (403, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": lambda: 1000 * (time.time() + 5)}, 5),
        (429, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": lambda: time.time() + 3600}, None),
        (429, {"x-ratelimit-remaining": "9", "x-ratelimit-reset": "3600"}, 1),
        (403, {"x-ratelimit-remaining": "9", "x-ratelimit-reset": "4"}, None),
        (503, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "3600"}, 0),
        (429, {"ratelimit": '"day";r=70;t=3600, "minute";r=0;t=6'}, 6),
        (429, {"ratelimit": '"minute";r=0;t=6', "retry-after": "2"}, 2),
        (429, {"ratelimit": "limit=10, remaining=0, reset=6"}, 6),
        (429, {"ratelimit": "limit=10, remaining=4, reset=3600"}, 1),
        (429, {"ratelimit": ";r=;t=-1", "x-ratelimit-reset": "nan"}, 1),
    ],
)
async def test_a_vendors_hint_is_obeyed(connect, witness, status, headers, wait):
    pairs = [(name, f"{value():.3f}" if callable(value) else value) for name, value in headers.items()]
    witness.script(Step(status, headers=pairs))
    with virtual_clock() as clock:
        await connect(Policy(timeout=20)).read()
    assert witness.count == (1 if wait is None else 2)
    rounding = any(map(callable, headers.values()))  # a time of day is read against Date, in whole seconds
    assert 0.8 * (wait or 0) <= sum(clock.waits) <= 1.25 * ((wait or 0) + rounding) + 0.2


@one_client
@pytest.mark.parametrize(("behind", "late"), [(0, 0), (0, 0.9), (2, 0.5), (600, 0), (-600, 0)])
async def test_a_reset_in_whole_seconds_is_waited_out_by_the_servers_clock(adapter, connect, behind, late):
    """The quota returns `late` seconds into the second that the server names."""
    library, statuses = adapters.library_of(adapter), []
    began = time.time() - behind
    reset = int(began) + 4

    def github(request):
        now = began + sum(clock.waits)
        statuses.append(403 if now < reset + late else 200)
        quota = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(reset)}
        return library.Response(statuses[-1], headers={"date": formatdate(now, usegmt=True), **quota})

    with virtual_clock() as clock:
        await connect(
            Policy(timeout=20), client=library.Client(transport=library.MockTransport(github))
        ).read()
    assert statuses == [403, 200] and sum(clock.waits) < 7


@one_client
@pytest.mark.parametrize("date", ["soon", "Tue, 05 Mar 99999999999 14:07:09 GMT", "Tue, 05 Foo 2030 1:2:3"])
async def test_a_reset_goes_by_our_clock_if_the_servers_date_is_junk(adapter, connect, date):
    library = adapters.library_of(adapter)
    headers = {"date": date, "x-ratelimit-reset": str(int(time.time()) + 4)}
    answers = iter([library.Response(429, headers=headers), library.Response(200)])
    client = library.Client(transport=library.MockTransport(lambda _: next(answers)))
    with virtual_clock() as clock:
        await connect(Policy(timeout=20), client=client).read()
    assert 2 < sum(clock.waits) < 7


def too_many_requests(code):
    body = b'{"error": {"code": "%s"}}' % code
    head = b"HTTP/1.1 429 Too Many Requests\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % len(body)
    return Step(raw=head + body)


@pytest.mark.parametrize("adapter", [name for name in adapters.HTTP if name != "aiohttp"])
async def test_an_account_that_is_out_of_credit_is_not_waited_for(connect, witness):
    witness.script(too_many_requests(b"rate_limit_exceeded"), too_many_requests(b"insufficient_quota"))
    with virtual_clock():
        response = (await connect(Policy(timeout=20)).read()).response
    assert response.json() == {"error": {"code": "insufficient_quota"}} and witness.count == 2


@one_client
async def test_a_server_that_says_retry_does_not_make_a_write_safe(connect, witness):
    witness.script(Step("internal", headers=[("x-should-retry", "true")]))
    assert (await connect().write()).answer == "internal"


@every_client
async def test_only_an_sdk_is_told_to_stop(connect, witness):
    witness.script(then=DOWN)
    client, told = connect(), []
    for headers in ({}, {"x-stainless-retry-count": "0"}, {"x-stripe-client-user-agent": "{}"}):
        response = (await client.read(headers=headers)).response
        told.append([name for name in ("x-should-retry", "stripe-should-retry") if name in response.headers])
    assert told == [[], ["x-should-retry"], ["stripe-should-retry"]]


@pytest.mark.parametrize("adapter", adapters.HTTPX)
async def test_a_stated_limit_replaces_httpxs_default_and_no_other(adapter, connect):
    library, seen = adapters.library_of(adapter), []
    kind = library.AsyncClient if "async" in adapter else library.Client

    async def read_limit(policy, **settings):
        def answer(request):
            seen.append(request.extensions["timeout"]["read"])
            return library.Response(200)

        await connect(policy, client=kind(transport=library.MockTransport(answer), **settings)).read()
        return seen[-1] or 1e9

    assert await read_limit(Policy(timeout=20)) > 19
    assert await read_limit(Policy(attempt_timeout=20)) > 19
    assert await read_limit(Policy()) == 5
    assert await read_limit(Policy(timeout=20), timeout=5.0) == 5
    assert await read_limit(Policy(timeout=20), timeout=2) == 2


@pytest.mark.parametrize("adapter", ["aiohttp"])
async def test_aiohttps_own_total_is_the_calls_deadline(connect, witness):
    witness.script(Step("rate_limited", wait=20), HANG)
    client, total = connect(), adapters.aiohttp.ClientTimeout
    assert (await client.read(timeout=total(10))).answer == "rate_limited"
    assert 9 < witness.arrivals[0].timeout < 10
    with pytest.raises(TimeoutError):
        await client.client.post(witness.address, timeout=total(0.2))


SDKS = {
    ("openai", "httpx2"): "OpenAI",
    ("openai", "httpx2-async"): "AsyncOpenAI",
    ("anthropic", "httpx2"): "Anthropic",
    ("anthropic", "httpx2-async"): "AsyncAnthropic",
}
every_sdk = pytest.mark.parametrize(("vendor", "adapter"), SDKS)


@pytest.fixture
def package(vendor):
    """Imported late, since that takes seconds and most workers never need it."""
    return importlib.import_module(vendor)


@pytest.fixture
async def sdk(vendor, package, adapter, witness, monkeypatch):
    """Gives a function that makes one request through the SDK."""
    monkeypatch.setattr(f"{vendor}._base_client.INITIAL_RETRY_DELAY", 0.01)
    plain = adapters.plain_http_client(adapter)

    def make(policy=None, intercepted=True):
        http_client = intercept_client(plain, policy) if intercepted else plain
        client = getattr(package, SDKS[vendor, adapter])(
            api_key="test", base_url=witness.address, http_client=http_client
        )

        async def request(method):
            send = getattr(client, method)
            if inspect.iscoroutinefunction(send):
                return await send("/models", cast_to=object)
            return await asyncio.to_thread(send, "/models", cast_to=object)

        return request

    yield make
    await plain.aclose() if "async" in adapter else plain.close()


@every_sdk
@pytest.mark.parametrize(("method", "intercepted"), [("get", False), ("get", True), ("post", True)])
async def test_one_layer_retries(sdk, package, witness, method, intercepted):
    witness.script(then=Step(529))
    with pytest.raises(package.APIStatusError):
        await sdk(intercepted=intercepted)(method)
    by_sdk = [arrival.headers["x-stainless-retry-count"] for arrival in witness.arrivals]
    assert by_sdk == (["0", "0", "0"] if (method, intercepted) == ("get", True) else ["0", "1", "2"])


@every_sdk
async def test_the_sdks_own_retry_is_a_repeat(sdk, package, witness):
    witness.script(Step("internal"), then=DOWN)
    with pytest.raises(package.APIStatusError):
        await sdk()("get")
    assert [arrival.headers.get("x-previous-attempts") for arrival in witness.arrivals] == [None, "1", "2"]


@every_sdk
async def test_the_sdk_does_not_send_again_after_the_deadline(sdk, package, witness):
    witness.script(HANG)
    request = sdk(Policy(timeout=0.3))
    with pytest.raises(package.APITimeoutError) as raised:
        await request("post")
    assert isinstance(raised.value.__cause__, hedgerow.DeadlineExceeded) and witness.count == 1
    await request("post")
    assert witness.count == 2


@every_sdk
@pytest.mark.parametrize(("step", "answer"), [(HANG, "deadline"), (DOWN, "unavailable")])
async def test_a_failure_inside_the_sdk_leaves_a_gateway_as_what_it_is(sdk, witness, step, answer):
    witness.script(then=step)
    request = sdk(Policy(timeout=0.5))

    async def handler():
        await request("get")

    async with serving("asgi-inside", handler) as ask:
        assert (await ask(timeout=10)).answer == answer
    assert witness.count <= 3


@pytest.mark.parametrize("adapter", ["aiohttp"])
async def test_aiohttps_status_error_leaves_a_gateway_as_unavailable(connect, witness, caplog):
    witness.script(then=DOWN)
    client = connect()

    async def handler():
        await client.client.get(witness.address, raise_for_status=True)

    async with serving("asgi-inside", handler) as ask:
        assert (await ask(timeout=10)).answer == "unavailable"
    assert "ClientResponseError" in caplog.text  # the server still gets the error
    caplog.clear()
