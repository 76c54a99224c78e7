"""`hedgerow run`, with real processes."""

import collections
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tests.support import needs, program
from tests.support.witness import DOWN, HANG, OK, HttpWitness

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "hedgerow", "run"]
PROGRAM = [sys.executable, "-m", "tests.reach.program"]


def run(*command, **options):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100, **options)


@pytest.fixture
def policy(tmp_path):
    (path := tmp_path / "policy.toml").write_text('["*"]\ntimeout = "40s"\n')
    return path


@pytest.fixture
def flaky(http, rpc, monkeypatch):
    """Every first attempt fails."""
    for name, witness in (("HTTP", http), ("GRPC", rpc)):
        witness.script(then=itertools.cycle([DOWN, OK]).__next__)
        monkeypatch.setenv(f"{name}_WITNESS", witness.address)


@pytest.fixture
def exported(monkeypatch):
    """Gives the CLIENT spans that the program has exported."""
    with contextlib.closing(HttpWitness()) as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.address)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
        monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
        monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")

        def spans():
            bodies = (arrival.body[0].encode("latin-1") for arrival in collector.arrivals)
            groups = [
                each for body in bodies for each in ExportTraceServiceRequest.FromString(body).resource_spans
            ]
            found = [span for group in groups for scope in group.scope_spans for span in scope.spans]
            return [span for span in found if span.kind == Span.SPAN_KIND_CLIENT]

        yield spans


def traced():
    return [program("opentelemetry-instrument", Path(sys.executable).parent)]


def assert_one_span_for_each(arrivals, spans):
    parents = [arrival.headers["traceparent"].split("-")[2] for arrival in arrivals]
    assert sorted(parents) == sorted(span.span_id.hex() for span in spans)
    assert all(30 < arrival.timeout <= 40 for arrival in arrivals)


REACHES_CHILDREN = needs("opentelemetry-instrumentation", "0.63b0", "only the first Python is instrumented")


@pytest.mark.parametrize("hedgerow_first", [True, pytest.param(False, marks=REACHES_CHILDREN)])
def test_an_unchanged_program_gets_deadlines_retries_and_spans(
    flaky, http, rpc, policy, exported, hedgerow_first
):
    ours = [*RUN, "--policy", policy, "--"]
    ran = run(*(ours + traced() if hedgerow_first else traced() + ours), *PROGRAM)
    assert ran.stdout == "[200, 200, 200, 200, 200]\n", ran.stderr
    assert set(collections.Counter(each.method for each in http.arrivals + rpc.arrivals).values()) == {2}
    assert_one_span_for_each(http.arrivals + rpc.arrivals, exported())


def test_so_do_gunicorns_workers(flaky, http, rpc, policy, exported):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            *(*RUN, "--policy", policy, "--", *traced(), sys.executable, "-m", "gunicorn"),
            *("--preload", "--max-requests=1", f"--bind=fd://{listener.fileno()}", "--no-control-socket"),
            "tests.reach.program:app",
        ]
        with subprocess.Popen(command, cwd=ROOT, pass_fds=[listener.fileno()]) as master:
            try:
                origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
                (first, answers), (second, more) = (requests.get(origin, timeout=50).json() for _ in range(2))
            finally:
                master.terminate()
    assert answers == more == [200] * 5 and len({master.pid, first, second}) == 3 and master.returncode == 0
    assert_one_span_for_each(http.arrivals + rpc.arrivals, exported())


def test_a_python_child_in_another_folder_is_reached_and_so_is_another_sitecustomize(http, policy, tmp_path):
    http.script(then=HANG)
    policy.write_text('["* 127.0.0.1/*"]\ntimeout = 0.3\n')
    (tmp_path / "sitecustomize.py").write_text("mine = True\n")
    (tmp_path / "child.py").write_text(
        "import sitecustomize, sys\n"
        "assert sitecustomize.mine\n"
        "assert not {'requests', 'httpx', 'httpx2', 'aiohttp', 'grpc', 'botocore'} & set(sys.modules)\n"
        f"import requests; requests.get({http.address!r})\n"
    )
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", str(ROOT))])
    variables = {"PYTHONPATH": paths, "HEDGEROW_POLICY": os.path.relpath(policy, ROOT)}
    ran = run(*RUN, "--", "sh", "-c", f"cd / && {sys.executable} -m child", env=os.environ | variables)
    assert "hedgerow.DeadlineExceeded" in ran.stderr and http.count == 1


def test_the_exit_status_and_signals_pass_through():
    assert run(*RUN, "--", "sh", "-c", 'test "$1" = -- && exit 7', "name", "--").returncode == 7
    assert run(*RUN, "--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    with subprocess.Popen([*RUN, "--", "sh", "-c", "echo; exec sleep 60"], stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        command.terminate()
    assert command.returncode == -signal.SIGTERM


@pytest.mark.parametrize(
    ("content", "command", "status", "message"),
    [
        (None, "echo", 2, "policy.toml: No such file"),
        ('["*"]\ntimout = 1', "echo", 2, "did you mean 'timeout'"),
        ('["*"]\ntimeout = 1', "no-such-command", 127, "no-such-command: No such file"),
        ('["*"]\ntimeout = 1', "", 2, "required: COMMAND"),
    ],
)
def test_a_mistake_stops_it_before_the_command_starts(policy, content, command, status, message):
    policy.write_text(content) if content else policy.unlink()
    ran = run(*RUN, "--policy", policy, "--", *command.split())
    assert (ran.returncode, ran.stdout) == (status, "") and message in ran.stderr


@pytest.mark.parametrize("damage", ["echo broken >", "rm"])
def test_a_child_gets_the_default_policy_if_the_file_has_broken_since(policy, flaky, http, damage):
    code = f'import requests; print(requests.get("{http.address}").status_code)'
    ran = run(*RUN, "--policy", policy, "--", "sh", "-c", f"{damage} {policy}; {sys.executable} -c '{code}'")
    assert (ran.stdout, http.count) == ("200\n", 2)
    assert "policy.toml" in ran.stderr and "gets the default policy" in ran.stderr
