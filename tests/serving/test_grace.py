"""The time that a handler's calls get, on a clock that the test moves."""

import math
import random

import pytest

import hedgerow
import hedgerow_grpc
import hedgerow_http
from hedgerow._base import clock, wire
from hedgerow._runtime.scope import current_scope
from hedgerow._serving.headers import MOST_REPEATS
from hedgerow.adapter import Request, Server, read_headers

# A caller that allows 5.02 s leaves the handler 5, and the grace ends at 15.
STATED = {wire.TIMEOUT: "5020"}
NEVER = math.inf


class Handler:
    """A request that is being served. It arrived at time zero."""

    def __init__(self, monkeypatch, declared, headers=STATED, **options):
        self.now = 0.0
        monkeypatch.setattr(clock, "now", lambda: self.now)
        self.request = Request(Server("http", **options), headers, declared=declared)
        self.request.begin("test", dict)

    def allowance(self, effect):
        self.now += 1e-6
        return current_scope.get().allowance(effect, self.now)

    def gets(self, effect):
        allowance = self.allowance(effect)
        return round(allowance.told, 3), round(allowance.waited, 3)

    def send(self, effect):
        self.request.sent(effect)


@pytest.fixture
def start(monkeypatch):
    started = []

    def make(*args, **options):
        started.append(Handler(monkeypatch, *args, **options))
        return started[-1]

    yield make
    for handler in reversed(started):
        handler.request.leave()


@pytest.mark.parametrize(
    ("safety", "earlier", "effect", "in_time", "late"),
    [
        ("read", None, "read", (5, 5), (5, 5)),
        ("read", None, "write", (5, 5), (5, 5)),
        ("read", "read", "unknown", (5, 5), (5, 5)),
        ("read", "write", "read", (5, 5), (5, 5)),
        ("read", "write", "write", (5, 5), (15, 15)),
        ("read", "unknown", "unknown", (5, 5), (15, 15)),
        ("read", "statement", "statement", (5, 5), (15, 15)),
        ("read", "statement", "first_statement", (5, 5), (5, 5)),
        ("read", "write", "first_statement", (5, 5), (15, 15)),
        (None, None, "unknown", (5, 5), (5, 5)),
        (None, None, "first_statement", (5, 5), (5, 5)),
        (None, "unknown", "read", (5, 5), (5, 5)),
        (None, "unknown", "unknown", (5, 5), (15, 15)),
        (None, None, "write", (5, 15), (15, 15)),
        (None, "write", "read", (15, 15), (15, 15)),
        ("write", None, "read", (5, 5), (5, 5)),
        ("write", None, "write", (5, 15), (15, 15)),
        ("write", None, "first_statement", (15, 15), (15, 15)),
        ("idempotent", "write", "unknown", (15, 15), (15, 15)),
    ],
)
def test_what_a_call_gets(start, safety, earlier, effect, in_time, late):
    handler = start(safety)
    if earlier:
        handler.send(earlier)
    assert handler.gets(effect) == in_time
    handler.now = 6
    assert (handler.gets(effect), hedgerow.remaining()) == (late, 0)


def test_a_first_write_is_not_given_more_by_its_own_sending(start):
    handler = start("write")
    before = handler.allowance("write")
    handler.send("write")
    assert current_scope.get().allowance("write", handler.now) == before


def test_clean_up_that_follows_a_callees_early_report_of_the_deadline_has_the_grace(start):
    handler = start(None)
    handler.send("unknown")
    handler.now = 4.96
    assert handler.gets("unknown") == (15, 15)


@pytest.mark.parametrize("options", [{"grace": 0}, {"cancel_writes": True}, {"safety": {"POST /": "read"}}])
def test_settings_that_take_a_writes_grace_away(start, options):
    handler = start("write", **options)
    handler.send("write")
    assert handler.gets("write") == handler.gets("read") == (5, 5)


def test_a_block_has_no_grace(start):
    handler = start("write")
    handler.send("write")
    with hedgerow.deadline(7):
        assert (handler.gets("write"), handler.allowance("write").source) == ((7, 7), "block")


def test_the_servers_own_timeout_has_the_grace_only_for_clean_up(start):
    handler = start("write", {}, timeout=5.02)
    assert (handler.gets("write"), handler.allowance("write").source) == ((5, 5), "server")
    handler.send("write")
    assert handler.gets("write") == (5, 5)
    handler.now = 6
    assert (handler.gets("write"), handler.gets("read")) == ((15, 15), (5, 5))


@pytest.mark.parametrize(("spent", "end"), [("4000", 11), ("10000", 5), ("99000", 5), ("-1,junk", 15)])
def test_grace_that_a_caller_used_is_taken_off(start, spent, end):
    handler = start("write", STATED | {wire.GRACE: spent})
    handler.send("write")
    assert handler.gets("write") == (end, end)


@pytest.mark.parametrize(
    ("safety", "headers", "options", "ends"),
    [
        ("read", STATED, {}, True),
        ("read", {}, {"timeout": 5}, False),
        ("read", {"x-envoy-expected-rq-timeout-ms": "5000"}, {}, False),
        ("read", STATED, {"trust_headers": False}, False),
        ("read", {}, {"cancel_on_disconnect": True}, True),
        ("write", STATED, {"cancel_on_disconnect": True}, False),
        ("write", STATED, {"cancel_writes": True}, True),
    ],
)
def test_whose_leaving_ends_the_deadline(start, safety, headers, options, ends):
    start(safety, headers, **options).request.caller_left()
    assert (hedgerow.remaining() == 0) == ends


def test_after_a_timeout_only_reads_fail_and_only_until_the_grace_is_over(start):
    handler = start("read")
    handler.now = 6
    assert handler.request.holds_a_request()
    handler.request.end(504)
    assert not handler.request.holds_a_request()
    assert (hedgerow.remaining(), handler.gets("read"), handler.gets("write")) == (0, (5, 5), (NEVER, NEVER))
    handler.now = 15.1
    assert (hedgerow.remaining(), handler.gets("read")) == (None, (NEVER, NEVER))


@pytest.mark.parametrize(("now", "status"), [(6, 200), (1, 504)])
def test_after_any_other_ending_the_deadline_lapses_at_once(start, now, status):
    handler = start("read")
    handler.now = now
    handler.request.end(status)
    assert (hedgerow.remaining(), handler.gets("read")) == (None, (NEVER, NEVER))


STEPS = {
    "read": ["read"],
    "write": ["write"],
    "unknown": ["unknown"],
    "transaction": ["first_statement", "statement", "commit"],
}


@pytest.mark.parametrize("seed", range(4))
def test_no_step_after_a_known_write_is_refused_or_cut_within_the_grace(start, seed):
    chance, checked = random.Random(seed), 0
    for _ in range(500):
        seconds, grace = chance.choice([0.05, 0.3, 1, 3, 20]), chance.choice([0.5, 10])
        safety, leaves = chance.choice(["write", "idempotent", None, "read"]), chance.uniform(0, 6)
        handler = start(safety, {wire.TIMEOUT: str(int(seconds * 1000))}, grace=grace)
        request, wrote, touched = handler.request, False, False
        steps = chance.choices(list(STEPS), k=chance.randint(2, 5))
        while steps:
            for effect in STEPS[steps.pop(0)]:
                if effect == "commit":
                    handler.send("write")
                    wrote = touched = True
                    continue
                if handler.now >= leaves:
                    request.caller_left()
                allowance, ends = handler.allowance(effect), handler.now + chance.uniform(0, 1)
                assert allowance.told <= allowance.waited <= seconds + grace
                if safety != "read" and wrote and ends < seconds + grace - 0.02:
                    assert allowance.told > ends
                    assert request.stop_delay() > 0 or handler.now >= leaves + grace
                    checked += 1
                elif effect == "read" and (safety == "read" or not wrote):
                    assert allowance.waited <= seconds
                elif touched and request.expired() and handler.now < min(seconds, leaves) + grace - 0.02:
                    assert allowance.told > handler.now  # clean-up is not refused
                if handler.now < allowance.told:
                    handler.send(effect)
                    wrote |= effect == "write"
                    touched |= effect in ("write", "unknown")
                if ends > allowance.waited:  # the step fails, and only the last one, as clean-up, still runs
                    handler.now, steps = max(handler.now, allowance.waited), steps[-1:]
                    break
                handler.now = ends
        request.leave()
    assert checked > 200


ENTRY_POINTS = [
    lambda **options: hedgerow_http.HedgerowMiddleware(lambda scope, receive, send: None, **options),
    lambda **options: hedgerow_http.WSGIMiddleware(lambda environ, start_response: [], **options),
    hedgerow_http.aiohttp_middleware,
    hedgerow_grpc.ServerInterceptor,
    hedgerow_grpc.aio.ServerInterceptor,
]


@pytest.mark.parametrize("make", ENTRY_POINTS)
def test_a_wrong_setting_is_named(make):
    for grace in (-1, None, "10", True, math.nan, math.inf):
        with pytest.raises(hedgerow.ConfigError, match=r"^grace must"):
            make(grace=grace)
    for safety in ("read", ["GET /"], {"GET /a": "safe"}, {"GET /a": None}, {"/a": "read"}, {1: "read"}):
        with pytest.raises(hedgerow.ConfigError, match=r"^safety"):
            make(safety=safety)
    with pytest.raises(TypeError, match=r"(Middleware|middleware|ServerInterceptor)\b.*'grase'"):
        make(grase=1)


def test_a_name_keeps_a_bounded_number_of_values():
    pairs = [(b"X-A", b"5")] * 40_000 + [("x-b", "1"), ("x-b", "2"), ("x-bin", b"\xff")]
    assert read_headers(pairs) == {"x-a": ",".join("5" * MOST_REPEATS), "x-b": "1,2", "x-bin": "\xff"}
