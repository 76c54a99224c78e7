"""`explain` tells what a call would get."""

import asyncio
import contextlib

import httpx
import pytest

import hedgerow
from hedgerow import Breaker, ConfigError, Hedge, Policy, Retry
from tests.support import adapters, eventually
from tests.support.witness import DOWN, HANG, Step
from tests.telemetry import connected


def rows(client, call=""):
    found = {}
    for line in hedgerow.explain(client, call).splitlines()[1:]:
        found.setdefault(line[:19].strip(), []).append(line[19:])
    return {name: "\n".join(texts) for name, texts in found.items()}


def call_of(adapter, witness, kind):
    return adapters.pattern(adapter, kind).replace(" /", f" {witness.address}/")


@pytest.mark.parametrize("adapter", adapters.REPLICATED)
async def test_the_pattern_safety_and_limit_and_where_each_came_from(adapter, connect, witness):
    pattern = adapters.pattern(adapter, "write")
    client = connect({pattern: Policy(timeout=2, safety="keyed", hedge=Hedge())}).client
    read, write = (rows(client, call_of(adapter, witness, kind)) for kind in ("read", "write"))
    assert read["pattern"].startswith("none matches") and write["pattern"] == f'"{pattern}"'
    assert read["safety"] == "read, from the " + (".proto" if adapter in adapters.GRPC else "HTTP method")
    assert write["safety"] == f'keyed, from the pattern "{pattern}"'
    assert write["time limit"] == "2s, hard, from the policy's timeout" and write["hedge"].startswith(
        "off, since"
    )
    with hedgerow.deadline(1), hedgerow.override(safety="write"):
        inside = rows(client, call_of(adapter, witness, "write"))
    assert inside["time limit"].endswith("a deadline() block") and inside["safety"].endswith("override block")
    assert witness.count == 0


@pytest.mark.parametrize("adapter", ["grpc-aio", "httpx-async"])
async def test_the_state_of_the_budget_replicas_and_line(
    adapter, connect, witness, new_witness, first_replica_first
):
    witness.script(then=DOWN)
    other, call = new_witness(), call_of(adapter, witness, "read")
    policy = Policy(timeout=60, breaker=Breaker(consecutive=1), budget=hedgerow.Budget(ratio=0.1))
    client = connect(policy, [witness.address, other.address])
    assert rows(client.client, call)["budget"].startswith("10 retries left")
    await connected(client)
    await client.read()
    state = rows(client.client, call)
    assert state["budget"].startswith("9 retries left") and state["line"] == "no call waits"
    assert (
        f"{witness.address}: breaker open" in state["replica"]
        and f"{other.address}: in use" in state["replica"]
    )

    other.script(then=Step("rate_limited", wait=20))
    waiting = asyncio.create_task(client.read())
    await eventually(lambda: rows(client.client, call)["line"] == "1 waiting (rate_limit)")
    waiting.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await waiting


@pytest.mark.parametrize("adapter", ["httpx-async"])
async def test_a_hung_replica_does_not_look_quick_once_it_is_avoided(
    adapter, connect, witness, new_witness, first_replica_first
):
    witness.script(then=HANG)
    client = connect(Policy(hedge=Hedge(delay=0.1)), [witness.address, new_witness().address])
    await client.read()

    def shown():
        return rows(client.client, call_of(adapter, witness, "read"))["replica"].splitlines()[0]

    await eventually(lambda: "0 in flight" in shown())
    at_first = shown()
    await asyncio.sleep(0.05)
    assert shown() == at_first and at_first.startswith(witness.address)


def test_a_protected_function():
    policy = Policy(attempt_timeout="auto", retry=Retry(attempts=None))

    @hedgerow.protect(policy, on=OSError, safety="read", target="disk")
    async def fetch():
        pass

    found = rows(fetch)
    assert found["safety"] == "read, from protect(safety=...)" and found["time limit"] == "none"
    assert found["attempt timeout"].endswith("not learned yet") and found["replica"] == "disk: in use"


def test_a_client_that_is_not_intercepted_is_refused():
    with httpx.Client(verify=False) as client, pytest.raises(ConfigError, match="not this Client"):
        hedgerow.explain(client, "GET /")
