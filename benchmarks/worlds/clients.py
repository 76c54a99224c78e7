"""The three clients that play a world: no library, a retry loop, and Hedgerow."""

import heapq
import itertools
import math
import random
import types
from typing import NamedTuple
from unittest import mock

from benchmarks.worlds.dependency import NO_CONNECTION, OK, Dependency
from hedgerow import Policy, testing
from hedgerow.adapter import Call, Client, Description, Failure, Operation, Outcome, Replicas, Reply, Sender

_LONG_POLL = 30.0


class Score(NamedTuple):
    calls: int
    served: int
    requests: int
    over_capacity: int


class Player:
    """Makes a world's calls in virtual time. A subclass says how one is made."""

    def __init__(self, world):
        self.world, self.dependency = world, Dependency(world)
        self.dice = random.Random(f"client {world.seed}")
        self.now = 0.0
        self.ended = self.served = 0
        self._events, self._order = [], itertools.count()
        self._items = iter(world.items)

    def call(self, item):
        """Make one call, which must `end`."""
        raise NotImplementedError

    def at(self, instant, action, *arguments):
        heapq.heappush(self._events, (instant, next(self._order), action, arguments))

    def end(self, served):
        self.ended += 1
        self.served += served
        if self.world.arrivals == "workers" and (item := next(self._items, None)):
            self.at(self.now, self.call, item)

    def play(self):
        world = self.world
        by_workers = world.arrivals == "workers"
        for item in itertools.islice(self._items, world.workers if by_workers else None):
            self.at(0.0 if by_workers else item.at, self.call, item)
        while self.ended < len(world.items):
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return Score(self.ended, self.served, self.dependency.requests, self.dependency.over_capacity)


class NoLibrary(Player):
    """One attempt at a random replica. Like any client, it tries the next address if one is refused."""

    def call(self, item):
        self.attempt(item, self.now + self.world.timeout, 1)

    def attempt(self, item, deadline, number, addresses=None):
        count = len(self.world.replicas)
        replica, *others = addresses or self.dice.sample(range(count), count)
        answer = self.dependency.answer(item, replica, self.now)
        ends = self.now + answer.seconds + answer.body_seconds
        if ends >= deadline:
            self.at(deadline, self.end, False)
        elif answer.outcome is OK:
            self.at(ends, self.end, not answer.body_breaks)
        elif answer.outcome is NO_CONNECTION and others:
            self.at(ends, self.attempt, item, deadline, number, others)
        elif ends + (wait := self.wait(item, answer.outcome, number)) < deadline:
            self.at(ends + wait, self.attempt, item, deadline, number + 1)
        else:
            self.at(ends, self.end, False)

    def wait(self, item, outcome, number):
        """The seconds until the next attempt."""
        return math.inf


class Loop(NoLibrary):
    """It has the policy's attempts and backoff, obeys hints, and repeats a write only if Hedgerow may."""

    def wait(self, item, outcome, number):
        policy = self.world.policy
        safe = not item.write or outcome.unsent or (outcome.status == 429 and policy.rate_limit)
        if not safe or outcome.status == 404 or number == policy.retry.attempts:
            return math.inf
        if outcome.wait is not None:
            return outcome.wait * self.dice.uniform(1, 1.2)
        ceiling = policy.retry.initial_backoff * 2 ** min(number - 1, 20)
        return self.dice.uniform(0, min(ceiling, policy.retry.max_backoff))


class _Sender(Sender):
    def classify(self, attempt, error):
        raise error


class Hedgerow(Player):
    """The real client and its calls. Only the driver, which would sleep and send, is simulated."""

    def play(self):
        world = self.world
        replicas = Replicas([str(number) for number in range(len(world.replicas))])
        self._client = Client(
            {"*": world.policy, "GET /watch": Policy(timeout=2 * _LONG_POLL)}, blocking=True
        )
        self._read = Operation("GET", "world", "http", "read", replicas)
        self._write = Operation("POST", "world", "http", "write", replicas)
        self._timers = {}  # when each call that has not finished is next to advance
        for _ in range(world.long_polls):
            self.at(0.0, self._long_poll)
        testing.reset()
        with (
            mock.patch("hedgerow._base.clock.now", lambda: self.now),
            mock.patch("hedgerow._base.chance.draw", self.dice.random),
        ):
            return super().play()

    def call(self, item):
        call = Call(self._client, Description(self._write if item.write else self._read, "/items"), _Sender())
        call.waiter.listener = lambda: self.at(self.now, self._advance, call, item)
        self._timers[call] = math.inf
        self._advance(call, item)

    def _long_poll(self, call=None, attempt=None):
        """It costs its replica nothing and is not scored, so the other clients need none."""
        if call is not None:
            call.end_attempt(attempt, Reply(OK, None))
        call = Call(self._client, Description(self._read, "/watch"), _Sender())
        self.at(self.now + _LONG_POLL, self._long_poll, call, call.start_attempt())

    def _advance(self, call, item, timer=None):
        if call not in self._timers or timer not in (None, self._timers[call]):
            return
        while call.stop_reason is None and (attempt := call.start_attempt()):
            answer = self.dependency.answer(item, int(attempt.replica), self.now)
            left = attempt.time_left()
            in_time = answer if answer.seconds < left else None
            self.at(self.now + min(answer.seconds, left), self._answered, call, item, attempt, in_time)
        if call.stop_reason is not None:
            del self._timers[call]
            if call.stop_reason != "ok":
                self.end(False)
        elif (pause := call.pause()) <= self.world.timeout:
            self._timers[call] = instant = self.now + pause + 1e-9
            self.at(instant, self._advance, call, item, instant)

    def _answered(self, call, item, attempt, answer):
        if call not in self._timers:  # a hedge's loser
            return
        if answer is None:
            call.end_attempt(attempt, call.timed_out(attempt))
        else:
            call.end_attempt(attempt, Reply(answer.outcome, types.SimpleNamespace(), answer.body_seconds > 0))
        if call.stop_reason == "ok":
            left = attempt.time_left() if answer.body_seconds else math.inf
            whole = answer.body_seconds < left and not answer.body_breaks
            self.at(self.now + min(answer.body_seconds, left), self._body_ended, attempt, whole)
        self._advance(call, item)

    def _body_ended(self, attempt, whole):
        attempt.finish(None if whole else Failure(Outcome("lost"), ConnectionError()))
        self.end(whole)
