"""gunicorn loads an application that has already used Hedgerow, and then forks its workers."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from tests.support.witness import DOWN, HANG, OK, GrpcWitness, HttpWitness, Step


@pytest.fixture(scope="module")
def witnesses():
    with contextlib.closing(HttpWitness()) as http, contextlib.closing(GrpcWitness()) as grpc:
        yield {"http": http, "grpc": grpc}


@pytest.fixture(scope="module")
def ask(witnesses, tmp_path_factory):
    """Has an action of the application run by a worker that was forked for it alone."""
    witnesses["http"].script(HANG, OK, HANG, OK, DOWN, DOWN, Step(messages=1000, gap=1))
    addresses = {f"{name.upper()}_WITNESS": witness.address for name, witness in witnesses.items()}
    log = tmp_path_factory.mktemp("gunicorn") / "log"
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as stderr:
        command = [
            *(sys.executable, "-m", "gunicorn", "--preload", "--workers=2", "--max-requests=1"),
            *(f"--bind=fd://{listener.fileno()}", "--no-control-socket", "--log-level=warning"),
            *("--graceful-timeout=2", "tests.prefork_app:app"),
        ]
        with subprocess.Popen(
            command,
            cwd=Path(__file__).parents[1],
            env=os.environ | addresses,
            pass_fds=[listener.fileno()],
            stdout=subprocess.PIPE,
            stderr=stderr,
        ) as master:
            used = {master.pid}

            def run(action):
                pid, result = requests.get(f"{origin}/{action}", timeout=10).json()
                assert pid not in used
                used.add(pid)
                return result

            try:
                origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
                assert json.loads(master.stdout.readline() or "null") == [200, 200, 503], log.read_text()
                assert run("requests") == 200
                yield run
            finally:
                master.terminate()
    assert master.returncode == 0 and "Traceback" not in log.read_text()


@pytest.mark.parametrize(
    ("action", "protocol", "steps", "result"),
    [
        pytest.param("requests", "http", [HANG, OK], 200, id="requests hedges"),
        pytest.param("httpx", "http", [HANG, OK], 200, id="httpx hedges"),
        pytest.param("grpc", "grpc", [HANG, OK], "OK", id="the timer thread starts a gRPC hedge"),
        pytest.param("limited", "http", [HANG], "deadline", id="the timer thread ends a wait"),
        pytest.param("frugal", "http", [DOWN, OK], 200, id="the budget is the worker's own"),
    ],
)
def test_a_forked_worker_has_everything_that_its_parent_had(ask, witnesses, action, protocol, steps, result):
    witness = witnesses[protocol]
    for _ in range(2):
        witness.arrivals.clear()
        witness.script(*steps)
        assert (ask(action), witness.count) == (result, len(steps))
