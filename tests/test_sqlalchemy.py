"""The deadline on a real PostgreSQL, through each driver."""

import asyncio
import contextlib
import functools
import inspect
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import fastapi
import httpx
import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy import exc, orm
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

import hedgerow
from hedgerow import ConfigError, DeadlineExceeded, deadline, job, testing
from hedgerow.adapter import Request, Server
from hedgerow.sqlalchemy import intercept_engine
from hedgerow_http import HedgerowMiddleware
from tests.support import Stopwatch, eventually, free_port, program
from tests.support.servers import uvicorn_serving

ASYNC_DRIVERS = ["asyncpg", "psycopg_async"]
# Reads the setting from inside a statement.
LIMIT = "SELECT setting::int FROM pg_settings WHERE name = 'statement_timeout'"
SOURCE = LIMIT.replace("setting::int", "source")


class Postgres:
    def __init__(self, port, log):
        self.address = f"tester@127.0.0.1:{port}/postgres"
        self.log = log

    def ask(self, sql):
        with psycopg.connect(f"postgresql://{self.address}", autocommit=True) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchone()[0] if cursor.description else None

    def sleepers(self, what="*"):
        return self.ask(f"SELECT count({what}) FROM pg_stat_activity WHERE wait_event = 'PgSleep'")

    def is_up(self):
        with contextlib.suppress(psycopg.OperationalError):
            return self.ask("SELECT true")


def wait_until(condition):
    watch = Stopwatch()
    while not condition():
        assert watch.seconds < 30
        time.sleep(0.01)


@pytest.fixture(scope="module")
def postgres():
    initdb = Path(program("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))).resolve()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        data, log, port = f"{folder}/data", Path(folder, "log"), free_port()
        create = [initdb, data, "--username=tester", "--auth=trust", "--no-sync", "--no-locale", "-EUTF8"]
        subprocess.run(create, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        start = [initdb.with_name("postgres"), "-D", data, "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        start.append("--max_prepared_transactions=2")
        with log.open("w") as output:
            process = subprocess.Popen([*start, "--log_statement=all"], user=user, cwd=folder, stderr=output)
        try:
            server = Postgres(port, log)
            wait_until(server.is_up)
            server.ask("CREATE TABLE notes (id serial PRIMARY KEY, n int)")
            yield server
        finally:
            process.send_signal(signal.SIGINT)
            process.wait(30)


@pytest.fixture(params=["psycopg", "psycopg2", *ASYNC_DRIVERS])
def driver(request):
    return request.param


@pytest.fixture(params=["READ COMMITTED"])
def isolation(request):
    return request.param


either_mode = pytest.mark.parametrize("isolation", ["READ COMMITTED", "AUTOCOMMIT"])


@pytest.fixture
async def public_engine(postgres, driver, isolation, no_stray_logs):
    """Its pool has one connection, so every checkout shows what the last one left behind."""
    postgres.ask("TRUNCATE notes")
    create = create_async_engine if driver in ASYNC_DRIVERS else sa.create_engine
    url = f"postgresql+{driver}://{postgres.address}"
    engine = create(url, pool_size=1, max_overflow=0, isolation_level=isolation)
    assert intercept_engine(engine) is engine
    yield engine
    if inspect.isawaitable(closing := engine.dispose()):
        await closing


@pytest.fixture
def engine(public_engine):
    return getattr(public_engine, "sync_engine", public_engine)


def on_every_driver(test):
    """Runs a blocking test as `run_sync` would, which lets it drive the async engines too."""

    @functools.wraps(test)
    async def run(**fixtures):
        await greenlet_spawn(test, **fixtures)

    return run


def run(connection, sql, parameters=None):
    result = connection.execute(sa.text(sql), parameters)
    return result.scalar() if result.returns_rows else None


@either_mode
@on_every_driver
def test_a_slow_statement_ends_on_the_database_and_the_connection_lives(engine, postgres):
    with engine.connect() as connection:
        backend = run(connection, "SELECT pg_backend_pid()")
        watch = Stopwatch()
        with pytest.raises(DeadlineExceeded, match="statement timeout") as caught, deadline(0.3):
            run(connection, "SELECT pg_sleep(30)")
        assert 0.25 < watch.seconds < 3 and postgres.sleepers() == 0
        assert isinstance(caught.value, exc.OperationalError)
        assert caught.value.statement == "SELECT pg_sleep(30)" and caught.value.orig is caught.value.__cause__
    with engine.connect() as connection:
        assert (run(connection, "SELECT pg_backend_pid()"), run(connection, LIMIT)) == (backend, 0)


@either_mode
@pytest.mark.parametrize("ending", ["commit", "rollback", "close"])
@on_every_driver
def test_nothing_stays_set(engine, ending):
    with engine.connect() as connection, deadline(10):
        assert 5000 < run(connection, LIMIT) < 10_000
        getattr(connection, ending)()
    with engine.connect() as connection:
        assert (run(connection, LIMIT), run(connection, SOURCE)) == (0, "default")


@either_mode
@on_every_driver
def test_each_statement_gets_what_is_left_and_none_without_a_deadline(engine):
    with engine.connect() as connection, testing.virtual_clock() as clock:
        with deadline(100):
            assert 95_000 < run(connection, LIMIT) < 100_000
            clock.advance(60)
            assert 35_000 < run(connection, LIMIT) < 40_000
            with hedgerow.detached():
                assert run(connection, LIMIT) == 0
            with deadline(10):
                assert run(connection, LIMIT) < 10_000
            assert run(connection, LIMIT) > 30_000
        assert run(connection, LIMIT) == 0
        with deadline(1e12):
            assert run(connection, LIMIT) == 2**31 - 1


@either_mode
@pytest.mark.parametrize(
    ("setter", "parameters"),
    [
        ("SET statement_timeout = '1min'", None),
        ("/* mine */ set session STATEMENT_TIMEOUT to 60000", None),
        ("SELECT set_config(:name, '60s', false)", {"name": "statement_timeout"}),
    ],
)
@on_every_driver
def test_the_users_own_limit_only_shrinks_and_comes_back(engine, setter, parameters):
    with engine.begin() as connection:
        with deadline(100):
            run(connection, "SELECT 1")
            run(connection, setter, parameters)
            assert run(connection, LIMIT) == 60_000
            with deadline(10):
                assert run(connection, LIMIT) < 10_000
            assert run(connection, LIMIT) == 60_000
        with deadline(10):
            run(connection, "SELECT 1")
    with engine.connect() as connection:
        assert run(connection, LIMIT) == 60_000
        with deadline(10):
            run(connection, "RESET ALL")
        assert run(connection, LIMIT) == 0


@on_every_driver
def test_a_local_limit_of_the_users_stays_local(engine):
    with engine.connect() as connection:
        run(connection, "SET LOCAL statement_timeout = '1min'")
        with deadline(10):
            run(connection, "SELECT 1")
        assert run(connection, LIMIT) == 60_000
        connection.commit()
        assert run(connection, LIMIT) == 0


@either_mode
@on_every_driver
def test_the_users_own_limit_keeps_its_error(engine):
    with engine.connect() as connection:
        run(connection, "SET statement_timeout = 200")
        with pytest.raises(exc.DBAPIError, match="statement timeout") as caught, deadline(10):
            run(connection, "SELECT pg_sleep(30)")
    assert not isinstance(caught.value, DeadlineExceeded)


@either_mode
@on_every_driver
def test_someone_elses_cancel_keeps_its_error(engine, postgres):
    canceller = threading.Thread(
        target=wait_until, args=[lambda: postgres.sleepers("pg_cancel_backend(pid)")]
    )
    canceller.start()
    with engine.connect() as connection:
        with pytest.raises(exc.DBAPIError, match="user request") as caught, deadline(20):
            run(connection, "SELECT pg_sleep(30)")
        canceller.join()
        connection.rollback()
        assert not isinstance(caught.value, DeadlineExceeded) and run(connection, LIMIT) == 0


@either_mode
@on_every_driver
def test_after_the_deadline_nothing_is_sent(engine, postgres):
    with deadline(0), engine.connect() as connection:
        with pytest.raises(DeadlineExceeded, match="before the statement was sent") as caught:
            run(connection, "INSERT INTO notes (n) VALUES (1)")
        assert isinstance(caught.value, exc.OperationalError) and not connection.invalidated
        connection.commit()
    assert postgres.ask("SELECT count(*) FROM notes") == 0


@either_mode
@on_every_driver
def test_less_than_a_millisecond_is_not_unlimited(engine, monkeypatch):
    with engine.connect() as connection:
        monkeypatch.setattr("hedgerow._base.clock.now", lambda: 0.0)
        with pytest.raises(exc.DBAPIError, match="statement timeout"), deadline(0.0004):
            run(connection, "SELECT pg_sleep(10)")
    with engine.connect() as connection:
        assert run(connection, LIMIT) == 0


@on_every_driver
def test_a_savepoint_is_rolled_back_after_the_deadline_and_the_rest_commits(engine, postgres):
    with engine.begin() as connection:
        with deadline(20):
            run(connection, "INSERT INTO notes (n) VALUES (1)")
            with pytest.raises(DeadlineExceeded), deadline(0.1), connection.begin_nested():
                try:
                    run(connection, "SELECT pg_sleep(30)")
                finally:
                    time.sleep(0.05)
        assert run(connection, LIMIT) == 0
    assert postgres.ask("SELECT count(*) FROM notes") == 1


@pytest.mark.parametrize("ending", ["commit", "rollback"])
@pytest.mark.parametrize("inner", [None, 10])
@on_every_driver
def test_a_savepoint_brings_back_no_old_limit(engine, ending, inner):
    with engine.connect() as connection:
        with deadline(20):
            run(connection, "SELECT 1")
            savepoint = connection.begin_nested()
        with deadline(inner):
            run(connection, "SELECT 1")
            getattr(savepoint, ending)()
        assert run(connection, LIMIT) == 0


@pytest.mark.parametrize("later", [None, 10])
@on_every_driver
def test_a_failed_transaction_fails_as_it_would_without_us(engine, later):
    with engine.connect() as connection:
        with pytest.raises(exc.DBAPIError, match="division by zero") as first, deadline(10):
            run(connection, "SELECT 1 / 0")
        with pytest.raises(exc.DBAPIError, match="transaction is aborted") as second, deadline(later):
            run(connection, "SELECT 2")
        assert not isinstance(first.value, DeadlineExceeded) and second.value.statement == "SELECT 2"
        connection.rollback()
        assert run(connection, LIMIT) == 0


@pytest.mark.parametrize("isolation", ["AUTOCOMMIT"])
@pytest.mark.parametrize("ending", ["COMMIT", "ROLLBACK"])
@on_every_driver
def test_autocommit_stays_outside_transactions_unless_the_user_begins_one(engine, ending):
    with engine.connect() as connection:
        with deadline(20):
            run(connection, "VACUUM notes")
            run(connection, "BEGIN")
            assert 0 < run(connection, LIMIT) < 20_000
            run(connection, ending)
            assert 0 < run(connection, LIMIT) < 20_000
        assert run(connection, LIMIT) == 0


@pytest.mark.parametrize("isolation", ["AUTOCOMMIT"])
@on_every_driver
def test_an_autocommitted_query_sets_nothing_for_the_session(engine, postgres):
    """Behind a pooler, the session is shared with strangers."""
    start = len(postgres.log.read_text())
    with engine.connect() as connection, deadline(20):
        run(connection, "INSERT INTO notes (n) VALUES (1);")
        assert postgres.ask("SELECT count(*) FROM notes") == 1
    assert "SET statement_timeout" not in postgres.log.read_text()[start:]


@pytest.mark.parametrize("isolation", ["AUTOCOMMIT"])
@on_every_driver
def test_an_autocommitted_procedure_may_commit_and_is_bounded(engine, postgres):
    body = "BEGIN INSERT INTO notes (n) VALUES (1); COMMIT; PERFORM pg_sleep(30); END"
    with engine.connect() as connection:
        for own in (0, 60_000):
            with pytest.raises(DeadlineExceeded), deadline(1):
                run(connection, f"DO '{body}'")
            assert run(connection, LIMIT) == own
            assert run(connection, SOURCE) == ("session" if own else "default")
            run(connection, "SET statement_timeout = 60000")
    assert postgres.ask("SELECT count(*) FROM notes") == 2


@pytest.mark.parametrize("isolation", ["AUTOCOMMIT"])
@on_every_driver
def test_a_deferred_constraint_still_fails_an_autocommitted_statement(engine):
    with engine.connect() as connection, deadline(20):
        run(connection, "CREATE TEMP TABLE once (n int UNIQUE INITIALLY DEFERRED)")
        with pytest.raises(exc.IntegrityError):
            run(connection, "INSERT INTO once VALUES (1), (1)")
        assert run(connection, "SELECT count(*) FROM once") == 0


@on_every_driver
def test_the_snapshot_is_not_taken_early(engine, postgres):
    with engine.connect() as connection, deadline(20):
        run(connection, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        run(connection, "LOCK notes IN ACCESS SHARE MODE")
        postgres.ask("INSERT INTO notes (n) VALUES (1)")
        assert run(connection, "SELECT count(*) FROM notes") == 1


@on_every_driver
def test_a_commit_is_never_cut_short(engine, postgres):
    with engine.begin() as connection:
        run(connection, "CREATE TEMP TABLE slow (n int)")
        body = "BEGIN PERFORM pg_sleep(0.6); INSERT INTO notes (n) VALUES (1); RETURN NULL; END"
        run(connection, f"CREATE FUNCTION pg_temp.f() RETURNS trigger LANGUAGE plpgsql AS '{body}'")
        when = "AFTER INSERT ON slow INITIALLY DEFERRED FOR EACH ROW"
        run(connection, f"CREATE CONSTRAINT TRIGGER t {when} EXECUTE FUNCTION pg_temp.f()")
    with deadline(0.5), engine.begin() as connection:
        run(connection, "INSERT INTO slow VALUES (1)")
    assert postgres.ask("SELECT count(*) FROM notes") == 1


@either_mode
@on_every_driver
def test_executemany(engine, postgres):
    insert = "INSERT INTO notes (n) SELECT 1 FROM pg_sleep(:seconds)"
    with engine.begin() as connection, deadline(20):
        run(connection, insert, [{"seconds": 0}] * 3)
    assert postgres.ask("SELECT count(*) FROM notes") == 3
    with engine.connect() as connection:
        with pytest.raises(DeadlineExceeded), deadline(0.1):
            run(connection, insert, [{"seconds": 0}, {"seconds": 30}])
        connection.rollback()
        assert run(connection, LIMIT) == 0


@either_mode
@on_every_driver
def test_a_statement_with_no_parameters_at_all(engine):
    with engine.connect() as connection, deadline(10):
        assert 0 < connection.execution_options(no_parameters=True).exec_driver_sql(LIMIT).scalar() < 10_000


@on_every_driver
def test_a_server_side_cursor(engine):
    rows = "SELECT n, pg_sleep(CASE n WHEN 300 THEN 30 ELSE 0 END) FROM generate_series(1, 300) n"
    seen = []
    with engine.connect() as connection:
        streamed = sa.text(rows).execution_options(yield_per=100)
        with pytest.raises(DeadlineExceeded) as caught, deadline(0.5), connection.execute(streamed) as result:
            seen.extend(row.n for row in result)
        assert seen[:100] == list(range(1, 101)) and isinstance(caught.value, exc.OperationalError)
        connection.rollback()
        assert run(connection, LIMIT) == 0


class Base(orm.DeclarativeBase):
    pass


class Row(Base):
    __tablename__ = "notes"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    n: orm.Mapped[int]


@either_mode
@on_every_driver
def test_the_orm(engine):
    with orm.Session(engine) as session, deadline(20):
        session.add_all(rows := [Row(n=n) for n in range(3)])
        session.flush()
        for row in rows:
            row.n += 10
        session.commit()
        assert sorted(session.scalars(sa.select(Row.n))) == [10, 11, 12]
        session.add(Row(n=4))
        with pytest.raises(DeadlineExceeded), deadline(0):
            session.commit()


@on_every_driver
def test_a_default_that_runs_as_its_own_statement(engine):
    key = sa.Column("id", sa.Integer, sa.Sequence("notes_id_seq"), primary_key=True)
    table = sa.Table("notes", sa.MetaData(), key, implicit_returning=False)
    with engine.connect() as connection:
        with pytest.raises(DeadlineExceeded), deadline(0):
            connection.execute(table.insert())
        assert not connection.invalidated


@either_mode
@on_every_driver
def test_a_lost_connection_is_still_noticed(engine, postgres):
    with engine.connect() as connection, deadline(20):
        postgres.ask(f"SELECT pg_terminate_backend({run(connection, 'SELECT pg_backend_pid()')}, 5000)")
        with pytest.raises(exc.DBAPIError) as caught:
            run(connection, "SELECT 1")
        assert caught.value.connection_invalidated


@pytest.mark.parametrize(
    ("isolation", "bare", "extra"), [("READ COMMITTED", 5, (4, 7)), ("AUTOCOMMIT", 3, (9, 9))]
)
@on_every_driver
def test_round_trips(engine, postgres, bare, extra):
    def received(block):
        before = postgres.log.read_text().count("LOG:")
        with engine.begin() as connection, block:
            for _ in range(3):
                run(connection, "SELECT 1")
        return postgres.log.read_text().count("LOG:") - before

    received(deadline(20))
    assert received(deadline(None)) == bare
    assert (received(handler("read")) - bare, received(deadline(20)) - bare) == extra


@on_every_driver
def test_the_users_later_listeners_still_run(engine):
    seen = []
    with engine.connect() as connection, deadline(10):
        sa.event.listen(engine, "do_execute", lambda cursor, sql, *rest: seen.append(sql))
        assert 0 < connection.execute(sa.text(LIMIT)).scalar() < 10_000 and seen == [LIMIT]


@on_every_driver
def test_the_first_fetch_of_a_server_side_cursor(engine):
    with engine.connect() as connection:
        with pytest.raises(DeadlineExceeded), deadline(0.3):
            connection.execute(sa.text("SELECT pg_sleep(30)").execution_options(yield_per=1))
        connection.rollback()
        assert run(connection, LIMIT) == 0


@pytest.mark.parametrize("block", [lambda: deadline(10), lambda: job("step", timeout=10)])
@on_every_driver
def test_a_block_that_has_ended_limits_no_fetch_and_no_raw_statement(engine, block):
    limits = "SELECT current_setting('statement_timeout') FROM generate_series(1, 300)"
    with engine.connect() as connection:
        with block():
            rows = connection.execute(sa.text(limits).execution_options(yield_per=100)).scalars()
            assert next(rows) != "0"
        with contextlib.closing(connection.connection.cursor()) as raw:
            raw.execute(LIMIT)
            assert raw.fetchone()[0] == 0
        assert list(rows)[-1] == "0"


@on_every_driver
def test_the_error_hides_parameters_as_the_engine_does(engine):
    engine.hide_parameters = True
    with engine.connect() as connection, pytest.raises(DeadlineExceeded) as caught, deadline(0):
        run(connection, "SELECT :word", {"word": "hunter2"})
    assert "hunter2" not in str(caught.value) and "SELECT" in str(caught.value)


@pytest.mark.parametrize("driver", ["psycopg"])
def test_the_error_survives_pickling(engine):
    with engine.connect() as connection, pytest.raises(DeadlineExceeded) as caught, deadline(0):
        run(connection, "SELECT 1")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))


@either_mode
@pytest.mark.parametrize("driver", ASYNC_DRIVERS)
@pytest.mark.parametrize("ending", [deadline, asyncio.timeout])
async def test_an_async_block_that_ends_leaves_nothing_behind(public_engine, postgres, ending):
    with pytest.raises(TimeoutError), deadline(20):
        async with public_engine.connect() as connection, ending(0.3):
            await connection.execute(sa.text("SELECT pg_sleep(10)"))
    async with public_engine.connect() as connection:
        assert await connection.scalar(sa.text(LIMIT)) == 0
    watch = Stopwatch()
    await asyncio.to_thread(wait_until, lambda: not postgres.sleepers())
    assert watch.seconds < 5


async def test_intercepting_twice_is_refused(public_engine, engine):
    for same in (public_engine, engine, public_engine.execution_options(logging_token="copy")):
        with pytest.raises(ConfigError, match="already intercepted"):
            intercept_engine(same)


def test_anything_but_a_postgresql_engine_is_refused():
    with pytest.raises(ConfigError, match=r"must use PostgreSQL .* not sqlite\+pysqlite"):
        intercept_engine(sa.create_engine("sqlite://"))
    with pytest.raises(ConfigError, match=r"must be an Engine or AsyncEngine, not a str$"):
        intercept_engine("postgresql://user:secret@127.0.0.1/db")


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    monkeypatch.delitem(sys.modules, "hedgerow.sqlalchemy")
    with pytest.raises(ModuleNotFoundError, match=r"hedgerow\[sqlalchemy]"):
        __import__("hedgerow.sqlalchemy")


@on_every_driver
def test_a_two_phase_commit_goes_through_after_the_deadline(engine, postgres):
    with engine.connect() as connection, testing.virtual_clock() as clock:
        transaction = connection.begin_twophase()
        with deadline(100):
            run(connection, "INSERT INTO notes (n) VALUES (1)")
            clock.advance(101)
            transaction.prepare()
            transaction.commit()
    assert postgres.ask("SELECT count(*) FROM notes") == 1


@pytest.mark.parametrize("isolation", ["AUTOCOMMIT"])
@on_every_driver
def test_a_deadline_does_not_change_what_a_failed_executemany_keeps(engine, postgres):
    kept = []
    for block in (contextlib.nullcontext(), deadline(30)):
        with engine.connect() as connection, block, pytest.raises(exc.IntegrityError):
            run(connection, "INSERT INTO notes (id) VALUES (:id)", [{"id": 1}, {"id": 2}, {"id": 1}])
        kept.append(postgres.ask("WITH gone AS (DELETE FROM notes RETURNING 1) SELECT count(*) FROM gone"))
    assert kept[0] == kept[1]


@either_mode
@pytest.mark.parametrize(
    "words",
    [
        "AND 'x; reset all' <> ''",
        "AND 'it''s; set statement_timeout = 0' <> ''",
        r"AND E'\'; reset all' <> ''",
        "AND $a$ ' $$; reset all $a$ <> 'set_config'",
        "/* ; reset all */ -- ; reset all",
    ],
)
@on_every_driver
def test_words_in_a_string_or_comment_set_nothing(engine, words):
    with engine.connect() as connection, deadline(10):
        assert 5000 < run(connection, f"{LIMIT} {words}") < 10_000


@contextlib.contextmanager
def handler(safety, **options):
    with Request(Server("http", **options), {"x-request-timeout-ms": "5000"}, declared=safety) as request:
        yield request.deadline


def insert(engine, isolation, *, commit=True):
    with engine.connect() as connection:
        run(connection, "INSERT INTO notes (n) VALUES (1)")
        if isolation != "AUTOCOMMIT" and commit:
            connection.commit()


@either_mode
@on_every_driver
def test_a_read_frees_its_lock_after_the_deadline(engine, postgres):
    with testing.virtual_clock() as clock, handler("read") as deadline, engine.connect() as connection:
        run(connection, "SELECT pg_advisory_lock(7)")
        assert 0 < run(connection, LIMIT) < 5000
        clock.advance(6)
        assert run(connection, "SELECT pg_advisory_unlock(7)")
        assert run(connection, LIMIT) == 0
        connection.commit()
    assert not deadline.is_write
    assert postgres.ask("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == 0


@either_mode
@on_every_driver
def test_a_late_read_may_not_start_a_query_but_may_record_something(engine, postgres, isolation):
    with testing.virtual_clock() as clock, handler("read"):
        clock.advance(6)
        with engine.connect() as connection, pytest.raises(DeadlineExceeded):
            run(connection, "WITH n AS (SELECT 'insert' FOR UPDATE) SELECT * FROM n")
        insert(engine, isolation)
    assert postgres.ask("SELECT count(*) FROM notes") == 1


@on_every_driver
def test_only_a_commit_makes_the_request_a_write(engine):
    with handler("read") as deadline:
        insert(engine, None, commit=False)
        assert not deadline.is_write
        insert(engine, None)
        assert deadline.is_write


@pytest.mark.parametrize("safety", ["write", None])
@either_mode
@on_every_driver
def test_a_writes_statements_end_only_a_grace_after_the_servers_timeout(engine, postgres, safety, isolation):
    with testing.virtual_clock() as clock, handler(safety, timeout=20) as deadline:
        insert(engine, isolation)
        assert deadline.is_write
        clock.advance(25)
        with engine.connect() as connection:
            assert 2000 < run(connection, LIMIT) < 5000
        insert(engine, isolation)
        clock.advance(6)
        with pytest.raises(DeadlineExceeded):
            insert(engine, isolation)
    assert postgres.ask("SELECT count(*) FROM notes") == 2


@pytest.mark.parametrize("ours", [True, False], ids=["hedgerow", "control"])
async def test_reads_that_are_cancelled_inside_a_middleware_keep_within_the_pool(postgres, ours):
    """The engine is a plain one, so only the cancellation can end a query."""
    engine = create_async_engine(f"postgresql+asyncpg://{postgres.address}", pool_size=2, max_overflow=0)
    app, most = fastapi.FastAPI(), 0
    app.middleware("http")(lambda request, call_next: call_next(request))
    if ours:
        app.add_middleware(HedgerowMiddleware, timeout=0.25)

    @app.get("/")
    async def report():
        async with engine.connect() as connection:
            await connection.execute(sa.text(f"SELECT pg_sleep({5 if ours else 0.25})"))

    async with uvicorn_serving(app) as origin, httpx.AsyncClient(verify=False) as client:
        for _ in range(3):
            reads = asyncio.gather(client.get(origin), client.get(origin))
            while not reads.done():
                most = max(most, await asyncio.to_thread(postgres.sleepers))
                await asyncio.wait([reads], timeout=0.05)
            assert {response.status_code for response in await reads} == {504 if ours else 200}
            await eventually(lambda: engine.pool.checkedout() == 0)
    await engine.dispose()
    assert 1 <= most <= 2
