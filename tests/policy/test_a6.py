"""Each rule of gRFC A6, from a loaded service config to a real server."""

import asyncio
import contextlib

import grpc
import pytest

import hedgerow
from hedgerow import testing
from protos.witness_pb2 import Note
from tests.policy.configs import config, entry, hedging, retrying
from tests.support import Stopwatch, eventually
from tests.support.witness import DOWN, HANG, OK, Step

pytestmark = pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-future", "grpc-aio"])

STOP = Step("unavailable", stop=True)


@pytest.fixture
def client(connect, load):
    return lambda *entries, to=None, **throttle: connect(load(config(*entries, **throttle)), to=to)


@pytest.fixture
def attempts(witness):
    async def count(call):
        before = witness.count
        await call
        return witness.count - before

    return count


def gaps(witness):
    times = [arrival.at for arrival in witness.arrivals]
    return [times[index] - times[index - 1] for index in range(1, len(times))]


async def drain(client, method, request):
    """The texts of a stream's answer, then its error code if any."""
    texts = []

    def block():
        answer = getattr(client.stub, method)(request)
        texts.extend(note.text for note in ([answer] if isinstance(answer, Note) else answer))

    try:
        if "aio" not in client.name:
            await asyncio.to_thread(block)
        elif method == "Download":
            async for note in client.stub.Download(request):
                texts.append(note.text)
        else:
            texts.append((await getattr(client.stub, method)(request)).text)
    except grpc.RpcError as error:
        texts.append(error.code().name)
    return texts


@pytest.mark.parametrize(("given", "made"), [(2, 2), (5, 5), (100, 5)])
@pytest.mark.parametrize("policy", [retrying, hedging])
async def test_max_attempts_includes_the_first_and_stops_at_five(client, witness, policy, given, made):
    witness.script(then=DOWN)
    assert (await client(entry(policy(maxAttempts=given)), tokens=100).write()).answer == "unavailable"
    await asyncio.sleep(0.02)
    assert witness.count == made


async def test_only_the_listed_codes_are_retried(client, witness):
    witness.script(Step("internal"), Step("not_found"), DOWN)
    policy = retrying(maxAttempts=5, retryableStatusCodes=[13, "not_found"])
    assert ((await client(entry(policy)).write()).answer, witness.count) == ("unavailable", 3)


@pytest.mark.parametrize(("chance", "share"), [(0.0, 0.8), (0.999999, 1.2)])
@pytest.mark.parametrize(("multiplier", "ceilings"), [(2, [40, 80, 100, 100]), (0.5, [40, 20, 10, 5])])
async def test_backoff_is_capped_and_then_jittered(
    client, witness, monkeypatch, chance, share, multiplier, ceilings
):
    monkeypatch.setattr("hedgerow._base.chance.draw", lambda: chance)
    witness.script(then=DOWN)
    policy = retrying(maxAttempts=5, initialBackoff="40s", maxBackoff="100s", backoffMultiplier=multiplier)
    with testing.virtual_clock() as clock:
        await client(entry(policy, timeout="1000s")).read()
    assert [wait for wait in clock.waits if wait] == pytest.approx([c * share for c in ceilings], abs=0.5)


async def test_pushback_is_exact_and_restarts_the_backoff(client, witness, monkeypatch):
    monkeypatch.setattr("hedgerow._base.chance.draw", lambda: 0.5)
    witness.script(DOWN, DOWN, Step("unavailable", wait=500), DOWN)
    policy = retrying(maxAttempts=5, initialBackoff="10s", maxBackoff="100s")
    with testing.virtual_clock() as clock:
        assert (await client(entry(policy, timeout="1000s")).read()).answer == "ok"
    assert [wait for wait in clock.waits if wait] == pytest.approx([10, 20, 500, 10], abs=0.5)


async def test_a_pushback_of_zero_retries_at_once(client, witness):
    witness.script(Step("unavailable", wait=0))
    assert (await client(entry(retrying(initialBackoff="99s", maxBackoff="99s"))).read()).answer == "ok"


@pytest.mark.parametrize("value", ["-1", "soon", "1.5", "", str(2**31)])
async def test_negative_or_unparseable_pushback_stops(client, witness, value):
    witness.script(Step("unavailable", headers=(("grpc-retry-pushback-ms", value),)))
    assert ((await client(entry(retrying())).read()).answer, witness.count) == ("unavailable", 1)


@pytest.mark.parametrize(("answer", "made"), [("unavailable", 3), ("rate_limited", 1)])
async def test_pushback_adds_no_attempt_and_no_code(client, witness, answer, made):
    witness.script(then=Step(answer, wait=0.001))
    assert ((await client(entry(retrying())).read()).answer, witness.count) == (answer, made)


@pytest.mark.parametrize("policy", [retrying(), hedging(hedgingDelay="9s")])
async def test_one_deadline_spans_all_attempts(client, witness, policy):
    witness.script(Step("unavailable", delay=0.2), HANG)
    assert (await client(entry(policy, timeout="0.8s")).read()).answer == "deadline"
    assert witness.count == 2 and witness.arrivals[1].timeout <= 0.6


@pytest.mark.parametrize(("own", "limit"), [(None, 10), (5, 5), (20, 10)])
async def test_the_shorter_timeout_applies(client, witness, own, limit):
    await client(entry(timeout="10s")).read(timeout=own)
    assert limit - 1 < witness.arrivals[0].timeout <= limit


async def test_with_no_timeout_only_a_unary_call_gets_the_default(client, witness):
    await client().read()
    await drain(client(), "Download", Note())
    unary, stream = witness.arrivals
    assert 290 < unary.native_timeout < 310 and stream.native_timeout > 1e6


async def test_a_services_timeout_covers_its_streams(client, witness):
    witness.script(HANG)
    assert await drain(client(entry(timeout="0.1s")), "Download", Note()) == ["DEADLINE_EXCEEDED"]


async def test_later_attempts_carry_their_count(client, witness):
    witness.script(DOWN, DOWN)
    await client(entry(retrying())).read()
    assert [arrival.headers.get("x-previous-attempts") for arrival in witness.arrivals] == [None, "1", "2"]


@pytest.mark.parametrize("policy", [retrying(), hedging(hedgingDelay="9s")])
async def test_response_headers_commit_a_call(client, witness, policy):
    witness.script(Step("unavailable", initial=(("began", "yes"),)))
    assert ((await client(entry(policy)).read()).answer, witness.count) == ("unavailable", 1)


async def test_a_stream_is_retried_until_its_first_message(client, witness):
    witness.script(DOWN, Step("unavailable", messages=2))
    assert await drain(client(entry(retrying())), "Download", Note()) == ["1", "2", "UNAVAILABLE"]
    assert witness.count == 2


@pytest.mark.parametrize(("size", "answer", "made"), [(10, "a+b", 2), (200_000, "UNAVAILABLE", 1)])
async def test_a_request_that_outgrows_the_buffer_is_sent_once(client, witness, size, answer, made):
    witness.script(DOWN)
    notes = iter([Note(text=text, padding=bytes(size)) for text in "ab"])
    assert await drain(client(entry(retrying())), "Append", notes) == [answer]
    assert [arrival.body for arrival in witness.arrivals] == [["a", "b"]] * made


async def test_the_most_specific_entry_is_used_alone(client, witness, attempts):
    witness.script(then=DOWN)
    everything = entry(retrying(maxAttempts=4), service=None)
    named = client(everything, entry(retrying()), entry(retrying(maxAttempts=2), "Put"), entry({}, "Read"))
    assert [await attempts(named.call(kind, "")) for kind in ("read", "put", "write")] == [1, 2, 3]
    assert await attempts(client(everything, entry(service="other.Service")).read()) == 4


async def test_a_method_that_no_entry_names_is_not_retried(client, witness, attempts):
    witness.script(then=DOWN)
    assert await attempts(client(entry(retrying(), "Put")).read()) == 1


@pytest.mark.parametrize("policy", [retrying, hedging])
async def test_the_empty_name_never_repeats_a_write(client, witness, attempts, policy):
    witness.script(then=Step("unavailable", delay=0.05))
    caller = client(entry(policy(), service=None))
    assert [await attempts(caller.call(kind, "")) for kind in ("write", "put", "read")] == [1, 3, 3]


@pytest.mark.parametrize(
    ("configured", "own", "answer"),
    [
        (True, None, "deadline"),
        (False, None, "unavailable"),
        (None, None, "unavailable"),
        (True, False, "unavailable"),
        (False, True, "deadline"),
    ],
)
async def test_wait_for_ready_yields_to_the_caller(client, dead_address, configured, own, answer):
    timeout = "0.1s" if answer == "deadline" else "20s"
    caller = client(entry(waitForReady=configured, timeout=timeout), to=[dead_address])
    assert (await caller.read(wait_for_ready=own)).answer == answer


async def test_a_failure_to_connect_goes_to_the_policy(client, dead_address):
    with testing.record_attempts() as records:
        await client(entry(retrying()), to=[dead_address]).write()
    assert [record.status for record in records] == ["UNAVAILABLE"] * 3


async def test_hedges_are_spaced_and_the_first_success_cancels_the_rest(client, witness):
    witness.script(HANG, HANG)
    watch = Stopwatch()
    assert (await client(entry(hedging(hedgingDelay="0.15s"))).write()).answer == "ok"
    assert watch.seconds >= 0.3
    await eventually(lambda: [arrival.cancelled for arrival in witness.arrivals] == [True, True, False])


@pytest.mark.parametrize("delay", [None, "0s"])
async def test_without_a_delay_all_hedges_start_together(client, witness, spans, delay):
    witness.script(HANG, HANG)
    assert (await client(entry(hedging(hedgingDelay=delay))).read()).answer == "ok"
    assert spans.attempts[2].start_time - spans.attempts[0].start_time < 0.5e9


async def test_a_non_fatal_code_starts_the_next_hedge_at_once_and_spacing_restarts(client, witness, spans):
    witness.script(HANG, Step("unavailable", delay=0.1), HANG)
    assert (await client(entry(hedging(maxAttempts=4, hedgingDelay="0.6s"))).read()).answer == "ok"
    _, failed, third, fourth = spans.attempts
    assert third.start_time - failed.end_time < 0.4e9
    assert fourth.start_time - third.start_time > 0.55e9


@pytest.mark.parametrize(("codes", "fatal"), [([14], "internal"), ([], "unavailable"), (None, "unavailable")])
async def test_any_other_code_cancels_all_hedges(client, witness, codes, fatal):
    witness.script(HANG, Step(fatal))
    policy = hedging(maxAttempts=2, hedgingDelay="0.05s", nonFatalStatusCodes=codes)
    assert (await client(entry(policy)).read()).answer == fatal
    await eventually(lambda: witness.arrivals[0].cancelled)


async def test_pushback_delays_the_next_hedge(client, witness):
    witness.script(Step("unavailable", wait=0.3))
    assert (await client(entry(hedging(hedgingDelay="9s"))).read()).answer == "ok"
    assert 0.3 <= gaps(witness)[0] < 5


async def test_a_stop_ends_new_hedges_only(client, witness):
    witness.script(Step(delay=1), STOP)
    assert ((await client(entry(hedging(hedgingDelay="0.3s"))).read()).answer, witness.count) == ("ok", 2)


async def test_a_stream_is_not_raced_but_moves_on_after_a_non_fatal_code(client, witness):
    witness.script(Step("unavailable", delay=0.2), Step(messages=1))
    assert await drain(client(entry(hedging())), "Download", Note()) == ["1"]
    assert witness.count == 2 and gaps(witness)[0] >= 0.2


@pytest.mark.parametrize("policy", [retrying(maxAttempts=5), hedging(maxAttempts=5, hedgingDelay="9s")])
async def test_repeats_need_more_than_half_the_tokens_and_first_attempts_none(
    client, witness, attempts, policy
):
    witness.script(then=DOWN)
    caller = client(entry(policy), tokens=6)
    assert [await attempts(caller.read()) for _ in range(6)] == [3, 1, 1, 1, 1, 1]


async def test_a_drained_throttle_holds_back_timed_hedges(client, witness, attempts):
    witness.script(DOWN, Step(delay=0.7))
    caller = client(entry(hedging(hedgingDelay="0.4s")), tokens=2)
    assert [await attempts(caller.read()) for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(("successes", "made"), [(6, 1), (7, 2)])
async def test_tokens_stop_at_zero_and_any_methods_success_earns(client, witness, attempts, successes, made):
    caller = client(entry(retrying(), "Read"), tokens=4, ratio=0.5)
    witness.script(then=DOWN)
    for _ in range(8):
        await caller.read()
    witness.script(*[OK] * successes, then=DOWN)
    for _ in range(successes):
        await caller.write()
    assert await attempts(caller.read()) == made


async def test_tokens_stop_at_the_maximum(client, witness, attempts):
    witness.script(OK, OK, then=DOWN)
    caller = client(entry(retrying(maxAttempts=5)), tokens=4, ratio=10)
    assert [await attempts(caller.read()) for _ in range(3)] == [1, 1, 2]


@pytest.mark.parametrize(("step", "made"), [(Step("internal"), 3), (Step("internal", stop=True), 1)])
async def test_other_failures_cost_a_token_only_with_a_stop(client, witness, attempts, step, made):
    witness.script(step, step, then=DOWN)
    caller = client(entry(retrying()), tokens=6)
    assert [await attempts(caller.read()) for _ in range(3)] == [1, 1, made]


async def test_each_server_has_one_counter_for_all_methods(client, witness, new_witness, attempts):
    other = new_witness()
    witness.script(then=DOWN)
    other.script(then=DOWN)
    entries = entry(retrying(), "Read"), entry(retrying(maxAttempts=5), "Put")
    assert await attempts(client(*entries, tokens=6).read()) == 3
    assert await attempts(client(*entries, tokens=6).put()) == 1
    await client(*entries, tokens=6, to=[other.address]).put()
    assert other.count == 3


@pytest.mark.parametrize(("tokens", "made"), [(1000, 30), (None, 20)])
async def test_the_throttle_stands_in_for_the_budget(client, witness, tokens, made):
    witness.script(then=DOWN)
    caller = client(entry(retrying()), tokens=tokens)
    for _ in range(10):
        await caller.read()
    assert witness.count == made


@pytest.mark.parametrize("policy", [retrying(), hedging(hedgingDelay="9s")])
async def test_an_override_turns_a_loaded_policy_off(client, witness, attempts, policy):
    witness.script(then=DOWN)
    caller = client(entry(policy))
    for context, made in ((hedgerow.override(retry=None, hedge=None), 1), (contextlib.nullcontext(), 3)):
        with context:
            assert await attempts(caller.read()) == made


async def test_unlike_a6_response_headers_do_not_hold_back_a_timed_hedge(client, witness):
    witness.script(Step(delay=30, initial=(("began", "yes"),)))
    policy = hedging(maxAttempts=2, hedgingDelay="0.1s")
    assert ((await client(entry(policy)).read()).answer, witness.count) == ("ok", 2)
