"""What a keyed request gets, on every kind of server and both stores."""

import asyncio
import time

import pytest

import hedgerow
from hedgerow._serving.idempotency import claim
from tests.serving.idempotency.servers import Failing, hedgerow_client
from tests.support import eventually

KEYED = hedgerow.Policy(safety="keyed")
ANN = {"user": "ann"}


async def settled(server, **request):
    """The first answer that is not "still running"."""
    for _ in range(500):
        if not (got := await server.ask(**request)).means("conflict"):
            return got
        await asyncio.sleep(0.02)
    pytest.fail("the key is stuck")


@pytest.mark.parametrize("outer", [(), None], ids=["behind-hedgerow", "alone"])
async def test_a_repeat_gets_the_same_answer_from_any_worker(start, work, outer):
    one, other = await start(outer=outer), await start(outer=outer)
    first = await one.ask()
    assert (first.means("ok"), first.text, first.replayed) == (True, "tea #1", False)
    for again in (await other.ask(), await one.ask('"k"')):
        assert (again.means("ok"), again.text, again.replayed) == (True, "tea #1", True)
        assert again.headers["x-own"] == "kept"
    assert work.runs == ["tea"]


async def test_requests_without_a_key_need_neither_store_nor_caller(start, store, work):
    server = await start()
    assert [(await server.ask(None, user=None)).text for _ in range(2)] == ["tea #1", "tea #2"]
    assert store.count() == 0


async def test_a_key_belongs_to_one_request_of_one_caller(start, work):
    server = await start()
    await server.ask()
    for refused in (await server.ask(text="jam"), await server.ask(method="put")):
        assert refused.means("reused") and "different request" in refused.text
    assert (await server.ask(user="bob")).text == "tea #2"
    assert (await server.ask("nk", user="an")).text == "tea #3"
    assert (await server.ask(user=None)).means("no_caller")
    assert (await server.ask()).text == "tea #1"
    assert len(work.runs) == 3


async def test_an_empty_identity_is_an_unknown_caller(start, work):
    for identity, answer in [("", "no_caller"), (b"", "no_caller"), (0, "ok")]:
        server = await start(caller=lambda source, identity=identity: identity)
        assert (await server.ask()).means(answer)
    assert len(work.runs) == 1


async def test_two_services_that_share_a_store_both_run(start, work):
    orders, billing = await start(service="orders"), await start(service="billing")
    for _ in range(2):
        assert [(await each.ask()).text for each in (orders, billing)] == ["tea #1", "tea #2"]


async def test_twenty_at_once_cause_one_run(start, work):
    workers = [await start(), await start()]
    work.proceed.clear()
    requests = [asyncio.create_task(workers[number % 2].ask()) for number in range(20)]
    await eventually(lambda: sum(request.done() for request in requests) == 19, 20)
    assert (await workers[0].ask(text="jam")).means("reused")
    work.proceed.set()
    answers = await asyncio.gather(*requests)
    assert sum(got.means("ok") for got in answers) == len(work.runs) == 1
    assert all(got.wait > 0 and not got.stop for got in answers if got.means("conflict"))
    assert sum(got.means("conflict") for got in answers) == 19


async def test_errors_are_stored_and_only_a_retryable_one_says_stop(start, work):
    server = await start(outer=None)
    hints = {"retry-after": "1", "grpc-retry-pushback-ms": "5", "x-request-unprocessed": "true"}
    hints["x-request-refused"] = "0123456789abcdef"
    for answer in ("not_found", "conflict", "rate_limited", "internal", "unavailable"):
        work.then = lambda text, answer=answer: Failing(answer, hints)
        for got, replayed in [(await server.ask(answer), False), (await server.ask(answer), True)]:
            assert got.means(answer) and got.text == "failed" and got.headers["x-own"] == "kept"
            assert (got.replayed, got.stop, got.unprocessed) == (replayed, answer != "not_found", False)
            assert "x-request-refused" not in got.headers
    assert len(work.runs) == 5


async def test_a_handler_that_raises_never_runs_again(start, work):
    one, other = await start(), await start()
    work.then = lambda text: 1 / 0
    assert (await one.ask()).means("unknown")
    assert (await other.ask()).outcome_unknown
    assert len(work.runs) == 1


@pytest.mark.parametrize("raises", [False, True])
async def test_a_released_key_runs_afresh(start, work, raises):
    def refuse(text):
        hedgerow.release_key()
        return 1 / 0 if raises else Failing("unavailable")

    one, other = await start(), await start()
    succeed, work.then = work.then, refuse
    assert not (await one.ask()).stop
    work.then = succeed
    assert [(await other.ask()).text for _ in range(2)] == ["tea #2", "tea #2"]


async def test_the_handler_outlives_its_caller_and_its_deadline(start, work):
    server = await start(outer={"timeout": 100})
    work.then = lambda text: f"{hedgerow.remaining() > 50}"
    request = await work.hold(server.ask(headers=[("x-request-timeout-ms", "300")]))
    await asyncio.sleep(0.3)
    request.cancel()
    await asyncio.sleep(0.07)
    work.proceed.set()
    got = await settled(server)
    assert (got.text, got.replayed, len(work.runs)) == ("True", True, 1)


async def test_a_handler_outlasts_the_attempt_timeout_and_its_lease(start, kind, work, monkeypatch):
    """The retries go to another worker, which knows of the handler only from its lease."""
    monkeypatch.setattr(claim, "_LONGEST_HINT", 0.15)
    one, other = await start(lease=0.2), await start(lease=0.2)
    work.then = lambda text: time.sleep(0.4) or "slow"
    policy = hedgerow.Policy(
        safety="keyed", attempt_timeout=0.25, retry=hedgerow.Retry(attempts=50), budget=None
    )
    client = hedgerow_client(kind, [one.address, other.address], policy)
    reply = await client.write("tea", headers=ANN)
    await client.close()
    assert (reply.answer, reply.text, work.runs) == ("ok", "slow", ["tea"])


async def test_a_keyed_client_does_not_fetch_a_stored_failure_again(start, kind, work, spans):
    server = await start(outer={"tracer_provider": spans.provider})
    work.then = lambda text: Failing("unavailable")
    client = hedgerow_client(kind, [server.address], KEYED)
    reply = await client.write("tea", headers=ANN)
    await client.close()
    assert (reply.answer, len(spans.started)) == ("unavailable", 1)


async def test_a_replay_shows_in_its_span(start, spans):
    server = await start(outer={"tracer_provider": spans.provider})
    await server.ask()
    await server.ask()
    await eventually(spans.all_ended)
    assert spans.having("hedgerow.request.replayed")[0].context == spans.started[1].context
    assert len(spans.having("hedgerow.request.replayed")) == 1


async def test_bad_keys_and_large_bodies_are_refused_before_the_handler(start, store, work):
    server = await start(max_body=100)
    for key in ("", '""', "k" * 256, '"open', r'"a\b"', '"a" "b"', ["a", "b"]):
        got = await server.ask(key)
        assert got.means("bad_key") and "255" in got.text
    got = await server.ask(text="x" * 101)
    assert got.means("too_large") and "100 bytes" in got.text
    assert (work.runs, store.count()) == ([], 0)
    assert (await server.ask("k" * 255)).means("ok")
    assert (await server.ask(None, "x" * 101)).means("ok")


async def test_an_answer_too_large_to_store_is_delivered_once(start, work):
    server = await start(max_answer=100)
    work.then = lambda text: "x" * 5000
    assert (await server.ask()).text == "x" * 5000
    again = await server.ask()
    assert again.means("unknown") and again.stop and "too large" in again.text
    assert len(work.runs) == 1


async def test_a_caller_function_that_fails_stops_the_request(start, store, work):
    for caller in (lambda source: 1 / 0, lambda source: object()):
        assert (await (await start(caller=caller)).ask()).means("unknown")
    assert (work.runs, store.count()) == ([], 0)


async def test_the_store_holds_no_key_caller_or_request(start, store, work):
    work.then = lambda text: "receipt"
    await (await start()).ask("SECRET", "SECRET", user="SECRET", headers=[("authorization", "SECRET")])
    assert "receipt" in store.dump() and "SECRET" not in store.dump()


async def test_a_record_of_another_format_is_not_run_again(start, store, work):
    server = await start()
    await server.ask()
    store.set_format(2)
    got = await server.ask()
    assert got.means("unknown") and got.stop and "format" in got.text
    assert len(work.runs) == 1
