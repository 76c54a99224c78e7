"""`call_spans=False`, and calls that are not sampled."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import Decision, Sampler, SamplingResult

import hedgerow
from hedgerow import Hedge, Policy, Retry
from tests.support import eventually
from tests.support.witness import DOWN, HANG, Step

pytestmark = pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-aio", "httpx-async", "requests"])


async def test_attempts_hang_under_the_caller_and_the_last_speaks_for_the_call(connect, witness, spans):
    witness.script(Step("unavailable", wait=0.05))
    with spans.provider.get_tracer("test").start_as_current_span("parent") as parent:
        await connect(call_spans=False).read()
    first, last = spans.attempts
    assert len(spans.started) == len(spans.ended) == 3 and first.parent == last.parent == parent.context
    assert spans.calls == [last] and last.attributes["hedgerow.call.attempts"] == 2
    assert last.start_time - first.end_time >= 0.045e9
    assert not first.status.is_ok and last.status.is_ok


async def test_the_winner_of_a_hedge_speaks_for_the_call(connect, witness, spans):
    witness.script(Step(delay=0.3), HANG)
    await connect(Policy(hedge=Hedge(delay=0.05)), call_spans=False).read()
    await eventually(spans.all_ended)
    outcomes = {span.attributes["hedgerow.attempt.outcome"]: span for span in spans.attempts}
    assert outcomes.keys() == {"ok", "cancelled"} and spans.calls == [outcomes["ok"]]
    assert spans.attempts[1].name.endswith(" (hedge)")


async def test_a_call_that_sends_nothing_still_leaves_a_span(connect, witness, spans):
    with hedgerow.deadline(0):
        await connect(call_spans=False).read()
    assert witness.count == 0 and spans.reasons == ["deadline"] and len(spans.started) == 1


class OnlyRetries(Sampler):
    def __init__(self):
        self.asked = []

    def should_sample(self, parent_context, trace_id, name, *rest):
        self.asked.append(name)
        return SamplingResult(Decision.RECORD_AND_SAMPLE if name.endswith("(retry)") else Decision.DROP)

    def get_description(self):
        return "only retries"


async def test_a_call_that_is_not_sampled_passes_that_on_and_its_retry_is_offered(connect, witness, spans):
    witness.script(DOWN)
    provider = TracerProvider(sampler := OnlyRetries(), shutdown_on_exit=False)
    provider.add_span_processor(spans)
    await connect(Policy(retry=Retry(initial_backoff=0)), tracer_provider=provider).read()
    first, retry = (arrival.headers["traceparent"].split("-") for arrival in witness.arrivals)
    assert first[1] == retry[1] and (int(first[3], 16) & 1, int(retry[3], 16) & 1) == (0, 1)
    assert len(sampler.asked) == 2 and [
        span.attributes["hedgerow.attempt.number"] for span in spans.ended
    ] == [2]


async def test_with_no_span_above_them_attempts_still_share_a_trace(connect, witness, spans):
    witness.script(DOWN, DOWN)
    await connect(call_spans=False).read()
    first, *retries = spans.attempts
    assert [span.parent.span_id for span in retries] == [first.context.span_id] * 2
