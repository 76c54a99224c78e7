"""What is sent again and what is not, through every client adapter."""

import logging

import pytest
from opentelemetry import context, propagate

import hedgerow
from hedgerow import Policy, RateLimit, Retry
from hedgerow.adapter._toolkit import wire
from tests.support import adapters
from tests.support.adapters import pattern
from tests.support.witness import DOWN, HANG, Step

LIMITED = Step("rate_limited", wait=0.001)
over_http = pytest.mark.parametrize("adapter", adapters.HTTP)


async def test_a_rate_limited_write_is_sent_again_only_if_the_policy_says_it_may(
    adapter, connect, witness, caplog
):
    witness.script(then=LIMITED)
    for _ in range(2):
        assert (
            await connect({pattern(adapter, "write"): Policy(safety="write")}).write()
        ).answer == "rate_limited"
    (warning,) = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert witness.count == 2 and "RateLimit()" in warning and "keyed" in warning
    for policy in (Policy(rate_limit=RateLimit()), {pattern(adapter, "write"): Policy(safety="keyed")}):
        witness.script(LIMITED)
        assert (await connect(policy).write()).answer == "ok"


@pytest.mark.parametrize(("refused", "arrivals"), [("this", 2), ("another", 1)])
async def test_a_refusal_proves_nothing_if_it_names_another_request(
    adapter, connect, witness, refused, arrivals
):
    path = "/witness.Witness/Write" if adapter in adapters.GRPC else "/write"
    digest = wire.request_digest("POST", path if refused == "this" else "/below")
    witness.script(Step("unavailable", unprocessed=True, headers=[(wire.REFUSED, digest)]))
    await connect().write()
    assert witness.count == arrivals


@over_http
@pytest.mark.parametrize("step", [HANG, Step("deadline")], ids=["timeout", "504"])
async def test_a_put_is_not_sent_again_while_it_may_be_running(adapter, connect, witness, spans, step):
    witness.script(step, step)
    assert (await connect(Policy(attempt_timeout=0.3)).put()).answer != "ok"
    assert spans.reasons == ["unsafe"]
    declared = {pattern(adapter, "put"): Policy(attempt_timeout=0.3, safety="idempotent")}
    assert (await connect(declared).put()).answer == "ok"


@over_http
@pytest.mark.parametrize("status", [404, 409, 412])
async def test_a_repeat_that_finds_its_work_done_gives_the_first_error(connect, witness, status):
    witness.script(Step(502), Step(status), Step("unavailable", unprocessed=True), Step(status))
    client = connect()
    assert (await client.put()).response.status_code == 502
    assert (await client.put()).response.status_code == status


@over_http
async def test_a_keyed_call_retries_a_409_with_no_hint(adapter, connect, witness):
    witness.script(Step("conflict"))
    assert (await connect({pattern(adapter, "write"): Policy(safety="keyed")}).write()).answer == "ok"


async def test_only_a_policy_that_declares_a_call_safe_says_so_to_the_server(adapter, connect, witness):
    await connect().write(headers={wire.REPEATABLE: "true", wire.SOFT_TIMEOUT: "5"})
    await connect(Policy(safety="read")).write()
    await connect({pattern(adapter, "write"): Policy(safety="idempotent")}).write()
    assert [arrival.headers.get(wire.REPEATABLE) for arrival in witness.arrivals] == [None, None, "true"]
    assert wire.SOFT_TIMEOUT not in witness.arrivals[0].headers


async def test_with_no_sdk_the_trace_is_passed_on_and_baggage_is_not(connect, witness):
    incoming = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "baggage": "user=ann"}
    token = context.attach(propagate.extract(incoming))
    await connect(tracer_provider=None).read()
    context.detach(token)
    sent = witness.arrivals[0].headers
    assert (sent["traceparent"], sent.get("baggage")) == (incoming["traceparent"], None)


async def test_a_patient_write_that_may_have_run_is_still_sent_once(connect, witness):
    witness.script(DOWN)
    with hedgerow.override(retry=Retry(attempts=None)):
        assert (await connect().write()).answer == "unavailable"
    assert witness.count == 1
