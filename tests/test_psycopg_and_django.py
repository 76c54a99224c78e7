"""The deadline on a real PostgreSQL, without SQLAlchemy. test_sqlalchemy.py has more on the shared rules."""

import asyncio
import contextlib
import inspect
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg import sql
from psycopg.rows import dict_row

from hedgerow import ConfigError, DeadlineExceeded, deadline, testing
from hedgerow.psycopg import intercept_connection
from tests.support import Stopwatch, eventually
from tests.test_sqlalchemy import LIMIT, SOURCE, handler, postgres  # noqa: F401

INSERT = "INSERT INTO notes (n) VALUES (1)"
NOTES = "SELECT count(*) FROM notes"


async def done(result):
    return await result if inspect.isawaitable(result) else result


@contextlib.asynccontextmanager
async def entered(block):
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context if hasattr(block, "__aenter__") else stack.enter_context
        yield await done(enter(block))


async def run(connection, query, parameters=None):
    cursor = await done(connection.execute(query, parameters))
    return (await done(cursor.fetchone()))[0] if cursor.description else None


@pytest.fixture
def database(postgres):  # noqa: F811
    postgres.ask("TRUNCATE notes")
    return postgres


@pytest.fixture(params=[psycopg.Connection, psycopg.AsyncConnection], ids=["blocking", "async"])
def kind(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["transactions", "autocommit"])
def autocommit(request):
    return request.param


@pytest.fixture
async def connection(database, kind, autocommit, no_stray_logs):
    plain = await done(kind.connect(f"postgresql://{database.address}", autocommit=autocommit))
    yield intercept_connection(plain)
    await done(plain.close())


async def test_a_slow_statement_ends_on_the_database_and_the_connection_lives(connection, database):
    watch = Stopwatch()
    with pytest.raises(DeadlineExceeded, match="statement timeout") as caught, deadline(0.3):
        await run(connection, "SELECT pg_sleep(30)")
    assert 0.25 < watch.seconds < 5 and database.sleepers() == 0
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), psycopg.errors.QueryCanceled)
    await done(connection.rollback())
    assert await run(connection, LIMIT) == 0
    with deadline(10):
        assert database.ask(LIMIT) == 0, "a connection that is not intercepted"


async def test_each_statement_gets_what_is_left_and_a_late_one_is_not_sent(connection, database):
    with testing.virtual_clock() as clock, deadline(60):
        assert 50_000 < await run(connection, LIMIT) < 60_000
        clock.advance(50)
        assert 0 < await run(connection, sql.SQL("{}").format(sql.SQL(LIMIT))) < 10_000
        assert 0 < await run(connection, LIMIT.encode()) < 10_000
        await run(connection, INSERT)
        clock.advance(11)
        with pytest.raises(DeadlineExceeded, match="before the statement was sent"):
            await run(connection, INSERT)
        await run(connection, "")  # a pool's check
        await done(connection.commit())
    assert (await run(connection, LIMIT), await run(connection, SOURCE)) == (0, "default")
    assert database.ask(NOTES) == 1


async def test_the_users_own_limit_keeps_its_error_and_comes_back(connection):
    await run(connection, "SET statement_timeout = 20000")
    with deadline(10):
        assert await run(connection, LIMIT) < 10_000
    assert await run(connection, LIMIT) == 20_000
    await run(connection, "SET statement_timeout = 100")
    with pytest.raises(psycopg.errors.QueryCanceled) as caught, deadline(10):
        await run(connection, "SELECT pg_sleep(30)")
    assert not isinstance(caught.value, DeadlineExceeded)


@pytest.mark.parametrize("inner", [None, 20])
async def test_transaction_blocks_bring_back_no_old_limit(connection, inner):
    async with entered(connection.transaction()):
        await run(connection, "SET LOCAL statement_timeout = 50000")
        with deadline(10):
            await run(connection, LIMIT)
        async with entered(connection.transaction()):
            with deadline(inner):
                await run(connection, LIMIT)
            raise psycopg.Rollback
        assert await run(connection, LIMIT) == 50_000
        with deadline(10):
            await run(connection, LIMIT)
    async with entered(connection.transaction()):
        assert await run(connection, LIMIT) == 0


async def test_a_commit_of_changed_data_makes_the_request_a_write(connection, autocommit):
    with handler("read") as request:
        assert 0 < await run(connection, LIMIT) < 5000
        await done(connection.commit())
        async with entered(connection.transaction(force_rollback=True)), entered(connection.transaction()):
            assert await run(connection, f"WITH added AS ({INSERT}) {LIMIT}") == 0
        await done(connection.commit())
        assert not request.is_write
        await run(connection, INSERT)
        assert request.is_write == autocommit
        await done(connection.commit())
        assert request.is_write and await run(connection, LIMIT) == 0
        await done(connection.commit())
    with handler("read") as request:
        async with entered(connection.transaction()):
            await run(connection, INSERT)
            assert not request.is_write
        assert request.is_write


async def test_the_other_ways_to_run_a_statement(connection, database):
    cursor = connection.cursor()
    with deadline(10):
        await done(cursor.executemany(f"INSERT INTO notes (n) SELECT ({LIMIT}) + %s", [(0,), (0,)]))
        async with entered(cursor.copy(f"COPY ({LIMIT}) TO STDOUT")) as copy:
            copied = int((await done(copy.read_row()))[0])
            await done(copy.read_row())
        rows = cursor.stream(LIMIT)
        streamed = [row async for row in rows] if inspect.isasyncgen(rows) else list(rows)
        async with entered(connection.transaction()), entered(connection.cursor("named")) as named:
            await done(named.execute(LIMIT))
            fetched = await done(named.fetchone())
    await done(connection.commit())
    assert all(0 < each < 10_000 for each in (copied, streamed[0][0], fetched[0]))
    assert database.ask(f"{NOTES} WHERE n BETWEEN 1 AND 10000") == 2
    assert await run(connection, LIMIT) == 0


@pytest.mark.parametrize("autocommit", [False])
async def test_a_fetch_or_an_unseen_cursor_never_gets_an_earlier_limit(connection):
    is_async = isinstance(connection, psycopg.AsyncConnection)
    raw = (psycopg.AsyncClientCursor if is_async else psycopg.ClientCursor)(connection)
    async with entered(connection.cursor("named")) as named:
        with deadline(10):
            await done(
                named.execute("SELECT current_setting('statement_timeout') FROM generate_series(1, 7)")
            )
        assert await run(raw, LIMIT) == 0 and await done(named.fetchone()) == ("0",)
        with handler("read"):
            await run(connection, LIMIT)
        assert await done(named.fetchmany(size=1)) == [("0",)]
        named.itersize = 2
        with deadline(10):
            rows = [row async for row in named] if is_async else list(named)
        assert len(rows) == 5 and ("0",) not in rows and await run(raw, LIMIT) == 0
        await done(named.execute("SELECT pg_sleep(30)"))
        with pytest.raises(DeadlineExceeded), deadline(0.2):
            await done(named.fetchall())


async def test_a_stream_that_is_left_early_keeps_its_write(connection, database):
    with deadline(10):
        rows = connection.cursor().stream(f"{INSERT} RETURNING n")
        await done(anext(rows) if inspect.isasyncgen(rows) else next(rows))
        await done(rows.aclose() if inspect.isasyncgen(rows) else rows.close())
    if not connection.autocommit:
        await done(connection.commit())
    assert database.ask(NOTES) == 1


async def test_a_pipeline_runs_as_it_would_without_us(connection, database):
    with deadline(10):
        await run(connection, LIMIT)
        async with entered(connection.pipeline()):
            await done(connection.execute(INSERT))
            async with entered(connection.transaction()):
                await done(connection.execute(INSERT))
            cursor = await done(connection.execute(LIMIT))
            assert await done(cursor.fetchone()) == (0,)
    await done(connection.commit())
    assert database.ask(NOTES) == 2
    with handler("read") as request:
        async with entered(connection.pipeline()):
            await done(connection.execute(INSERT))
        await done(connection.commit())
        assert request.is_write


@pytest.mark.parametrize("autocommit", [True])
async def test_callers_that_share_a_connection_do_not_roll_back_each_others_writes(connection, database):
    async def work(number):
        for _ in range(10):
            with contextlib.suppress(psycopg.errors.DivisionByZero), deadline(30 if number % 2 else None):
                await run(connection, "SELECT 1 / 0" if number % 2 else INSERT)

    if isinstance(connection, psycopg.AsyncConnection):
        await asyncio.gather(*map(work, range(4)))
    else:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda number: asyncio.run(work(number)), range(4)))
    assert database.ask(NOTES) == 20


@pytest.mark.parametrize(("kind", "autocommit"), [(psycopg.AsyncConnection, True)])
async def test_a_cancelled_statement_leaves_no_transaction_open(connection, database):
    with deadline(30):
        task = asyncio.create_task(run(connection, "SELECT pg_sleep(30)"))
    await eventually(database.sleepers)
    task.cancel()
    await asyncio.wait([task])
    await run(connection, INSERT)
    assert task.cancelled() and database.ask(NOTES) == 1


def test_the_users_own_classes_are_kept(database):
    class OneByOne(psycopg.ClientCursor):
        def executemany(self, query, rows):
            for row in rows:
                self.execute(query, row)

    url = f"postgresql://{database.address}"
    with psycopg.connect(url, cursor_factory=OneByOne, row_factory=dict_row) as connection, deadline(10):
        cursor = intercept_connection(intercept_connection(connection)).cursor()
        cursor.executemany(f"{LIMIT} AND %s", [(True,)])
        assert isinstance(cursor, OneByOne) and 0 < cursor.fetchone()["setting"] < 10_000


def test_anything_but_a_connection_is_refused_without_showing_it():
    with pytest.raises(ConfigError, match=r"psycopg 3, not a str$"):
        intercept_connection("postgresql://user:secret@127.0.0.1/shop")


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_django(database, driver):
    """In a process of its own, since Django's settings and its driver are chosen once."""
    port = database.address.partition(":")[2].partition("/")[0]
    command = [sys.executable, "-m", "tests.django_orm", driver, port]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.strip() == driver
