"""What an application sees of its client library is what it sees without Hedgerow."""

import asyncio

import aiohttp
import pytest
import requests

import hedgerow
from hedgerow import Policy
from hedgerow_http import intercept_client
from tests.support.witness import HANG, Step


@pytest.mark.parametrize("adapter", ["aiohttp"])
@pytest.mark.parametrize(
    ("method", "status", "policy"),
    [("POST", 201, None), ("POST", 500, None), ("GET", 200, Policy(retry=None))],
)
async def test_a_broken_body_does_not_hide_the_status_of_a_call_that_is_not_retried(
    witness, method, status, policy
):
    head = b"HTTP/1.1 %d X\r\nSet-Cookie: order=7\r\nContent-Length: 40\r\n\r\n" % status
    witness.script(then=Step(raw=head + b"half", gap=0.001))
    for prepare in (lambda session: session, lambda session: intercept_client(session, policy)):
        async with prepare(aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True))) as session:
            response = await session.request(method, witness.address)
            assert (response.status, len(session.cookie_jar)) == (status, 1)
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.read()
    assert witness.count == 2


@pytest.mark.parametrize("adapter", ["httpx", "requests", "aiohttp"])
async def test_a_timeout_from_celerys_result_backend_is_still_the_librarys(connect, witness):
    import celery

    witness.script(HANG)
    client = connect(Policy(timeout=0.05))
    error = (await client.read()).error
    backend = celery.Celery(broker="memory://", backend="cache+memory://", set_as_current=False).backend
    stored = backend.prepare_exception(error, serializer="json")
    assert "hedgerow" not in stored["exc_module"]  # its reader need not have Hedgerow
    assert isinstance(error, hedgerow.DeadlineExceeded)
    assert type(backend.exception_to_python(stored)) is type(error).__bases__[0]


@pytest.mark.parametrize("adapter", ["requests"])
@pytest.mark.parametrize(("limit", "retries", "sent"), [("policy", 2, 3), ("policy", 0, 1), ("block", 2, 1)])
async def test_stripes_sdk_tries_again_after_a_policys_timeout_but_not_past_a_deadline(
    witness, monkeypatch, limit, retries, sent
):
    import stripe

    monkeypatch.setattr(stripe.HTTPClient, "INITIAL_DELAY", 0.01)
    witness.script(then=HANG)
    session = intercept_client(requests.Session(), Policy(timeout=0.3) if limit == "policy" else None)
    client = stripe.StripeClient(
        "sk_test_0",
        base_addresses={"api": witness.address},
        max_network_retries=retries,
        http_client=stripe.RequestsClient(session=session),
    )
    create = client.v1.customers.create
    with session, hedgerow.deadline(1 if limit == "block" else 60), pytest.raises(stripe.APIConnectionError):
        await asyncio.to_thread(create)
    assert witness.count == sent
