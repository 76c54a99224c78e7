"""What the targets have learned, read when metrics are collected. Calls pay nothing for it."""

import collections
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import get_args

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from hedgerow._base import clock
from hedgerow._targets.discovery import Replicas
from hedgerow._targets.line import Cause
from hedgerow._targets.replica import Replica
from hedgerow._targets.target import Target, all_targets
from hedgerow._telemetry.labels import OTHER, REPLICA_SETS, Labels, LabelTable

Readings = Iterator[tuple[float, Labels]]

_BREAKER_STATES = {"closed": 0, "half_open": 1, "open": 2}


class Gauges:
    def __init__(self, meter: Meter) -> None:
        self._labels = LabelTable(REPLICA_SETS)
        # The targets that were called with this provider and have their own labels. The rest are `_OTHER`.
        self.targets: set[str] = set()
        # The replicas of each live client, with their target's name.
        self.replica_sets: weakref.WeakKeyDictionary[Replicas, str] = weakref.WeakKeyDictionary()
        for name, unit, description, read, merge in (
            ("hedgerow.budget.remaining", "{attempt}", "Retries that may start now", _budgets, min),
            ("hedgerow.line.waiting", "{call}", "Calls that wait in line", _lines, sum),
            ("hedgerow.breaker.state", "", "0 closed, 1 half open, 2 open", self._breakers, max),
            ("hedgerow.replica.left_out", "", "1 while calls avoid the replica", self._left_out, max),
        ):
            observe = functools.partial(self._observe, read, merge)
            meter.create_observable_gauge(name, [observe], unit, description)

    def _observe(
        self, read: Callable[[Target], Readings], merge: Callable[..., float], options: CallbackOptions
    ) -> list[Observation]:
        """`merge` makes one value of those that share their labels."""
        values = collections.defaultdict(list)
        for target in all_targets():
            named = target.name in self.targets
            for value, labels in read(target):
                labels["hedgerow.target"] = target.name if named else OTHER
                if not named and "hedgerow.replica" in labels:
                    labels["hedgerow.replica"] = OTHER
                values[tuple((labels | self._labels(labels)).items())].append(value)
        return [Observation(merge(each), dict(labels)) for labels, each in values.items()]

    def _replicas(self, target: Target) -> list[Replica]:
        """The current ones. A target remembers removed replicas, whose last state must raise no alarm."""
        sets = [reference() for reference in self.replica_sets.keyrefs()]
        ours = [each for each in sets if each is not None and self.replica_sets.get(each) == target.name]
        current = {address for each in ours for address in each.addresses}
        return [each for each in list(target.replicas.values()) if not ours or each.address in current]

    def _breakers(self, target: Target) -> Readings:
        if not any(replica.circuits for replica in list(target.replicas.values())):
            return
        for replica in self._replicas(target):
            for circuit in list(replica.circuits.values()):
                yield _BREAKER_STATES[circuit.state], {"hedgerow.replica": replica.address}

    def _left_out(self, target: Target) -> Readings:
        if len(target.replicas) < 2:  # an only replica is never left out
            return
        now = clock.now()
        for replica in self._replicas(target):
            reasons = {
                "failing": replica.failing,
                "wait_hint": now < replica.held_until,
                "not_ready": not replica.ready,
            }
            for reason, holds in reasons.items():
                yield int(holds), {"hedgerow.replica": replica.address, "hedgerow.replica.reason": reason}


def _budgets(target: Target) -> Readings:
    for account in list(target.accounts.values()):
        yield account.left(clock.now()), {}


def _lines(target: Target) -> Readings:
    lines = list(target.lines.open.values())
    for cause in get_args(Cause):
        waiting = sum(len(line.tickets) for line in lines if line.key.cause == cause)
        yield waiting, {"hedgerow.line.cause": cause}
