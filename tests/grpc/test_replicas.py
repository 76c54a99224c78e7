"""Channels that are not ready, and replicas that come and go."""

import asyncio
import threading

import grpc
import pytest
import trustme

import hedgerow
import hedgerow_grpc
from hedgerow import Breaker, Policy, Retry
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub
from tests.grpc.test_streams import ask, drain, notes, take, upload
from tests.support import eventually, free_port
from tests.support.resolvers import HeldResolver
from tests.support.witness import DOWN, Step

State = grpc.ChannelConnectivity
QUICK_RECONNECT = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]


@pytest.fixture(params=["grpc-plain", "grpc-aio"])
def adapter(request):
    return request.param


@pytest.fixture(autouse=True)
def quick_lookups(monkeypatch):
    monkeypatch.setattr("hedgerow._targets.discovery.REFRESH", 0.02)
    monkeypatch.setattr("hedgerow_grpc._client.replicas._OPEN_AGAIN", 0.02)


def is_closed(channel):
    if isinstance(channel, grpc.aio.Channel):
        return channel.get_state() is State.SHUTDOWN
    try:
        channel.unary_unary("/none.None/None")(b"", timeout=-1)
    except ValueError:
        return True
    except grpc.RpcError:
        return False


class Fleet:
    """Intercepts channels to `addresses`, and keeps each one that it opens."""

    def __init__(self, adapter):
        self.api, self.package = (grpc.aio, hedgerow_grpc.aio) if "aio" in adapter else (grpc, hedgerow_grpc)
        self.addresses, self.opened = [], []

    def open(self, address):
        self.opened.append(self.api.insecure_channel(address, QUICK_RECONNECT))
        return self.opened[-1]

    def intercept(self, channel, policy=None, **options):
        self.channel = self.package.intercept_channel(channel, policy, **options)
        self.stub = WitnessStub(self.channel)

    def fixed(self, addresses, policy=None):
        self.intercept([self.open(address) for address in addresses], policy)

    def changing(self, addresses, policy=None):
        self.addresses = addresses
        self.intercept(self.open, policy, replicas=lambda: self.addresses)

    def still_open(self):
        return sum(not is_closed(channel) for channel in self.opened)

    async def call(self, method="Read"):
        send = getattr(self.stub, method)
        try:
            await (send(Note()) if self.api is grpc.aio else asyncio.to_thread(send, Note()))
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    async def ready(self):
        if self.api is grpc.aio:
            await asyncio.wait_for(self.channel.channel_ready(), 5)
        else:
            await asyncio.to_thread(grpc.channel_ready_future(self.channel).result, 5)


@pytest.fixture
async def fleet(adapter, new_witness, no_stray_logs):
    fleet = Fleet(adapter)
    yield fleet
    await ask(fleet.channel.close)
    await eventually(lambda: not fleet.still_open())


async def test_no_write_goes_to_a_dead_replica_even_from_a_cold_start(fleet, witness, dead_address):
    fleet.fixed([dead_address, witness.address, f"127.0.0.1:{free_port()}"])
    assert await asyncio.gather(*(fleet.call("Write") for _ in range(30))) == ["OK"] * 30
    assert witness.count == 30
    assert not [thread for thread in threading.enumerate() if "poll_connectivity" in thread.name]


async def test_a_first_write_finds_the_live_replica_whenever_the_first_answer_arrives(
    fleet, witness, dead_address
):
    for lines in range(25):
        resolver = HeldResolver([dead_address, witness.address])
        fleet.intercept(fleet.open, replicas=resolver)
        with resolver.answering_after(lines, fleet.channel._pool):
            call = fleet.stub.Write(Note())  # on this thread, which is the one that is watched
            if fleet.api is grpc.aio:
                await call
        await ask(fleet.channel.close)
    assert witness.count == 25


async def test_a_virtual_clock_does_not_skip_the_wait_for_a_connection(fleet, new_witness):
    fleet.fixed([new_witness().address, new_witness().address], Policy(timeout=2))
    with hedgerow.testing.virtual_clock() as clock:
        assert await fleet.call("Write") == "OK"
    assert clock.waits == []


async def test_with_every_replica_dead_a_call_fails_fast_with_grpcios_error(fleet, dead_address):
    fleet.fixed([dead_address, f"127.0.0.1:{free_port()}"])
    assert await asyncio.wait_for(fleet.call("Write"), 5) == "UNAVAILABLE"


@pytest.mark.parametrize("breaker", [None, Breaker()], ids=["no breaker", "breaker"])
async def test_two_replicas_restart_in_turn_and_the_proto_declares_nothing(fleet, new_witness, breaker):
    servers, answers = [new_witness(port=free_port()) for _ in range(2)], []
    fleet.fixed([server.address for server in servers], Policy(breaker=breaker))

    async def write(count):
        for _ in range(count):
            answers.append(await fleet.call("Write"))

    await write(40)
    for position, server in enumerate(servers):
        # One call races the stop. A stopping server cancels what arrives before its GOAWAY has gone out,
        # whatever the client, and a stalled one would do so to any number.
        await asyncio.gather(write(1), asyncio.to_thread(lambda s=server: s._server.stop(5).wait()))
        await write(89)
        servers[position] = restarted = new_witness(port=server.port)
        async with asyncio.timeout(10):
            while not restarted.count:
                await write(1)
                await asyncio.sleep(0.01)
        await write(90)
    assert len(answers) >= 400 and len(answers) - answers.count("OK") <= 2


async def test_a_patient_write_rides_out_a_restart_and_runs_once(fleet, new_witness):
    port = free_port()
    fleet.fixed([f"127.0.0.1:{port}"], Policy(timeout=10, retry=Retry(attempts=None)))
    writes = asyncio.gather(*(fleet.call("Write") for _ in range(4)))
    await asyncio.sleep(0.15)
    restarted = new_witness(port=port)
    assert (await writes, restarted.count) == (["OK"] * 4, 4)


async def test_closing_ends_a_call_that_waits_for_a_ready_channel(fleet, dead_address):
    fleet.fixed([dead_address], Policy(timeout=20, retry=Retry(attempts=None)))
    call = getattr(fleet.stub.Write, "future", fleet.stub.Write)(Note())
    await asyncio.sleep(0.05)
    await ask(fleet.channel.close)
    assert await asyncio.wait_for(ask(call.code), 5) is grpc.StatusCode.CANCELLED


async def test_a_breaker_probes_as_soon_as_its_channel_is_ready(fleet, new_witness):
    port = free_port()
    fleet.fixed([f"127.0.0.1:{port}"], Policy(breaker=Breaker(consecutive=1, cooldown=600)))
    assert [await fleet.call("Write") for _ in range(3)] == ["UNAVAILABLE"] * 3
    new_witness(port=port)
    async with asyncio.timeout(5):
        while await fleet.call("Write") != "OK":
            await asyncio.sleep(0.02)


async def test_replicas_change_under_load_with_no_failed_call_or_leaked_channel(fleet, new_witness):
    servers, answers, changing = [new_witness() for _ in range(4)], [], True
    fleet.changing([servers[0].address], Policy(retry=None))

    async def load(method):
        while changing:
            answers.append(await fleet.call(method))

    async def change():
        nonlocal changing
        try:
            for chosen in ([0, 1], [1, 2], [3], [0, 2], [1]):
                fleet.addresses, seen = [servers[n].address for n in chosen], servers[chosen[-1]].count
                await eventually(lambda: servers[chosen[-1]].count > seen + 3)  # noqa: B023
        finally:
            changing = False

    await asyncio.gather(change(), load("Read"), load("Read"), load("Write"))
    assert set(answers) == {"OK"} and sum(server.count for server in servers) == len(answers)
    await eventually(lambda: fleet.still_open() == 1)
    assert len(fleet.opened) == 7


@pytest.mark.parametrize("ending", ["read", "cancelled", "closed"])
async def test_a_removed_channel_is_closed_once_its_stream_has_ended(fleet, new_witness, ending):
    old, new, gate = new_witness(), new_witness(), threading.Event()
    old.script(DOWN, DOWN, Step(), DOWN)
    fleet.changing([old.address])
    assert await upload(fleet.stub.Upload, notes(2)) == "0+1"

    def blocking():
        yield Note(text="0")
        gate.wait(10)
        yield Note(text="1")

    async def awaiting():
        yield Note(text="0")
        await eventually(gate.is_set, 10)
        yield Note(text="1")

    old.script(Step("unavailable", reads=0))
    stream = fleet.stub.Chat(awaiting() if fleet.api is grpc.aio else blocking())
    assert await take(stream) == "0"
    fleet.addresses = [new.address]
    async with asyncio.timeout(5):
        while not new.count:
            await fleet.call()
    assert fleet.still_open() == 2
    if ending == "read":
        gate.set()
        assert await drain(stream) == ["1"]
    else:
        await ask(stream.cancel if ending == "cancelled" else fleet.channel.close)
        gate.set()
    await eventually(lambda: is_closed(fleet.opened[0]))


async def test_connectivity_follows_the_replicas(fleet, witness, dead_address):
    fleet.changing([dead_address])
    ready = asyncio.create_task(fleet.ready())
    await eventually(lambda: fleet.opened)
    await asyncio.sleep(0.05)
    assert not ready.done()
    fleet.addresses = [witness.address]
    await ready
    if fleet.api is grpc.aio:
        assert fleet.channel.get_state() is State.READY


async def test_a_channel_that_cannot_be_opened_leaves_the_last_good_ones(fleet, new_witness, caplog):
    old, new, broken = new_witness(), new_witness(), True

    def open_channel(address):
        if broken and address == new.address:
            raise OSError("token=secret")
        return fleet.open(address)

    fleet.addresses = [old.address]
    fleet.intercept(open_channel, replicas=lambda: fleet.addresses)
    assert await fleet.call("Write") == "OK"
    fleet.addresses = [new.address]
    await eventually(lambda: "it raised OSError" in caplog.text)
    assert (await fleet.call("Write"), old.count) == ("OK", 2)
    broken = False
    await eventually(lambda: is_closed(fleet.opened[0]))
    assert (await fleet.call("Write"), new.count) == ("OK", 1)
    assert "secret" not in caplog.text and len(caplog.records) == 1
    caplog.clear()


async def test_until_a_channel_can_be_opened_calls_are_unavailable(fleet, witness, caplog):
    broken = True
    fleet.intercept(
        lambda address: 1 / 0 if broken else fleet.open(address), replicas=lambda: [witness.address]
    )
    assert await fleet.call("Write") == "UNAVAILABLE" and "ZeroDivisionError" in caplog.text
    broken = False
    await eventually(lambda: fleet.opened)
    await fleet.ready()
    assert (await fleet.call("Write"), witness.count) == ("OK", 1)
    caplog.clear()


@pytest.mark.parametrize(("certified", "answer"), [("localhost", "OK"), ("other.test", "UNAVAILABLE")])
async def test_tls_is_verified_against_the_services_name(fleet, new_witness, spans, certified, answer):
    authority = trustme.CA()
    certificate = authority.issue_cert(certified)
    pair = (certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes())
    secure = new_witness(grpc.ssl_server_credentials([pair]))
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    fleet.intercept(
        lambda address: fleet.api.secure_channel(
            address, credentials, [("grpc.default_authority", "localhost")]
        ),
        replicas=hedgerow.dns("localhost", secure.port),
        tracer_provider=spans.provider,
    )
    assert (await fleet.call("Write"), secure.count) == (answer, answer == "OK")
    assert spans.attempts[0].attributes["server.address"] in ("127.0.0.1", "::1")


async def test_misuse_is_a_config_error(fleet, witness):
    fleet.intercept(fleet.open, replicas=[witness.address])
    assert await fleet.call() == "OK"
    closed = fleet.open(witness.address)
    await ask(closed.close)
    for channel, replicas, message in [
        (fleet.open, None, "give replicas="),
        (closed, [witness.address], "function from an address"),
        (str, [witness.address], "must be a grpc"),
        (fleet.open, witness.address, "list of addresses"),
        (closed, None, "channel is closed"),
    ]:
        with pytest.raises(hedgerow.ConfigError, match=message):
            fleet.package.intercept_channel(channel, replicas=replicas)
