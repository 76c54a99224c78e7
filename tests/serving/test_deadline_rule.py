"""The time that a handler's calls get, and when it is cancelled, on a clock that the test moves."""

import asyncio
import contextlib
import contextvars
import math
import weakref

import pytest

import hedgerow
import hedgerow_grpc
import hedgerow_http
from hedgerow._base import clock, wire
from hedgerow._base.wire import MOST_REPEATS
from hedgerow._runtime.scope import current_scope
from hedgerow.adapter import Request, Server, read_headers

# A server keeps 20 ms back, so each of these leaves the handler 5 s.
HARD = {wire.TIMEOUT: "5020"}
SOFT = {wire.SOFT_TIMEOUT: "5020"}
NEVER = math.inf
ENDS, IS_TOLD, UNLIMITED = (5, NEVER), (NEVER, 5), (NEVER, NEVER)


class Handler:
    """A request that is being served. It arrived at time zero."""

    def __init__(self, monkeypatch, declared, headers=HARD, /, *, stream=False, **options):
        self.now = 0.0
        monkeypatch.setattr(clock, "now", lambda: self.now)
        self.server = Server("http", **options)
        self.request = Request(self.server, headers, declared=declared, stream=stream)
        self.deadline = self.request.deadline

    def limit(self, effect):
        self.now += 1e-6
        return current_scope.get().limit_for(effect, self.now)

    def gets(self, effect):
        """The hard and the soft deadline of a call that starts now."""
        limit = self.limit(effect)
        return round(limit.hard, 3), round(limit.soft, 3)


@pytest.fixture
def start(monkeypatch):
    with contextlib.ExitStack() as stack:

        def make(*args, **options):
            handler = Handler(monkeypatch, *args, **options)
            stack.enter_context(handler.request)
            return handler

        yield make


@pytest.mark.parametrize(
    ("safety", "earlier", "effect", "in_time", "late"),
    [
        ("read", None, "read", ENDS, ENDS),
        ("read", "read", "unknown", ENDS, ENDS),
        (None, None, "unknown", ENDS, ENDS),
        (None, None, "statement", ENDS, ENDS),
        # A write, from the start or from its first known write.
        ("write", None, "read", IS_TOLD, IS_TOLD),
        ("idempotent", None, "unknown", IS_TOLD, IS_TOLD),
        ("read", None, "write", IS_TOLD, IS_TOLD),
        ("read", "write", "read", IS_TOLD, IS_TOLD),
        # Clean-up.
        (None, "unknown", "unknown", ENDS, IS_TOLD),
        ("read", "statement", "statement", ENDS, IS_TOLD),
        (None, "unknown", "read", ENDS, ENDS),
    ],
)
def test_what_a_call_gets(start, safety, earlier, effect, in_time, late):
    handler = start(safety)
    if earlier:
        handler.deadline.sent(earlier)
    assert (handler.gets(effect), hedgerow.remaining()) == (in_time, pytest.approx(5, abs=0.001))
    handler.now = 600
    assert (handler.gets(effect), hedgerow.remaining()) == (late, 0)


def test_an_undeclared_call_is_no_clean_up_of_itself(start):
    handler = start(None)
    handler.now = started = 1.0
    handler.deadline.sent("unknown")
    handler.now = 6
    assert handler.deadline.limit_for("unknown", started).hard == pytest.approx(5)


@pytest.mark.parametrize(
    ("now", "source", "gets"), [(4.9, "caller", IS_TOLD), (4.9, "policy", ENDS), (4.7, "caller", ENDS)]
)
def test_time_is_up_when_a_call_has_ended_for_lack_of_it(start, now, source, gets):
    handler = start(None)
    handler.deadline.sent("unknown")
    handler.now = now
    handler.deadline.timed_out(source)
    assert (handler.gets("unknown"), handler.deadline.cut_by_caller) == (gets, gets == IS_TOLD)


@pytest.mark.parametrize("safety", ["read", "write", None])
def test_a_soft_deadline_cuts_refuses_and_raises_nothing(start, safety):
    handler = start(safety, SOFT, cancel_writes=True)
    assert (handler.gets("read"), handler.deadline.until_cutoff()) == (IS_TOLD, NEVER)
    handler.now = 6
    hedgerow.check()
    assert hedgerow.remaining() == 0
    assert start(safety, {wire.SOFT_TIMEOUT: "0"}).request.refusal is None


def test_a_request_may_have_one_of_each(start):
    handler = start("read", SOFT | {wire.TIMEOUT: "9020"})
    assert (handler.gets("read"), handler.gets("write")) == ((9, 5), IS_TOLD)
    assert hedgerow.remaining() == pytest.approx(5, abs=0.001)


@pytest.mark.parametrize("name", [wire.TIMEOUT, wire.SOFT_TIMEOUT])
def test_junk_in_either_header_is_ignored_and_the_smallest_value_wins(start, name):
    for junk in ("-5", "", "nan", "inf", "1e3", "9" * 40, "12ms"):
        start("read", {name: junk})
        assert hedgerow.remaining() is None
    start("read", {name: "9020, junk,5020"})
    assert hedgerow.remaining() == pytest.approx(5)
    start("read", {name: "5020"}, trust_headers=False)
    assert hedgerow.remaining() is None


def test_check_raises_in_a_write_for_a_deadline_that_arrived_hard(start):
    handler = start("write")
    handler.now = 4.99
    hedgerow.check()
    handler.now = 5.001
    with pytest.raises(hedgerow.DeadlineExceeded) as caught:
        hedgerow.check()
    assert handler.request.absorbs(caught.value) and not handler.request.absorbs(ValueError())


def test_an_error_from_the_servers_own_timeout_is_the_applications(start):
    handler = start("read", {}, timeout=5)
    handler.now = 6
    with pytest.raises(hedgerow.DeadlineExceeded) as caught:
        hedgerow.check()
    assert not handler.request.absorbs(caught.value)


@pytest.mark.parametrize(
    ("safety", "headers", "now", "refused"),
    [
        ("write", HARD, 5.001, True),
        ("write", HARD, 4.99, False),
        ("read", SOFT, 6, False),
        ("read", {}, 8, True),
        ("write", {}, 16.9, False),
        ("write", {}, 17.1, True),
    ],
)
def test_which_request_is_refused_after_its_wait_in_a_queue(monkeypatch, safety, headers, now, refused):
    handler = Handler(monkeypatch, safety, headers, timeout=7.02)
    handler.now = now
    with handler.request as request:
        assert (request.refusal is not None) == refused


def test_cancel_writes_keeps_every_deadline_hard(start):
    handler = start("write", cancel_writes=True)
    handler.deadline.sent("write")
    assert handler.gets("write") == ENDS and handler.deadline.until_cutoff() < 5.02
    handler.now = 6
    assert handler.gets("unknown") == ENDS


def test_a_block_is_hard_for_a_write(start):
    handler = start("write")
    with hedgerow.deadline(7):
        assert (handler.gets("write"), handler.limit("write").source) == ((7, 5), "block")


def test_a_write_gets_the_grace_past_the_servers_timeout(start):
    handler = start(None, {}, timeout=5.02, grace=3)
    assert (handler.gets("unknown"), handler.limit("unknown").source) == (ENDS, "server")
    handler.deadline.sent("write")
    for handler.now in (0, 6):
        assert (handler.gets("read"), handler.limit("read")[1::2]) == ((8, 5), ("server", "server"))


def test_an_inner_middleware_only_shortens(start):
    handler = start("read", {}, timeout=5.02)
    handler.deadline.shorten(60)
    assert handler.gets("read") == ENDS
    handler.deadline.shorten(2.02)
    assert (handler.gets("read"), round(handler.deadline.until_cutoff(), 3)) == ((2, NEVER), 2.01)


def test_a_keyed_handler_is_limited_only_by_its_server(start):
    handler = start("write", HARD | SOFT, cancel_writes=True, timeout=20.02)
    handler.deadline.begin_keyed()
    handler.deadline.caller_allows(1)
    assert (handler.gets("read"), handler.deadline.until_cutoff()) == ((30, 20), NEVER)


@pytest.mark.parametrize(
    ("safety", "remaining", "inner"), [("read", 7, (7, 5)), ("write", 7, (7, 5)), ("write", None, IS_TOLD)]
)
def test_inside_protect_only_that_calls_own_limit_shows(start, safety, remaining, inner):
    handler = start("write")

    @hedgerow.protect(hedgerow.Policy(timeout=remaining), on=OSError, safety=safety)
    def work():
        seen = hedgerow.remaining(), handler.gets("read")
        handler.now = 6
        hedgerow.check()
        return seen

    assert work() == (remaining, inner)


def test_a_protected_write_makes_its_request_one(start):
    handler = start("read")
    assert hedgerow.protect(on=OSError, safety="read")(hedgerow.remaining)() == pytest.approx(5)
    handler.now = 6
    with pytest.raises(hedgerow.DeadlineExceeded):
        hedgerow.protect(on=OSError, safety="read")(hedgerow.remaining)()
    assert hedgerow.protect(on=OSError, safety="idempotent")(hedgerow.remaining)() is None
    assert handler.deadline.is_write


@pytest.mark.parametrize(
    ("safety", "headers", "options", "ends"),
    [
        ("read", HARD, {}, True),
        ("read", SOFT, {}, False),
        ("read", {}, {"timeout": 5}, False),
        ("read", {"x-envoy-expected-rq-timeout-ms": "5000"}, {}, False),
        ("read", HARD, {"trust_headers": False}, False),
        ("read", {}, {"cancel_on_disconnect": True}, True),
        (None, HARD, {}, False),
        ("write", HARD, {"cancel_on_disconnect": True}, False),
        ("write", HARD, {"cancel_writes": True}, True),
    ],
)
def test_whose_leaving_ends_the_deadline(start, safety, headers, options, ends):
    deadline = start(safety, headers, **options).deadline
    deadline.caller_left()
    assert (hedgerow.remaining() == 0, deadline.left_early) == (ends, ends)


@pytest.mark.parametrize(
    ("options", "delay"),
    [
        ({}, NEVER),
        ({"timeout": 8.02}, 2),
        ({"timeout": 5.5}, 0),
        ({"safety": {"POST /": "read"}}, 0),
        ({"cancel_writes": True}, 0),
        ({"cancel_on_disconnect": True}, 0),
        ({"shedding": hedgerow.Shedding()}, 0.1),
    ],
)
def test_a_late_read_is_cancelled_only_where_that_was_asked_for(start, options, delay):
    handler = start("read", **options)
    handler.now = 6
    assert handler.request.answer_late().status == 504
    assert handler.deadline.cancel_delay() == pytest.approx(delay)
    handler.deadline.sent("write")
    assert handler.deadline.cancel_delay() == NEVER or "cancel_writes" in options


def test_a_late_read_is_cancelled_while_the_shedder_refuses(start):
    handler = start("read", shedding=hedgerow.Shedding(max_concurrent=1))
    handler.now = 6
    with Request(handler.server, {}) as other:
        assert other.refusal.status == 503
    handler.request.answer_late()
    assert handler.deadline.cancel_delay() == 0


@pytest.mark.parametrize(
    ("safety", "doing", "stream", "put_off"),
    [
        ("write", None, False, True),
        ("write", None, True, False),
        (None, None, False, False),
        (None, "meeting the deadline", False, True),
        (None, "cleaning up", False, True),
    ],
)
def test_a_frameworks_cancellation_is_put_off_for_the_grace(start, safety, doing, stream, put_off):
    handler = start(safety, stream=stream, safety={"POST /": "read"} if safety is None else None)
    handler.deadline.sent("unknown")
    handler.now = 6
    if doing:
        handler.deadline.sent("unknown") if doing == "cleaning up" else handler.deadline.timed_out("caller")
    handler.deadline.caller_left()
    handler.now = 15.95
    assert handler.deadline.grace_delay() == pytest.approx(0.05 if put_off else 0)
    handler.now = 16
    assert handler.deadline.grace_delay() == 0
    with hedgerow.detached():
        assert 0 < handler.deadline.grace_delay() < 0.1


@pytest.mark.parametrize(("grace", "lapses"), [(3, 8), (0, 15)])
def test_what_a_failed_handler_leaves_behind_stops_reading_until_the_grace_is_over(
    monkeypatch, grace, lapses
):
    handler = Handler(monkeypatch, "read", grace=grace)
    with pytest.raises(hedgerow.DeadlineExceeded), handler.request:
        handler.now = 6
        assert handler.deadline.holds_a_request()
        hedgerow.check()
    deadline, handler.now = handler.deadline, lapses - 0.1
    assert not deadline.holds_a_request() and deadline.until_cutoff() == deadline.cancel_delay() == NEVER
    assert [deadline.limit_for(effect, 6).hard for effect in ("read", "unknown")] == [pytest.approx(5), NEVER]
    handler.now = lapses + 0.1
    assert deadline.limit_for("read", handler.now).hard == deadline.limit().hard == NEVER


def test_the_deadline_lapses_when_a_response_begins_however_late(start):
    handler = start("read", HARD | SOFT | {wire.PREVIOUS_ATTEMPTS: "1"}, timeout=5.02)
    handler.now = 6
    handler.request.respond(504, [])
    handler.deadline.shorten(1)
    assert (hedgerow.remaining(), handler.gets("read"), handler.gets("write")) == (None, UNLIMITED, UNLIMITED)
    assert handler.deadline.repeat_until < handler.now


def test_a_request_that_is_kept_open_is_ambient_only_in_its_blocks(spans):
    request = Request(Server("http", tracer_provider=spans.provider), HARD, declared="read")
    request.keep_open = True
    for _ in range(2):
        with request:
            assert hedgerow.remaining() > 1
        assert hedgerow.remaining() is None and not spans.ended
    request.close()
    assert len(spans.ended) == 1


def test_a_request_does_not_hold_the_one_whose_context_its_server_carried_over():
    server = Server("http")

    def serve():
        with Request(server, HARD) as request:
            return weakref.ref(request), contextvars.copy_context()

    first, carried = serve()
    second, carried = carried.run(serve)
    assert first() is None and second() is not None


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
    with pytest.raises(TypeError, match=r"'grase'"):
        make(grase=1)


def test_a_name_keeps_a_bounded_number_of_values():
    pairs = [(b"X-A", b"5")] * 40_000 + [("x-b", "1"), ("x-b", "2"), ("x-bin", b"\xff")]
    assert read_headers(pairs) == {"x-a": ",".join("5" * MOST_REPEATS), "x-b": "1,2", "x-bin": "\xff"}


def test_a_shortened_timeout_is_the_servers_own_and_counts_from_now(start):
    handler = start("write", {}, grace=3)
    handler.now = 1
    handler.deadline.shorten(2.02)
    assert handler.gets("read") == (6, 3)


def test_the_time_until_the_cutoff_runs_down(start):
    handler = start("read")
    handler.now = 2
    assert handler.deadline.until_cutoff() == pytest.approx(3.01)


def test_a_request_stays_a_write_whatever_it_sends_next(start):
    handler = start("read")
    for effect in ("write", "unknown", "statement", "read"):
        handler.deadline.sent(effect)
        assert handler.gets("read") == IS_TOLD
    assert handler.deadline.possible_writes == 2


@pytest.mark.parametrize("call_timed_out", [True, False])
def test_a_request_may_clean_up_after_the_servers_own_timeout(start, call_timed_out):
    handler = start(None, {}, timeout=5.02)
    handler.deadline.sent("unknown")
    handler.now = 4.9
    assert not handler.deadline.time_is_up()
    if call_timed_out:
        handler.deadline.timed_out("server")
    else:
        handler.now = 6
    assert handler.deadline.time_is_up() and handler.gets("unknown") == (15, 5)


def test_a_cut_by_the_caller_is_not_forgotten(start):
    handler = start("read")
    handler.now = 6
    handler.deadline.timed_out("caller")
    handler.deadline.timed_out("server")
    assert handler.deadline.cut_by_caller


def test_a_handler_that_is_expected_to_clean_up_keeps_its_grace(start):
    deadline = start(None).deadline
    deadline.expect_clean_up()
    deadline.sent("unknown")
    deadline.caller_left()
    assert deadline.grace_delay() > 0


@pytest.mark.parametrize(
    ("protocol", "left_at", "options", "put_off"),
    [
        ("http", 6, {}, True),
        ("http", 4, {}, False),
        ("http", 6, {"cancel_on_disconnect": True}, False),
        ("grpc", 6, {}, False),
    ],
)
def test_our_own_504_does_not_let_a_framework_cancel_a_read(start, protocol, left_at, options, put_off):
    handler = start("read", **options)
    handler.server.protocol, handler.now = protocol, left_at
    handler.deadline.caller_left()
    assert (handler.deadline.grace_delay() > 0) == put_off


def test_a_deadline_has_passed_at_its_very_instant(start):
    handler = start(None, {}, timeout=5.02)
    deadline = handler.deadline
    deadline.sent("unknown")
    handler.now = deadline.limit().hard
    assert deadline.expired() and deadline.is_too_late() and deadline.cancel_delay() == 0
    assert deadline.limit_for("unknown", handler.now).hard == pytest.approx(15)


@pytest.mark.parametrize(("protocol", "relays"), [("http", True), ("grpc", False)])
def test_only_an_http_handler_may_relay_a_stream_past_its_deadline(protocol, relays):
    assert Request(Server(protocol), HARD).deadline.relays_streams is relays


@pytest.mark.parametrize(("stated_at", "ends"), [(None, 7), (1, 6)])
def test_a_callers_time_counts_from_when_it_was_stated(start, stated_at, ends):
    handler = start("read", {})
    handler.now = 2
    handler.deadline.caller_allows(5.02, stated_at)
    assert handler.gets("read") == (ends, NEVER)


def test_an_interrupted_handler_with_only_a_soft_deadline_leaves_no_limit_behind(start):
    handler = start("read", SOFT)
    handler.deadline.end(interrupted=True)
    assert handler.gets("read") == UNLIMITED


def test_a_late_read_earns_no_grace_for_clean_up(start):
    handler = start(None, cancel_on_disconnect=True)
    handler.deadline.sent("unknown")
    handler.now = 6
    handler.deadline.sent("read")
    assert handler.deadline.cancel_delay() == 0


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_handler_that_is_over_is_never_answered_for_and_gets_no_new_limit(start, interrupted):
    deadline = start("read").deadline
    deadline.end(interrupted=interrupted)
    deadline.shorten(0)
    assert deadline.cutoff() == NEVER and not deadline.expired()


def test_a_request_that_ends_before_its_handler_starts_limits_nothing(monkeypatch):
    handler = Handler(monkeypatch, "read")
    handler.request.close()
    assert handler.deadline.limit().hard == NEVER


async def test_the_alarm_ends_its_block_at_the_cutoff(monkeypatch):
    handler = Handler(monkeypatch, "read")
    handler.now = 6
    with pytest.raises(hedgerow.DeadlineExceeded), handler.deadline.alarm():
        await asyncio.sleep(5)
