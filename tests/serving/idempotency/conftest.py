import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.idempotency import servers
from tests.serving.idempotency.stores import STORES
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


@pytest.fixture(params=STORES)
def store(request, tmp_path):
    with contextlib.closing(STORES[request.param](tmp_path)) as made:
        yield made


@pytest.fixture(params=servers.KINDS)
def kind(request):
    return request.param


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
