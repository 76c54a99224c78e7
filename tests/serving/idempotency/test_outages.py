"""Stores that are down, slow or full."""

import asyncio
import time

import pytest

from hedgerow._serving.idempotency import gate, keeper, sqlite
from tests.serving.idempotency import servers
from tests.serving.idempotency.proxies import tcp_proxy
from tests.serving.idempotency.test_protocol import settled
from tests.support import Stopwatch, eventually

pytestmark = pytest.mark.parametrize("kind", ["asgi", "grpc"])
redis_only = pytest.mark.parametrize("store", ["redis"], indirect=True)
sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)


def refused(got):
    return got.means("unavailable") and got.unprocessed and got.wait > 0 and not got.stop


async def test_with_no_store_the_handler_does_not_run(start, store, work):
    server = await start()
    await server.ask("warm")
    with store.stalled():
        watch, request = Stopwatch(), asyncio.create_task(server.ask())
        await asyncio.sleep(0.2)
        assert (await server.ask(None, "jam")).means("ok") and not request.done()
        assert refused(await request) and 4 < watch.seconds < 10
    assert work.runs == ["tea", "jam"]
    # The claim that was given up lands now, and must not keep the key.
    assert (await settled(await start())).text == "tea #3"


async def test_a_short_outage_is_waited_out(start, store):
    server = await start()
    await server.ask("warm")
    with store.down():
        request = asyncio.create_task(server.ask())
        await asyncio.sleep(0.3)
    assert (await request).text == "tea #2"
    assert (await server.ask("warm")).text == "tea #1"


@redis_only
async def test_the_store_is_not_tried_past_the_callers_deadline(start, store):
    server = await start()
    with store.down():
        watch = Stopwatch()
        assert refused(await server.ask(headers=[("x-request-timeout-ms", "500")])) and watch.seconds < 4


async def test_a_handler_does_not_start_after_its_callers_deadline(start, store, work):
    server = await start()
    await server.ask("warm")
    with store.stalled():
        request = asyncio.create_task(server.ask(headers=[("x-request-timeout-ms", "300")]))
        await asyncio.wait([request], timeout=3)
    assert refused(await request) and len(work.runs) == 1
    assert (await settled(server)).text == "tea #2"


@sqlite_only
async def test_a_caller_with_under_a_second_learns_of_a_dead_worker(start, store, work):
    hurried = [("x-request-timeout-ms", "800")]
    await (await start()).ask()
    store.execute("UPDATE hedgerow_keys SET answer = NULL, lease_ends = lease_ends - 60")
    server = await start()
    # This worker cannot know that the store was not down until a moment ago.
    first = await server.ask(headers=hurried)
    assert first.means("conflict") and not first.stop
    await asyncio.sleep(first.wait + 0.01)
    assert (await server.ask(headers=hurried)).outcome_unknown and len(work.runs) == 1


async def test_an_answer_waits_for_the_store_and_outlasts_its_lease(start, store, work):
    one, other = await start(lease=0.3), await start(lease=0.3)
    await other.ask("warm")
    request = await work.hold(one.ask())
    with store.down():
        work.proceed.set()
        assert (await request).text == "tea #2"
        assert (await one.ask()).text == "tea #2"
        await asyncio.sleep(0.4)
    assert (await settled(other)).text == "tea #2"


@pytest.mark.parametrize(("outage", "time_left"), [(0.8, "30000"), (2, "1000")])
async def test_a_living_handler_is_not_taken_for_dead_after_an_outage(start, store, work, outage, time_left):
    one, other = await start(lease=0.6), await start(lease=0.6)
    await other.ask("warm")
    request = await work.hold(one.ask())
    with store.down():
        await asyncio.sleep(outage)
    assert (await other.ask(headers=[("x-request-timeout-ms", time_left)])).means("conflict")
    work.proceed.set()
    assert (await request).text == (await other.ask()).text == "tea #2"


async def test_a_blocked_event_loop_costs_no_lease(start, work):
    one, other = await start(lease=0.6), await start(lease=0.6)
    request = await work.hold(one.ask())
    time.sleep(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hedgerow._serving.idempotency.claim._SECOND_LOOK", 0)  # a lapse would be final
        got = await other.ask()
    assert got.means("conflict") and got.wait >= 2
    work.proceed.set()
    await request


@redis_only
@pytest.mark.parametrize("lost", [1, 2], ids=["claim", "answer"])
async def test_a_lost_reply_from_redis_changes_nothing(stack, kind, store, work, lost):
    scripts = []

    def drops(request):
        scripts.extend([request] * (b"EVAL" in request))
        return b"EVAL" in request and len(scripts) == lost

    port = await stack.enter_async_context(tcp_proxy([store.port], drops))
    server = await stack.enter_async_context(servers.serving(kind, work, store=f"redis://127.0.0.1:{port}"))
    assert (await server.ask()).text == "tea #1"
    await eventually(lambda: len(scripts) == 3)
    assert (await server.ask()).replayed and len(work.runs) == 1


@redis_only
async def test_a_full_redis_refuses_new_keys_and_replays_old_ones(start, store, work, caplog):
    server = await start()
    await server.ask("old")
    store.client.config_set("maxmemory", 1)
    assert refused(await server.ask(headers=[("x-request-timeout-ms", "300")]))
    assert (await server.ask("old")).replayed and len(work.runs) == 1
    assert "OutOfMemory" in caplog.text


@sqlite_only
async def test_a_full_disk_causes_no_second_run(start, work, monkeypatch, caplog):
    def connected(self, connect=sqlite.SqliteStore._connected):
        # SQLite's own limit fails a write just as a full disk does.
        (database := connect(self)).execute(f"PRAGMA max_page_count = {pages}")
        return database

    pages = 10
    monkeypatch.setattr(sqlite.SqliteStore, "_connected", connected)
    one, other = await start(lease=0.2), await start(lease=0.2)
    work.then = lambda text: "x" * 100_000
    assert (await one.ask()).means("ok")
    assert (await settled(other)).outcome_unknown
    assert (await one.ask()).replayed and "SQLITE_FULL" in caplog.text
    pages = 1000
    await asyncio.sleep(0.3)
    assert (await other.ask()).text == "x" * 100_000
    assert len(work.runs) == 1


@sqlite_only
async def test_a_file_that_vanishes_is_not_made_afresh(start, store, work, monkeypatch):
    monkeypatch.setattr(keeper, "_IDLE_SECONDS", 0.05)
    server = await start()
    await server.ask()
    await eventually(lambda: list(store.path.parent.iterdir()) == [store.path])
    store.path.unlink()
    assert refused(await server.ask(headers=[("x-request-timeout-ms", "300")]))
    assert len(work.runs) == 1


@pytest.mark.parametrize("limit", ["MOST_CLAIMS", "MOST_UNSTORED_BYTES"])
async def test_the_backlog_has_a_limit(start, store, work, monkeypatch, limit):
    monkeypatch.setattr(keeper, limit, 1)
    monkeypatch.setattr(gate, "_WRITE_PATIENCE", 0.05)
    server = await start()
    request = await work.hold(server.ask())
    with store.stalled():
        work.proceed.set()
        await request
        watch = Stopwatch()
        assert refused(await server.ask("new")) and watch.seconds < 4
    while refused(got := await server.ask("new")) and watch.seconds < 10:
        await asyncio.sleep(0.02)
    assert got.text == "tea #2"
