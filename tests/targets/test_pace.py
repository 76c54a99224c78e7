"""The line and its pace by themselves, with the time given by hand."""

import math
import types

import pytest

from hedgerow._targets import line
from hedgerow._targets.line import LineKey, Lines, Ticket
from hedgerow._targets.pace import Pace

KEY = LineKey("rate_limit", "tenant")
PACED = LineKey("rate_limit", "tenant", 0.1)


def pace_after(admissions, wait=1.0):
    pace = Pace()
    pace.told_to_wait(wait, 0.04)
    for _ in range(admissions):
        pace.admitted(0)
    return pace


@pytest.mark.parametrize(("admissions", "rate"), [(0, 8), (99, 800)])
def test_while_none_is_refused_the_rate_is_many_times_that_of_admissions(admissions, rate):
    assert 1 / pace_after(admissions).interval == pytest.approx(rate)


@pytest.mark.parametrize(("refusals", "rate"), [(5, 290), (10, 120), (30, 120)])
def test_refusals_bring_it_down_to_a_little_over(refusals, rate):
    pace = pace_after(99 - refusals)
    for _ in range(refusals):
        pace.refused(0)
        pace.admitted(0)
    assert 1 / pace.interval == pytest.approx(rate)


def test_admissions_fade_within_seconds():
    pace = pace_after(100)
    pace.admitted(1)
    assert 1 / pace.interval == pytest.approx(8 * (100 / math.e + 2))


def test_refusals_in_a_row_double_the_interval_and_one_admission_undoes_that():
    pace, intervals = pace_after(99), []
    for _ in range(2000):
        pace.refused(0)
        intervals.append(pace.interval)
    assert (
        intervals[2:5] == pytest.approx([intervals[1] * times for times in (2, 4, 8)]) and intervals[-1] == 1
    )
    pace.admitted(0)
    assert pace.interval == pytest.approx(intervals[1], rel=0.03)


@pytest.mark.parametrize(
    ("wait", "intervals"), [(0, [0.1, 0.2, 0.4, 0.8, 1]), (0.3, [0.33, 0.33, 0.4, 0.8, 1])]
)
def test_probes_start_about_the_longest_wait_apart(wait, intervals):
    pace = pace_after(0, wait)
    pace.told_to_wait(0, 0)
    for interval in intervals:
        pace.refused(0)
        assert pace.interval == pytest.approx(interval)


def test_a_call_that_is_not_refused_soon_counts_as_admitted_once():
    pace = pace_after(0)
    slow, refused = pace.sent(0), pace.sent(0.05)
    assert pace.settle(0.09) == pytest.approx(0.1) and pace.admitted_at == -math.inf
    assert pace.answered(refused) and pace.settle(5) == math.inf
    assert pace.admitted_at == pytest.approx(0.1) and not pace.answered(slow)


@pytest.fixture
def lines():
    return Lines()


@pytest.fixture
def woken():
    return []


@pytest.fixture
def join(lines, woken):
    def join(key=PACED, *, loop=None, not_before=0, not_after=math.inf, expendable_from=math.inf):
        ticket = Ticket(key, lambda: woken.append(ticket), loop, not_before, not_after, expendable_from)
        return ticket if lines.join(ticket, 0) else None

    return join


def refuse(lines, times, wait, now=0, ticket=None):
    for _ in range(times):
        lines.refused(KEY, ticket, wait, 0, now, slows=False)


def test_only_the_head_keeps_time_and_the_next_is_woken_when_it_leaves(lines, join, woken):
    first, second, third = (join(PACED._replace(cause="outage")) for _ in range(3))
    assert [lines.poll(each, 0) for each in (first, second, third)][1:] == [0.1, math.inf]
    assert (first.state, first.delayed, woken) == ("released", False, [])
    lines.leave(second, 0.05)
    assert woken == [third] and lines.poll(third, 0.05) == 0.1
    join(third.key)
    lines.poll(third, 0.1)
    assert (second.state, third.state, third.delayed) == ("dismissed", "released", True)


def test_a_call_that_sits_out_its_own_wait_holds_up_nobody(lines, join):
    resting, ready = join(not_before=20), join()
    assert lines.poll(resting, 0) == 20
    lines.poll(ready, 0)
    assert (resting.state, ready.state) == ("resting", "released")


def test_a_late_timer_catches_up_only_a_little(lines, join, woken):
    tickets = [join(PACED._replace(spacing=0.02)) for _ in range(10)]
    for ticket in tickets:
        lines.poll(ticket, 0)
    lines.poll(tickets[1], 5)
    assert [each.state for each in tickets] == ["released"] * 4 + ["queued"] * 6 and woken == tickets[2:5]


def test_a_loop_that_does_not_run_is_given_no_turn_and_a_closed_one_is_dropped(lines, join):
    loop = types.new_class("Loop")()
    loop.is_closed = lambda: False
    first, stalled, running = join(), join(loop=loop), join(not_before=0.01)
    for ticket in (first, stalled):
        lines.poll(ticket, 0)
    assert lines.poll(running, 0.1) == pytest.approx(0.105)
    lines.poll(running, 0.11)
    assert (stalled.state, running.state) == ("queued", "released")
    loop.is_closed = lambda: True
    lines.poll(join(), 0.11)
    assert stalled.state == "dismissed"


def test_five_refusals_in_a_row_are_a_ban_until_the_wait_ends_or_a_call_succeeds(lines):
    refuse(lines, 4, 60)
    assert not lines.is_banned(KEY, 0)
    refuse(lines, 1, 60)
    assert lines.is_banned(KEY, 59) and not lines.is_banned(KEY, 60)
    lines.succeeded(KEY, None, 10)
    assert not lines.is_banned(KEY, 20)
    refuse(lines, 5, 60, now=10)
    assert not lines.is_banned(KEY, 10.9) and lines.is_banned(KEY, 11.1)


def test_a_success_wakes_the_head_whose_turn_it_brings_forward(lines, join, woken):
    refuse(lines, 5, 60)
    probe, behind = join(KEY), join(KEY)
    lines.poll(probe, 0)
    lines.refused(KEY, probe, 60, 0, 0, slows=True)
    assert lines.poll(behind, 0) == 1 and not woken
    lines.succeeded(KEY, None, 0.1)
    assert woken == [behind] and lines.poll(behind, 0.1) < 0.5


@pytest.mark.parametrize(
    ("served_at", "dismissed"), [(-10, [True, False, False]), (-70, [True, True, False])]
)
def test_a_refused_probe_dismisses_the_calls_that_have_no_hope(lines, join, served_at, dismissed):
    lines.served_at = served_at
    tickets = [
        join(KEY, not_after=after, expendable_from=since) for after, since in ((30, 0), (90, 0), (30, 5))
    ]
    refuse(lines, 5, 60, ticket=join(KEY))
    assert [each.state == "dismissed" for each in tickets] == dismissed


def test_a_line_stops_pacing_and_is_then_closed(lines):
    refuse(lines, 1, 5)
    assert lines.is_pacing(KEY, 14) and not lines.is_pacing(KEY, 16) and lines.is_pacing(PACED, 16)
    lines.close_an_idle_line(69)
    assert lines.open
    lines.close_an_idle_line(71)
    assert not lines.open


def test_lines_and_their_number_are_bounded(lines, join, monkeypatch):
    monkeypatch.setattr(line, "MOST_LINES", 2)
    monkeypatch.setattr(line, "LONGEST_LINE", 1)
    ash, elm, oak = (LineKey("rate_limit", name) for name in ("ash", "elm", "oak"))
    first = join(ash)
    assert first and join(elm) and not join(ash) and not join(oak)
    lines.leave(first, 0)
    assert join(oak) and set(lines.open) == {elm, oak}
