"""No header or trailer can cause a crash or lengthen a deadline."""

import math
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hedgerow._base import clock, wire
from hedgerow._serving.request import Request, Server
from hedgerow_grpc._status import _retry_info

NAMES = [
    "x-request-soft-timeout-ms",
    *("x-request-timeout-ms", "grpc-timeout", "connect-timeout-ms", "x-envoy-expected-rq-timeout-ms"),
    *("x-previous-attempts", "grpc-previous-rpc-attempts", "x-envoy-attempt-count"),
    *("retry-after", "retry-after-ms", "date"),
]
PIECES = [
    *"0159-+.,: eHmn\u0663\u00b2",
    "9" * 400,
    "9" * 5000,
    "nan",
    "Tue, ",
    "05 Mar ",
    "2030 ",
    "14:07:09 ",
    "GMT",
]
values = st.text() | st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
quick = settings(max_examples=500, derandomize=True, deadline=None, database=None)


@quick
@given(st.dictionaries(st.sampled_from(NAMES), values), values, st.binary())
def test_any_value_is_harmless(headers, pushback, details):
    request = Request(Server("http", timeout=5), headers)
    assert request.deadline.limit().hard <= clock.now() + 5 and request.deadline.previous_attempts >= 0
    hints = wire.read_retry_after(headers), wire.read_pushback(pushback)
    for wait in (*hints, _retry_info([("grpc-status-details-bin", details)])):
        if wait is not None:
            assert 0 <= wait < math.inf
            assert all(value.isdigit() for _, value in wire.advice("http", wait, False))
            assert wire.read_pushback(wire.advice("grpc", wait, False)[0][1]) is not None


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("2H", 7200), ("3M", 180), ("4S", 4), ("5m", 0.005), ("6u", 6e-6), ("0n", 0), ("1s", math.inf)],
)
def test_grpc_timeout(value, seconds):
    assert wire.read_timeout({"grpc-timeout": value}) == pytest.approx(seconds)


@pytest.mark.parametrize(
    "until",
    [
        "Tue, 05 Mar 2030 14:07:09 GMT",
        "Tuesday, 05-Mar-30 14:07:09 GMT",
        "Tue Mar  5 14:07:09 2030",
        "Tue, 05 Mar 2030 14:06:60 GMT",
    ],
)
def test_dates_count_from_the_servers_clock(until):
    wait = wire.read_retry_after({"retry-after": until, "date": "Tue, 05 Mar 2030 14:06:00 GMT"})
    assert wait == (60 if ":60" in until else 69)


def test_a_two_digit_year_is_at_most_fifty_years_ahead():
    year = time.gmtime().tm_year
    near, far = (f"Monday, 05-Mar-{(year + ahead) % 100:02} 14:07:09 GMT" for ahead in (49, 51))
    assert wire.read_retry_after({"retry-after": near}) > 0
    assert wire.read_retry_after({"retry-after": far}) is None


def test_retry_after_is_rounded_up():
    assert wire.advice("http", 0.2, False) == [("retry-after", "1"), ("retry-after-ms", "200")]
