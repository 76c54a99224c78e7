import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hedgerow._serving.idempotency import claim, keyed, sqlite, worker
from tests.serving.idempotency import servers
from tests.serving.idempotency.stores import STORES, UNSYNCED, Redis, Sqlite
from tests.support import eventually


class Work:
    """A handler that counts its runs. `then` decides its result, and a test may `hold` it."""

    def __init__(self):
        self.runs = []
        self.then = lambda text: f"{text} #{len(self.runs)}"
        self.proceed = threading.Event()
        self.proceed.set()

    def __call__(self, text):
        self.runs.append(text)
        assert self.proceed.wait(30)
        return self.then(text)

    async def hold(self, request):
        """Send the request, and return its task once the handler has begun."""
        self.proceed.clear()
        earlier, task = len(self.runs), asyncio.create_task(request)
        await eventually(lambda: len(self.runs) > earlier)
        return task


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    """Only waits that decide no outcome. A test that needs a timeout to pass shortens that one itself."""
    monkeypatch.setattr(claim, "_RETRY_PAUSE", 0.03)
    monkeypatch.setattr(sqlite, "_BUSY_SECONDS", 0.05)
    monkeypatch.setattr(worker, "_IDLE_SECONDS", 0.5)


@pytest.fixture
def short_write_timeout(monkeypatch):
    monkeypatch.setattr(keyed, "_WRITE_TIMEOUT", 0.05)


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with contextlib.closing(Redis(tmp_path_factory.mktemp("redis"), UNSYNCED)) as server:
        yield server


@pytest.fixture(params=STORES)
def store(request, tmp_path):
    if request.param == "sqlite":
        yield Sqlite(tmp_path)
        return
    server = request.getfixturevalue("shared_redis")
    server.use_next_database()
    with server.client:
        yield server


@pytest.fixture(params=servers.KINDS)
def kind(request):
    return request.param


@pytest.fixture
def ledger(tmp_path):
    """The file to which a worker process adds a line for each run."""
    (path := tmp_path / "ledger").touch()
    return path


@pytest.fixture
def work():
    return Work()


@pytest.fixture
async def stack():
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))
    async with contextlib.AsyncExitStack() as made:
        yield made


@pytest.fixture
async def start(stack, kind, store, work):
    """Starts a server. Two of them share only the store, as two workers do."""
    yield lambda **options: stack.enter_async_context(servers.serving(kind, work, store=store.url, **options))
    work.proceed.set()
