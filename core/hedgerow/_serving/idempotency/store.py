"""The interface of a store: two operations, either of which may safely be applied twice.

Services may share a store. The first to use a name keeps its record under that plain name, marked with the
service, where workers that know of no services find it too. An unmarked record counts as every service's.
When a second service uses the name, both records move to names that end in their service. The plain name
then holds a placeholder of another format that outlives them, so no worker takes the key for unused.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

# The version of a record's fields and of its answer's encoding. A record of any other is left alone.
FORMAT = 1
# The format and the service of a placeholder.
PLACEHOLDER_FORMAT = 2
SEVERAL_SERVICES = "*"
OWNER_BYTES = 16


class Hold(NamedTuple):
    """Make the record if there is none. If it is `owner`'s, renew its lease and add the answer, if given."""

    name: bytes
    owner: bytes
    fingerprint: bytes
    lease: float
    ttl: float
    answer: bytes | None = None


class Release(NamedTuple):
    """Delete the record if it is `owner`'s. A `Hold` of that owner which is still under way must not land."""

    name: bytes
    owner: bytes


class Record(NamedTuple):
    """Another owner's record. Its times are by the store's clock, so that workers need not agree on one."""

    format: int
    fingerprint: bytes = b""
    age: float = 0.0
    lease_left: float = 0.0
    answer: bytes | None = None


class Failure(NamedTuple):
    cause: str  # for the log: never a library's message, which may quote an address or a command
    maybe_applied: bool = False


Operation = Hold | Release
# None means that the operation was applied.
Result = Record | Failure | None


class Store(Protocol):
    """Only a `StoreWorker`'s thread uses a store, so it may block."""

    def apply(self, operations: Sequence[Operation]) -> list[Result]:
        """Apply each atomically and durably. Together they cost one round trip, or one flush to disk."""

    def disconnect(self) -> None:
        """The next `apply` connects again."""
