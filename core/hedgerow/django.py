"""Make the ambient deadline bound each PostgreSQL statement of Django's ORM."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from hedgerow._base.errors import ConfigError, needs_extra
from hedgerow._sql.limits import SHOW, Fetches, Session, Transaction, blocking
from hedgerow._sql.statements import Statement, text_of

with needs_extra("django"):
    from django.db import OperationalError, connections
    from django.db.backends.signals import connection_created

__all__ = ["intercept_databases"]


def intercept_databases() -> None:
    """Give each statement on Django's PostgreSQL databases at most the time that is left.

    Call it at start-up, as in an `AppConfig.ready`. Other databases are left alone. A statement that runs out
    of time raises an error that is both a `DeadlineExceeded` and Django's `OperationalError`.
    """
    if not any(connection.vendor == "postgresql" for connection in connections.all()):
        raise ConfigError("intercept_databases needs a PostgreSQL database, and settings.DATABASES has none")
    connection_created.connect(_intercept)
    for connection in connections.all():
        _intercept(connection)


def _intercept(connection: Any, **signal: object) -> None:
    wrappers = connection.execute_wrappers
    if connection.vendor == "postgresql" and not any(isinstance(each, _Wrapper) for each in wrappers):
        # First, since an `execute_wrapper()` block that is open now will remove the last.
        wrappers.insert(0, _Wrapper(connection))


class _Wrapper(Session):
    error = OperationalError

    def __init__(self, connection: Any) -> None:
        self._connection, self._transaction = connection, Transaction()
        # Not `on_commit`, which needs `atomic`, and whose callbacks users' tests count.
        self._commit, connection.commit = connection.commit, self.commit

    def __call__(
        self, execute: Callable[..., Any], sql: Any, parameters: Any, many: bool, context: Any
    ) -> Any:
        self._connection.validate_no_broken_transaction()
        with self._running(sql, parameters):
            result = execute(sql, parameters, many, context)
        if getattr(cursor := context["cursor"].cursor, "name", None) and not isinstance(cursor, Fetches):
            context["cursor"].cursor = Fetches(cursor, self._running)
        return result

    @contextlib.contextmanager
    def _running(self, sql: Any = "FETCH", parameters: Any = None) -> Iterator[None]:
        errors = self._connection.wrap_database_errors
        with errors:
            statement = Statement(text_of(sql, self._connection.connection), parameters)
        with blocking(self._transaction.running(self, statement)), errors:
            yield

    def commit(self) -> None:
        if self.in_transaction():
            self._transaction.committing()
        self._commit()

    def in_transaction(self) -> bool:
        driver = self._connection.connection
        return driver is not None and bool(driver.info.transaction_status)

    async def send(self, sql: str) -> Any:
        with self._connection.wrap_database_errors, self._connection.connection.cursor() as cursor:
            cursor.execute(sql)
            return cursor.fetchone()[0] if sql == SHOW else None

    def discard(self) -> None:
        self._connection.close()
