"""Which alert each kind of trouble fires, with the rules as shipped, on promtool's virtual clock."""

import json
import subprocess

import pytest

from examples.rig.processes import ROOT
from hedgerow import Policy, Retry
from tests.support import program
from tests.support.witness import DOWN, HANG, Step


def series(name, each_minute, **labels):
    labels = ",".join(f'{key}="{value}"' for key, value in {"hedgerow_target": "stock", **labels}.items())
    return {"series": f"hedgerow_{name}{{{labels}}}", "values": f"0+{each_minute}x10"}


def attempts(replica, count, seconds, outcome="ok", source=""):
    labels = {
        "hedgerow_replica": replica,
        "hedgerow_attempt_outcome": outcome,
        "hedgerow_deadline_source": source,
    }
    return [
        series("attempt_duration_seconds_count", count, **labels),
        series("attempt_duration_seconds_sum", count * seconds, **labels),
    ]


def assert_fires(folder, inputs, *expected):
    query = 'count by (alertname, hedgerow_target, hedgerow_replica) (ALERTS{alertstate="firing"})'
    samples = [{"labels": f"{{{labels}}}", "value": 1} for labels in expected]
    case = {
        "input_series": inputs,
        "interval": "1m",
        "promql_expr_test": [{"expr": query, "eval_time": "10m", "exp_samples": samples}],
    }
    rules = str(ROOT / "monitoring" / "alerts.yml")
    (file := folder / "test.yml").write_text(json.dumps({"rule_files": [rules], "tests": [case]}))
    ran = subprocess.run([program("promtool"), "test", "rules", file], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


@pytest.mark.parametrize("adapter", ["grpc-aio", "httpx-async"])
async def test_the_alert_goes_by_what_the_calls_met_and_not_by_why_they_stopped(
    connect, witness, meters, tmp_path
):
    troubles = {
        "waited_out": (DOWN, Policy(timeout=5, retry=Retry(initial_backoff=1e6, max_backoff=1e6))),
        "told_to_wait": (Step("unavailable", wait=60), Policy()),
        "hung": (HANG, Policy(timeout=0.1)),
        "cut_off": (HANG, Policy(attempt_timeout=0.1, retry=Retry(attempts=1))),
    }
    for target, (step, policy) in troubles.items():
        witness.script(then=step)
        await connect(policy, target=target, meter_provider=meters.provider).read()
    inputs = []
    for point in meters.points("hedgerow.give_ups"):
        labels = {name.replace(".", "_"): value for name, value in point.attributes.items()}
        inputs += [series(name, 60, **labels) for name in ("give_ups_total", "call_duration_seconds_count")]
    assert_fires(
        tmp_path,
        inputs,
        *(
            f'alertname="HedgerowCallsFailing", hedgerow_target="{each}"'
            for each in ("waited_out", "told_to_wait")
        ),
        *(f'alertname="HedgerowCallsTimingOut", hedgerow_target="{each}"' for each in ("hung", "cut_off")),
    )


HEALTHY = attempts("a", 600, 0.005)


@pytest.mark.parametrize(
    ("inputs", "slow"),
    [
        pytest.param(HEALTHY + attempts("b", 20, 0.02, "cancelled"), True, id="hung behind a hedge"),
        pytest.param(HEALTHY + attempts("b", 20, 0.1, "failed", "policy"), True, id="hung and cut off"),
        pytest.param(HEALTHY + attempts("b", 0.2, 0.05, "cancelled"), False, id="one lost race"),
        pytest.param(HEALTHY + attempts("b", 600, 0.005, "failed"), False, id="failing fast"),
        pytest.param(
            HEALTHY + attempts("b", 600, 0.005) + attempts("b", 60, 0.05, "cancelled"), False, id="slow tail"
        ),
        pytest.param(HEALTHY + attempts("a", 200, 1, "failed", "policy"), False, id="an only replica"),
    ],
)
def test_a_replica_is_slow_by_the_time_spent_for_each_answer(tmp_path, inputs, slow):
    alert = 'alertname="HedgerowReplicaSlow", hedgerow_target="stock", hedgerow_replica="b"'
    assert_fires(tmp_path, inputs, *[alert] * slow)


@pytest.mark.parametrize("adapter", ["httpx"])
async def test_a_403_that_is_a_rate_limit_fires_that_alert_and_not_the_outages(
    connect, witness, meters, tmp_path
):
    witness.script(then=Step(403, wait=600))
    await connect(Policy(timeout=5), target="stock", meter_provider=meters.provider).read()
    inputs = []
    for metric, names in {
        "hedgerow.give_ups": ["give_ups_total", "call_duration_seconds_count"],
        "hedgerow.attempt.duration": ["attempt_duration_seconds_count"],
    }.items():
        (point,) = meters.points(metric)
        labels = {name.replace(".", "_"): value for name, value in point.attributes.items()}
        inputs += [series(name, 60, **labels) for name in names]
    assert_fires(tmp_path, inputs, 'alertname="HedgerowRateLimited", hedgerow_target="stock"')
