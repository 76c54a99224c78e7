"""`load(watch=True)`: clients follow the file."""

import copy
import gc
import logging
import os
import pickle
import subprocess
import sys
import weakref

import pytest

import hedgerow
from hedgerow import ConfigError
from hedgerow._runtime import watch
from tests.support import eventually
from tests.support.witness import DOWN

GOOD = '["*"]\ntimeout = 15\n\n["GET /items/*"]\ntimeout = 25\nretry = false\n'


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "policy.toml").write_text(GOOD)
    return path


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr(watch, "INTERVAL", 0.01)


@pytest.fixture
def look(monkeypatch):
    """The test says when the file is looked at."""
    monkeypatch.setattr(watch, "_look_later", lambda reference: None)
    return lambda policies, times=2: [policies._look() for _ in range(times)]


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]


@pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-aio-interceptors", "httpx-async", "requests"])
async def test_a_client_follows_the_file_and_keeps_what_it_has_learned(connect, witness, spans, file, often):
    settings = '["*"]\nbudget.reserve = 3\nretry.initial_backoff = 0\nretry.attempts = {}\n'
    file.write_text(settings.format(2))
    policies = hedgerow.load(file, watch=True)
    client = connect(policies)
    witness.script(then=DOWN)
    await client.read()
    assert witness.count == 2
    (draft := file.with_suffix(".new")).write_text(settings.format(9))
    draft.replace(file)
    await eventually(lambda: policies["*"].retry.attempts == 9)
    await client.read()
    assert witness.count == 2 + 3 and spans.reasons == ["attempts", "budget"]


def test_a_config_maps_swap_of_links_is_noticed(tmp_path, look, monkeypatch):
    def publish(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "policy.toml").write_text(text)
        os.utime(tmp_path / version / "policy.toml", (0, 0))
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("..1", GOOD)
    (tmp_path / "policy.toml").symlink_to("..data/policy.toml")
    monkeypatch.chdir(tmp_path)
    policies = hedgerow.load("policy.toml", watch=True)
    monkeypatch.chdir("/")
    publish("..2", GOOD.replace("15", "16"))
    look(policies)
    assert policies["*"].timeout == 16
    publish("..3", GOOD[: GOOD.index("\n\n") + 1])
    look(policies)
    assert list(policies) == ["*"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.write_text(GOOD.replace("timeout", "timout")), "did you mean 'timeout'"),
        (lambda file: file.write_text(GOOD[:22]), "not valid TOML"),
        (lambda file: file.write_text(GOOD[: GOOD.index("5")]), "half written"),
        (lambda file: file.write_text(""), "holds no policy"),
        (lambda file: file.write_bytes(b"\xff\n"), "not valid text"),
        (lambda file: file.unlink(), "No such file"),
    ],
)
def test_a_bad_file_leaves_the_last_good_policy_and_one_error(file, look, caplog, damage, cause):
    policies, before = hedgerow.load(file, watch=True), hedgerow.load(file)
    damage(file)
    look(policies, 30)
    (error,) = errors(caplog)
    assert policies == before and cause in error and str(file) in error
    file.write_text(GOOD.replace("15", "16"))
    look(policies)
    assert policies["*"].timeout == 16 and len(errors(caplog)) == 1


@pytest.mark.parametrize("ending", ["", "# end\n"])
def test_no_part_of_a_slow_write_comes_into_force(file, look, ending):
    file.write_text(GOOD + ending)
    policies, before = hedgerow.load(file, watch=True), hedgerow.load(file)
    new = GOOD.replace("15", "16") + ending
    for length in range(len(new)):
        file.write_text(new[:length])
        # Cut at a line of the last table, a file can be told from a whole one only by its end mark.
        look(policies, 30 if ending else 1 if length > new.index('"]\ntimeout = 25') else 5)
        assert policies == before, new[:length]
    file.write_text(new)
    look(policies)
    assert policies["*"].timeout == 16


def test_a_file_that_is_shortened_in_place_comes_into_force_in_the_end(file, look):
    policies = hedgerow.load(file, watch=True)
    file.write_text(GOOD.removesuffix("retry = false\n"))
    look(policies, 10)
    assert policies["GET /items/*"].retry is None
    look(policies, 1)
    assert policies["GET /items/*"].retry is not None


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
async def test_a_copy_follows_too_though_the_file_was_broken_when_it_was_made(file, often, copied):
    policies = hedgerow.load(file, watch=True)
    file.write_text("[")
    policies = copied(policies)
    assert policies["*"].timeout == 15
    file.write_text(GOOD.replace("15", "16"))
    await eventually(lambda: policies["*"].timeout == 16)


def test_the_log_says_when_a_lost_file_is_back(file, look, caplog):
    caplog.set_level(logging.INFO, "hedgerow")
    policies = hedgerow.load(file, watch=True)
    file.unlink()
    look(policies)
    file.write_text(GOOD)
    look(policies, 5)
    assert [each.levelname for each in caplog.records if str(file) in each.getMessage()] == ["ERROR", "INFO"]


def test_the_first_load_raises(file):
    with pytest.raises(ConfigError, match="watch"):
        hedgerow.load(file, watch="yes")
    with pytest.raises(FileNotFoundError):
        hedgerow.load(file.with_name("absent.toml"), watch=True)
    file.write_text("[")
    with pytest.raises(ConfigError, match="not valid TOML"):
        hedgerow.load(file, watch=True)


async def test_a_client_alone_keeps_the_watch_going(file, often):
    policies = hedgerow.load(file, watch=True)
    function = hedgerow.protect(policies, on=OSError, safety="read")(hedgerow.remaining)
    reference = weakref.ref(policies)
    del policies
    file.write_text(GOOD.replace("15", "99"))
    await eventually(lambda: function() > 15)
    function = None
    await eventually(lambda: gc.collect() is None or reference() is None)


FORKING = """
import os, pathlib, sys, threading, time
import hedgerow
from hedgerow._runtime import watch

def wait_for(condition):
    give_up = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)

watch.INTERVAL, file = 0.01, pathlib.Path(sys.argv[1])
policies = hedgerow.load(file, watch=True)
if (child := os.fork()) == 0:
    file.write_text(file.read_text().replace("15", "16"))
wait_for(lambda: policies["*"].timeout == 16)
del policies
wait_for(lambda: threading.active_count() == 1)
assert child == 0 or os.waitpid(child, 0)[1] == 0
"""


def test_a_forked_child_follows_too_and_no_thread_outlives_the_mapping(file):
    ran = subprocess.run([sys.executable, "-c", FORKING, str(file)], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
