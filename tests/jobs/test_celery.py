"""Real workers on a real Redis. Their writes go to a server that honours idempotency keys."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import celery
import pytest
from celery.exceptions import SoftTimeLimitExceeded
from opentelemetry import trace

import hedgerow
from hedgerow import ConfigError
from hedgerow._runtime.scope import current_scope
from hedgerow.adapter import Request, Server, now
from hedgerow.celery import intercept_app
from tests.serving.idempotency import servers
from tests.serving.idempotency.stores import UNSYNCED, Redis
from tests.test_docs import ROOT


@contextlib.contextmanager
def worker(folder, *, keys):
    """Gives a function that runs a task there."""
    with contextlib.closing(Redis(folder, UNSYNCED)) as redis:
        command = [sys.executable, "-m", "celery", "--app=tests.jobs.tasks", "worker", "--concurrency=1"]
        command += ["--time-limit=300", "--without-mingle", "--without-gossip", "--without-heartbeat"]
        settings = {"TASKS_REDIS": redis.url, "TASKS_KEYS": str(keys)}
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | settings, start_new_session=True)
        app = celery.Celery(broker=redis.url, backend=redis.url, set_as_current=False)

        def run(name, *args, **options):
            result = app.send_task(name, args, **options)
            try:
                return result.get(timeout=35, interval=0.02)
            finally:
                result.backend = None  # or it would speak to Redis when it is collected

        try:
            yield lambda *args, **options: asyncio.to_thread(run, *args, **options)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            app.close()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with worker(tmp_path_factory.mktemp("redis"), keys=True) as run:
        yield run


@pytest.fixture
async def ledger(tmp_path):
    """Its `writes` are the handler's runs. It turns the first away if that is for "busy"."""
    writes = []

    def work(text):
        writes.append(text)
        return servers.Failing("unavailable") if writes == ["busy"] else f"entry {len(writes)}"

    async with servers.serving("asgi", work, store=f"sqlite:///{tmp_path}/keys.db") as server:
        server.writes = writes
        yield server


async def test_a_task_that_is_retried_writes_once_and_another_task_writes_again(run, ledger):
    assert [await run("retried", ledger.address, "tea") for _ in range(2)] == ["entry 1", "entry 2"]
    assert ledger.writes == ["tea", "tea"]


async def test_each_task_that_replaces_another_has_its_own_keys(run, ledger):
    assert await run("replaced", ledger.address, ["task", "task", "chain", "chord"]) == "entry 5"


async def test_tasks_that_are_applied_in_a_task_write_once_whichever_is_retried(run, ledger):
    assert await run("applies", ledger.address) == ["entry 3", "entry 1", "entry 2"]
    assert ledger.writes == ["tea", "tea", "jam"]


async def test_without_keys_each_retry_writes(tmp_path, ledger):
    with worker(tmp_path, keys=False) as run:
        assert await run("retried", ledger.address, "tea") == "entry 3"


async def test_a_task_that_is_killed_and_delivered_again_writes_once(run, ledger, tmp_path):
    assert await run("killed", ledger.address, "tea", str(tmp_path / "died")) == "entry 1"
    assert (tmp_path / "died").exists() and ledger.writes == ["tea"]


async def test_a_write_that_first_got_503_is_still_done_once(run, ledger):
    assert await run("retried", ledger.address, "busy") == "entry 2"
    assert ledger.writes == ["busy", "busy"]


async def test_the_soft_time_limit_stops_a_task_inside_protect(run, tmp_path):
    with pytest.raises(SoftTimeLimitExceeded):
        await run("slow", str(tmp_path / "log"))
    assert (tmp_path / "log").read_text() == "ran\n"


async def test_the_limits_of_the_worker_and_of_the_message_apply_and_no_deadline_is_passed_on(run):
    with hedgerow.deadline(60):
        assert 280 < await run("time_left") <= 289
    assert 80 < await run("time_left", time_limit=100) <= 89


@pytest.fixture
def app():
    with celery.Celery(broker="memory://", set_as_current=False) as app:
        yield intercept_app(app)


@pytest.mark.parametrize(
    ("hard", "soft", "timeout", "end"),
    [(60, None, 49, 59), (60, 30, 30, 59), (60, 60, 59, 59), (None, 30, 30, 40), (9, None, 4, 8)],
)
def test_timeout_and_grace_end_a_second_before_the_hard_limit(app, hard, soft, timeout, end):
    @app.task(time_limit=hard, soft_time_limit=soft, shared=False)
    def limits():
        return hedgerow.remaining(), current_scope.get().limit_for("write", now()).hard - now()

    with Request(Server("http"), {"x-request-timeout-ms": "1000"}, declared="read"):
        assert limits.apply().get() == pytest.approx((timeout, end), abs=0.5)
    assert hedgerow.remaining() is None


def test_a_failed_task_has_a_failed_span_and_other_applications_are_left_alone(app, spans, monkeypatch):
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: spans.provider)

    def divide():
        return 1 / 0

    for each in (app, celery.Celery(set_as_current=False)):
        assert each.task(name="divide", shared=False)(divide).apply(retries=2).failed()
    [span] = spans.ended
    assert span.name == "divide"
    assert span.attributes == {"hedgerow.job.attempt": 2, "error.type": "ZeroDivisionError"}


def test_bad_input_is_named(app):
    for arguments, message in [({"app": app}, "already"), ({"app": "tasks"}, "not a str")]:
        with pytest.raises(ConfigError, match=message):
            intercept_app(**arguments)
    with pytest.raises(ConfigError, match="keys"):
        intercept_app(celery.Celery(set_as_current=False), keys="yes")
