"""Server processes that are killed. The witness is a file to which every run of the handler adds a line."""

import asyncio
import collections
import contextlib
import random

import pytest

import hedgerow
from tests.serving.idempotency.proxies import grpc_proxy, tcp_proxy
from tests.serving.idempotency.servers import hedgerow_client
from tests.serving.idempotency.worker import Worker
from tests.support import Stopwatch, eventually, free_port, wait_for_port

WRITES = 240
CLIENTS = 12
LEASE = 0.6


@pytest.fixture(params=["uvicorn", "grpc-aio"])
def protocol(request):
    return request.param


@pytest.fixture
def workers(protocol, store, ledger):
    with contextlib.ExitStack() as stack:
        made = [Worker(protocol, free_port(), store.url, ledger, LEASE) for _ in range(2)]
        for worker in made:
            stack.callback(worker.close)
        for worker in made:
            wait_for_port(worker.port)
        yield made


def outcome_unknown(reply):
    return "outcome unknown" in (reply.text or str(reply.error))


async def storm(protocol, store, workers, ledger, safety):
    """Gives each write's reply, and how often each ran."""
    chance, numbers, replies = random.Random(1), iter(range(WRITES)), {}
    retry = hedgerow.Retry(attempts=60, initial_backoff=0.002, max_backoff=0.2)
    policy = hedgerow.Policy(safety=safety, timeout=60, retry=retry, budget=None)

    async def write(address):
        client = hedgerow_client(protocol, [address], policy)
        for number in numbers:
            replies[str(number)] = await client.write(str(number))
        await client.close()

    async def break_things():
        await eventually(lambda: len(replies) > WRITES / 3, 90)
        workers[0].close()
        workers[0].start()
        await eventually(lambda: len(replies) > WRITES / 2, 90)
        with store.down():
            await asyncio.sleep(0.2)

    proxy = grpc_proxy if protocol == "grpc-aio" else tcp_proxy
    async with proxy([worker.port for worker in workers], lambda request: chance.random() < 0.3) as port:
        address = workers[0].address.replace(f":{workers[0].port}", f":{port}")
        await asyncio.gather(break_things(), *(write(address) for _ in range(CLIENTS)))
    runs = collections.Counter(ledger.read_text().split())
    succeeded = sum(reply.answer == "ok" for reply in replies.values())
    print(f"{succeeded} succeeded, {len(runs)} ran, {sum(count > 1 for count in runs.values())} ran again")
    return replies, runs


async def test_no_keyed_write_happens_twice(protocol, store, workers, ledger):
    replies, runs = await storm(protocol, store, workers, ledger, "keyed")
    assert len(replies) == WRITES and max(runs.values()) == 1
    succeeded = {text: reply for text, reply in replies.items() if reply.answer == "ok"}
    assert all(runs[text] == 1 and reply.text == f"{text} done" for text, reply in succeeded.items())
    # Only a write that was in the killed worker may fail.
    assert len(succeeded) >= WRITES - CLIENTS
    assert all(outcome_unknown(reply) for text, reply in replies.items() if text not in succeeded)


@pytest.mark.parametrize("store", ["redis"], indirect=True)
async def test_blind_retries_do_happen_twice(protocol, store, workers, ledger):
    _, runs = await storm(protocol, store, workers, ledger, "idempotent")
    assert sum(count > 1 for count in runs.values()) > WRITES / 5


async def test_a_dead_workers_key_has_an_unknown_outcome(protocol, workers, ledger):
    one, other = (hedgerow_client(protocol, [each.address], hedgerow.Policy(retry=None)) for each in workers)
    key = {"idempotency-key": "k"}
    first = asyncio.create_task(one.write("hang", headers=key))
    await eventually(ledger.read_text, 30)
    assert (await other.write("hang", headers=key)).answer == "conflict"
    workers[0].close()
    watch = Stopwatch()
    while (reply := await other.write("hang", headers=key)).answer == "conflict" and watch.seconds < 15:
        await asyncio.sleep(0.05)
    assert outcome_unknown(reply) and ledger.read_text() == "hang\n"
    await asyncio.gather(first, one.close(), other.close())
