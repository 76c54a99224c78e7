"""Each delivery of a job sends the same idempotency keys, and no two requests share one."""

import io

import pytest

import hedgerow
from hedgerow import Policy, job, testing
from hedgerow._runtime import keys as derived
from protos.witness_pb2 import Note
from tests.serving.idempotency import servers
from tests.support.adapters import HTTP, pattern
from tests.support.witness import DOWN, Step

REPLAY = (("idempotent-replayed", "true"),)
each_protocol = pytest.mark.parametrize("adapter", ["httpx", "grpc-aio"])


@pytest.fixture
def keyed(connect, adapter):
    return lambda **settings: connect({pattern(adapter, "write"): Policy(safety="keyed", **settings)})


def keys(witness):
    """Each key that arrived, as the number of the first arrival that had it."""
    sent = [arrival.headers["idempotency-key"] for arrival in witness.arrivals]
    return list(map(sent.index, sent))


async def test_each_delivery_sends_the_same_keys_in_any_order(keyed, witness):
    for texts in (["tea", "tea", "jam"], ["jam", "tea", "tea"]):
        with job("order", id="7"):
            for text in texts:
                assert (await keyed().write(text)).text == text
    assert keys(witness) == [0, 1, 2, 2, 0, 1]


@each_protocol
async def test_other_jobs_get_other_keys_and_your_own_key_stays(keyed, witness):
    client = keyed()
    for name, id in [("order", 7), ("order", 8), ("refund", 7), ("order", None), ("order", None)]:
        with job(name, id=id):
            await client.write("tea")
    with job("order", id=7):
        await client.write("tea", headers={"idempotency-key": "mine"})
    assert keys(witness) == list(range(6)) and witness.arrivals[-1].headers["idempotency-key"] == "mine"


@each_protocol
async def test_a_job_inside_another_derives_its_keys_from_both(keyed, witness):
    for day, account in [("mon", 1), ("tue", 1), ("mon", 2), ("mon", 1)]:
        with job("nightly", id=day), job("account", id=account):
            await keyed().write("fee")
    for day in ("mon", "tue"):
        with job("nightly", id=day), hedgerow.detached(), job("account", id=1):
            await keyed().write("fee")
    assert keys(witness) == [0, 1, 2, 0, 4, 4]


@each_protocol
async def test_keys_reach_into_protect_and_into_a_job_with_no_id(keyed, witness):
    write = keyed().write
    for each in (write, hedgerow.protect(on=OSError, safety="write")(write), job("step")(write)):
        with job("order", id=7):
            await each("tea")
    assert keys(witness) == [0, 0, 0]


@pytest.mark.parametrize("adapter", HTTP)
async def test_the_query_and_files_count_and_files_are_sent_whole(keyed, witness, adapter, tmp_path):
    client = keyed()
    for text in ("tea", "jam", "tea"):
        with job("order", id=7):
            await client.write("same", path=f"/write?of={text}")
            witness.script(Step(messages=1))  # and not an echo, which is no text
            form = await client.write(files={"file": io.BytesIO(b"\xff" + text.encode())}, path="/write")
            assert form.answer == "ok" and f"\xff{text}" in witness.arrivals[-1].body[0]
            if "async" not in adapter:  # which takes no plain file
                (tmp_path / "file").write_text(text)
                with (tmp_path / "file").open("rb") as file:
                    assert (await client.write(body=file)).text == text
    each = witness.count // 3
    assert keys(witness) == [*range(2 * each), *range(each)]


@pytest.mark.parametrize("adapter", [*HTTP, "grpc-aio"])
async def test_a_body_that_cannot_be_read_twice_gets_a_random_key(connect, witness, adapter, caplog):
    async def chunks():
        yield Note(text="tea") if "grpc" in adapter else b"tea"

    name = "witness.Witness/Append" if "grpc" in adapter else "POST /write"
    client = connect({name: Policy(safety="keyed")})
    for _ in range(2):
        with job("order", id=7):
            if "grpc" in adapter:
                reply = await client.stub.Append(chunks())
            else:
                reply = await client.write(
                    body=chunks() if "async" in adapter or "aio" in adapter else iter([b"tea"])
                )
        assert reply.text == "tea"
    assert keys(witness) == [0, 1] and caplog.text.count("gets a random idempotency key") == 1


@each_protocol
async def test_requests_beyond_the_limit_get_random_keys(keyed, witness, monkeypatch, caplog):
    monkeypatch.setattr(derived, "MOST_REQUESTS", 1)
    for _ in range(2):
        with job("order", id=7):
            for text in ("tea", "jam", "tea"):
                await keyed().write(text)
    assert keys(witness) == [0, 1, 2, 0, 4, 2] and "too many different requests" in caplog.text


@pytest.mark.parametrize("refusal", ["unavailable", "rate_limited"])
async def test_a_replayed_refusal_moves_the_call_to_the_next_key_for_free(keyed, witness, refusal):
    replay = Step(refusal, headers=REPLAY, stop=True)
    client = keyed(retry=None)
    with job("order", id=7):
        for _ in range(3):
            await client.write("tea")
    witness.script(replay, replay)
    with job("order", id=7, attempt=1):
        assert (await client.write("tea")).text == "tea"
        await client.write("tea")
    assert keys(witness) == [0, 1, 2, 0, 1, 2, 6]


@each_protocol
@pytest.mark.parametrize(
    "steps",
    [
        [Step("internal", headers=REPLAY)],
        [Step("deadline", headers=REPLAY, stop=True)],
        [DOWN, Step("unavailable", headers=REPLAY), Step("unavailable", headers=REPLAY)],
    ],
    ids=["a failure", "a timeout", "of its own attempt"],
)
async def test_no_other_replay_moves_it(keyed, witness, steps):
    witness.script(*steps)
    with job("order", id=7), testing.virtual_clock():
        assert (await keyed().write("tea")).answer == steps[-1].answer
    assert keys(witness) == [0] * len(steps)


@each_protocol
async def test_a_server_that_calls_everything_a_replay_is_not_asked_for_ever(keyed, witness, monkeypatch):
    monkeypatch.setattr(derived, "_MOST_MOVES", 3)
    witness.script(then=Step("unavailable", headers=REPLAY, stop=True))
    with job("order", id=7):
        assert (await keyed().write("tea")).answer == "unavailable"
    assert keys(witness) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["asgi", "grpc-aio"])
@pytest.mark.parametrize("first", ["unavailable", "crash"])
async def test_against_our_own_server(kind, first, tmp_path):
    runs = []

    def work(text):
        runs.append(text)
        if len(runs) == 1 and first == "crash":
            raise RuntimeError("after the write")
        return servers.Failing(first) if len(runs) == 1 else text

    async with servers.serving(kind, work, store=f"sqlite:///{tmp_path}/keys.db") as server:
        client, answers = servers.hedgerow_client(kind, [server.address], Policy(safety="keyed")), []
        for attempt in range(3):
            with job("order", id=7, attempt=attempt):
                answers.append((await client.write("tea", headers={"user": "ann"})).answer)
        await client.close()
    if first == "crash":  # its outcome is unknown, so it must not run again
        assert "ok" not in answers and len(runs) == 1
    else:
        assert answers == ["unavailable", "ok", "ok"] and len(runs) == 2


@pytest.mark.parametrize("adapter", ["requests", "grpc-aio"])
async def test_the_derivation_never_changes(connect, witness, adapter):
    """Servers hold the keys of jobs that began under an earlier release."""
    client = connect({pattern(adapter, "write"): Policy(safety="keyed")}, target="ledger")
    with job("order", id=7):
        await client.write("tea")
    expected = {
        "requests": '"d79dedaa-47ef-4f89-a617-5aaf25288bab"',
        "grpc-aio": "cca19649-2c56-4e35-b667-c82e46689e45",
    }
    assert witness.arrivals[0].headers["idempotency-key"] == expected[adapter]
