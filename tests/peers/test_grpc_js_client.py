"""A grpc-js client, with its own retries and hedges, calls our servers."""

import asyncio
import json
import subprocess

import pytest

from tests.peers.nodejs import node_command
from tests.support import eventually
from tests.support.witness import DOWN, HANG, Step

RETRYING = {
    "retryPolicy": {
        "maxAttempts": 4,
        "initialBackoff": "0.01s",
        "maxBackoff": "0.01s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": ["UNAVAILABLE"],
    }
}
HEDGING = {"hedgingPolicy": {"maxAttempts": 2, "hedgingDelay": "0.5s"}}

pytestmark = [
    pytest.mark.parametrize("kind", ["grpc", "grpc-aio"]),
    pytest.mark.parametrize("adapter", ["grpc-plain"], ids=[""]),
]


async def read(service, policy, milliseconds=20_000):
    config = json.dumps({"methodConfig": [{"name": [{"service": "witness.Witness"}], **policy}]})
    command = [*node_command("client.js"), f"127.0.0.1:{service.port}", config, str(milliseconds)]
    return (await asyncio.to_thread(subprocess.check_output, command, text=True, timeout=60)).strip()


def previous_attempts(witness):
    return [arrival.headers.get("x-previous-attempts") for arrival in witness.arrivals]


async def test_it_stops_once_we_have_used_our_attempts(service, witness):
    witness.script(then=DOWN)
    assert await read(service, RETRYING) == "UNAVAILABLE"
    assert (len(service.starts), witness.count) == (1, 3)


async def test_it_waits_out_a_hint_that_we_pass_on(service, witness):
    witness.script(Step("rate_limited", wait=0.5))
    assert await read(service, RETRYING) == "OK"
    first, second = service.starts
    assert second - first >= 0.49  # Node's timers count whole milliseconds


async def test_its_retries_suppress_ours(service, witness):
    service.own_failures = 1
    witness.script(then=DOWN)
    assert await read(service, RETRYING) == "UNAVAILABLE"
    assert (len(service.starts), previous_attempts(witness)) == (4, ["1", "2", "3"])


async def test_its_hedge_suppresses_our_retries(service, witness):
    witness.script(Step(delay=1.5), then=DOWN)
    assert await read(service, HEDGING) == "UNAVAILABLE"
    assert previous_attempts(witness) == [None, "1"]


async def test_its_deadline_is_passed_on(service, witness):
    witness.script(HANG)
    assert await read(service, RETRYING, milliseconds=600) == "DEADLINE_EXCEEDED"
    (arrival,) = witness.arrivals
    assert 0 < arrival.timeout < 0.6
    await eventually(lambda: arrival.cancelled)
