"""Log records have fields, lie inside their call's span, and do not flood."""

import logging
import subprocess
import sys

import pytest
from opentelemetry import trace

import hedgerow
from hedgerow import Policy, Retry
from hedgerow._telemetry import summaries
from tests.support import eventually
from tests.support.witness import DOWN


def failing(target):
    @hedgerow.protect(Policy(retry=Retry(attempts=1)), on=OSError, safety="read", target=target)
    def fetch():
        raise OSError

    def call():
        with pytest.raises(OSError):
            fetch()

    return call


@pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-future", "grpc-aio", "httpx-async", "requests"])
@pytest.mark.parametrize("call_spans", [True, False])
async def test_a_record_has_fields_and_its_calls_span(
    connect, witness, spans, caplog, monkeypatch, call_spans
):
    def note_span(record):
        record.span = trace.get_current_span().get_span_context()
        return True

    caplog.set_level(logging.INFO, "hedgerow")
    monkeypatch.setattr(logging.getLogger("hedgerow"), "filters", [note_span])
    witness.script(then=DOWN)
    await connect(Policy(retry=Retry(attempts=2)), target="stock", call_spans=call_spans).read()
    retry, give_up = [vars(record) for record in caplog.records if record.name == "hedgerow"]
    assert give_up["span"] == spans.calls[0].context
    assert retry["span"] == (spans.calls if call_spans else spans.attempts)[0].context
    assert (retry["hedgerow.attempt.number"], retry["hedgerow.replica"]) == (1, witness.address)
    assert (give_up["hedgerow.target"], give_up["hedgerow.call.stop_reason"]) == ("stock", "attempts")
    assert give_up["error.type"] == spans.attempts[1].attributes["error.type"]


async def test_an_outage_is_one_warning_and_then_a_count(caplog, monkeypatch):
    monkeypatch.setattr(summaries, "PERIOD", 0.5)
    stock, payments = failing("stock"), failing("payments")
    for _ in range(300):
        stock()
    payments()

    def counts(target):
        records = [vars(record) for record in caplog.records]
        return [each.get("hedgerow.log.count", 1) for each in records if each["hedgerow.target"] == target]

    assert counts("payments") == [1] and counts("stock")[0] == 1
    await eventually(lambda: sum(counts("stock")) == 300)
    assert len(counts("stock")) < 10 and " more in " in caplog.messages[-1]


def test_warnings_about_arbitrary_targets_are_bounded_and_all_counted(caplog):
    for number in range(3 * summaries.KEPT_WARNINGS):
        failing(f"host-{number}")()
    assert len(caplog.records) == summaries.KEPT_WARNINGS + 1
    summaries._summaries.flush()
    assert (
        sum(vars(each).get("hedgerow.log.count", 1) for each in caplog.records) == 3 * summaries.KEPT_WARNINGS
    )


def test_the_last_count_is_written_when_the_process_ends():
    program = "from hedgerow._telemetry.summaries import warn\nfor _ in range(5): warn(1, 'down', fields={})"
    written = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True
    ).stderr.splitlines()
    assert written[0] == "down" and written[1].startswith("4 more in ") and len(written) == 2
