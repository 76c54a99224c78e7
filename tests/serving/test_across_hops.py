"""The rules across hops, through every kind of server, with a gRPC and an HTTP dependency below."""

import asyncio
import logging
import threading
import time

import pytest
import requests
from opentelemetry import propagate, trace
from opentelemetry.propagators.aws import AwsXRayPropagator
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import hedgerow
from hedgerow import Budget, Policy, Retry
from hedgerow._base import wire
from hedgerow.testing import virtual_clock
from protos.witness_pb2 import Note
from tests.support import eventually
from tests.support.servers import ALL_KINDS, ERROR_LOGS, GRPC_KINDS, serving
from tests.support.witness import DOWN, HANG, Step

TIMEOUT = "x-request-timeout-ms"


@pytest.fixture(params=ALL_KINDS)
def kind(request):
    return request.param


@pytest.fixture
def adapter(kind):
    """Each protocol is served with each below it, though not by every kind of server."""
    return "grpc-plain" if kind in ("grpc", "grpc-aio-def", "asgi-around", "flask") else "requests"


@pytest.fixture(autouse=True)
def quiet_servers(caplog):
    """Each logs the errors that its handlers raise."""
    for name in ERROR_LOGS:
        caplog.set_level(logging.CRITICAL, name)
    caplog.handler.setLevel(logging.NOTSET)


@pytest.fixture
def below(adapter, connect, caplog):
    """Makes a function that calls the witness, and raises if that fails."""

    def make(policy=None):
        client = connect(policy or Policy(retry=Retry(initial_backoff=0.001)))

        def call():
            if adapter == "requests":
                client.client.get(client.origin).raise_for_status()
            else:
                client.stub.Read(Note())

        return call

    return make


def handled(call, answer, headers=None):
    def work():
        try:
            call()
        except Exception:
            return answer, headers or {}

    return work


async def test_no_deadline_is_none_and_none_leaks_into_the_next_request(kind):
    seen = []
    async with serving(kind, lambda: seen.append(hedgerow.remaining())) as ask:
        for _ in range(6):
            await ask([(TIMEOUT, "5000")])
            await ask()
    assert seen[1::2] == [None] * 6
    assert all(4 < seconds <= 4.98 for seconds in seen[::2])


async def test_the_smallest_header_wins_and_junk_is_ignored(kind):
    junk = ["-5", "", "nan", "inf", "1e3", "9" * 40, "12ms"]
    cases = [
        ([(TIMEOUT, "9000"), (TIMEOUT, "3000")], 3),
        ([(TIMEOUT, "9000"), ("connect-timeout-ms", "2000")], 2),
        ([("x-envoy-expected-rq-timeout-ms", "4000"), (TIMEOUT, "junk")], 4),
        ([(TIMEOUT, "99000")], 8),
        *(([(TIMEOUT, value), ("x-previous-attempts", value)], 8) for value in junk),
    ]
    seen = []
    async with serving(kind, lambda: seen.append(hedgerow.remaining()), timeout=8) as ask:
        assert {(await ask(headers)).answer for headers, _ in cases} == {"ok"}
    assert [round(seconds + 0.45) for seconds in seen] == [seconds for _, seconds in cases]


async def test_a_request_that_is_out_of_time_is_refused(kind):
    runs = []
    async with serving(kind, lambda: runs.append(1)) as ask:
        assert (await ask([(TIMEOUT, "0")])).answer == "deadline"
    assert not runs


async def test_untrusted_headers_are_ignored(kind, below, witness):
    witness.script(DOWN)
    async with serving(kind, below(), trust_headers=False) as ask:
        assert (await ask([(TIMEOUT, "0"), ("x-previous-attempts", "2")])).answer == "ok"
    assert witness.count == 2


async def test_the_deadline_is_passed_on_and_its_end_is_reported(kind, below, witness):
    witness.script(HANG)
    async with serving(kind, below()) as ask:
        seen = await ask([(TIMEOUT, "400")])
    assert (seen.answer, seen.stop) == ("deadline", False)
    assert witness.arrivals[0].timeout <= 0.38


async def test_a_thread_that_outlives_the_deadline_fails_its_next_call(kind, below, witness):
    call, errors = below(), []

    def work():
        time.sleep(0.3)
        try:
            call()
        except hedgerow.DeadlineExceeded as error:
            errors.append(error)
            raise

    async with serving(kind, work, timeout=0.1) as ask:
        assert (await ask()).answer == "deadline"
        await eventually(lambda: errors)
    assert witness.count == 0


async def test_detached_work_finishes_in_the_same_trace(kind, below, witness, spans):
    witness.script(Step(delay=0.5))
    async with serving(kind, hedgerow.detached()(below()), tracer_provider=spans.provider) as ask:
        await ask([(TIMEOUT, "100")])
        await eventually(lambda: len(spans.ended) == 3)
    assert spans.reasons == ["ok"] and len({span.context.trace_id for span in spans.ended}) == 1


@pytest.mark.parametrize(
    ("step", "policy", "stop", "wait"),
    [
        (DOWN, None, True, None),
        (DOWN, Policy(budget=Budget(reserve=0)), True, None),
        (DOWN, Policy(retry=None), False, None),
        (Step("unavailable", stop=True), None, True, None),
        (Step("unavailable", wait=0.01), None, False, 0.01),
        (Step("rate_limited", wait=45), None, False, 45),
        (Step("unavailable", unprocessed=True), None, True, None),
    ],
)
async def test_a_give_up_becomes_unavailable_with_its_advice(kind, below, witness, step, policy, stop, wait):
    witness.script(then=step)
    async with serving(kind, below(policy)) as ask:
        seen = await ask()
    assert (seen.answer, seen.stop, seen.wait) == ("unavailable", stop, wait)
    assert "x-request-unprocessed" not in seen.headers


async def test_a_handlers_own_failure_keeps_its_headers_and_gains_the_advice(kind, below, witness):
    witness.script(then=DOWN)
    async with serving(kind, handled(below(), "internal", {"x-request-unprocessed": "true"})) as ask:
        seen = await ask()
    assert (seen.answer, seen.stop, seen.headers["x-own"]) == ("internal", True, "kept")
    assert "x-request-unprocessed" not in seen.headers


@pytest.mark.parametrize("answer", ["ok", "not_found"])
async def test_other_answers_get_no_advice(kind, below, witness, answer):
    witness.script(then=DOWN)
    async with serving(kind, handled(below(), answer)) as ask:
        seen = await ask()
    assert (seen.answer, seen.stop) == (answer, False)


async def test_the_cause_counts_before_the_latest_call(kind, below, witness):
    witness.script(DOWN, DOWN, DOWN)
    call = below()

    def work():
        try:
            call()
        finally:
            call()

    async with serving(kind, work) as ask:
        assert (await ask()).stop


async def test_any_other_error_stays_the_frameworks(kind, below, witness, caplog):
    witness.script(Step("not_found"))
    for name in ERROR_LOGS:
        caplog.set_level(logging.NOTSET, name)
    async with serving(kind, below()) as ask:
        assert (await ask()).answer == "internal"
        await eventually(lambda: any(record.levelname == "ERROR" for record in caplog.records))
    caplog.clear()


@pytest.mark.parametrize("header", [("x-previous-attempts", "2"), ("x-envoy-attempt-count", "3")])
async def test_the_handler_of_a_repeat_does_not_retry_for_ten_seconds(kind, below, witness, header):
    witness.script(then=DOWN)
    call = handled(below(), "unavailable")
    with virtual_clock() as clock:
        async with serving(kind, lambda: [call(), clock.advance(10.1), call()][-1]) as ask:
            await ask([header])
    assert [arrival.headers.get("x-previous-attempts") for arrival in witness.arrivals] == [
        "2",
        None,
        "1",
        "2",
    ]


async def test_a_429_that_a_write_relays_says_stop(kind, below, witness):
    witness.script(then=Step("rate_limited", wait=60))
    async with serving(kind, handled(below(), "rate_limited")) as ask:
        read, write = await ask(), await ask(method="POST")
    assert (read.stop, read.wait, write.stop) == (False, 60, True)


async def test_a_server_span_continues_the_callers_trace(kind, spans):
    parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    async with serving(kind, lambda: ("unavailable", {}), tracer_provider=spans.provider) as ask:
        await ask([("traceparent", parent)])
        await eventually(lambda: spans.ended)
    (span,) = spans.ended
    assert (span.kind, span.parent.span_id, span.status.is_ok) == (
        trace.SpanKind.SERVER,
        0xB7AD6B7169203331,
        False,
    )
    if kind.startswith("grpc"):
        assert (span.name, span.attributes["rpc.status_code"]) == ("test.Test/Work", "UNAVAILABLE")
    else:
        name = "GET /work/<name>" if kind in ("flask", "django") else "GET /work/{name}"
        assert (span.name, span.attributes["http.response.status_code"]) == (name, 503)
    assert "secret" not in span.to_json()


async def test_without_an_sdk_the_callers_trace_is_still_passed_on(kind, connect, witness):
    parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    client = connect(tracer_provider=None)

    def work():
        client.client.get(client.origin) if isinstance(client.client, requests.Session) else client.stub.Read(
            Note()
        )

    async with serving(kind, work) as ask:
        await ask([("traceparent", parent)])
    assert witness.arrivals[0].headers["traceparent"] == parent


async def test_that_stop_also_covers_detached_calls_and_beats_a_copied_header(kind, below, witness):
    witness.script(then=Step("rate_limited", wait=60))
    work = handled(
        hedgerow.detached()(below()),
        "rate_limited",
        {"x-should-retry": "true", "grpc-retry-pushback-ms": "5"},
    )
    async with serving(kind, work) as ask:
        assert (await ask(method="POST")).stop


async def test_detached_calls_do_not_multiply_retries(kind, below, witness):
    witness.script(then=DOWN)
    async with serving(kind, handled(hedgerow.detached()(below()), "unavailable")) as ask:
        assert (await ask()).stop
        await ask([("x-previous-attempts", "1")])
    assert witness.count == 3 + 1


async def test_a_server_span_says_which_limit_bound_it(kind, spans):
    async with serving(kind, lambda: None, timeout=8, tracer_provider=spans.provider) as ask:
        for count, headers in enumerate(([(TIMEOUT, "3000")], []), 1):
            await ask(headers)
            await eventually(lambda count=count: len(spans.ended) == count)
    limits = [
        (span.attributes["hedgerow.deadline.source"], round(span.attributes["hedgerow.deadline.remaining"]))
        for span in spans.ended
    ]
    assert limits == [("caller", 3), ("server", 8)]


async def test_the_time_left_is_measured_and_exemplars_name_the_server_span(kind, spans):
    reader = InMemoryMetricReader()
    providers = {"tracer_provider": spans.provider, "meter_provider": MeterProvider([reader])}
    async with serving(kind, lambda: None, **providers) as ask:
        await ask([(TIMEOUT, "3000")])
        await eventually(lambda: spans.ended)
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = {metric.name: metric.data.data_points[0] for metric in metrics}
    duration = "rpc.server.call.duration" if kind in GRPC_KINDS else "http.server.request.duration"
    assert points["hedgerow.deadline.remaining"].sum == pytest.approx(2.98)
    for name in (duration, "hedgerow.deadline.remaining"):
        assert [exemplar.span_id for exemplar in points[name].exemplars] == [spans.ended[0].context.span_id]


async def test_a_fixed_limit_refuses_with_a_digest_of_the_request(kind):
    entered, free = threading.Event(), threading.Event()

    def work():
        entered.set()
        free.wait(5)

    async with serving(kind, work, shedding=hedgerow.Shedding(max_concurrent=1)) as ask:
        first = asyncio.create_task(ask())
        await eventually(entered.is_set)
        refused = await ask(method="POST")
        free.set()
        assert (await first).answer == "ok"
    path = "/test.Test/Change" if kind in GRPC_KINDS else "/work/1"
    assert (refused.answer, refused.headers[wire.UNPROCESSED]) == ("unavailable", "true") and refused.wait
    assert refused.headers[wire.REFUSED] == wire.request_digest("POST", path)


async def test_a_relayed_refusal_is_stripped(kind):
    relayed = {wire.UNPROCESSED: "true", wire.REFUSED: "0123456789abcdef"}
    async with serving(kind, lambda: ("unavailable", relayed)) as ask:
        assert (await ask(method="POST")).headers.keys().isdisjoint(relayed)


async def test_a_write_that_has_run_invites_no_retry_unless_its_caller_calls_it_safe(kind, below, witness):
    witness.script(then=Step("unavailable", wait=45))
    async with serving(kind, below()) as ask:
        write, safe = await ask(method="POST"), await ask([(wire.REPEATABLE, "true")], "POST")
    assert (write.answer, write.stop, write.wait) == ("internal", True, None)
    assert (safe.answer, safe.stop, safe.wait) == ("unavailable", False, 45)


async def test_a_read_that_has_written_invites_no_retry(kind, below, witness):
    witness.script(then=Step("unavailable", wait=45))
    call = below()

    def work():
        hedgerow.protect(on=OSError, safety="write")(list)()
        call()

    async with serving(kind, work) as ask:
        seen = await ask()
    assert (seen.answer, seen.stop, seen.wait) == ("internal", True, None)


async def test_an_error_that_the_callers_deadline_caused_is_logged_by_hedgerow_alone(
    kind, below, witness, caplog
):
    witness.script(HANG)
    caught_first = kind in ("flask", "django")
    for name in () if caught_first else ERROR_LOGS:
        caplog.set_level(logging.NOTSET, name)
    async with serving(kind, below()) as ask:
        assert (await ask([(TIMEOUT, "300")])).answer == "deadline"
        await eventually(lambda: caught_first or "deadline ran out" in caplog.text)
    logged = [record.getMessage() for record in caplog.records if "deadline ran out" in record.getMessage()]
    assert caught_first or ("test_across_hops.py" in logged[0] and "scripted" not in logged[0])


async def test_a_deadline_inside_a_vendors_error_is_found(kind):
    def work():
        raise LookupError("request timed out") from hedgerow.DeadlineExceeded()

    async with serving(kind, work) as ask:
        read, write = await ask(), await ask(method="POST")
    assert (read.answer, read.stop, write.answer, write.stop) == ("deadline", False, "deadline", True)


async def test_an_ignored_calls_hint_passes_only_with_its_own_status(kind, below, witness):
    witness.script(Step("rate_limited", wait=3600), Step("unavailable", wait=3600))
    async with serving(kind, handled(below(), "unavailable")) as ask:
        assert [(await ask()).wait for _ in range(2)] == [None, 3600]


async def test_a_trace_header_with_capitals_is_joined(kind, monkeypatch):
    monkeypatch.setattr(propagate, "_HTTP_TEXT_FORMAT", AwsXRayPropagator())
    header, seen = "Root=1-5759e988-bd862e3fe1be46a994272793;Parent=53995c3f42cd8ad8;Sampled=1", []
    async with serving(kind, lambda: seen.append(trace.get_current_span().get_span_context())) as ask:
        await ask([("x-amzn-trace-id", header)])
    assert seen[0].trace_id == 0x5759E988BD862E3FE1BE46A994272793
