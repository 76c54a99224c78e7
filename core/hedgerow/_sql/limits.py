"""Gives each statement the time that is left, as the server's own `statement_timeout`.

The limit is set with SET LOCAL, so that it ends with the transaction. Only SHOW and SET are sent first,
because a SELECT would fix the transaction's snapshot too early. A block or a job may end before the
transaction does, so its limit is taken off after each statement. A request's stays until the next one.

The steps are written once, as coroutines. A blocking driver's never suspend, so `finish` can run them.
"""

import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Protocol

from hedgerow._base import clock
from hedgerow._base.clock import NEVER, kept_back
from hedgerow._base.errors import DeadlineExceeded, blend
from hedgerow._runtime.hop import Source
from hedgerow._runtime.scope import current_scope
from hedgerow._runtime.steps import finish
from hedgerow._sql.statements import BOUNDARIES, Statement

SHOW = "SHOW statement_timeout"
FETCHES = ("fetchone", "fetchmany", "fetchall", "scroll")
END = object()
_QUERY_CANCELED = "57014"
_LONGEST_MS = 2**31 - 1
_UNIT_MS = {"": 1, "ms": 1, "s": 1000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}
_TOO_LATE = "the deadline passed before the statement was sent"


class Session(Protocol):
    """A connection, for our own statements. They pass by the library's hooks and log."""

    error: type[Exception]  # the library's own, for a statement that ran out of time
    survives: type[BaseException] = BaseException  # after any other, the library closes the connection

    def in_transaction(self) -> bool: ...

    async def send(self, sql: str) -> Any:
        """For `SHOW`, give the value, and begin the transaction if one is due."""

    def discard(self) -> None:
        """Make sure that the connection is not used again."""


class Transaction:
    """What is known of a connection's open transaction. It starts afresh whenever there is none."""

    _own: str | None = None  # the user's `statement_timeout` as the server shows it, if that is known
    _ours = False  # our value is in force in its place
    _fires_at = NEVER  # no cancel before this instant can be ours
    _source: Source = "default"  # of the latest statement's limit
    changed = False  # a handler has done more than SELECT in it

    def forget(self) -> None:
        """The user's own value is in force again, and may have changed."""
        self._own, self._ours, self._fires_at = None, False, NEVER

    async def prepare(self, session: Session, statement: Statement, *, limit: bool = True) -> str | None:
        """Set the limit, or refuse a late statement. If it must not stay, give the setting for `around`."""
        if not session.in_transaction():
            self.forget()
            self.changed = False
            limit &= statement.word != "fetch"  # the cursor is held, so its query has run already
        if statement.word in ("release", ""):  # pools check a connection with an empty statement
            return None
        deadline = self._deadline_of(statement)
        if statement.ends_transaction():
            self.forget()  # it must work when late and in a failed transaction, and undoes our setting itself
        elif deadline == NEVER or not limit or statement.word in BOUNDARIES or statement.sets_timeout():
            # A rollback to a savepoint then always finds the user's own.
            await self._restore(session)
            self.forget()
        elif setting := await self._choose(session, deadline):
            hop = current_scope.get().hop
            if self._source == "block" or hop is None or hop.job() or not session.in_transaction():
                return setting
            await session.send(f"SET LOCAL {setting}")
        return None

    async def _restore(self, session: Session) -> None:
        if self._ours and session.in_transaction():
            await session.send(f"SET LOCAL statement_timeout = '{self._own}'")
        self._ours, self._fires_at = False, NEVER

    def _deadline_of(self, statement: Statement) -> float:
        scope, now = current_scope.get(), clock.now()
        changes = scope.hop is not None and statement.changes_data()
        deadline, self._source, _, _ = scope.limit_for("write" if changes else "statement", now)
        if scope.hop is not None and now < deadline:
            scope.hop.sent("statement")
            self.changed |= changes
        return deadline

    async def _choose(self, session: Session, deadline: float) -> str | None:
        """The setting that the next statement needs, if another is in force."""
        if self._own is None and clock.now() < deadline:
            self._own = await session.send(SHOW)
        now = clock.now()
        if self._own is None or now >= deadline:
            raise session.error(_TOO_LATE)
        left = deadline - now
        # The server's error should come before a task is cancelled, which may cost its connection.
        left -= kept_back(left)
        limit = max(int(min(left * 1000, _LONGEST_MS)), 1)  # zero would mean no limit
        unit = self._own.lstrip("0123456789")
        own = int(self._own.removesuffix(unit)) * _UNIT_MS[unit] or NEVER
        if own <= limit and not self._ours:
            return None
        self._ours = limit < own
        self._fires_at = now + limit / 1000 if self._ours else NEVER
        return f"statement_timeout = {min(limit, own)}"

    @contextlib.asynccontextmanager
    async def around(self, session: Session, statement: Statement, setting: str) -> AsyncIterator[None]:
        """Keep `setting` in force for this statement alone."""
        if session.in_transaction():
            await session.send(f"SET LOCAL {setting}")
            yield  # after an error of the server's, the rollback takes it off
            await self._restore(session)
            return
        # A query gets a transaction of its own: a session's setting could reach a pooler's other clients.
        # Others, such as VACUUM and CALL, may refuse to run in one.
        # RESET comes first, so that a value from the server's configuration goes on following it.
        query, own = statement.is_one_query(), self._own
        put_back = (
            f"RESET statement_timeout; SELECT set_config('statement_timeout', '{own}', false) "
            f"WHERE current_setting('statement_timeout') <> '{own}'"
        )
        try:
            await session.send(f"BEGIN; SET LOCAL {setting}" if query else f"SET {setting}")
            yield
            if query:
                await session.send("COMMIT")
        except session.survives as error:
            # Under autocommit, what the server has done stays done even if its caller stops listening.
            ending = "ROLLBACK" if isinstance(error, Exception) else "COMMIT"
            await _tidy(session, ending if query else put_back)
            raise
        if not query:
            await _tidy(session, put_back)

    def executed(self, session: Session, statement: Statement) -> None:
        """Outside a transaction, a statement has committed by the time that it returns."""
        if self.changed and not session.in_transaction() and statement.word not in ("rollback", "abort"):
            self.committing()

    def committing(self) -> None:
        if (hop := current_scope.get().hop) is not None:
            hop.sent("write" if self.changed else "unknown")  # a SELECT can write too
        self.changed = False

    def ran_out_of_time(self, error: BaseException) -> bool:
        """Whether the driver's `error` is our doing. If so, the handler is told."""
        # The server's message is translated, so only the time tells our cancel from someone else's.
        code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
        ours = error.args == (_TOO_LATE,) or (code == _QUERY_CANCELED and clock.now() >= self._fires_at)
        if ours and (hop := current_scope.get().hop) is not None:
            hop.timed_out(self._source)
        return ours

    @contextlib.asynccontextmanager
    async def limiting(
        self, session: Session, statement: Statement, *, limit: bool = True
    ) -> AsyncIterator[None]:
        setting = await self.prepare(session, statement, limit=limit)
        async with self.around(session, statement, setting) if setting else contextlib.nullcontext():
            yield

    @contextlib.asynccontextmanager
    async def running(
        self, session: Session, statement: Statement, *, limit: bool = True
    ) -> AsyncIterator[None]:
        """All the steps, for a library that lets us wrap a statement."""
        try:
            async with self.limiting(session, statement, limit=limit):
                yield
        except session.error as error:
            if self.ran_out_of_time(error.__cause__ or error):  # Django wraps the driver's error
                raise blend(session.error, DeadlineExceeded)(*error.args) from error
            raise
        self.executed(session, statement)


class Fetches:
    """Stands for a server-side cursor, whose query runs as it is fetched. Each fetch is put in a block."""

    def __init__(self, cursor: Any, block: Callable[[], Any]) -> None:
        vars(self).update(_cursor=cursor, _block=block)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._cursor, name)
        return self._block()(member) if name in FETCHES else member

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._cursor, name, value)

    def __iter__(self) -> Iterator[Any]:
        return pages(iter(self._cursor), self._cursor, self._block)


def pages(rows: Iterator[Any], cursor: Any, block: Callable[[], Any]) -> Iterator[Any]:
    """The driver fetches only for the first row of each page, so only that one needs the block."""
    for number in itertools.count():
        with contextlib.nullcontext() if number % cursor.itersize else block():
            row = next(rows, END)
        if row is END:
            return
        yield row


async def _tidy(session: Session, sql: str) -> None:
    """Raises no error: the statement's own result or error is what its caller must see."""
    with contextlib.ExitStack() as unless_tidied:
        unless_tidied.callback(session.discard)
        for _ in range(2):  # a very short limit can cancel this too
            with contextlib.suppress(Exception):
                await session.send(sql)
                if not session.in_transaction():  # else a rollback would undo it
                    unless_tidied.pop_all()
                    return


@contextlib.contextmanager
def blocking(block: contextlib.AbstractAsyncContextManager[None]) -> Iterator[None]:
    finish(block.__aenter__())
    try:
        yield
    except BaseException as error:
        finish(block.__aexit__(type(error), error, error.__traceback__))
        raise
    finish(block.__aexit__(None, None, None))
