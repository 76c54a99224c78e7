"""The stores themselves, and their settings."""

import contextlib
import stat
import subprocess
import sys
import threading
import time
import traceback

import pytest

import hedgerow
from hedgerow._serving.idempotency import keeper
from hedgerow._serving.idempotency.gate import Gate, open_store
from hedgerow._serving.idempotency.identity import parse_key
from hedgerow._serving.idempotency.store import Failure, Hold, Release
from hedgerow_http import IdempotencyMiddleware
from tests.serving.idempotency.stores import Redis
from tests.support import eventually


def hold(name=b"n", owner=b"me", lease=10, ttl=100, answer=None):
    return Hold(name, owner, b"print", lease, ttl, answer)


@pytest.fixture
def opened(store):
    yield (made := open_store(store.url))
    made.disconnect()


def test_only_the_owner_changes_a_record(opened):
    mine, again, theirs = opened.apply([hold(), hold(), hold(owner=b"you", answer=b"theirs")])
    assert (mine, again, theirs.answer, theirs.fingerprint) == (None, None, None, b"print")
    assert 0 <= theirs.age < 5 < theirs.lease_left <= 10
    assert opened.apply([Release(b"n", b"you"), hold(answer=b"\x00mine")]) == [None, None]
    assert opened.apply([hold(owner=b"third")])[0].answer == b"\x00mine"


def test_a_lapsed_lease_is_never_taken_over(opened):
    opened.apply([hold(lease=0.01)])
    time.sleep(0.03)
    assert opened.apply([hold(owner=b"you")])[0].lease_left < 0
    assert opened.apply([hold(answer=b"late")]) == [None]
    assert opened.apply([hold(owner=b"you")])[0].answer == b"late"


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_commands_that_arrive_out_of_order_do_no_harm(opened):
    assert isinstance(opened.apply([Release(b"n", b"gone"), hold(owner=b"gone")])[1], Failure)
    assert opened.apply([hold(answer=b"mine"), hold()]) == [None, None]
    assert opened.apply([hold(owner=b"you")])[0].answer == b"mine"


def test_records_expire_and_are_cleaned_up(store, opened):
    opened.apply([hold(b"%d" % number, ttl=0.05, answer=b"old") for number in range(100)] + [hold(b"kept")])
    time.sleep(0.1)
    for name in (b"99", b"a", b"b", b"c"):
        assert opened.apply([hold(name, b"you")]) == [None]
    assert opened.apply([hold(b"99", b"third")])[0].answer is None
    assert store.count() == 5


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.parametrize("existed", [False, True])
def test_the_files_are_private(store, existed):
    if existed:
        store.path.touch(0o666)
    opened = open_store(store.url)
    opened.apply([hold()])
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in store.path.parent.iterdir()}
    opened.disconnect()
    assert modes == dict.fromkeys(("keys.db", "keys.db-wal", "keys.db-shm"), 0o600)


FORKING = """
import os, sys
from hedgerow._serving.idempotency.gate import Gate

gate = Gate(sys.argv[1], str)

def won(key):
    visit = gate.visit([key], "ann")
    if (verdict := visit.admit(["POST"], [b""])) is None:
        visit.settle()
        os.write(1, f"{key} ".encode())
    assert verdict is None or verdict.http_status in (409, 500), verdict

won("parent")
children = []
for _ in range(4):
    if (child := os.fork()) == 0:
        for key in ["parent", *map(str, range(50))]:
            won(key)
        os._exit(0)
    children.append(child)
won("later")
assert all(os.waitpid(child, 0)[1] == 0 for child in children)
"""


def test_workers_forked_from_a_busy_parent_each_claim_for_themselves(store):
    won = subprocess.check_output([sys.executable, "-c", FORKING, store.url], text=True, timeout=60)
    assert sorted(won.split()) == sorted(["parent", "later", *map(str, range(50))])


async def test_the_thread_ends_when_idle_and_starts_again(store, monkeypatch):
    monkeypatch.setattr(keeper, "_IDLE_SECONDS", 0.02)
    gate, before = Gate(store.url, str), set(threading.enumerate())
    for key in "ab":
        visit = gate.visit([key], "ann")
        assert await visit.admit_async([], [b""]) is None
        assert set(threading.enumerate()) - before
        await visit.settle_async()
        await eventually(lambda: not set(threading.enumerate()) - before)


def test_a_redis_that_can_lose_keys_is_warned_about(tmp_path, caplog):
    settings = ("--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru")
    with contextlib.closing(Redis(tmp_path, settings)) as server:
        assert open_store(server.url).apply([hold()]) == [None]
    assert "appendonly yes" in caplog.text and "noeviction" in caplog.text


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_a_redis_password_is_used_and_never_shown(store):
    store.client.config_set("requirepass", "SECRET")
    assert open_store(store.url.replace("//", "//:SECRET@")).apply([hold()]) == [None]
    wrong = open_store(store.url.replace("//", "//:SECRET2@")).apply([hold()])
    assert wrong == [Failure("AuthenticationError")]


BAD_SETTINGS = [
    *({"store": url} for url in (None, "keys.db", "sqlite://keys.db", "sqlite:///", "sqlite:///:memory:")),
    *({"store": url} for url in ("sqlite:///.", "sqlite:///missing/keys.db", "sqlite:///text")),
    *({"store": f"{url}@127.0.0.1"} for url in ("postgresql://me:SECRET", "redis://me:SECRET/x")),
    *({"store": f"redis://:SECRET@127.0.0.1?{option}=1"} for option in ("typo", "decode_responses")),
    *({"caller": "user"}, {"caller": eventually}, {"ttl": 0}, {"ttl": float("inf")}, {"lease": -1}),
    *({"max_body": 1.5}, {"max_answer": None}),
]


@pytest.mark.parametrize("setting", BAD_SETTINGS)
def test_a_bad_setting_is_named(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("not a database " * 50)
    with pytest.raises(hedgerow.ConfigError, match=f"^{next(iter(setting))}") as raised:
        IdempotencyMiddleware(None, **{"store": "sqlite:///keys.db", "caller": str} | setting)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("header", "key"),
    [
        (r'"a\"b\\"', 'a"b\\'),
        ("a b,c", "a b,c"),
        ("a\tb", None),
        ("a\x7f", None),
        ('"\n"', None),
        ("é", None),
    ],
)
def test_key_syntax(header, key):
    assert parse_key([header]) == key
