"""`protect`, around sync and async functions, and `hedgerow.testing`."""

import asyncio
import dataclasses
import inspect
import subprocess
import sys
import threading
import time

import freezegun
import pytest

import hedgerow
from hedgerow import Breaker, ConfigError, Hedge, Policy, RateLimit, Retry, protect, testing
from tests.support.witness import DOWN, HANG


class Vendor:
    """A function that follows a script of errors, seconds to take, and functions to run."""

    def __init__(self, style):
        self.style, self.runs, self.steps = style, [], []

    def protected(self, *steps, policy=None, on=ConnectionError, safety="idempotent", **options):
        self.steps = list(steps)

        def step():
            self.runs.append(hedgerow.remaining())
            found = self.steps.pop(0) if self.steps else 0
            if isinstance(found, Exception):
                raise found
            return found() if callable(found) else found

        def blocking(value="done"):
            time.sleep(step())
            return value

        async def awaiting(value="done"):
            await asyncio.sleep(step())
            return value

        decorate = protect(policy, on=on, safety=safety, **options)
        if self.style == "async":
            return decorate(awaiting)
        function = decorate(blocking)
        return lambda *args: asyncio.to_thread(function, *args)


@pytest.fixture(params=["sync", "async"])
def vendor(request):
    return Vendor(request.param)


async def test_it_retries_the_named_errors_with_instant_recorded_waits(vendor):
    call = vendor.protected(
        ConnectionError(), OSError("hinted"), on=OSError, wait_hint=lambda e: 20 * len(e.args) or None
    )
    with testing.virtual_clock() as clock, testing.record_attempts() as attempts:
        assert await call("value") == "value"
    assert clock.waits[0] <= 0.05 and 19.9 < clock.waits[1] <= 24
    assert [(a.number, a.kind, a.outcome) for a in attempts] == [
        *[(1, "first", "failed"), (2, "retry", "failed"), (3, "retry", "ok")]
    ]


@pytest.mark.parametrize(
    ("kind", "safety", "runs"),
    [(ConnectionError, "read", 3), (KeyError, "read", 1), (ConnectionError, "write", 1)],
)
async def test_it_raises_the_real_error(vendor, kind, safety, runs):
    errors = [kind(), kind(), kind()]
    with pytest.raises(kind) as raised:
        await vendor.protected(*errors, safety=safety)()
    assert raised.value is errors[runs - 1] and len(vendor.runs) == runs


async def test_the_function_sees_its_attempts_time(vendor):
    def overrun():
        time.sleep(0.06)
        hedgerow.check()

    assert await vendor.protected(overrun, policy=Policy(timeout=9, attempt_timeout=0.05))() == "done"
    assert len(vendor.runs) == 2 and all(seconds <= 0.05 for seconds in vendor.runs)


async def test_an_async_function_is_cancelled_at_the_deadline():
    with pytest.raises(hedgerow.DeadlineExceeded):
        await Vendor("async").protected(30, policy=Policy(timeout=0.05))()


async def test_a_read_is_hedged(vendor):
    with testing.record_attempts() as attempts:
        await vendor.protected(2, safety="read", policy=Policy(hedge=Hedge(delay=0.05)))()
    assert [attempt.outcome for attempt in attempts] == ["cancelled", "ok"]


async def test_breaker_fallback_and_reset(vendor):
    policy = Policy(retry=None, breaker=Breaker(consecutive=1), fallback=lambda error: type(error))
    call = vendor.protected(ConnectionError(), policy=policy)
    assert [await call(), await call()] == [ConnectionError, hedgerow.CircuitOpen]
    testing.reset()
    assert await call() == "done"


@pytest.mark.parametrize("adapter", ["requests"])
@pytest.mark.parametrize("chained", [True, False])
async def test_it_never_retries_what_hedgerow_gave_up_on(vendor, connect, witness, chained):
    witness.script(then=DOWN)
    client = connect()

    def sdk():
        response = client.client.get(client.origin)
        if chained:
            response.raise_for_status()
        raise ConnectionError

    with pytest.raises(OSError):
        await vendor.protected(sdk, sdk, sdk, on=OSError)()
    assert witness.count == 3


def test_the_signature_and_its_types_are_kept(tmp_path):
    def lookup(key: str, *, limit: int = 1) -> list[int]: ...

    assert inspect.signature(protect(on=OSError, safety="read")(lookup)) == inspect.signature(lookup)
    program = "import hedgerow\n@hedgerow.protect(on=OSError, safety='read')\n"
    program += "async def f(key: str) -> int: return 1\n"
    command = [sys.executable, "-m", "mypy", "--cache-dir", tmp_path, "-c", program + "reveal_type(f)"]
    revealed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.replace(
        "builtins.", ""
    )
    assert "def (key: str) -> typing.Coroutine[Any, Any, int]" in revealed


def test_misuse_is_a_config_error():
    def generator():
        yield

    async def async_generator():
        yield

    async def async_fallback(error): ...

    for function, options, message in [
        (generator, {}, "generator"),
        (async_generator, {}, "generator"),
        (print, {"policy": Policy(fallback=async_fallback)}, "fallback is async"),
        (print, {"policy": {"a.B/C": Policy()}}, "pattern"),
        (print, {"on": KeyboardInterrupt}, "on must be"),
        (print, {"safety": "keyed"}, "keyed"),
        (print, {"wait_hint": 3}, "wait_hint"),
    ]:
        with pytest.raises(ConfigError, match=message):
            protect(**{"on": OSError, "safety": "read", **options})(function)


async def test_a_policy_can_make_it_less_repeatable(vendor):
    with pytest.raises(ConnectionError):
        await vendor.protected(ConnectionError(), safety="read", policy=Policy(safety="write"))()


async def test_an_error_object_may_be_raised_again(vendor):
    error = ConnectionError()
    call = vendor.protected(*[error] * 6)
    for _ in range(2):
        with pytest.raises(ConnectionError):
            await call()
    assert (len(vendor.runs), len(error.__notes__)) == (6, 1)


@pytest.mark.parametrize("adapter", ["requests", "httpx-async"])
@pytest.mark.parametrize(("verb", "arrivals"), [("POST", 1), ("GET", 3)])
async def test_an_attempt_that_timed_out_in_a_write_is_not_repeated(
    adapter, connect, witness, verb, arrivals
):
    witness.script(then=HANG)
    client = connect().client

    async def awaiting():
        await client.request(verb, witness.address)

    decorate = protect(Policy(attempt_timeout=0.5), on=OSError, safety="idempotent")
    with pytest.raises(hedgerow.DeadlineExceeded):
        if adapter == "requests":
            decorate(lambda: client.request(verb, witness.address))()
        await decorate(awaiting)()
    assert witness.count == arrivals


@dataclasses.dataclass(frozen=True)
class VendorError(Exception):
    code: str


async def test_a_predicate_tells_errors_apart_and_a_frozen_one_is_raised_as_it_is(vendor):
    errors = [VendorError("busy"), VendorError("busy"), VendorError("gone"), VendorError("busy")]
    policy = Policy(retry=Retry(attempts=9, initial_backoff=0))
    call = vendor.protected(*errors, policy=policy, on=lambda error: error.code == "busy")
    with pytest.raises(VendorError) as raised:
        await call()
    assert raised.value is errors[2] and len(vendor.runs) == 3
    with pytest.raises(VendorError) as raised:
        await vendor.protected(*errors[:2], errors[3], on=VendorError)()
    assert raised.value is errors[3] and "(attempts)" in raised.value.__notes__[0]


async def test_a_group_is_retried_if_all_its_members_would_be(vendor):
    nested = ExceptionGroup("", [ConnectionError(), ExceptionGroup("", [ConnectionResetError()])])
    mixed = ExceptionGroup("", [ConnectionError(), KeyError()])
    with pytest.raises(ExceptionGroup) as raised:
        await vendor.protected(nested, mixed)()
    assert raised.value is mixed and len(vendor.runs) == 2


def test_a_hedged_function_runs_off_the_callers_thread_from_its_first_call():
    on_caller = protect(Policy(hedge=Hedge(percentile=50)), on=OSError, safety="read")(
        lambda caller: threading.current_thread() is caller
    )
    assert {on_caller(threading.current_thread()) for _ in range(30)} == {False}


async def test_a_frozen_clock_does_not_hang_a_retry(vendor):
    call = vendor.protected(ConnectionError(), policy=Policy(timeout=9, retry=Retry(jitter="equal")))
    with freezegun.freeze_time("2030-01-01"):
        assert await call() == "done"


async def test_tenants_are_told_apart_by_an_argument(vendor):
    call = vendor.protected(policy=Policy(timeout=5, rate_limit=RateLimit(rate=0.1, by="value")))
    assert [await call("ash"), await call("elm")] == ["ash", "elm"]
    with pytest.raises(hedgerow.DeadlineExceeded):
        await call("ash")
    assert len(vendor.runs) == 2
