"""The rules across hops, in servers that patch threads with gevent, or that fork without Python's hooks."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from tests.support import Stopwatch, program
from tests.support.witness import DOWN, HANG, OK, HttpWitness, Step

TIMEOUT, SOFT_TIMEOUT = "x-request-timeout-ms", "x-request-soft-timeout-ms"
GUNICORN = "{python} -m gunicorn -k gevent --no-control-socket -b fd://{fd} tests.processes.app"
SERVERS = {
    "gevent": GUNICORN,
    "gevent-preload": f"{GUNICORN} --preload",
    "gevent-after-import": "{python} -m tests.processes.app {fd}",
    "uwsgi": "{uwsgi} --master --http-socket fd://{fd} --virtualenv {prefix} --module tests.processes.app",
}
TRICKLE = Step(raw=b"HTTP/1.1 200 OK\r\n" + b"x: y\r\n" * 100, gap=0.05)

every_library = pytest.mark.parametrize("library", ["requests", "httpx"])


def configure(folder, timeout, replica):
    for name, text in (("policy.toml", f'["*"]\ntimeout = {timeout}\n'), ("replicas", replica.address)):
        (folder / "new").write_text(text)
        (folder / "new").replace(folder / name)


@pytest.fixture(scope="module", params=SERVERS)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with contextlib.ExitStack() as stack:
        below, old, new = (stack.enter_context(contextlib.closing(HttpWitness())) for _ in range(3))
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        parts = {"python": sys.executable, "prefix": sys.prefix, "fd": listener.fileno()}
        if request.param == "uwsgi":
            parts["uwsgi"] = program("uwsgi", Path(sys.executable).parent)
        listener.setblocking(False)
        configure(folder, 10, old)
        process = subprocess.Popen(
            [word.format(**parts) for word in SERVERS[request.param].split()],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"BELOW": below.address, "FOLDER": str(folder)},
            pass_fds=[listener.fileno()],
            stderr=stack.enter_context((folder / "log").open("w")),
            start_new_session=True,
        )
        stack.callback(process.wait)
        stack.callback(os.killpg, process.pid, signal.SIGKILL)

        def ask(path, headers=(), method="GET"):
            return requests.request(method, origin + path, headers=dict(headers), timeout=40)

        facts = ask("/process").json()
        yield types.SimpleNamespace(
            kind=request.param, ask=ask, facts=facts, folder=folder, below=below, old=old, new=new
        )


@pytest.fixture
def witness(server):
    server.below.arrivals.clear()
    server.below.script()
    return server.below


def test_each_server_is_of_the_kind_that_it_stands_for(server):
    assert server.facts["forked"] == (server.kind in ("gevent-preload", "uwsgi"))
    assert server.facts["green"] == server.kind.startswith("gevent")
    # A thread that held the GIL when uWSGI forked would hang the worker.
    assert (server.facts["threads_at_load"] == 1) == (server.kind == "uwsgi")


def test_watched_files_and_replicas_refresh(server):
    for timeout, replica in ((20, server.new), (30, server.old)):
        configure(server.folder, timeout, replica)
        replica.arrivals.clear()
        watch = Stopwatch()
        while not (replica.count and replica.arrivals[-1].timeout > timeout - 10):
            assert server.ask("/stock").text == "200" and watch.seconds < 20
            time.sleep(0.05)


@every_library
def test_a_deadline_is_read_passed_on_and_gone_by_the_next_request(server, witness, library):
    seen = [server.ask(f"/{library}/a", headers).json()["before"] for headers in ({TIMEOUT: "9000"}, {})]
    assert 5 < witness.arrivals[0].timeout <= seen[0] < 9 and 50 < seen[1] <= 60
    assert (server.ask(f"/{library}/a", {TIMEOUT: "0"}).status_code, witness.count) == (504, 2)


@every_library
@pytest.mark.parametrize("step", [HANG, TRICKLE], ids=["hang", "trickle"])
@pytest.mark.parametrize(("path", "headers"), [("a", {TIMEOUT: "300"}), ("limited", {})])
def test_a_timeout_ends_a_call_that_would_take_30_seconds(server, witness, library, step, path, headers):
    witness.script(step)
    watch = Stopwatch()
    assert server.ask(f"/{library}/{path}", headers).status_code == 504
    assert 0.25 < watch.seconds < 5


def test_a_write_outlasts_its_callers_deadline(server, witness):
    witness.script(Step(delay=0.6))
    assert server.ask("/requests/a", {TIMEOUT: "400"}, "POST").status_code == 200
    assert int(witness.arrivals[0].headers[SOFT_TIMEOUT]) <= 400


@every_library
def test_a_hedge_wins_and_its_loser_is_cancelled(server, witness, library):
    witness.in_order = True
    witness.script(HANG, OK)
    assert (server.ask(f"/{library}/hedged").status_code, witness.count) == (200, 2)
    watch = Stopwatch()
    while not witness.arrivals[0].cancelled:
        assert watch.seconds < 10
        time.sleep(0.01)


@every_library
def test_when_a_kept_connection_breaks_a_read_is_sent_again_and_a_write_is_not(server, witness, library):
    witness.script(OK, Step(raw=b""), OK, Step(raw=b""))
    answers = [server.ask(f"/{library}/a", method=method) for method in ("GET", "GET", "POST")]
    assert ([each.status_code for each in answers], witness.count) == ([200, 200, 500], 4)
    assert answers[2].headers["x-should-retry"] == "false"


def test_a_give_up_says_stop_and_a_repeat_is_not_retried_and_the_trace_goes_on(server, witness):
    witness.script(then=DOWN)
    parent = f"00-{'1' * 32}-{'2' * 16}-01"
    answer = server.ask("/requests/a", {"traceparent": parent})
    assert (answer.status_code, answer.headers["x-should-retry"]) == (503, "false")
    server.ask("/requests/a", {"x-previous-attempts": "1"})
    assert [each.headers.get("traceparent") for each in witness.arrivals] == [parent] * 3 + [None]


@every_library
def test_requests_that_overlap_keep_their_own_deadlines(server, witness, library):
    witness.script(then=Step(delay=0.2 if server.facts["green"] else 0))
    limits = [10, 20, 30, 40]
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda limit: server.ask(f"/{library}/a", {TIMEOUT: f"{limit}000"}), limits)
    assert all(limit - 10 < each.json()["after"] < limit for limit, each in zip(limits, answers, strict=True))
