"""`hedgerow check`."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hedgerow import Hedge, Policy, Retry
from hedgerow._base.outcome import TIMEOUT
from hedgerow._calling.check import check_chain
from hedgerow._calling.engine import Send
from hedgerow._cli import main
from tests.policy.configs import config, entry, hedging, retrying
from tests.support.engines import engine_of, route_of

FOUR_OF_90 = '["*"]\nattempt_timeout = 90\nretry.attempts = 4\n'


@pytest.fixture
def check(save, capsys):
    def run(*arguments):
        """An argument that is no option is a file's content."""
        words = [
            each
            if isinstance(each, str) and each.startswith("--")
            else str(save(each, f"{index}.{'toml' if isinstance(each, str) else 'json'}"))
            for index, each in enumerate(arguments)
        ]
        return main(["check", *words]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("arguments", [(FOUR_OF_90, "--deadline=300"), (FOUR_OF_90 + "timeout = 300",)])
def test_four_attempts_of_90_s_do_not_fit_300(check, arguments):
    status, text = check(*arguments)
    assert status == 1
    assert "the worst case, 360.35s (4 x 90s + 350ms of waits), does not fit" in text and "of 300s" in text


@pytest.mark.parametrize(
    ("lines", "deadline", "status", "shown"),
    [
        ("attempt_timeout = 90", 300, 0, "270.15s (3 x 90s + 150ms of waits)"),
        ("attempt_timeout = 0.1\ntimeout = 0.45", None, 0, "450ms"),
        ("attempt_timeout = 0.1\ntimeout = 0.45\nretry.jitter = 'grpc'", None, 1, "480ms"),
        ("attempt_timeout = 90", None, 0, "270.15s"),
        ("", None, 0, "300s (the default timeout)"),
        ("", 60, 0, "60s (the deadline)"),
        ("timeout = 2", 60, 0, "2s (its timeout)"),
        ("timeout = 2", 1, 1, "its timeout of 2s does not fit the deadline of 1s"),
        ("timeout = 0.1", None, 1, "the waits alone, up to 150ms, do not fit its timeout of 100ms"),
        ("retry = { initial_backoff = 200, max_backoff = 200 }", None, 1, "the default timeout of 300s"),
        ("attempt_timeout = 1\nretry = false\nhedge.delay = 0.2", 1.2, 0, "1.2s (1 x 1s + 200ms of waits)"),
        ("attempt_timeout = 1\nretry = false\nhedge = true", 1.2, 1, "2s (2 x 1s)"),
        ("attempt_timeout = 1\nhedge.attempts = 5", 5, 1, "(5 x 1s"),
        ("attempt_timeout = 1\nhedge.attempts = 5\nsafety = 'write'", 5, 1, "only reads are hedged"),
        ("attempt_timeout = 1\nretry.attempts = 1_000_000_000_000", 5, 1, "3e+12s"),
        ("safety = 'idempotent'\nbreaker = true", None, 0, "as each method declares, but at most idempotent"),
    ],
)
def test_the_worst_case(check, lines, deadline, status, shown):
    result, text = check(f'["*"]\n{lines}', *[f"--deadline={deadline}"] * bool(deadline))
    assert result == status and shown in text
    assert ("PROBLEM" in text) == bool(status)


@pytest.mark.parametrize(
    ("pattern", "lines", "shown"),
    [
        ("*", "safety = 'keyed'", 'safety "keyed" has no effect under "*"'),
        ("* /*", "safety = 'read'", 'safety "read" has no effect under "* /*"'),
        ("*", "safety = 'write'", None),
        ("POST /orders", "safety = 'keyed'", None),
        ("*", "safety = 'write'\nhedge = true", 'hedge has no effect with safety "write"'),
        ("a.B/*", "safety = 'keyed'\nhedge = true", 'hedge has no effect with safety "keyed"'),
        ("*", "timeout = 1\nhedge.delay = 1", "delay of 1s is not under its timeout of 1s"),
        ("*", "attempt_timeout = 1\nhedge.delay = 5", "not under its attempt_timeout of 1s"),
        ("*", "timeout = 1\nhedge.delay = 0.9", None),
    ],
)
def test_settings_that_can_have_no_effect(check, pattern, lines, shown):
    status, text = check(f'["{pattern}"]\n{lines}')
    assert (status, text.count("PROBLEM")) == ((1, 1) if shown else (0, 0))
    assert (shown or "Everything fits") in text


def run_engine(policy, share_of_attempt, chance, hedging=True):
    """When a call ends whose every attempt fails, and how many it made."""
    engine = engine_of(route_of(policy))
    engine.unhedged = None if hedging else "threads"
    with mock.patch("hedgerow._base.chance.draw", chance):
        return time_out_every_attempt(engine, policy, share_of_attempt)


def time_out_every_attempt(engine, policy, share_of_attempt):
    now, ends = 0.0, {}
    while engine.reason is None:
        if isinstance(step := engine.advance(now), Send):
            ends[step.attempt] = now + policy.attempt_timeout * share_of_attempt()
        first = min(ends, key=ends.get, default=None)
        if first is None or engine.wake_at < ends[first]:
            now = engine.wake_at
        else:
            now = ends.pop(first)
            engine.report(first, TIMEOUT, now)
    return now, len(engine.attempts)


times = st.floats(0.01, 10)
retries = st.builds(
    Retry,
    attempts=st.integers(1, 8),
    initial_backoff=times,
    max_backoff=times,
    multiplier=st.floats(1, 3),
    jitter=st.sampled_from(["full", "equal", "grpc"]),
    max_wait=st.none() | times,
)
hedges = st.builds(Hedge, delay=times, attempts=st.integers(2, 6))
policies = st.builds(
    Policy, attempt_timeout=times, retry=st.none() | retries, hedge=st.none() | hedges, budget=st.none()
)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(policies, st.randoms(use_true_random=True))
def test_the_engine_reaches_the_worst_case_and_never_passes_it(policy, random):
    ((verdict,),) = check_chain([("file", {"*": policy})], None)
    slowest = [run_engine(policy, lambda: 1, lambda: 1, hedging) for hedging in (True, False)]
    for seconds, attempts in [*slowest, *(run_engine(policy, random.random, random.random) for _ in "abc")]:
        assert seconds <= verdict.worst_case + 1e-6 and attempts <= verdict.attempts
    if policy.retry is None or policy.retry.max_wait is None:
        assert max(slowest)[0] == pytest.approx(verdict.worst_case)


@pytest.mark.parametrize(
    ("chain", "shown"),
    [
        (["timeout = 3", "timeout = 2", "timeout = 1"], None),
        (["timeout = 3", ""], None),
        (["", "timeout = 60"], None),
        (['timeout = 1\n["GET /export"]\ntimeout = 60', "timeout = 5"], None),
        (["timeout = 2", "timeout = 2"], "its timeout of 2s is not shorter than the outer timeout"),
        (["timeout = 9\nattempt_timeout = 1", "timeout = 2"], "not shorter than the outer attempt_timeout"),
        (["timeout = 2", "", "timeout = 3"], '0.toml, "*") of 2s'),
        (["timeout = 2", "attempt_timeout = 1"], "does not fit the outer timeout"),
    ],
)
def test_a_chain(check, chain, shown):
    status, text = check(*(f'["*"]\n{lines}' for lines in chain))
    assert (status, text.count("PROBLEM")) == ((1, 1) if shown else (0, 0))
    assert (shown or "Everything fits") in text


def test_a_service_config(check):
    slow = retrying(initialBackoff="1s", maxBackoff="1s")
    entries = entry(slow, "Put", timeout="2s"), entry(hedging(hedgingDelay="0.1s"), waitForReady=True)
    status, text = check(config(*entries, tokens=10))
    assert status == 1 and "the waits alone, up to 2.4s, do not fit its timeout of 2s" in text
    assert "3 attempts, 100ms apart; at once on UNAVAILABLE" in text and "throttle of 10 tokens" in text


def test_json(check):
    status, text = check(
        FOUR_OF_90 + "retry.on = [503, 14]", config(entry(hedging())), "--json", "--deadline=300"
    )
    report = json.loads(text)
    (outer,), inner = (file["patterns"] for file in report["files"])
    assert (status, report["ok"], outer["pattern"], len(outer["problems"])) == (1, False, "*", 1)
    assert (outer["attempts"], outer["waits"], outer["worst_case"]) == (4, 0.35, 360.35)
    assert outer["policy"]["retry"]["on"] == [503, "UNAVAILABLE"]
    assert [pattern["worst_case"] for pattern in inner] == [90, 90]


def test_every_unreadable_file_is_named(save, tmp_path, capsys):
    files = [save('["*"]\ntimout = 1'), tmp_path / "absent.toml", tmp_path, save('["*"]', "good.toml")]
    assert main(["check", "--json", *map(str, files)]) == 2
    out, err = capsys.readouterr()
    assert not out and [line.split(": ")[1] for line in err.splitlines()] == list(map(str, files[:3]))


@pytest.mark.parametrize("deadline", ["0", "-1", "nan", "inf", "soon"])
def test_a_bad_deadline(check, capsys, deadline):
    with pytest.raises(SystemExit, match="2"):
        check(FOUR_OF_90, f"--deadline={deadline}")
    assert "expected a number of seconds above 0" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", [[sys.executable, "-m", "hedgerow"], [Path(sys.executable).with_name("hedgerow")]]
)
def test_the_commands(save, command):
    arguments = ["check", save(FOUR_OF_90), "--deadline", "300"]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout.splitlines()[-1], done.stderr) == (1, "1 problem", "")


def test_patience_learned_timeouts_and_rate_limits(check):
    settings = 'timeout = 9\nattempt_timeout = "auto"\nretry.attempts = inf\n'
    settings += 'rate_limit = { rate = 50, by = "x-tenant" }'
    status, text = check(f'["*"]\n{settings}')
    assert status == 0
    for shown in (
        "learned p99",
        "as many as fit",
        "9s (its timeout)",
        "50 calls a second, for each x-tenant",
    ):
        assert shown in text
    status, text = check('["*"]\ntimeout = inf\nretry.attempts = inf', "--json")
    assert status == 0 and "Infinity" not in text


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ('attempt_timeout = "auto"\nsafety = "write"', '"auto" has no effect'),
        ("hedge = true\nrate_limit.rate = 5", "no hedge is ever sent"),
    ],
)
def test_a_learned_timeout_or_a_hedge_that_can_never_apply(check, settings, problem):
    status, text = check(f'["*"]\n{settings}')
    assert status == 1 and problem in text
