"""A library that renames a private part costs its users one repair and one warning, and no call."""

import json
import subprocess
import sys

import pytest

import hedgerow
from hedgerow import Policy
from hedgerow._base.repairs import MINIMUM, REPAIRS, works
from hedgerow_http._client.progress import AttemptProgress
from tests.support import Stopwatch, adapters
from tests.support.pools import PoolServer
from tests.support.witness import DOWN, HANG, OK, GrpcWitness, HttpWitness, Step
from tests.upgrades.renamed import ROOT


def names_of(repair):
    return [(module, name) for module, *names in map(str.split, REPAIRS[repair][1:]) for name in names]


@pytest.fixture(scope="module")
def forks():
    command = [sys.executable, "-m", "tests.upgrades.renamed"]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as parent:
        yield parent


@pytest.fixture
def without(forks):
    """Runs each client's calls with a name taken away. Gives their result, and the methods that arrived."""
    http, grpc = HttpWitness(), GrpcWitness()

    def run(repair, module=None, name=None, strict=False):
        witness, lost = (grpc, DOWN) if repair.startswith("grpc") else (http, Step(raw=b""))
        witness.arrivals.clear()
        witness.script(*[OK, DOWN, OK, lost] * 2)
        case = {"repair": repair, "module": module, "name": name, "strict": strict}
        case |= {"address": witness.address, "http2_address": shared.address}
        print(json.dumps(case), file=forks.stdin, flush=True)
        return json.loads(forks.stdout.readline()), [arrival.method for arrival in witness.arrivals]

    with PoolServer() as shared:
        yield run
    http.close()
    grpc.close()


@pytest.mark.parametrize("repair", REPAIRS)
def test_without_any_one_name_a_read_is_retried_and_a_write_runs_once(repair, without):
    expected = ["GET /control", "GET /read", "GET /read", "POST /write"]
    if repair.startswith("grpc"):
        expected = ["Put", "Read", "Read", "Write"]
    if repair.startswith("botocore"):  # it decides for itself whether a write is repeated
        expected = ["GET /shop/control", "GET /shop/read", "GET /shop/read"]
    for module, name in names_of(repair):
        result, arrived = without(repair, module, name)
        assert result["error"] is None, f"without {name}: {result['error']}"
        assert arrived == expected * len(result["explained"]), name
        warnings = [each for each in result["warnings"] if "repair" in each]
        name = "stop" if repair.endswith("stop") else name  # its whole module is taken away
        assert len(warnings) == 1 and f"'{repair}'" in warnings[0] and name.split(".")[-1] in warnings[0], (
            name,
            warnings,
        )
        assert f"'{repair}' is off" in result["explained"][-1]


@pytest.mark.parametrize("repair", REPAIRS)
def test_the_installed_libraries_have_every_name(repair):
    assert works(repair)


def test_strict_mode_raises_when_the_client_is_intercepted(without):
    result, arrived = without("urllib3 pool", "urllib3.connectionpool", "_get_conn", strict=True)
    assert "hedgerow.ConfigError: the repair 'urllib3 pool'" in result["error"] and arrived == [
        "GET /control"
    ]
    assert without("urllib3 pool", strict=True)[0]["error"] is None


@pytest.mark.parametrize("name", MINIMUM["aiohttp"].split())
def test_only_a_missing_minimum_is_refused(name, without):
    result, arrived = without("aiohttp", "aiohttp.client", name)
    assert "ConfigError: this version of aiohttp" in result["error"] and arrived == ["GET /control"]


@pytest.mark.parametrize("adapter", adapters.HTTP)
async def test_a_hook_that_is_lost_unnoticed_repeats_no_write(adapter, connect, witness, monkeypatch):
    """The check of names cannot see a library that keeps a name and stops using it."""
    monkeypatch.setattr(AttemptProgress, "sending", lambda self, header_values: {})
    witness.script(Step(raw=b""), HANG)
    client = connect(Policy(attempt_timeout=0.5))
    assert [(await client.write()).answer, (await client.write()).answer] == ["error", "error"]
    assert witness.count == 2


async def test_the_minimum_alone_retries_keeps_the_deadline_and_makes_spans(
    connect, witness, spans, monkeypatch
):
    monkeypatch.setattr("hedgerow._base.repairs.works", lambda repair: False)
    witness.script(DOWN, OK, HANG)
    client = connect(Policy(timeout=20))
    assert (await client.read()).answer == "ok" and 10 < witness.arrivals[1].timeout <= 20
    with hedgerow.deadline(0.3):
        watch = Stopwatch()
        assert isinstance((await client.write()).error, hedgerow.DeadlineExceeded) and watch.seconds < 5
    assert len(spans.attempts) == 3
