"""Django's ORM under deadlines, for test_psycopg_and_django.py, which gives the driver and the port."""

import asyncio
import sys
import time

import django
import pytest
from django.conf import settings
from django.db import OperationalError, connection, connections, models, transaction

from hedgerow import DeadlineExceeded, deadline
from hedgerow.adapter import Request, Server
from hedgerow.django import intercept_databases

driver, port = sys.argv[1:]
if driver == "psycopg2":
    sys.modules["psycopg"] = None  # which Django would prefer
postgres = {"ENGINE": "django.db.backends.postgresql", "HOST": "127.0.0.1", "PORT": port}
settings.configure(
    DATABASES={
        "default": postgres | {"NAME": "postgres", "USER": "tester"},
        "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
    }
)
django.setup()
LIMIT = "SELECT setting::int FROM pg_settings WHERE name = 'statement_timeout'"
SLOW = ["pg_sleep(30) IS NOT NULL"]


class Note(models.Model):
    n = models.IntegerField()

    class Meta:
        app_label, db_table = "shop", "notes"


def limit():
    with connection.cursor() as cursor:
        cursor.execute(LIMIT)
        return cursor.fetchone()[0]


def read_request():
    return Request(Server("http"), {"x-request-timeout-ms": "20000"}, declared="read")


with deadline(10):
    assert limit() == 0, "the control"
intercept_databases()
intercept_databases()
assert len(connection.execute_wrappers) == 1 and not connections["other"].execute_wrappers

# A slow query ends, and the connection lives.
Note.objects.create(n=1)
started, first_connection = time.monotonic(), connection.connection
with pytest.raises(DeadlineExceeded, match="statement timeout") as caught, deadline(0.3):
    list(Note.objects.extra(where=SLOW))
assert isinstance(caught.value, OperationalError) and time.monotonic() - started < 5
assert limit() == 0 and connection.connection is first_connection

# A savepoint that runs out of time is rolled back, and the rest commits. A late statement is not sent.
with transaction.atomic():
    with deadline(10):
        Note.objects.bulk_create([Note(n=2), Note(n=3)])
        assert 0 < limit() < 10_000 and len(list(Note.objects.iterator())) == 3
    with pytest.raises(DeadlineExceeded), deadline(0.2), transaction.atomic():
        Note.objects.extra(where=SLOW).update(n=0)
    assert limit() == 0
with pytest.raises(DeadlineExceeded, match="before the statement was sent"), deadline(0):
    Note.objects.create(n=4)
with deadline(10):
    assert sorted(note.n for note in Note.objects.iterator()) == [1, 2, 3]

# Each fetch gets the limit of its own moment, and a block that has ended leaves none.
with transaction.atomic():
    notes = Note.objects.extra(select={"shown": "current_setting('statement_timeout')"}).iterator(1)
    with deadline(10):
        assert next(notes).shown != "0"
    with connection.connection.cursor() as raw:
        raw.execute(LIMIT)
        assert raw.fetchone() == (0,)
    assert [note.shown for note in notes] == ["0", "0"]
    with connection.chunked_cursor() as cursor, deadline(10):
        cursor.execute(LIMIT)
        assert [0 < row[0] < 10_000 for row in cursor] == [True]
with pytest.raises(DeadlineExceeded), transaction.atomic(), deadline(0.2):
    list(Note.objects.extra(where=SLOW).iterator())

# Django's own error for a broken transaction stays.
with pytest.raises(transaction.TransactionManagementError), deadline(10), transaction.atomic():
    with pytest.raises(django.db.IntegrityError):
        Note.objects.create(id=Note.objects.first().id, n=0)
    Note.objects.count()

# Only a commit of changed data makes a request a write.
with read_request() as request:
    with transaction.atomic():
        assert 0 < limit() < 20_000
    with transaction.atomic():
        Note.objects.create(n=5)
        transaction.set_rollback(True)
    with transaction.atomic():
        Note.objects.create(n=5)
        assert not request.deadline.is_write
    assert request.deadline.is_write and limit() == 0
with read_request() as request:
    Note.objects.create(n=6)
    assert request.deadline.is_write


# The async ORM runs on another thread, whose connection opens later.
async def slow_query():
    with pytest.raises(DeadlineExceeded), deadline(0.3):
        await Note.objects.extra(where=SLOW).afirst()


asyncio.run(slow_query())
print(connection.Database.__name__)
