"""A signed request keeps its headers, and each repeat gets a signature of its own."""

import asyncio
import itertools
import pickle
import re

import pytest
import requests
from requests_oauthlib import OAuth1

from hedgerow import Hedge, Policy
from tests.support import adapters
from tests.support.witness import DOWN, HANG, OK, Step

with_auth_objects = pytest.mark.parametrize("adapter", [*adapters.HTTPX, "requests"])
OWN = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "x-request-timeout-ms": "77777"}


def sent(witness, name):
    return [each.headers.get(name) for each in witness.arrivals]


def counting_signer():
    nonces = itertools.count(1)

    def sign(request):
        request.headers["Authorization"] = f"Signed nonce={next(nonces)}"
        return request

    return sign


@pytest.mark.parametrize("adapter", adapters.HTTP)
@pytest.mark.parametrize(
    ("header", "signed"),
    [
        ({"Signature": "sig1=:AAAA:"}, True),
        ({"Authorization": "AWS4-HMAC-SHA256 Signature=00"}, True),
        ({"Authorization": "bearer abc"}, False),
    ],
)
async def test_no_header_of_a_signed_request_is_replaced(connect, witness, header, signed):
    witness.script(DOWN)
    assert (await connect(Policy(timeout=20)).read(headers=header | OWN)).answer == "ok"
    for name, value in OWN.items():
        assert [each == value for each in sent(witness, name)] == [signed, signed]
    assert sent(witness, "x-previous-attempts") == [None, "1"]


@pytest.mark.parametrize("adapter", ["httpx", "requests", "aiohttp"])
async def test_a_signed_request_keeps_its_host_at_another_replica(connect, witness, dead_address):
    await connect(to=[dead_address, witness.address]).read(headers={"Signature": "sig1=:AAAA:"})
    assert sent(witness, "host") == [dead_address.removeprefix("http://")]


@with_auth_objects
@pytest.mark.parametrize("first", [DOWN, HANG], ids=["retry", "hedge"])
async def test_a_repeat_is_signed_afresh(connect, witness, first):
    witness.in_order = True
    client = connect(Policy(hedge=Hedge(delay=0.2)))
    for options in ({"auth": counting_signer()}, {}):
        client.client.auth = counting_signer()
        witness.arrivals.clear()
        witness.script(first, OK)
        assert (await client.read(**options)).answer == "ok"
        assert sent(witness, "authorization") == ["Signed nonce=1", "Signed nonce=2"]


@pytest.mark.parametrize("adapter", ["requests"])
async def test_oauth1_never_repeats_a_nonce_and_its_body_is_whole(connect, witness):
    witness.script(DOWN, DOWN)
    reply = await connect().put(body={"a": "1 2"}, auth=OAuth1("key", "secret", "token", "token secret"))
    nonces = {re.search('oauth_nonce="(.*?)"', each)[1] for each in sent(witness, "authorization")}
    assert (reply.answer, len(nonces), [each.body for each in witness.arrivals]) == ("ok", 3, [["a=1+2"]] * 3)
    assert b"token secret" not in pickle.dumps(reply.response)


@with_auth_objects
async def test_a_redirect_to_another_origin_is_not_signed_when_it_is_retried(connect, witness, new_witness):
    other = new_witness()
    other.script(DOWN)
    witness.script(Step(307, headers=[("location", other.address)]))
    signed = await connect().read(auth=counting_signer(), headers={"Signature": "sig1=:AAAA:"})
    assert signed.answer == "ok" and sent(other, "authorization") == [None, None]


@with_auth_objects
async def test_the_answer_to_a_challenge_is_retried_as_it_is(adapter, connect, witness):
    challenge = Step(401, headers=[("www-authenticate", 'Digest realm="r", nonce="n", qop="auth"')])
    digest = (
        requests.auth.HTTPDigestAuth if adapter == "requests" else adapters.library_of(adapter).DigestAuth
    )
    witness.script(challenge, DOWN)
    assert (await asyncio.wait_for(connect().read(auth=digest("user", "password")), 10)).answer == "ok"
    assert [(each or "")[:6] for each in sent(witness, "authorization")] == ["", "Digest", "Digest"]


@pytest.mark.parametrize("adapter", adapters.HTTPX)
async def test_a_flow_that_begins_by_fetching_a_token_lends_no_header_of_that_request(
    adapter, connect, witness
):
    library, flows = adapters.library_of(adapter), itertools.count()

    class Expiring(library.Auth):
        def auth_flow(self, request):
            if next(flows):
                yield library.Request("POST", f"{witness.address}/token", headers={"Authorization": "Secret"})
            request.headers["Authorization"] = "Signed once"
            yield request

    witness.script(DOWN)
    assert (await connect().read(auth=Expiring())).answer == "ok"
    assert sent(witness, "authorization") == ["Signed once"] * 2
