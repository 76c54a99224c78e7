"""Make the ambient deadline bound each PostgreSQL statement that a SQLAlchemy engine runs.

The limit is the server's own `statement_timeout`, set with SET LOCAL so that it ends with the transaction.
Only SHOW and SET are sent first, because a SELECT would fix the transaction's snapshot too early.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from hedgerow._base import clock, repairs
from hedgerow._base.clock import NEVER, kept_back
from hedgerow._base.errors import ConfigError, DeadlineExceeded, blend, needs_extra
from hedgerow._runtime.hop import Limit, Source
from hedgerow._runtime.scope import current_scope

with needs_extra("sqlalchemy"):
    from sqlalchemy import Connection, Dialect, Engine, event
    from sqlalchemy.engine import ExceptionContext
    from sqlalchemy.exc import OperationalError
    from sqlalchemy.ext.asyncio import AsyncEngine

__all__ = ["intercept_engine"]

_AnyEngine = TypeVar("_AnyEngine", bound=Engine | AsyncEngine)

_DRIVERS = ("psycopg", "psycopg2", "asyncpg")
_QUERY_CANCELED = "57014"
_LONGEST_MS = 2**31 - 1
_UNIT_MS = {"": 1, "ms": 1, "s": 1000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}
_TOO_LATE = "the deadline passed before the statement was sent"

_FIRST_WORD = re.compile(r"(?:[\s(]+|--[^\n]*|/\*.*?\*/)*+(\w*)", re.DOTALL)
# Comments, strings of each kind, and quoted names other than the setting's.
_NOT_CODE = re.compile(
    r"""--[^\n]*|/\*.*?(?:\*/|\Z)|\be'(?:[^'\\]|\\.|'')*+'?|'[^']*'?|("statement_timeout")|"[^"]*"?"""
    r"|(?<![\w$])(\$(?!\d)\w*\$).*?(?:\2|\Z)",
    re.DOTALL,
)
_PREPARES_COMMIT = re.compile(r"prepare\s+transaction\b")
_SETS_TIMEOUT = re.compile(r"(?:^|;)\s*(?:re)?set\s+(?:(?:local\s+|session\s+)?\"?statement_timeout|all\b)")
# These must work after the deadline and in a failed transaction, and they undo our setting themselves.
_ENDINGS = ("rollback", "abort", "commit", "end")
# Our setting is lifted before these. A rollback to a savepoint then always finds the user's own.
_BOUNDARIES = ("savepoint", "begin", "start", "discard")
_QUERIES = ("select", "insert", "update", "delete", "merge", "with", "values", "table")
# A statement that starts with any other word does more than SELECT. So may a WITH or an EXPLAIN.
_CHANGE_NOTHING = (
    *("", "select", "values", "table", "with", "explain", "declare", "fetch", "move", "close"),
    *("show", "set", "reset", "release", *_ENDINGS, *_BOUNDARIES),
)
_CHANGES_DATA = re.compile(r"\b(?:(?<!for )(?<!key )update|insert|delete|merge)\b")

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
    for hook in ("do_execute", "do_execute_no_params", "do_executemany"):
        event.listen(dialect, hook, functools.partial(_on_execute, hook))
    event.listen(dialect, "handle_error", _on_error, retval=True)
    blocking = engine.sync_engine if isinstance(engine, AsyncEngine) else engine
    event.listen(blocking, "commit", _on_commit)
    event.listen(blocking, "commit_twophase", _on_commit)
    event.listen(blocking, "after_cursor_execute", _after_execute)
    return engine


class _Timeout:
    """The `statement_timeout` of one connection, for the length of one transaction."""

    def __init__(self) -> None:
        self.own: str | None = None  # the user's value as the server shows it, if that is known
        self.ours = False  # our value is in force in its place
        self.source: Source = "default"  # of the latest statement's limit
        self.fires_at = NEVER  # no cancel before this instant can be ours


_intercepted: weakref.WeakSet[object] = weakref.WeakSet()
_timeouts: weakref.WeakKeyDictionary[object, _Timeout] = weakref.WeakKeyDictionary()
# The transactions in which a handler has done more than SELECT.
_changed: weakref.WeakSet[object] = weakref.WeakSet()


class _Session:
    """Our own statements. They pass by SQLAlchemy's events and log, and the drivers' statement caches."""

    def __init__(self, connection: Connection) -> None:
        self._dialect = connection.dialect
        self._pooled = connection.connection
        self._driver: Any = self._pooled.driver_connection

    def in_transaction(self) -> bool:
        if self._dialect.driver == "asyncpg":
            return bool(self._driver.is_in_transaction())
        return bool(self._driver.info.transaction_status)

    def show(self) -> str:
        """Through SQLAlchemy's cursor, which begins the transaction if one is due."""
        with contextlib.closing(self._pooled.cursor()) as cursor:
            cursor.execute("SHOW statement_timeout")
            return str(cursor.fetchall()[0][0])

    def send(self, sql: str) -> None:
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

    # In both of these, an exception that is no `Exception` makes SQLAlchemy close the connection.

    @contextlib.contextmanager
    def own_transaction(self, setting: str) -> Iterator[None]:
        """Unlike a session's setting, this cannot reach the other clients of a pooler such as PgBouncer."""
        try:
            self.send(f"BEGIN; SET LOCAL {setting}")
            yield
            self.send("COMMIT")
        except Exception:
            self._tidy("ROLLBACK")
            raise

    @contextlib.contextmanager
    def for_a_moment(self, setting: str, own: str) -> Iterator[None]:
        """For statements that may refuse to run in a transaction, such as VACUUM and CALL."""
        # RESET first, so that a value from the server's configuration goes on following it.
        put_back = (
            f"RESET statement_timeout; SELECT set_config('statement_timeout', '{own}', false) "
            f"WHERE current_setting('statement_timeout') <> '{own}'"
        )
        try:
            self.send(f"SET {setting}")
            yield
        except Exception:
            self._tidy(put_back)
            raise
        self._tidy(put_back)

    def _tidy(self, sql: str) -> None:
        """Never raises: the statement's own result or error is what its caller must see."""
        for _ in range(2):  # a very short limit can cancel this too
            with contextlib.suppress(Exception):
                self.send(sql)
                if not self.in_transaction():  # else a rollback would undo it
                    return
        self._pooled.invalidate(soft=True)


def _milliseconds(shown: str) -> float:
    unit = shown.lstrip("0123456789")
    return int(shown.removesuffix(unit)) * _UNIT_MS[unit] or NEVER


def _code(statement: str) -> str:
    return _NOT_CODE.sub(r" \1", statement)


def _sets_timeout(word: str, statement: str, parameters: object) -> bool:
    if not any(sign in statement for sign in ("set_config", "statement_timeout", "reset")):
        return False
    code = statement if word == "do" else _code(statement)  # the string of a DO is run
    if "set_config" in code and "statement_timeout" in f"{statement}{parameters}":
        return True
    return bool(_SETS_TIMEOUT.search(code))


def _first_word(statement: str) -> re.Match[str]:
    first = _FIRST_WORD.match(statement)
    assert first is not None
    return first


def _changes_data(statement: str) -> bool:
    for part in _code(statement.lower()).split(";"):
        word = _first_word(part)[1]
        if word not in _CHANGE_NOTHING or (word in ("with", "explain") and _CHANGES_DATA.search(part)):
            return True
    return False


def _on_commit(connection: Connection, *event_arguments: object) -> None:
    if (hop := current_scope.get().hop) is not None:
        hop.sent("write" if connection.get_transaction() in _changed else "unknown")  # a SELECT can write too


def _after_execute(connection: Connection, cursor: object, statement: str, *rest: object) -> None:
    """Outside a transaction, a statement has committed by the time that it returns."""
    transaction = connection.get_transaction()
    if transaction is not None and transaction in _changed and not _Session(connection).in_transaction():
        if _first_word(statement)[1].lower() not in ("rollback", "abort"):
            _on_commit(connection)
        _changed.discard(transaction)


def _limit_of_statement(transaction: object, statement: str) -> Limit:
    scope, now = current_scope.get(), clock.now()
    changes = scope.hop is not None and _changes_data(statement)
    limit = scope.limit_for("write" if changes else "statement", now)
    if scope.hop is not None and now < limit.hard:
        scope.hop.sent("statement")
        if changes:
            _changed.add(transaction)
    return limit


def _on_execute(hook: str, cursor: Any, statement: str, *rest: Any) -> bool:
    """`rest` is the parameters, if any, and the execution context. True says that the statement has run."""
    connection: Connection = rest[-1].root_connection
    transaction = connection.get_transaction()
    if transaction is None:  # SQLAlchemy is setting the connection up
        return False
    deadline, source, _, _ = _limit_of_statement(transaction, statement)
    if deadline == NEVER and transaction not in _timeouts:
        return False
    session = _Session(connection)
    timeout = _timeouts.get(transaction)
    if timeout is None or not session.in_transaction():
        timeout = _timeouts[transaction] = _Timeout()
    timeout.source = source

    first = _first_word(statement)
    word, text = first[1].lower(), statement[first.start(1) :].lower()
    if word == "release":
        return False
    ends = word in _ENDINGS or _PREPARES_COMMIT.match(text)
    if ends or word in _BOUNDARIES or deadline == NEVER or _sets_timeout(word, text, rest[:-1]):
        del _timeouts[transaction]
        if timeout.ours and not ends:
            session.send(f"SET LOCAL statement_timeout = '{timeout.own}'")
        return False

    setting = _choose(connection.dialect, session, timeout, deadline)
    if setting is None:
        return False
    if session.in_transaction():
        session.send(f"SET LOCAL {setting}")
        return False
    assert timeout.own is not None
    plain = word in _QUERIES and ";" not in _code(text).rstrip("; \t\r\n")
    if plain and hook == "do_executemany" and connection.dialect.driver == "psycopg2":
        # This driver commits row by row. Each string that it sends is a transaction, with the limit in it.
        connection.dialect.do_executemany(cursor, f"SET LOCAL {setting}; {statement}", *rest)
        return True
    with session.own_transaction(setting) if plain else session.for_a_moment(setting, timeout.own):
        getattr(connection.dialect, hook)(cursor, statement, *rest)
    return True


def _choose(dialect: Dialect, session: _Session, timeout: _Timeout, deadline: float) -> str | None:
    """The setting that the next statement needs, if another is in force."""
    if timeout.own is None and clock.now() < deadline:
        timeout.own = session.show()
    now = clock.now()
    if timeout.own is None or now >= deadline:
        # SQLAlchemy would drop the connection on a TimeoutError, so `_on_error` makes it one later.
        raise dialect.loaded_dbapi.OperationalError(_TOO_LATE)
    left = deadline - now
    # The server's error should come before a task is cancelled, which costs its connection.
    left -= kept_back(left)
    limit = max(int(min(left * 1000, _LONGEST_MS)), 1)  # zero would mean no limit
    own = _milliseconds(timeout.own)
    if own <= limit and not timeout.ours:
        return None
    timeout.ours = limit < own
    timeout.fires_at = now + limit / 1000 if timeout.ours else NEVER
    return f"statement_timeout = {min(limit, own)}"


def _on_error(context: ExceptionContext) -> Exception | None:
    error, connection = context.original_exception, context.connection
    if isinstance(error, _DeadlineError):
        context.is_disconnect = False  # it came from a nested statement, such as a column's default
        return None
    if connection is None:
        return None
    transaction = connection.get_transaction()
    if transaction is None or (timeout := _timeouts.get(transaction)) is None:
        return None
    if error.args != (_TOO_LATE,):
        # The server's message is translated, so only the time tells our cancel from someone else's.
        code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        if code != _QUERY_CANCELED or clock.now() < timeout.fires_at:
            return None
    if (hop := current_scope.get().hop) is not None:
        hop.timed_out(timeout.source)
    hidden = connection.engine.hide_parameters
    blended: Exception = _DeadlineError(context.statement, context.parameters, error, hidden)
    return blended
