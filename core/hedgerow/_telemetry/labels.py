"""A bound on the label sets of metrics, since an SDK keeps each one for ever."""

from collections.abc import Mapping
from typing import Any

Labels = dict[str, Any]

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


class Bounded:
    """Admits the first `limit` different values, and from then on only those."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._seen: set[object] = set()

    def admits(self, value: object) -> bool:
        if value not in self._seen:
            if len(self._seen) >= self._limit:
                return False
            self._seen.add(value)
        return True


class LabelTable:
    """Addresses change often, so they have a limit of their own and cannot use up that of operations."""

    def __init__(self, addresses: int = LABEL_SETS) -> None:
        self._operations = Bounded(LABEL_SETS)
        self._addresses = Bounded(addresses)

    def __call__(self, attributes: Mapping[str, Any]) -> Labels:
        """The span attributes that may label a metric. Once the table is full, new values are `_OTHER`."""
        labels = {name: attributes[name] for name in _OPERATION if name in attributes}
        operation = tuple(labels.values())
        if not (known := self._operations.admits(operation)):
            labels = dict.fromkeys(labels, OTHER)
        if address := {name: attributes[name] for name in _ADDRESS if name in attributes}:
            if not (known and self._addresses.admits((*operation, *address.values()))):
                address = {name: OTHER for name in address if name != "server.port"}
            labels |= address
        for name in _CLOSED:
            if name in attributes:
                labels[name] = attributes[name]
        return labels
