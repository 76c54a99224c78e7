"""Idempotency keys that each delivery of a job derives in the same way.

Servers store these keys, so a change to the derivation would repeat the writes of jobs that span an upgrade.
"""

import collections
import hashlib
import json
import threading
import uuid
from collections.abc import Iterable, Sequence

from hedgerow._base.outcome import RATE_LIMITED, STILL_RUNNING, Outcome

# The different requests that one job counts. They take about 50 MB.
MOST_REQUESTS = 500_000
# The keys that one call passes over. Each earlier delivery uses up one at most.
_MOST_MOVES = 100
_TURNED_AWAY = RATE_LIMITED | {503, "UNAVAILABLE"}


class JobKeys:
    def __init__(self, *job: str) -> None:
        self.job = job  # the name and ID of each job around it, and then its own
        self.lent: dict[tuple[str, uuid.UUID], uuid.UUID] = {}  # see `PartKeys`
        self._counts: collections.Counter[bytes] = collections.Counter()
        self._lock = threading.Lock()

    def for_request(
        self, where: Sequence[str | None], content: Iterable[bytes] | None
    ) -> "DerivedKey | None":
        """None if it cannot be read or there is no room to count it, since it might get another's key."""
        if content is None:
            return None
        digest = hashlib.sha256(json.dumps([*self.job, *where]).encode())
        for chunk in content:
            digest.update(chunk)
        request = digest.digest()[:16]
        return DerivedKey(self, request) if self.has_room(request) else None

    def has_room(self, request: bytes) -> bool:
        return request in self._counts or len(self._counts) < MOST_REQUESTS

    def next_key(self, request: bytes) -> uuid.UUID:
        with self._lock:
            self._counts[request] += 1
            count = self._counts[request]
        return uuid.UUID(bytes=hashlib.sha256(b"%b%d" % (request, count)).digest()[:16], version=4)


class PartKeys(JobKeys):
    """For one run of a part of a job, whose ID holds only within one delivery of the whole.

    It borrows the whole job's keys, and each run with that ID borrows the same ones.
    """

    def __init__(self, whole: JobKeys, id: str) -> None:
        super().__init__(*whole.job)
        self._whole, self._id = whole, id

    def has_room(self, request: bytes) -> bool:
        return len(self._whole.lent) < MOST_REQUESTS and self._whole.has_room(request)

    def next_key(self, request: bytes) -> uuid.UUID:
        lent, own = self._whole.lent, (self._id, super().next_key(request))
        if own not in lent:
            lent[own] = self._whole.next_key(request)
        return lent[own]


class DerivedKey:
    """The key of one call."""

    def __init__(self, keys: JobKeys, request: bytes) -> None:
        self._keys, self._request, self._moves_left = keys, request, _MOST_MOVES
        self.value = keys.next_key(request)

    def moves_on(self, outcome: Outcome) -> bool:
        """Take the next key if an earlier delivery was turned away, and the server replays that for ever.

        It is the key that an equal request would get next, as an earlier delivery may have sent one itself.
        """
        if outcome.replayed and outcome.status in _TURNED_AWAY and self._moves_left:
            self._moves_left -= 1
            self.value = self._keys.next_key(self._request)
            return True
        if not (outcome.did_nothing or outcome.status in STILL_RUNNING):
            self._moves_left = 0  # any replay from now on may be of this call's own attempt
        return False
