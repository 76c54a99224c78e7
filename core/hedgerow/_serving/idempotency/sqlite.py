"""The store for one machine: a SQLite file that any number of processes share."""

import contextlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path

from hedgerow._base.errors import ConfigError
from hedgerow._serving.idempotency import store
from hedgerow._serving.idempotency.store import Failure, Hold, Operation, Record, Release, Result

_BUSY_SECONDS = 1.0
_SETUP_SECONDS = 10.0
# Each write deletes this many more expired records than it can add.
_SWEEP = 32

_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS hedgerow_keys (
    name BLOB PRIMARY KEY, format INTEGER NOT NULL, owner BLOB NOT NULL, fingerprint BLOB NOT NULL,
    started REAL NOT NULL, lease_ends REAL NOT NULL, expires REAL NOT NULL, answer BLOB
);
CREATE INDEX IF NOT EXISTS hedgerow_keys_by_expiry ON hedgerow_keys (expires);
"""
_FIND = """
SELECT format, fingerprint, :now - started, lease_ends - :now, answer FROM hedgerow_keys
WHERE name = :name AND owner != :owner AND expires > :now
"""
_HOLD = """
INSERT INTO hedgerow_keys VALUES (:name, :format, :owner, :fingerprint, :now, :lease_ends, :expires, :answer)
ON CONFLICT (name) DO UPDATE SET lease_ends = :lease_ends, expires = :expires, answer = :answer
"""
_OWNER = "SELECT owner, expires FROM hedgerow_keys WHERE name = ? AND expires > ?"
_RENAME = "UPDATE OR REPLACE hedgerow_keys SET name = ? WHERE name = ?"
_PLACEHOLDER = """
INSERT INTO hedgerow_keys VALUES (?, ?, ?, x'', 0, 0, ?, NULL)
ON CONFLICT (name) DO UPDATE SET expires = max(expires, excluded.expires)
"""
_SEVERAL = store.SEVERAL_SERVICES.encode()
_DROP_IF_EXPIRED = "DELETE FROM hedgerow_keys WHERE name = ? AND expires <= ?"
_RELEASE = "DELETE FROM hedgerow_keys WHERE name = ? AND owner = ?"
_DROP_EXPIRED = """
DELETE FROM hedgerow_keys WHERE rowid IN (SELECT rowid FROM hedgerow_keys WHERE expires <= ? LIMIT ?)
"""


class SqliteStore:
    """Times are by the wall clock, the only one that outlasts a reboot."""

    def __init__(self, path: str, service: str) -> None:
        if path in ("", ":memory:") or "?" in path:
            raise ConfigError("store must name a file, with no options, as in sqlite:///keys.db")
        self._service = service.encode()
        self._path = Path(path).resolve()
        self._connection: sqlite3.Connection | None = None
        self.lock = threading.RLock()
        try:
            with _no_fork:
                self._create()
                _stores.add(self)
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"store: cannot use {self._path}: {error}") from error

    def _create(self) -> None:
        # Closing a descriptor drops every lock that this process has on the file, so open only a new one.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
        self._add_schema()
        # SQLite gives a new log and its index the permissions of the database.
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(FileNotFoundError):
                os.chmod(f"{self._path}{suffix}", 0o600)

    def _add_schema(self) -> None:
        give_up = time.monotonic() + _SETUP_SECONDS
        while True:
            try:
                self._connected().executescript(_SCHEMA)
                return
            except sqlite3.OperationalError as error:
                # Workers start together, and SQLite does not wait for its turn to change the journal mode.
                if not _is_busy(error) or time.monotonic() > give_up:
                    raise
                time.sleep(0.01)
            finally:
                self.disconnect()

    def _connected(self) -> sqlite3.Connection:
        if self._connection is None:
            # A file that has vanished is not made afresh: every key in it would run again.
            uri = f"{self._path.as_uri()}?mode=rw"
            connection = sqlite3.connect(
                uri, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
            )
            try:
                connection.execute("PRAGMA synchronous = FULL")  # a claim must outlast a power cut
            except sqlite3.Error:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def disconnect(self) -> None:
        with self.lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()

    def apply(self, operations: Sequence[Operation]) -> list[Result]:
        # The service is kept after the owner, since a new column would break workers that lack it.
        operations = [each._replace(owner=each.owner + self._service) for each in operations]
        with self.lock:
            try:
                database = self._connected()
                # Repeats need no write, so they are answered even when the disk is full.
                with database:
                    database.execute("BEGIN")  # one snapshot, since another service may move a record
                    found = [_find(database, operation, time.time()) for operation in operations]
            except sqlite3.Error as error:
                return [_failure(error)] * len(operations)
            writes = [operation for operation, record in zip(operations, found, strict=True) if not record]
            written = iter(_write(database, writes) if writes else ())
            return [record or next(written) for record in found]


def _is_busy(error: sqlite3.Error) -> bool:
    return _failure(error).cause.startswith("SQLITE_BUSY")


def _failure(error: sqlite3.Error) -> Failure:
    return Failure(getattr(error, "sqlite_errorname", type(error).__name__))


def _locate(database: sqlite3.Connection, operation: Operation, now: float) -> tuple[bytes, bytes, float]:
    """The name of this service's record, then the service and the expiry of what has the plain name."""
    rows = database.execute(_OWNER, (operation.name, now)).fetchall()
    owner, expires = rows[0] if rows else (b"", 0)
    first, service = owner[store.OWNER_BYTES :], operation.owner[store.OWNER_BYTES :]
    return operation.name + (service if first not in (b"", service) else b""), first, expires


def _find(database: sqlite3.Connection, operation: Operation, now: float) -> Record | None:
    if isinstance(operation, Release):
        return None
    name, _, _ = _locate(database, operation, now)
    rows = database.execute(_FIND, {"name": name, "owner": operation.owner, "now": now}).fetchall()
    return Record(*rows[0]) if rows else None


def _write(database: sqlite3.Connection, operations: Sequence[Operation]) -> list[Result]:
    try:
        with database:
            database.execute("BEGIN IMMEDIATE")
            now = time.time()
            database.execute(_DROP_EXPIRED, (now, len(operations) + _SWEEP))
            return [_write_one(database, operation, now) for operation in operations]
    except sqlite3.Error as error:
        if len(operations) == 1 or _is_busy(error):
            return [_failure(error)] * len(operations)
    # One answer that does not fit on the disk must not fail the others.
    return [result for operation in operations for result in _write(database, [operation])]


def _write_one(database: sqlite3.Connection, operation: Operation, now: float) -> Result:
    name, first, first_expires = _locate(database, operation, now)
    if not isinstance(operation, Hold):
        database.execute(_RELEASE, (name, operation.owner))
        return None
    if record := _find(database, operation, now):
        return record
    lease_ends = now + (operation.lease if operation.answer is None else 0)
    times = {"now": now, "lease_ends": lease_ends, "expires": lease_ends + operation.ttl}
    if name != operation.name:
        if first != _SEVERAL:
            database.execute(_RENAME, (operation.name + first, operation.name))
        owner, expires = bytes(store.OWNER_BYTES) + _SEVERAL, max(first_expires, times["expires"])
        database.execute(_PLACEHOLDER, (operation.name, store.PLACEHOLDER_FORMAT, owner, expires))
    database.execute(_DROP_IF_EXPIRED, (name, now))
    database.execute(_HOLD, operation._asdict() | times | {"name": name, "format": store.FORMAT})
    return None


# A child of a process with an open connection believes that it has its parent's file locks, and can corrupt
# the database even through a connection of its own. So all are closed for a fork.
_stores: weakref.WeakSet[SqliteStore] = weakref.WeakSet()
_no_fork = threading.Lock()
_paused = contextlib.ExitStack()


def _before_fork() -> None:
    _no_fork.acquire()
    for each in _stores:
        _paused.enter_context(each.lock)
        each.disconnect()


def _after_fork() -> None:
    _paused.close()
    _no_fork.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
