"""The stores themselves, and their settings."""

import contextlib
import functools
import math
import re
import stat
import subprocess
import sys
import threading
import time
import traceback

import pytest
from redis import ResponseError
from starlette.responses import Response

import hedgerow
import hedgerow_grpc
from hedgerow._serving.idempotency import answers, worker
from hedgerow._serving.idempotency.claim import Claim
from hedgerow._serving.idempotency.identity import parse_key
from hedgerow._serving.idempotency.redis import _failure
from hedgerow._serving.idempotency.service import open_store
from hedgerow._serving.idempotency.store import Failure, Hold, Release
from hedgerow_http import IdempotencyMiddleware
from tests.serving.idempotency.stores import UNSYNCED, Redis
from tests.support import eventually


def hold(name=b"n", owner=b"me", lease=10, ttl=100, answer=None):
    return Hold(name, owner.ljust(16), b"print", lease, ttl, answer)


def release(name=b"n", owner=b"me"):
    return Release(name, owner.ljust(16))


@pytest.fixture
def opened(store):
    yield (made := open_store(store.url, "shop"))
    made.disconnect()


def test_only_the_owner_changes_a_record(opened):
    mine, again, theirs = opened.apply([hold(), hold(), hold(owner=b"you", answer=b"theirs")])
    assert (mine, again, theirs.answer, theirs.fingerprint) == (None, None, None, b"print")
    assert 0 <= theirs.age < 5 < theirs.lease_left <= 10
    assert opened.apply([release(b"n", b"you"), hold(answer=b"\x00mine")]) == [None, None]
    assert opened.apply([hold(owner=b"third")])[0].answer == b"\x00mine"


def test_a_lapsed_lease_is_never_taken_over(opened):
    opened.apply([hold(lease=0.01)])
    time.sleep(0.03)
    assert opened.apply([hold(owner=b"you")])[0].lease_left < 0
    assert opened.apply([hold(answer=b"late")]) == [None]
    assert opened.apply([hold(owner=b"you")])[0].answer == b"late"


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_commands_that_arrive_out_of_order_do_no_harm(opened):
    assert isinstance(opened.apply([release(b"n", b"gone"), hold(owner=b"gone")])[1], Failure)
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
from hedgerow.adapter._toolkit import KeyedRequest, KeyedService, finish

limits = dict(ttl=100, lease=10, max_body=0, max_answer=0)
service = KeyedService("http", store=sys.argv[1], caller=str, service="shop", accept_loss=False, **limits)

def won(key):
    request = KeyedRequest(service, [key], "POST", "/")
    request.blocks = True
    if (verdict := finish(request.identify("ann")) or finish(request.admit([b""]))) is None:
        finish(request.finish())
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


@pytest.mark.parametrize("kind", ["asgi"])
async def test_the_thread_ends_when_idle_and_starts_again(start, work, monkeypatch):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name == "hedgerow-idempotency"}

    monkeypatch.setattr(worker, "_IDLE_SECONDS", 0.02)
    server, before = await start(), threads()
    for key in "ab":
        request = await work.hold(server.ask(key))
        assert threads() - before
        work.proceed.set()
        assert (await request).means("ok")
        await eventually(lambda: not threads() - before)


@pytest.mark.parametrize(("time_left", "tried_for"), [(math.inf, 5), (2, 2)])
def test_the_store_is_tried_for_five_seconds_or_the_time_left(time_left, tried_for):
    claim = Claim(b"n", b"print", 10, 100, time_left, now=0)
    while not claim.decided.done():
        now, _ = claim.due, claim.operation()
        claim.on_result(Failure("down"), now, -math.inf)
    assert claim.decided.result() is answers.NO_STORE and tried_for - 0.3 < now <= tried_for


ENTRY_POINTS = [
    functools.partial(IdempotencyMiddleware, Response()),
    hedgerow_grpc.IdempotencyInterceptor,
    hedgerow_grpc.aio.IdempotencyInterceptor,
]


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ((), "'appendonly yes'"),
        (
            (*UNSYNCED, "--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru"),
            "'maxmemory-policy noeviction'",
        ),
    ],
)
def test_a_redis_that_forgets_is_refused_unless_that_is_accepted(tmp_path, settings, change):
    with contextlib.closing(Redis(tmp_path, settings)) as server:
        for make in ENTRY_POINTS:
            with pytest.raises(hedgerow.ConfigError, match=f"Set {change}, or pass accept_loss=True"):
                make(store=server.url, service="shop", caller=str)
            make(store=server.url, service="shop", caller=str, accept_loss=True)
        assert open_store(server.url, "shop", accept_loss=True).apply([hold()]) == [None]


def test_a_redis_that_hides_its_settings_is_used_with_a_warning(tmp_path, caplog):
    with contextlib.closing(Redis(tmp_path, ("--rename-command", "INFO", ""))) as server:
        assert open_store(server.url, "shop").apply([hold()]) == [None]
    assert caplog.text.count("forbids INFO") == 1


@pytest.mark.parametrize("store", ["redis"], indirect=True)
def test_a_redis_password_is_used_and_never_shown(store):
    with store.configured("requirepass", "SECRET"):
        assert open_store(store.url.replace("//", "//:SECRET@"), "shop").apply([hold()]) == [None]
        wrong = open_store(store.url.replace("//", "//:SECRET2@"), "shop").apply([hold()])
    assert wrong == [Failure("AuthenticationError")]


def test_services_that_share_a_name_each_keep_their_record_and_its_expiry(store):
    one, two, three = (open_store(store.url, service) for service in ("one", "two", "three"))
    assert one.apply([hold()]) == two.apply([hold(owner=b"2", answer=b"two's")]) == [None]
    assert one.apply([hold(answer=b"one's")]) == three.apply([hold(owner=b"3")]) == [None]
    assert (
        three.apply([release(owner=b"3")]) == three.apply([hold(owner=b"4", ttl=0.01, answer=b"")]) == [None]
    )
    time.sleep(0.03)
    assert [each.apply([hold(owner=b"you")])[0].answer for each in (one, two)] == [b"one's", b"two's"]
    assert three.apply([hold(owner=b"you")]) == [None]


def test_a_services_record_outlasts_that_of_the_first_to_use_its_name(store):
    one, two = open_store(store.url, "one"), open_store(store.url, "two")
    assert one.apply([hold(ttl=0.2, answer=b"one's")]) == two.apply([hold(owner=b"2", answer=b"two's")])
    time.sleep(0.25)
    assert one.apply([hold(owner=b"again"), release(owner=b"again")]) == [None, None]
    assert two.apply([hold(owner=b"you")])[0].answer == b"two's"


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("-READONLY You can't write against a read only replica.", "READONLY"),
        ("The user executing the script can't run this command or subcommand", "NOPERM"),
    ],
)
def test_an_error_that_redis_6_wraps_in_a_script_error_is_named(said, cause):
    message = f"Error running script (call to f_0a): @user_script:4: refused HSET: @user_script: 3: {said}"
    assert re.fullmatch(rf"Redis refused HSET: .* \({cause}\)", _failure(ResponseError(message)).cause)


def test_a_blocking_server_refuses_an_async_caller(tmp_path):
    with pytest.raises(hedgerow.ConfigError, match=r"^caller is async"):
        hedgerow_grpc.IdempotencyInterceptor(store=f"sqlite:///{tmp_path}/keys.db", caller=eventually)


BAD_SETTINGS = [
    *({"store": url} for url in (None, "keys.db", "sqlite://keys.db", "sqlite:///", "sqlite:///:memory:")),
    *({"store": url} for url in ("sqlite:///.", "sqlite:///missing/keys.db", "sqlite:///text")),
    *({"store": f"{url}@127.0.0.1"} for url in ("postgresql://me:SECRET", "redis://me:SECRET/x")),
    *({"store": f"redis://:SECRET@127.0.0.1?{option}=1"} for option in ("typo", "decode_responses")),
    *({"caller": "user"}, {"ttl": 0}, {"ttl": float("inf")}, {"lease": -1}),
    *({"max_body": 1.5}, {"max_answer": None}, {"accept_loss": "no"}),
    *({"service": name} for name in ("", "*", "a b", "a\n", "é", "a" * 101, 7, b"shop")),
    {"service": None, "store": "redis://:SECRET@127.0.0.1"},
]


@pytest.mark.parametrize("setting", BAD_SETTINGS)
def test_a_bad_setting_is_named(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("not a database " * 50)
    for make in ENTRY_POINTS:
        with pytest.raises(hedgerow.ConfigError, match=f"^{next(iter(setting))}") as raised:
            make(**{"store": "sqlite:///keys.db", "service": "shop", "caller": str} | setting)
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
