"""Adapters of other protocols, written on `hedgerow.adapter` alone."""

import asyncio

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import hedgerow
from hedgerow import ConfigError, Policy
from hedgerow.adapter import (
    AsyncSender,
    BlockingSender,
    Call,
    Client,
    Description,
    Failure,
    Operation,
    Outcome,
    Reply,
    read_headers,
    run,
    run_async,
)

PEEK = Operation("jobs.Queue/Peek", "jobs", declared="read")


class Scripted(BlockingSender):
    def __init__(self, *outcomes):
        self.outcomes = list(outcomes)

    def send(self, attempt):
        return Reply(self.outcomes.pop(0), attempt.number)

    def classify(self, attempt, error):
        return Failure(Outcome("local"), error)


@pytest.mark.parametrize("status", [503, "UNAVAILABLE"])
def test_a_status_of_any_protocol_is_retried_and_traced(spans, status):
    meters = MeterProvider([InMemoryMetricReader()], shutdown_on_exit=False)
    client = Client(blocking=True, tracer_provider=spans.provider, meter_provider=meters)
    assert run(Call(client, Description(PEEK), Scripted(Outcome("status", status), Outcome("ok", 200)))) == 2
    assert [span.attributes.get("error.type") for span in spans.attempts] == [str(status), None]
    assert spans.all_ended()


def test_a_misspelt_result_is_refused():
    with pytest.raises(ConfigError, match=r"Outcome\.result"):
        Outcome("okay")


def test_a_blocking_call_never_answers_with_its_fallbacks_coroutine():
    policy = Policy(retry=None, fallback=lambda error: asyncio.sleep(0))
    with pytest.raises(ConfigError, match="fallback is async"):
        run(Call(Client(policy, blocking=True), Description(PEEK), Scripted(Outcome("status", 503))))


async def test_the_backstop_lets_a_librarys_own_timeout_come_first():
    class Slow(AsyncSender):
        async def send(self, attempt):
            await asyncio.sleep(attempt.delegate_timeout() + 0.05)
            raise TimeoutError("the library's own")

        def classify(self, attempt, error):
            return Failure(Outcome("timeout"), error)

    class Trusted(Slow):
        backstop = 30

    for sender, error in ((Slow(), hedgerow.DeadlineExceeded), (Trusted(), TimeoutError)):
        with pytest.raises(TimeoutError) as raised:
            await run_async(Call(Client(blocking=False), Description(PEEK, timeout=0.3), sender))
        assert raised.type is error


def test_a_header_that_is_a_number_is_read_as_its_text():
    assert read_headers([("X-Request-Timeout-Ms", 250)]) == {"x-request-timeout-ms": "250"}
