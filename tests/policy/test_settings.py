"""Every unusable setting is a ConfigError that names it, when it is built."""

import math

import grpc
import httpx
import pytest

import hedgerow
import hedgerow_http
from hedgerow import Breaker, Budget, ConfigError, Hedge, Policy, RateLimit, Retry, Shedding

NUMBERS = {
    Policy: ["timeout", "attempt_timeout"],
    Retry: ["attempts", "initial_backoff", "max_backoff", "multiplier", "max_wait"],
    Hedge: ["delay", "percentile", "attempts"],
    Budget: ["ratio", "reserve", "window"],
    Breaker: ["failure_ratio", "min_calls", "window", "consecutive", "cooldown"],
    RateLimit: ["rate"],
    Shedding: ["max_concurrent"],
}
WRONG = [
    *(
        (kind, name, v)
        for kind in NUMBERS
        for name in NUMBERS[kind]
        for v in (math.nan, math.inf, -1, "1", True)
        if (name, v) != ("timeout", math.inf)
    ),
    *((Retry, "on", value) for value in (["UNAVAILBLE"], [200], [0], ["OK"], [None], "UNAVAILABLE", 503)),
    (Policy, "timeout", 0),
    (Policy, "timeout", 10**400),
    (Policy, "retry", Retry),
    (Policy, "hedge", True),
    (Policy, "safety", "safe"),
    (Policy, "fallback", "cached"),
    (Policy, "attempt_timeout", "Auto"),
    (Policy, "rate_limit", 50),
    (RateLimit, "by", 1),
    (Retry, "attempts", 0),
    (Retry, "attempts", 2.5),
    (Retry, "jitter", "none"),
    (Hedge, "attempts", 1),
    (Hedge, "percentile", 100),
    (Breaker, "failure_ratio", 1.5),
]


def test_a_wrong_setting_is_named():
    for kind, name, value in WRONG:
        with pytest.raises(ConfigError, match=rf"{kind.__name__}\.{name}"):
            kind(**{name: value})


def test_statuses_may_be_spelt_in_any_way():
    retry = Retry(on=[grpc.StatusCode.ABORTED, "unavailable", 8, httpx.codes.BAD_GATEWAY])
    assert retry == Retry(on={"ABORTED", "UNAVAILABLE", "RESOURCE_EXHAUSTED", 502})


@pytest.mark.parametrize(
    "pattern",
    [
        "",
        "/items",
        "/a.B/C",
        "a.B",
        "a.B/C*",
        "*/C",
        "get /a",
        "GET a",
        "GET /a*",
        "GET /a?b",
        "GET /{id}",
        7,
    ],
)
def test_a_malformed_pattern_is_named(pattern):
    with pytest.raises(ConfigError, match="malformed pattern") as raised:
        hedgerow_http.intercept_client(httpx.Client(verify=False), {pattern: Policy()})
    assert repr(pattern) in str(raised.value)


def test_wrong_arguments_of_entry_points_are_named():
    def intercept(*args, **options):
        hedgerow_http.intercept_client(httpx.Client(verify=False), *args, **options)

    for misuse, name in [
        (lambda: intercept(Retry()), "policy"),
        (lambda: intercept({"*": Retry()}), "must be a Policy"),
        (lambda: intercept(target="a\nb"), "target"),
        (lambda: intercept(tracer_provider=object()), "tracer_provider"),
        (lambda: hedgerow.deadline(math.nan), "deadline"),
        (lambda: hedgerow.deadline(-1), "deadline"),
        (hedgerow.override(timeuot=1).__enter__, "timeuot"),
        (hedgerow.override(timeout=-1).__enter__, "timeout"),
        (lambda: hedgerow_http.HedgerowMiddleware(None, timeout=math.nan), "timeout"),
        (lambda: hedgerow_http.HedgerowMiddleware(None, trust_headers="no"), "trust_headers"),
    ]:
        with pytest.raises(ConfigError, match=name):
            misuse()
