"""A bound on the label sets of metrics, since an SDK keeps each one for ever."""

import functools
from collections.abc import Mapping
from typing import Any

Labels = dict[str, Any]
Pairs = tuple[tuple[str, Any], ...]  # the same, as a key

# Distinct operations (method, route and target together) that keep their own labels, on each side.
LABEL_SETS = 200
# The same for an operation on one replica.
REPLICA_SETS = 500
# The series of attempts that name a replica. The SDK strips every label from a metric's series past its
# 2,000th, so room must be left for a target's new kinds of failure.
REPLICA_SERIES = 1500
OTHER = "_OTHER"

_CLOSED = ("rpc.system.name", "http.request.method", "url.scheme")
_OPERATION = ("rpc.method", "http.route", "hedgerow.target", "hedgerow.operation")
_ADDRESS = ("server.address", "server.port", "hedgerow.replica")
_NAMES = (*_OPERATION, *_ADDRESS, *_CLOSED)


class Bounded:
    """Admits the first `limit` different values, and from then on only those."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._seen: set[object] = set()

    def admits(self, value: object) -> bool:
        if len(self._seen) < self._limit:
            self._seen.add(value)
        return value in self._seen


class LabelTable:
    """Addresses change often, so they have a limit of their own and cannot use up that of operations."""

    def __init__(self, addresses: int = LABEL_SETS) -> None:
        self._operations = Bounded(LABEL_SETS)
        self._addresses = Bounded(addresses)
        self._labels = functools.lru_cache(LABEL_SETS + addresses)(self._work_out)

    def __call__(self, attributes: Mapping[str, Any]) -> Labels:
        """The span attributes that may label a metric, in a dict that is shared and must not be changed."""
        return self._labels(*map(attributes.get, _NAMES))

    def _work_out(self, *values: object) -> Labels:
        """Once the table is full, new values are `_OTHER`."""
        labels = {name: value for name, value in zip(_NAMES, values, strict=True) if value is not None}
        operation = {name: labels[name] for name in _OPERATION if name in labels}
        address = {name: labels[name] for name in _ADDRESS if name in labels}
        if not (known := self._operations.admits(tuple(operation.values()))):
            labels |= dict.fromkeys(operation, OTHER)
        if address and not (known and self._addresses.admits((*operation.values(), *address.values()))):
            labels |= dict.fromkeys(address, OTHER)
            labels.pop("server.port", None)
        return labels
