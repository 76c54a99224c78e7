"""Real stores that a test can take away and bring back."""

import contextlib
import itertools
import signal
import sqlite3
import subprocess
import time

import redis

from tests.support import free_port, program

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")
# Enough to outlast a kill, which is all that the tests do to it.
UNSYNCED = ("--appendonly", "yes", "--appendfsync", "no", "--databases", "1000")


class Sqlite:
    def __init__(self, folder):
        self.path = folder / "keys.db"
        self.url = f"sqlite:///{self.path}"

    def close(self):
        pass

    def execute(self, statement):
        with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as database:
            return database.execute(statement).fetchall()

    @contextlib.contextmanager
    def down(self):
        with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE")
            yield

    stalled = down

    def count(self):
        return self.execute("SELECT count(*) FROM hedgerow_keys")[0][0]

    def set_format(self, number):
        self.execute(f"UPDATE hedgerow_keys SET format = {number}")

    def dump(self):
        return repr(self.execute("SELECT * FROM hedgerow_keys"))


class Redis:
    def __init__(self, folder, settings=DURABLE):
        self.port = free_port()
        self._databases = itertools.count()
        self.use_next_database()
        self._command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--dir", str(folder), "--save", "", *settings]
        self.start()

    def use_next_database(self):
        """Tests share a server, and the workers of an earlier one may still be writing to its database."""
        self.url = f"redis://127.0.0.1:{self.port}/{next(self._databases)}"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        for _ in range(3000):
            with contextlib.suppress(redis.ConnectionError):
                return self.client.ping()
            time.sleep(0.01)
        self.close()
        raise TimeoutError("Redis did not start")

    def close(self):
        self.client.close()
        self._process.kill()
        self._process.wait()

    @contextlib.contextmanager
    def configured(self, name, value):
        before = self.client.config_get(name)[name]
        self.client.config_set(name, value)
        try:
            yield
        finally:
            self.client.config_set(name, before)

    @contextlib.contextmanager
    def down(self):
        self.close()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def stalled(self):
        """Commands wait in its sockets, and run afterwards."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _records(self):
        return list(self.client.scan_iter(count=1000, _type="hash"))

    def count(self):
        return len(self._records())

    def set_format(self, number):
        for name in self._records():
            self.client.hset(name, "format", number)

    def dump(self):
        return repr({name: self.client.hgetall(name) for name in self._records()})


STORES = {"sqlite": Sqlite, "redis": Redis}
