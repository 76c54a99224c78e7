"""Make the ambient deadline bound each PostgreSQL statement that a SQLAlchemy engine runs."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from hedgerow._base import repairs
from hedgerow._base.clock import NEVER
from hedgerow._base.errors import ConfigError, DeadlineExceeded, blend, needs_extra
from hedgerow._runtime.scope import current_scope
from hedgerow._runtime.steps import finish
from hedgerow._sql.limits import SHOW, Fetches, Session, Transaction, blocking
from hedgerow._sql.statements import Statement

with needs_extra("sqlalchemy"):
    from sqlalchemy import Connection, Engine, event
    from sqlalchemy.engine import ExceptionContext
    from sqlalchemy.exc import OperationalError
    from sqlalchemy.ext.asyncio import AsyncEngine

__all__ = ["intercept_engine"]

_AnyEngine = TypeVar("_AnyEngine", bound=Engine | AsyncEngine)

_DRIVERS = ("psycopg", "psycopg2", "asyncpg")
_DeadlineError = blend(OperationalError, DeadlineExceeded)


def intercept_engine(engine: _AnyEngine) -> _AnyEngine:
    """Give each statement of `engine` at most the time that is left, and return `engine`.

    A statement that runs out of time raises an error that is both a `DeadlineExceeded` and SQLAlchemy's
    `OperationalError`. Engines made by `execution_options()` share this with their origin.

    Args:
        engine: An `Engine` or `AsyncEngine` for PostgreSQL, through psycopg, psycopg2 or asyncpg.
    """
    if not isinstance(engine, Engine | AsyncEngine):
        # Not its repr, as a URL given by mistake holds a password.
        raise ConfigError(f"engine must be an Engine or AsyncEngine, not a {type(engine).__name__}")
    dialect = engine.dialect
    if dialect.name != "postgresql" or dialect.driver not in _DRIVERS:
        raise ConfigError(
            f"engine must use PostgreSQL through {', '.join(_DRIVERS)}, not {dialect.name}+{dialect.driver}"
        )
    if dialect in _intercepted:
        raise ConfigError("this engine is already intercepted by Hedgerow")
    if dialect.driver == "asyncpg":
        repairs.works("sqlalchemy errors")
    _intercepted.add(dialect)
    for hook, listener in _HOOKS.items():
        event.listen(dialect, hook, listener)
    event.listen(dialect, "handle_error", _on_error, retval=True)
    blocking = engine.sync_engine if isinstance(engine, AsyncEngine) else engine
    event.listen(blocking, "commit", _on_commit)
    event.listen(blocking, "commit_twophase", _on_commit)
    event.listen(blocking, "after_cursor_execute", _after_execute)
    return engine


_intercepted: weakref.WeakSet[object] = weakref.WeakSet()
# By SQLAlchemy's own, from the first statement in a handler or under a deadline.
_transactions: weakref.WeakKeyDictionary[object, Transaction] = weakref.WeakKeyDictionary()


class _Session(Session):
    survives = Exception

    def __init__(self, connection: Connection) -> None:
        self._dialect = connection.dialect
        self._pooled = connection.connection
        self._driver: Any = self._pooled.driver_connection
        # SQLAlchemy would drop the connection on a TimeoutError, so `_on_error` makes it one later.
        self.error = self._dialect.loaded_dbapi.OperationalError

    def in_transaction(self) -> bool:
        if self._dialect.driver == "asyncpg":
            return bool(self._driver.is_in_transaction())
        return bool(self._driver.info.transaction_status)

    async def send(self, sql: str) -> Any:
        if sql == SHOW:  # through SQLAlchemy's cursor, which begins the transaction if one is due
            with contextlib.closing(self._pooled.cursor()) as cursor:
                cursor.execute(sql)
                return cursor.fetchall()[0][0]
        # These pass by the drivers' statement caches.
        adapted: Any = self._pooled.dbapi_connection
        if self._dialect.driver == "asyncpg":
            try:
                adapted.run_async(lambda driver: driver.execute(sql))
            except Exception as error:
                if repairs.works("sqlalchemy errors"):
                    adapted._handle_exception(error)  # raises it as the DBAPI error that SQLAlchemy expects
                raise
        elif self._dialect.is_async:
            adapted.run_async(lambda driver: driver.execute(sql, prepare=False))
        elif self._dialect.driver == "psycopg":
            self._driver.execute(sql, prepare=False)
        else:
            with self._driver.cursor() as cursor:
                cursor.execute(sql)

    def discard(self) -> None:
        self._pooled.invalidate(soft=True)


def _known(connection: Connection) -> Transaction | None:
    theirs = connection.get_transaction()
    return None if theirs is None else _transactions.get(theirs)


def _needed(connection: Connection) -> Transaction | None:
    theirs, scope = connection.get_transaction(), current_scope.get()
    # There is none while SQLAlchemy sets the connection up.
    if theirs is not None and (scope.hop is not None or scope.limit < NEVER):
        return _transactions.setdefault(theirs, Transaction())
    return _known(connection)


def _on_commit(connection: Connection, *event_arguments: object) -> None:
    (_known(connection) or Transaction()).committing()


def _after_execute(
    connection: Connection, cursor: object, sql: str, _: object, context: Any, *rest: object
) -> None:
    if (transaction := _known(connection)) and transaction.changed:
        transaction.executed(_Session(connection), Statement(sql))
    if context is not None and context.cursor is cursor and context.execution_options.get("stream_results"):
        context.cursor = Fetches(cursor, functools.partial(_fetching, connection, sql))


@contextlib.contextmanager
def _fetching(connection: Connection, sql: str) -> Iterator[None]:
    if connection.invalidated or (transaction := _needed(connection)) is None:
        yield
        return
    try:
        with blocking(transaction.limiting(_Session(connection), Statement("FETCH"))):
            yield
    except Exception as error:
        if transaction.ran_out_of_time(error):  # SQLAlchemy tells `_on_error` nothing of the first fetch
            raise _DeadlineError(sql, None, error) from error
        raise


def _on_execute(hook: str, cursor: Any, sql: str, *rest: Any) -> bool:
    """`rest` is the parameters, if any, and the execution context. True says that the statement has run."""
    connection: Connection = rest[-1].root_connection
    if (transaction := _needed(connection)) is None:
        return False
    session, statement = _Session(connection), Statement(sql, rest[:-1])
    if (setting := finish(transaction.prepare(session, statement))) is None:
        return False
    is_batch = hook == "do_executemany" and statement.is_one_query()
    if is_batch and connection.dialect.driver == "psycopg2" and not session.in_transaction():
        # This driver commits row by row. Each string that it sends is a transaction, with the limit in it.
        connection.dialect.do_executemany(cursor, f"SET LOCAL {setting}; {sql}", *rest)
    else:
        with blocking(transaction.around(session, statement, setting)):
            _execute(connection.dialect, hook, cursor, sql, *rest)
    return True


def _execute(dialect: Any, hook: str, *arguments: object) -> None:
    """As SQLAlchemy would have gone on: the user's later listeners, and then the dialect."""
    listeners = list(getattr(dialect.dispatch, hook))
    if not any(listener(*arguments) for listener in listeners[listeners.index(_HOOKS[hook]) + 1 :]):
        getattr(dialect, hook)(*arguments)


_HOOKS = {
    hook: functools.partial(_on_execute, hook)
    for hook in ("do_execute", "do_execute_no_params", "do_executemany")
}


def _on_error(context: ExceptionContext) -> Exception | None:
    error, connection = context.original_exception, context.connection
    if isinstance(error, _DeadlineError):  # from a fetch, or a nested statement such as a column's default
        context.is_disconnect = False
        return None
    if connection is None or not ((transaction := _known(connection)) and transaction.ran_out_of_time(error)):
        return None
    hidden = connection.engine.hide_parameters
    blended: Exception = _DeadlineError(context.statement, context.parameters, error, hidden)
    return blended
