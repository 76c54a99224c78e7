"""Replica sets that change."""

import itertools
import threading
import weakref

import pytest

import hedgerow
from hedgerow import ConfigError
from hedgerow._targets import discovery
from hedgerow.adapter import (
    BlockingSender,
    Call,
    Client,
    Description,
    Failure,
    Operation,
    Outcome,
    Replicas,
    Reply,
    run,
)
from tests.support import eventually
from tests.support.resolvers import HeldResolver


@pytest.fixture(autouse=True)
def quick_lookups(monkeypatch):
    monkeypatch.setattr(discovery, "REFRESH", 0.02)


class Echo(BlockingSender):
    def send(self, attempt):
        return Reply(Outcome("ok"), attempt.replica)

    def classify(self, attempt, error):
        return Failure(Outcome("local"), error)


def replica_of(replicas, timeout=None):
    operation = Operation("jobs.Queue/Peek", "jobs", declared="read", replicas=replicas)
    return run(Call(Client(blocking=True), Description(operation, timeout=timeout), Echo()))


async def test_a_call_waits_for_the_first_answer_and_then_follows_the_set():
    answered, current = threading.Event(), ["a:1"]
    replicas = Replicas(lambda: answered.wait(5) and list(current))
    threading.Timer(0.05, answered.set).start()
    assert replica_of(replicas) == "a:1"
    current[:] = ["b:1", "c:1"]
    await eventually(lambda: len(replicas.addresses) == 2)
    assert {replica_of(replicas) for _ in range(60)} == {"b:1", "c:1"}


def test_a_first_call_is_sent_at_whichever_line_the_first_answer_arrives():
    for lines in range(40):
        resolver = HeldResolver(["a:1"])
        replicas = Replicas(resolver)
        with resolver.answering_after(lines, replicas):
            assert replica_of(replicas) == "a:1"
        replicas.close()


@pytest.mark.parametrize("fault", ["raises", "hangs", "nothing", "text", "endless"])
async def test_the_last_good_answer_stands(fault, caplog):
    lookups, over = [], threading.Event()
    faults = {
        "raises": lambda: {}["https://token@registry"],
        "hangs": lambda: over.wait(20) and [],
        "nothing": list,
        "text": lambda: "a:1",
        "endless": lambda: map(str, itertools.count()),
    }
    replicas = Replicas(lambda: lookups.append(1) or (faults[fault]() if lookups[1:] else ["a:1"]))
    await eventually(lambda: len(lookups) > 3 and caplog.records)
    assert replica_of(replicas) == "a:1"
    replicas.close()
    over.set()
    assert len(caplog.records) == 1 and "token" not in caplog.text


def test_with_no_answer_yet_a_call_fails_at_once_and_says_why():
    with pytest.raises(hedgerow.CircuitOpen, match="no address of jobs"):
        replica_of(Replicas(list))


def test_a_call_that_times_out_before_the_first_answer_says_so():
    over = threading.Event()
    with pytest.raises(hedgerow.DeadlineExceeded, match="no replica of jobs was ready in time"):
        replica_of(Replicas(lambda: over.wait(20) and ["a:1"]), timeout=0.3)
    over.set()


async def test_lookups_end_with_their_client():
    lookups = []
    replicas = Replicas(lambda: lookups.append(1) or ["a:1"])
    await eventually(lambda: lookups)
    kept, replicas = weakref.ref(replicas), None
    await eventually(lambda: kept() is None)


def test_dns_gives_every_address_of_a_name():
    assert "127.0.0.1:80" in hedgerow.dns("localhost", 80)()
    for name, port in (("http://a", 80), ("a:80", 80), ("", 80), ("a", 0), ("a", "80"), ("a", 70_000)):
        with pytest.raises(ConfigError, match="dns"):
            hedgerow.dns(name, port)
