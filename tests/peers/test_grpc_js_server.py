"""Our clients call a grpc-js server."""

import asyncio
import json

import pytest

from hedgerow import Hedge, Policy, override
from protos.witness_pb2 import Note
from tests.peers.nodejs import node_command
from tests.support import eventually

DOWN = {"code": "UNAVAILABLE"}
HANG = {"hang": True}


@pytest.fixture(params=["grpc-plain", "grpc-aio"])
def adapter(request):
    return request.param


class NodeServer:
    def __init__(self, log):
        self._log = log

    def _lines(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]

    @property
    def address(self):
        return next((f"127.0.0.1:{line['port']}" for line in self._lines()), None)

    def events(self, kind):
        return [line for line in self._lines() if line.get("kind") == kind]


@pytest.fixture
def scripted(launch, connect, tmp_path):
    """Starts a server with a script, and gives it with a client that has the policy."""

    async def start(*steps, policy=None):
        with (tmp_path / "log").open("w") as log:
            launch(*node_command("server.js"), json.dumps(steps), stdout=log)
        server = NodeServer(tmp_path / "log")
        await eventually(lambda: server.address, 30)
        return server, connect(policy, to=[server.address])

    return start


async def test_a_read_is_retried_within_one_deadline(scripted):
    server, client = await scripted(DOWN, {**DOWN, "pushback": "300"}, policy=Policy(timeout=5))
    assert (await client.read("a")).text == "a"
    arrivals = _, second, third = server.events("arrival")
    assert [arrival["headers"].get("x-previous-attempts") for arrival in arrivals] == [None, "1", "2"]
    assert third["at"] - second["at"] >= 0.3
    assert int(third["headers"]["x-request-timeout-ms"]) <= 4700 and third["timeout"] < 4.9


async def test_neither_a_write_nor_a_stop_is_retried(scripted):
    server, client = await scripted(DOWN, {**DOWN, "pushback": "-1"})
    replies = [await client.write(), await client.read()]
    assert [(reply.answer, reply.error.details()) for reply in replies] == [("unavailable", "scripted")] * 2
    assert len(server.events("arrival")) == 2


async def test_a_slow_read_is_hedged_and_the_loser_cancelled(scripted):
    server, client = await scripted({}, HANG, policy=Policy(timeout=10))
    await client.read()  # connects, so that the first attempt arrives before its hedge
    with override(hedge=Hedge(delay=0.1)):
        assert (await client.read("a")).text == "a"
    assert len(server.events("arrival")) == 3
    await eventually(lambda: server.events("cancellation"))


async def test_every_kind_of_stream_is_retried_whole(adapter, scripted):
    server, client = await scripted(DOWN, {}, DOWN, {}, DOWN, {})
    stub, notes = client.stub, [Note(text=text) for text in "abc"]
    if adapter == "grpc-aio":
        downloaded = [note async for note in stub.Download(Note(text="abc"))]
        uploaded = await stub.Upload(iter(notes))
        echoed = [note async for note in stub.Chat(iter(notes))]
    else:
        downloaded, uploaded, echoed = await asyncio.to_thread(
            lambda: (
                list(stub.Download(Note(text="abc"))),
                stub.Upload(iter(notes)),
                list(stub.Chat(iter(notes))),
            )
        )
    assert (downloaded, uploaded.text, echoed) == (notes, "abc", notes)
    assert len(server.events("arrival")) == 6
