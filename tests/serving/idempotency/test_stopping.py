"""Server processes that get SIGTERM."""

import asyncio
import contextlib
import socket

import pytest

import hedgerow
from tests.serving.idempotency.servers import hedgerow_client
from tests.serving.idempotency.worker import Worker
from tests.support import eventually, free_port, wait_for_port

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


@pytest.fixture
def launch(stack, kind, store, ledger):
    def start(**options):
        worker = stack.enter_context(
            contextlib.closing(Worker(kind, free_port(), store.url, ledger, **options))
        )
        wait_for_port(worker.port)
        return worker

    return start


async def ask(kind, worker):
    client = hedgerow_client(kind, [worker.address], hedgerow.Policy(retry=None))
    try:
        return await client.write("hang", headers={"idempotency-key": "k"})
    finally:
        await client.close()


async def ask_and_leave(kind, worker, ledger):
    request = asyncio.create_task(ask(kind, worker))
    await eventually(ledger.read_text, 30)
    request.cancel()
    await asyncio.wait([request])


async def begin_to_stop(worker):
    def has_closed_its_port():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", worker.port)) != 0

    worker.process.terminate()
    await eventually(has_closed_its_port, 30)
    await asyncio.to_thread(worker.process.join, 0.3)  # one that does not wait is gone by now


async def exited(worker):
    await eventually(lambda: not worker.process.is_alive(), 20)


@pytest.mark.parametrize(
    "kind", ["uvicorn", "hypercorn", "grpc", "grpc-aio", "grpc-aio-waiting", "grpc-aio-def"]
)
async def test_a_handler_whose_caller_has_left_finishes_before_the_programs_clean_up(launch, kind, ledger):
    worker = launch()
    await ask_and_leave(kind, worker, ledger)
    await begin_to_stop(worker)
    ledger.with_suffix(".go").touch()
    await exited(worker)
    assert (await ask(kind, launch())).text == "hang done"
    assert ledger.read_text().split() == ["hang", "finished", *["closed"] * (kind != "grpc")]


@pytest.mark.parametrize("kind", ["grpc-aio", "grpc-aio-waiting"])
async def test_a_stop_waits_no_longer_than_its_grace(launch, kind, ledger):
    worker = launch(grace=0.1)
    await ask_and_leave(kind, worker, ledger)
    worker.process.terminate()
    await exited(worker)
    assert "outcome unknown" in str((await ask(kind, launch())).error)
    assert ledger.read_text().split() == ["hang", "closed"]


@pytest.mark.parametrize("kind", ["uvicorn", "uvicorn-no-lifespan", "hypercorn", "grpc", "grpc-aio"])
async def test_an_answer_that_waits_for_the_store_is_stored_before_the_exit(launch, kind, store, ledger):
    worker = launch()
    request = asyncio.create_task(ask(kind, worker))
    await eventually(ledger.read_text, 30)
    with store.down():
        ledger.with_suffix(".go").touch()
        assert (await request).text == "hang done"
        await begin_to_stop(worker)
    await exited(worker)
    assert (await ask(kind, launch())).text == "hang done" and ledger.read_text().count("hang") == 1
