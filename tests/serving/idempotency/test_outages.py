"""Stores that are down, slow or full."""

import asyncio
import contextlib
import time

import pytest

from hedgerow._base import wire
from hedgerow._serving.idempotency import claim, sqlite, worker
from tests.serving.idempotency import servers
from tests.serving.idempotency.proxies import in_a_thread, tcp_proxy
from tests.serving.idempotency.stores import UNSYNCED, Redis
from tests.serving.idempotency.test_protocol import settled
from tests.support import Stopwatch, eventually

pytestmark = pytest.mark.parametrize("kind", ["asgi", "grpc"])
redis_only = pytest.mark.parametrize("store", ["redis"], indirect=True)
sqlite_only = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

HURRIED = [("x-request-timeout-ms", "300")]


def refused(got):
    return got.means("unavailable") and got.unprocessed and got.wait > 0 and not got.stop


async def test_with_no_store_the_handler_does_not_run(start, store, work):
    server = await start()
    await server.ask("warm")
    with store.stalled(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(claim, "_STORE_TIMEOUT", 0.8)
        watch, request = Stopwatch(), asyncio.create_task(server.ask())
        await asyncio.sleep(0.05)
        assert (await server.ask(None, "jam")).means("ok") and not request.done()
        assert refused(await request) and 0.7 < watch.seconds < 4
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
        request = asyncio.create_task(server.ask(headers=HURRIED))
        await asyncio.wait([request], timeout=3)
    assert refused(await request) and len(work.runs) == 1
    assert (await settled(server)).text == "tea #2"


@sqlite_only
async def test_a_caller_with_no_time_for_a_recheck_learns_of_a_dead_worker(start, store, work, monkeypatch):
    monkeypatch.setattr(claim, "_RECHECK_AFTER", 0.5)
    hurried = [("x-request-timeout-ms", "500")]
    await (await start()).ask()
    store.execute("UPDATE hedgerow_keys SET answer = NULL, lease_ends = lease_ends - 60")
    server = await start()
    # This worker cannot know that the store was not down until a moment ago.
    first = await server.ask(headers=hurried)
    assert first.means("conflict") and not first.stop
    await asyncio.sleep(first.wait + 0.01)
    assert (await server.ask(headers=hurried)).outcome_unknown and len(work.runs) == 1


async def test_an_answer_waits_for_the_store_and_outlasts_its_lease(start, store, work, short_write_timeout):
    one, other = await start(lease=0.3), await start(lease=0.3)
    await other.ask("warm")
    request = await work.hold(one.ask())
    with store.down():
        work.proceed.set()
        assert (await request).text == "tea #2"
        assert (await one.ask()).text == "tea #2"
        await asyncio.sleep(0.4)
    assert (await settled(other)).text == "tea #2"


@pytest.mark.parametrize(("outage", "time_left"), [(0.7, "30000"), (1.4, "600")])
async def test_a_living_handler_is_not_taken_for_dead_after_an_outage(
    start, store, work, monkeypatch, outage, time_left
):
    monkeypatch.setattr(claim, "_RECHECK_AFTER", 0.6)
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
    time.sleep(0.7)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(claim, "_RECHECK_AFTER", 0)  # a lapse would be final
        got = await other.ask()
    assert got.means("conflict") and got.wait >= 1.4
    work.proceed.set()
    await request


@redis_only
@pytest.mark.parametrize("lost", [1, 2], ids=["claim", "answer"])
async def test_a_lost_reply_from_redis_changes_nothing(stack, kind, store, work, lost):
    scripts = []

    def drops(request):
        scripts.extend([request] * (b"EVAL" in request))
        return b"EVAL" in request and len(scripts) == lost

    port = stack.enter_context(in_a_thread(tcp_proxy([store.port], drops)))
    url = store.url.replace(f":{store.port}", f":{port}")
    server = await stack.enter_async_context(servers.serving(kind, work, store=url))
    assert (await server.ask()).text == "tea #1"
    await eventually(lambda: len(scripts) == 3)
    assert (await server.ask()).replayed and len(work.runs) == 1


@redis_only
async def test_a_full_redis_refuses_new_keys_and_replays_old_ones(start, store, work, caplog):
    server = await start()
    await server.ask("old")
    with store.configured("maxmemory", 1):
        assert refused(await server.ask(headers=HURRIED))
        assert (await server.ask("old")).replayed and len(work.runs) == 1
    assert "out of memory" in caplog.text


@redis_only
async def test_a_demoted_primary_is_left_for_the_new_one(stack, kind, store, work, tmp_path, caplog):
    """The proxy is the name that leads to the primary: open connections stay with the old one."""
    demoted = stack.enter_context(contextlib.closing(Redis(tmp_path, UNSYNCED)))
    ports = [demoted.port]
    port = stack.enter_context(in_a_thread(tcp_proxy(ports, lambda request: False)))
    url = store.url.replace(f":{store.port}", f":{port}")
    server = await stack.enter_async_context(servers.serving(kind, work, store=url))
    running = await work.hold(server.ask("keeps the connection open"))
    demoted.client.replicaof("127.0.0.1", store.port)
    ports[0] = store.port
    work.proceed.set()
    assert (await running).means("ok") and (await server.ask()).means("ok") and len(work.runs) == 2
    assert "READONLY" in caplog.text
    await eventually(lambda: store.dump().count("answered") == 2)


@redis_only
@pytest.mark.parametrize("command", ["TIME", "HSET", "PEXPIRE", "EVAL"])
async def test_a_command_that_an_acl_denies_is_named(stack, kind, store, work, caplog, command):
    user = ("ACL", "SETUSER", "SECRET-user")
    store.client.execute_command(*user, "on", ">SECRET", "~*", "+@all", f"-{command}")
    url = store.url.replace("//", "//SECRET-user:SECRET@")
    server = await stack.enter_async_context(servers.serving(kind, work, store=url))
    assert refused(await server.ask(headers=HURRIED)) and work.runs == []
    assert f"Redis refused {command}: the user's ACL denies it" in caplog.text and "SECRET" not in caplog.text
    store.client.execute_command(*user, "+@all")
    assert (await settled(server)).text == "tea #1"


@redis_only
async def test_a_redis_that_turns_out_to_forget_is_refused_until_it_is_put_right(start, store, work, caplog):
    with store.down():
        server = await start()
    with store.configured("maxmemory", "1gb"), store.configured("maxmemory-policy", "allkeys-lru"):
        assert refused(await server.ask(headers=HURRIED)) and work.runs == []
    assert "maxmemory-policy noeviction" in caplog.text
    assert (await server.ask()).text == "tea #1"


@sqlite_only
@pytest.mark.parametrize("outer", [(), None], ids=["behind-hedgerow", "alone"])
async def test_a_refusal_names_the_request_that_it_refuses(start, kind, store, monkeypatch, outer):
    monkeypatch.setattr(claim, "_STORE_TIMEOUT", 0.05)
    server = await start(outer=outer)
    with store.down():
        got = await server.ask()
    path = "/witness.Witness/Write" if kind == "grpc" else "/write"
    assert refused(got) and got.headers["x-request-refused"] == wire.request_digest("POST", path)


@sqlite_only
async def test_a_full_disk_causes_no_second_run(start, store, work, monkeypatch, caplog):
    monkeypatch.setattr(claim, "_RECHECK_AFTER", 0.1)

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
    await eventually(lambda: store.execute("SELECT 1 FROM hedgerow_keys WHERE answer NOT NULL"))
    assert (await other.ask()).text == "x" * 100_000
    assert len(work.runs) == 1


@sqlite_only
async def test_a_file_that_vanishes_is_not_made_afresh(start, store, work, monkeypatch):
    monkeypatch.setattr(worker, "_IDLE_SECONDS", 0.05)
    server = await start()
    await server.ask()
    await eventually(lambda: list(store.path.parent.iterdir()) == [store.path])
    store.path.unlink()
    assert refused(await server.ask(headers=HURRIED))
    assert len(work.runs) == 1


@pytest.mark.parametrize("limit", ["MOST_CLAIMS", "MOST_UNSTORED_BYTES"])
async def test_the_backlog_has_a_limit(start, store, work, monkeypatch, short_write_timeout, limit):
    monkeypatch.setattr(worker, limit, 1)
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
