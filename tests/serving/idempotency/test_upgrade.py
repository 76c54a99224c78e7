"""Stores that commit 9aec81e wrote, and workers that still run it. `released/record.py` made the fixtures."""

import contextlib
import json
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hedgerow._serving.idempotency.service import open_store
from hedgerow._serving.idempotency.store import Hold, Release
from tests.serving.idempotency.released.record import FOLDER, ask_all
from tests.serving.idempotency.stores import Sqlite

RECORDED = json.loads((FOLDER / "recorded.json").read_text())
OLD, NEW, OTHER = (letter * 16 for letter in (b"o", b"n", b"x"))


@pytest.mark.parametrize(
    ("store", "service"), [("sqlite", None), ("sqlite", "shop"), ("redis", "shop")], indirect=["store"]
)
def test_released_records_are_replayed_whole(store, service):
    if isinstance(store, Sqlite):
        shutil.copy(FOLDER / "keys.db", store.path)
        store.execute(f"UPDATE hedgerow_keys SET expires = {time.time() + 3600}")  # they were kept for a day
    else:
        for name, fields in RECORDED["redis"].items():
            store.client.hset(name, mapping={key: value.encode("latin-1") for key, value in fields.items()})
    runs = []
    assert ask_all(runs, store=store.url, service=service) == RECORDED["replays"]
    assert runs == [] and store.count() == 10


def old_worker_claims(store, name):
    """None if it would run the handler. Else the format that it found, and the answer."""
    statements = RECORDED["statements"]
    if not isinstance(store, Sqlite):
        keys = (f"hedgerow:idempotency:{name.hex()}", f"hedgerow:idempotency:released:{OLD.hex()}")
        reply = store.client.eval(statements["script"], 2, *keys, 1, OLD, b"print", 10_000, 100_000)
        return (reply[0], *reply[4:]) if reply else None
    now = time.time()
    values = {"name": name, "format": 1, "owner": OLD, "fingerprint": b"print", "answer": None, "now": now}
    with contextlib.closing(sqlite3.connect(store.path, timeout=30)) as database, database:
        database.execute("BEGIN IMMEDIATE")
        if row := database.execute(statements["find"], values).fetchone():
            return (row[0], *filter(None, row[4:]))
        database.execute(statements["hold"], values | {"lease_ends": now + 10, "expires": now + 100})
    return None


def hold(name, owner=NEW, answer=None):
    return Hold(name, owner, b"print", 10, 100, answer)


def test_an_old_worker_finds_a_new_workers_claim_and_its_answer(store):
    new = open_store(store.url, "shop")
    assert new.apply([hold(b"k")]) == [None] and old_worker_claims(store, b"k") == (1,)
    assert new.apply([hold(b"k", answer=b"placed")]) == [None]
    assert old_worker_claims(store, b"k") == (1, b"placed")


def test_a_new_worker_finds_an_old_workers_claim(store):
    new = open_store(store.url, "shop")
    assert old_worker_claims(store, b"k") is None and new.apply([hold(b"k")])[0].lease_left > 0


def test_an_old_worker_does_not_run_a_key_that_another_service_used_first_and_gave_back(store):
    new, other = open_store(store.url, "shop"), open_store(store.url, "billing")
    assert other.apply([hold(b"k", OTHER)]) == new.apply([hold(b"k")]) == [None]
    assert other.apply([Release(b"k", OTHER)]) == [None]
    assert old_worker_claims(store, b"k")[0] != 1


def test_an_old_and_a_new_worker_that_race_never_both_win(store, monkeypatch):
    monkeypatch.setattr("hedgerow._serving.idempotency.sqlite._BUSY_SECONDS", 30)
    new = open_store(store.url, "shop")
    with ThreadPoolExecutor(1) as pool:
        for name in (b"%d" % number for number in range(50)):
            old = pool.submit(old_worker_claims, store, name)
            assert [new.apply([hold(name)])[0], old.result()].count(None) == 1
