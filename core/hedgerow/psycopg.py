"""Make the ambient deadline bound each statement of a psycopg connection.

The connection and its cursors become subclasses that override only public methods.
"""

import asyncio
import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeVar

from hedgerow._base.errors import ConfigError, needs_extra
from hedgerow._base.patching import mixed
from hedgerow._sql.limits import END, FETCHES, SHOW, Session, Transaction, blocking, pages
from hedgerow._sql.statements import Statement, text_of

with needs_extra("psycopg"):
    from psycopg import AsyncConnection, AsyncCursor, Connection, Cursor, errors, pq

__all__ = ["intercept_connection"]

_AnyConnection = TypeVar("_AnyConnection", bound=Connection[Any] | AsyncConnection[Any])


def intercept_connection(connection: _AnyConnection) -> _AnyConnection:
    """Give each statement of `connection` at most the time that is left, and return `connection`.

    A statement that runs out of time raises an error that is both a `DeadlineExceeded` and psycopg's
    `QueryCanceled`. Intercepting a connection again changes nothing, so a pool's may be at each checkout.

    Args:
        connection: A `Connection` or `AsyncConnection` of psycopg 3. Set any cursor factory first.
    """
    if not isinstance(connection, Connection | AsyncConnection):
        # Not its repr, as a URL given by mistake holds a password.
        raise ConfigError(f"connection must be one of psycopg 3, not a {type(connection).__name__}")
    if not isinstance(connection, _Connection | _AsyncConnection):
        kinds = _ASYNC if isinstance(connection, AsyncConnection) else _BLOCKING
        for name, ours in zip(("__class__", "cursor_factory", "server_cursor_factory"), kinds, strict=True):
            setattr(connection, name, mixed(ours, getattr(connection, name)))
        vars(connection)["_hedgerow"] = _Session(connection)
    return connection


class _Session(Session):
    def __init__(self, connection: Any) -> None:
        self._connection: Any = weakref.ref(connection)  # so that one which is dropped closes at once
        self._libpq, self._is_async = connection.pgconn, isinstance(connection, AsyncConnection)
        self._lock: Any = asyncio.Lock() if self._is_async else threading.Lock()
        self._holder: object = None
        self.error, self.transaction = errors.QueryCanceled, Transaction()

    def in_transaction(self) -> bool:
        connection, status = self._connection(), self._libpq.transaction_status
        # It is active only in a pipeline, where the server has yet to say.
        return not connection.autocommit if status == pq.TransactionStatus.ACTIVE else bool(status)

    async def send(self, sql: str) -> Any:
        kind: Any = AsyncCursor if self._is_async else Cursor
        sent = kind(self._connection()).execute(sql, prepare=False)
        cursor = await sent if self._is_async else sent
        return cursor.pgresult.get_value(0, 0).decode() if sql == SHOW else None

    def discard(self) -> None:
        self._libpq.finish()

    @contextlib.asynccontextmanager
    async def running(self, query: object, *parameters: object) -> AsyncIterator[None]:
        """Threads or tasks may share a connection. None may join a transaction that we began for another."""
        caller = asyncio.current_task() if self._is_async else threading.get_ident()
        if self._holder == caller:  # a user's cursor class calls itself
            yield
            return
        statement = Statement(text_of(query, self._connection()), parameters)
        if self._is_async:
            await self._lock.acquire()
        else:
            self._lock.acquire()
        try:
            self._holder = caller
            # In a pipeline, our own statements would add round trips and change what commits together.
            async with self.transaction.running(self, statement, limit=not self._libpq.pipeline_status):
                yield
        finally:
            self._holder = None
            self._lock.release()

    def committing(self) -> None:
        if self.in_transaction():
            self.transaction.committing()

    @contextlib.contextmanager
    def inside(self, block: Any, *, outermost: bool) -> Iterator[None]:
        """For `transaction()`, whose own statements pass by the cursors."""
        rolls_back = True
        try:
            yield
            rolls_back = block.force_rollback
        finally:
            if rolls_back:
                self.transaction.forget()
            elif outermost:
                self.committing()


def _session(connection: object) -> _Session:
    session: _Session = vars(connection)["_hedgerow"]
    return session


class _Connection(Connection[Any]):
    def commit(self) -> None:
        _session(self).committing()
        super().commit()

    def tpc_prepare(self) -> None:
        _session(self).committing()
        super().tpc_prepare()

    @contextlib.contextmanager
    def transaction(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with blocking(_session(self).running("SAVEPOINT")):
            outermost = not self.pgconn.transaction_status
        with super().transaction(*args, **kwargs) as block, _session(self).inside(block, outermost=outermost):
            yield block


class _AsyncConnection(AsyncConnection[Any]):
    async def commit(self) -> None:
        _session(self).committing()
        await super().commit()

    async def tpc_prepare(self) -> None:
        _session(self).committing()
        await super().tpc_prepare()

    @contextlib.asynccontextmanager
    async def transaction(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with _session(self).running("SAVEPOINT"):
            outermost = not self.pgconn.transaction_status
        async with super().transaction(*args, **kwargs) as block:
            with _session(self).inside(block, outermost=outermost):
                yield block


def _running(cursor: Any, query: object = "FETCH", *parameters: object) -> Any:
    return _session(cursor.connection).running(query, *parameters)


class _Cursor(Cursor[Any]):
    def execute(self, query: Any, *args: Any, **kwargs: Any) -> Any:
        with blocking(_running(self, query, args, kwargs)):
            return super().execute(query, *args, **kwargs)

    def executemany(self, query: Any, *args: Any, **kwargs: Any) -> None:
        with blocking(_running(self, query, args, kwargs)):
            super().executemany(query, *args, **kwargs)

    def stream(self, query: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with blocking(_running(self, query, args, kwargs)):
            yield from super().stream(query, *args, **kwargs)

    @contextlib.contextmanager
    def copy(self, statement: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with blocking(_running(self, statement)), super().copy(statement, *args, **kwargs) as copy:
            yield copy


class _AsyncCursor(AsyncCursor[Any]):
    async def execute(self, query: Any, *args: Any, **kwargs: Any) -> Any:
        async with _running(self, query, args, kwargs):
            return await super().execute(query, *args, **kwargs)

    async def executemany(self, query: Any, *args: Any, **kwargs: Any) -> None:
        async with _running(self, query, args, kwargs):
            await super().executemany(query, *args, **kwargs)

    async def stream(self, query: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        rows: Any = super().stream(query, *args, **kwargs)
        async with _running(self, query, args, kwargs), contextlib.aclosing(rows):
            async for row in rows:
                yield row

    @contextlib.asynccontextmanager
    async def copy(self, statement: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with _running(self, statement), super().copy(statement, *args, **kwargs) as copy:
            yield copy


class _ServerCursor(_Cursor):
    def _limited(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with blocking(_running(self)):
            return getattr(super(), name)(*args, **kwargs)

    def __iter__(self) -> Any:
        return pages(super().__iter__(), self, lambda: blocking(_running(self)))


class _AsyncServerCursor(_AsyncCursor):
    itersize: int

    async def _limited(self, name: str, *args: Any, **kwargs: Any) -> Any:
        async with _running(self):
            return await getattr(super(), name)(*args, **kwargs)

    async def __aiter__(self) -> Any:
        """As `pages` does."""
        rows = super().__aiter__()
        for number in itertools.count():
            async with contextlib.nullcontext() if number % self.itersize else _running(self):
                row = await anext(rows, END)
            if row is END:
                return
            yield row


for _kind, _name in itertools.product((_ServerCursor, _AsyncServerCursor), FETCHES):
    setattr(_kind, _name, functools.partialmethod(vars(_kind)["_limited"], _name))

_BLOCKING = (_Connection, _Cursor, _ServerCursor)
_ASYNC = (_AsyncConnection, _AsyncCursor, _AsyncServerCursor)
