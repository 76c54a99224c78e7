"""A job is a write that no server runs."""

import asyncio
import datetime

import httpx2
import openai
import pytest
from celery import exceptions
from opentelemetry import trace

import hedgerow
import hedgerow_http
from examples.nightly.mocks import serving
from hedgerow import ConfigError, DeadlineExceeded, Policy, job, remaining, testing
from hedgerow.adapter import Request, Server
from tests.support.witness import DOWN, HANG, Step

each_protocol = pytest.mark.parametrize("adapter", ["requests", "httpx-async", "grpc-aio"])


@each_protocol
async def test_it_stops_between_writes_where_a_deadline_cuts_one(connect, witness):
    client, answers = connect(), []
    witness.script(then=Step(delay=0.5))
    with pytest.raises(DeadlineExceeded), job("batch", timeout=0.25):
        for _ in range(3):
            hedgerow.check()
            answers.append((await client.write()).answer)
    assert answers == ["ok"] and witness.count == 1
    with hedgerow.deadline(0.25):
        assert isinstance((await client.write()).error, DeadlineExceeded)


@each_protocol
async def test_its_calls_end_a_grace_after_its_timeout(connect, witness):
    witness.script(HANG)
    client = connect()
    async with job("batch", timeout=0.1, grace=0.3):
        assert isinstance((await client.read()).error, DeadlineExceeded)
    assert 0.1 < witness.arrivals[0].timeout <= 0.4 and remaining() is None


@each_protocol
@pytest.mark.parametrize(("timeout", "hint", "answer"), [(3600, 45, "ok"), (None, 20, "ok"), (None, 45, "")])
async def test_it_waits_as_long_as_its_timeout_allows(connect, witness, timeout, hint, answer):
    witness.script(Step("rate_limited", wait=hint))
    client = connect()
    with testing.virtual_clock(), job("batch", timeout=timeout):
        assert (await client.read()).answer == (answer or "rate_limited")


@each_protocol
async def test_a_later_attempt_is_a_repeat(connect, witness):
    witness.script(then=DOWN)
    with job("batch", attempt=2):
        await connect().read()
    assert [arrival.headers["x-previous-attempts"] for arrival in witness.arrivals] == ["2"]


async def test_each_call_of_a_decorated_function_has_the_whole_timeout():
    @job("blocking", timeout=60)
    def blocking(extra):
        return remaining() + extra

    @job("async", timeout=60)
    async def awaiting(extra):
        await asyncio.sleep(0)
        return remaining() + extra

    with testing.virtual_clock() as clock:
        for _ in range(2):
            clock.advance(100)
            assert all(
                50 < left <= 61 for left in (blocking(1), *await asyncio.gather(awaiting(1), awaiting(1)))
            )
    assert (blocking.__name__, awaiting.__name__) == ("blocking", "awaiting")


def test_it_inherits_the_limits_of_jobs_and_blocks_but_no_requests():
    with Request(Server("http", timeout=5), {"x-request-timeout-ms": "1000"}, declared="read") as request:
        with job("inner"):
            assert remaining() is None
        assert request.deadline.is_write
    with job("outer", timeout=30):
        with job("inner", timeout=60):
            assert 20 < remaining() <= 30
        with hedgerow.deadline(10), job("inner"):
            assert 5 < remaining() <= 10
        with hedgerow.detached(), job("inner"):
            assert remaining() is None


@pytest.mark.parametrize("adapter", ["httpx"])
async def test_its_span_is_the_parent_of_its_calls(connect, spans, monkeypatch):
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: spans.provider)
    with pytest.raises(KeyError), job("nightly", id=7, attempt=1):
        await connect().read()
        raise KeyError("secret")
    [span] = spans.having("hedgerow.job.attempt")
    assert span.name == "nightly" and not span.status.is_ok and not span.events
    assert span.attributes == {"hedgerow.job.id": "7", "hedgerow.job.attempt": 1, "error.type": "KeyError"}
    assert spans.calls[0].parent.span_id == span.context.span_id


@pytest.mark.parametrize(
    "error", [exceptions.SoftTimeLimitExceeded, exceptions.Retry, exceptions.Ignore, OSError]
)
def test_protect_lets_celery_end_a_task(error):
    runs = []

    @hedgerow.protect(Policy(), on=Exception, safety="read")
    def work():
        runs.append(None)
        raise error

    with pytest.raises(error), testing.virtual_clock():
        work()
    assert len(runs) == (3 if error is OSError else 1)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"name": print}, "needs a name"),
        ({"name": ""}, "needs a name"),
        ({"id": ""}, "id must"),
        ({"id": datetime.datetime.now()}, "id must"),
        ({"timeout": -1}, "timeout must"),
        ({"grace": "10s"}, "grace must"),
        ({"attempt": -1}, "attempt must"),
    ],
)
def test_bad_settings_are_named(settings, named):
    with pytest.raises(ConfigError, match=named):
        job(**{"name": "batch"} | settings)


def test_a_generator_is_refused_and_so_is_a_block_that_is_in_use():
    with pytest.raises(ConfigError, match="generator"):
        job("batch")(lambda: (yield))
    with (block := job("batch")), pytest.raises(RuntimeError, match="in use"), block:
        pass


def test_with_an_hour_left_it_waits_45_seconds_for_an_sdk():
    with serving() as mocks, testing.virtual_clock(), job("batch", timeout=3600):
        answers = [(429, {"retry-after": "45"}, {}), mocks.llm("", {}, b"")]
        mocks.llm = lambda *request: answers.pop(0)
        http = hedgerow_http.intercept_client(
            httpx2.Client(verify=False), Policy(rate_limit=hedgerow.RateLimit())
        )
        with openai.OpenAI(
            api_key="pretend", base_url=f"{mocks.url}/v1", http_client=http, max_retries=0
        ) as llm:
            assert llm.chat.completions.create(model="small", messages=[]).choices
        assert remaining() < 3600 - 45
