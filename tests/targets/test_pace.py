"""The line and its pace by themselves, with the time given by hand."""

import math
from unittest import mock

import pytest

from hedgerow._targets.line import Line, LineKey, Lines, Ticket
from hedgerow._targets.pace import Pace


def reject(pace, times=1, wait=1.0, now=0, *, slows=True):
    for _ in range(times):
        pace.rejected(None, wait, 0.04, now, slows=slows)


def pace_after(admissions, wait=1.0):
    pace = Pace()
    reject(pace, wait=wait, slows=False)
    for _ in range(admissions):
        pace.admitted(None, 0)
    return pace


@pytest.mark.parametrize(("admissions", "rate"), [(0, 8), (14, 120), (99, 290)])
def test_while_none_is_rejected_the_rate_is_at_least_twice_that_of_admissions(admissions, rate):
    assert 1 / pace_after(admissions).interval(0) == pytest.approx(rate)


@pytest.mark.parametrize(("rejections", "rate"), [(5, 162.5), (10, 120), (30, 120)])
def test_rejections_bring_it_down_to_a_little_over(rejections, rate):
    pace = pace_after(99 - rejections)
    for _ in range(rejections):
        reject(pace)
        pace.admitted(None, 0)
    assert 1 / pace.interval(0) == pytest.approx(rate)


def test_admissions_and_rejections_fade_within_seconds():
    pace = pace_after(100)
    pace.admitted(None, 1)
    assert 1 / pace.interval(1) == pytest.approx(2 * (100 / math.e + 2) + 90)
    reject(pace, 2, now=1)
    pace.admitted(None, 11)
    assert 1 / pace.interval(11) == pytest.approx(16, rel=0.01)


def test_rejections_in_a_row_double_the_interval_and_one_admission_undoes_that():
    pace, intervals = pace_after(99), []
    for _ in range(2000):
        reject(pace)
        intervals.append(pace.interval(0))
    assert intervals[2:5] == pytest.approx([intervals[1] * times for times in (2, 4, 8)])
    assert intervals[-1] == 1
    pace.admitted(None, 0)
    assert pace.interval(0) == pytest.approx(intervals[1], rel=0.03)


@pytest.mark.parametrize(("wait", "intervals"), [(0, [0.1, 0.2, 0.4, 0.8, 1]), (0.3, [0.33, 0.33, 0.4, 0.8])])
def test_probes_start_about_the_longest_wait_apart(wait, intervals):
    pace = pace_after(0, wait)
    for interval in intervals:
        reject(pace, wait=0)
        assert pace.interval(0) == pytest.approx(interval)


def test_a_call_that_is_not_rejected_soon_counts_as_admitted_once():
    pace = pace_after(0)
    pace.sent("slow", 0)
    pace.sent("rejected", 0.05)
    assert pace.settle(0.09) == pytest.approx(0.1) and pace.admitted_at == -math.inf
    pace.rejected("rejected", 1, 0.04, 0.09, slows=False)
    assert pace.settle(5) == math.inf
    pace.admitted("slow", 5)
    assert pace.admitted_at == pytest.approx(0.1)


def test_five_rejections_in_a_row_and_a_second_with_no_success_are_a_ban():
    pace = Pace()
    reject(pace, 4, 60, slows=False)
    assert pace.banned_until(0) < 0
    reject(pace, 1, 60, slows=False)
    assert (pace.banned_until(0), pace.interval(59), pace.interval(60)) == (60, 1, 1 / 8)
    pace.admitted(None, 10)
    assert pace.banned_until(20) < 0
    reject(pace, 5, 60, now=10)
    assert pace.banned_until(10.9) < 0 and pace.banned_until(11.1) == 70


def test_pacing_stops_ten_seconds_after_the_last_wait():
    pace = pace_after(0, wait=5)
    assert pace.interval(14.9) > 0 and pace.interval(15.1) == 0


def line_of(spacing=0.1, cause="outage"):
    return Line(LineKey(cause, None, spacing))


def join(line, *, loop=None, not_before=0, not_after=math.inf, expendable_from=math.inf):
    ticket = Ticket(mock.Mock(), loop, not_before, not_after, expendable_from)
    line.join(ticket, 0)
    return ticket


def woken(*tickets):
    return [ticket.wake.called for ticket in tickets]


def test_only_the_head_keeps_time_and_the_next_is_woken_when_it_leaves():
    line = line_of()
    first, second, third, fourth = tickets = [join(line) for _ in range(4)]
    assert [line.poll(each, 0) for each in tickets] == [None, 0.1, math.inf, math.inf]
    assert first.turn and not any(woken(*tickets))
    line.leave(second, 0.05)
    assert woken(third, fourth) == [True, False] and line.poll(third, 0.05) == 0.1
    assert line.poll(second, 0.1) is None and second.turn is None
    assert line.poll(third, 0.1) is None and third.turn
    assert line.poll(fourth, 0.2) is None and fourth.turn


def test_a_call_that_sits_out_its_own_wait_holds_up_nobody():
    line = line_of()
    resting, ready = join(line, not_before=20), join(line)
    assert (line.poll(resting, 0), line.poll(ready, 0)) == (20, None) and ready.turn and not resting.turn


def test_a_late_timer_catches_up_only_a_little():
    line = line_of(0.02)
    tickets = [join(line) for _ in range(8)]
    for ticket in tickets:
        line.poll(ticket, 0)
    line.poll(tickets[1], 5)
    assert [bool(each.turn) for each in tickets] == [True] * 4 + [False] * 4
    assert woken(*tickets) == [False] * 2 + [True] * 3 + [False] * 3


def test_a_loop_that_does_not_run_is_given_no_turn_and_a_closed_one_is_dropped():
    line, loop = line_of(), mock.Mock(is_closed=lambda: False)
    first, stalled, running = join(line), join(line, loop=loop), join(line, not_before=0.01)
    for ticket in (first, stalled):
        line.poll(ticket, 0)
    assert line.poll(running, 0.1) == pytest.approx(0.105)
    assert line.poll(running, 0.11) is None and running.turn and stalled in line.tickets
    loop.is_closed = lambda: True
    line.succeeded(None, 0.11)
    assert not line.tickets and not stalled.turn


def test_a_success_wakes_the_head_whose_turn_it_brings_forward():
    line = line_of(0)
    reject(line.pace, 5, 60)
    probe, behind = join(line), join(line)
    assert (line.poll(probe, 0), line.poll(behind, 0)) == (None, 1) and not behind.wake.called
    line.succeeded(None, 0.1)
    assert behind.wake.called and line.poll(behind, 0.1) < 0.5


def test_only_calls_that_have_no_hope_and_have_waited_are_dismissed():
    line = line_of(0)
    tickets = [join(line, not_after=end, expendable_from=since) for end, since in ((30, 0), (90, 0), (30, 5))]
    line.dismiss(60, 1)
    assert woken(*tickets) == [each not in line.tickets for each in tickets] == [True, False, False]


def test_an_idle_line_is_closed_once_its_quota_must_have_refilled():
    lines = Lines()
    reject(lines.line(LineKey("rate_limit"), 0).pace, wait=5)
    lines.close_an_idle_line(69)
    assert lines.open
    lines.close_an_idle_line(71)
    assert not lines.open


def test_the_number_of_lines_is_bounded_and_only_unused_ones_make_room(monkeypatch):
    monkeypatch.setattr("hedgerow._targets.line.MOST_LINES", 2)
    lines, (ash, elm, oak) = Lines(), (LineKey("rate_limit", name) for name in ("ash", "elm", "oak"))
    ticket = join(first := lines.line(ash, 0))
    reject(lines.line(elm, 0).pace, 5, 60)
    assert lines.line(oak, 0) is None and lines.line(ash, 0) is first
    first.leave(ticket, 0)
    assert lines.line(oak, 0) and set(lines.open) == {elm, oak}


def test_a_line_is_needed_until_its_stated_rate_allows_the_next_call():
    line = line_of(10)
    line.poll(join(line), 0)
    assert line.is_needed(9, 0) and not line.is_needed(10, 0)


def test_dismissing_the_head_wakes_the_call_behind_it():
    line = line_of(10)
    tickets = [join(line), join(line, not_after=60, expendable_from=1), join(line)]
    for ticket in tickets:
        line.poll(ticket, 0)
    line.dismiss(60, 1)
    assert woken(*tickets) == [False, True, True] and set(line.tickets) == {tickets[2]}


def test_releasing_a_line_gives_every_call_its_turn_at_once():
    line = line_of(10, "connection")
    tickets = [join(line) for _ in range(3)]
    line.release_all(1)
    assert all(woken(*tickets)) and all(each.turn for each in tickets) and not line.tickets
    assert line.poll(join(line), 1) == 11


def test_a_dependency_is_serving_while_a_call_is_in_flight_or_for_65_seconds_after_a_success():
    lines = Lines()
    lines.served_at = 10
    assert lines.is_serving(74.9) and not lines.is_serving(75)
    lines.in_flight = 1
    assert lines.is_serving(75)


def test_a_rejected_turn_slows_its_line_and_never_counts_as_admitted():
    line = line_of(0, "rate_limit")
    line.poll(ticket := join(line), 0)
    line.rejected(ticket.turn, 2, 0.01, 0.01, slows=True)
    assert line.pace.settle(1) == math.inf and line.pace.admitted_at == -math.inf
    assert (line.pace.wait_ends, line.pace.interval(1)) == pytest.approx((2.01, 1 / 1.2))


def test_a_turn_that_succeeds_counts_as_admitted_once():
    line = line_of(0, "rate_limit")
    line.poll(ticket := join(line), 0)
    line.succeeded(ticket.turn, 0.01)
    assert line.pace.settle(1) == math.inf and line.pace.admitted_at == 0.01


def test_a_call_on_an_event_loop_takes_its_turn_from_that_loops_queue():
    line = line_of()
    ticket = join(line, loop=mock.Mock(is_closed=lambda: False))
    assert line.poll(ticket, 0) is None and ticket.turn


def test_a_line_keeps_its_pace_when_another_is_opened():
    lines = Lines()
    lines.close_an_idle_line(0)
    first = lines.line(LineKey("rate_limit", "ash"), 0)
    lines.line(LineKey("rate_limit", "elm"), 0)
    assert lines.line(first.key, 0) is first and not lines.is_serving(0)


def test_at_a_stated_rate_a_call_whose_turn_cannot_come_in_time_is_not_taken():
    line = line_of(2, "rate_limit")
    line.poll(join(line), 0)
    tickets = [join(line, not_after=end) for end in (2, 2.1, 4, 4.1)]
    assert [each in line.tickets for each in tickets] == [False, True, False, True]


def test_a_full_pool_holds_back_the_next_turn_for_at_most_a_second():
    line = line_of(0.25, "rate_limit")
    line.poll(first := join(line), 0)
    first.turn.waits_for_a_pool = lambda: True
    second = join(line)
    assert [line.poll(second, now) for now in (0.1, 0.25, 1, 1.25)] == [0.25, 0.5, 1.25, None]


def test_only_a_rate_limits_line_counts_the_calls_ahead():
    line = line_of(2, "connection")
    tickets = [join(line, not_after=0.5) for _ in range(3)]
    assert set(line.tickets) == set(tickets)


def test_a_line_with_no_calls_and_no_ban_is_not_needed_when_room_is_short():
    line = line_of(0)
    reject(line.pace, wait=5)
    assert not line.is_needed(1, 0)


def test_a_ban_takes_five_rejections_after_the_last_admission():
    pace = pace_after(1)
    reject(pace, 4, wait=30, now=2)
    assert pace.banned_until(2) < 0
    reject(pace, wait=30, now=2)
    assert pace.banned_until(2) == 32


def test_the_next_call_on_a_loop_is_woken_once_when_the_head_leaves():
    line, loop = Line(LineKey("rate_limit", spacing=1)), mock.Mock(is_closed=bool)
    first, head, behind = (Ticket(mock.Mock(), loop, 0, 60, 60) for _ in range(3))
    for ticket in (first, head, behind):
        line.join(ticket, 0)
        line.poll(ticket, 0)
    line.leave(head, 0.5)
    line.succeeded(first.turn, 0.6)
    assert behind.wake.call_count == 1 and line.poll(behind, 1) is None and behind.turn
