import asyncio
import gc
import importlib
import logging
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import pytest_timeout
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

import hedgerow.testing
from tests.support import adapters, free_port
from tests.support.witness import GrpcWitness, HttpWitness


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Each worker imports every library, and searching those for garbage would take a third of the time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_exception_interact(node):
    """A failure stops pytest-timeout's timer, and a fixture that then hung would hold the run for ever."""
    if isinstance(node, pytest.Item):
        settings = pytest_timeout.get_env_settings(node.config)
        node.config.hook.pytest_timeout_set_timer(item=node, settings=settings)


@pytest.fixture(autouse=True, scope="session")
def early_imports():
    """Libraries load these at their first call, which would count against that test's deadline."""
    for module in ("anyio._backends._asyncio", "httpcore", "httpcore2", "uvicorn.protocols.http.auto"):
        importlib.import_module(module)


@pytest.fixture(autouse=True, scope="session")
def interruptible():
    """A shell's background job ignores SIGINT, and so would the programs that the tests interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """A full collection of pytest's own objects can stall a test for longer than its deadline."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_state():
    hedgerow.testing.reset()


@pytest.fixture
def no_stray_logs(caplog):
    """A warning from any library but ours means that we misused it."""
    yield
    gc.collect(1)
    records = [record for phase in ("call", "teardown") for record in caplog.get_records(phase)]
    # grpcio's own complaint when an event comes for the loop of an earlier test.
    records = [record for record in records if "PollerCompletionQueue" not in record.getMessage()]
    least = {"hedgerow": logging.ERROR, "urllib3.connectionpool": logging.ERROR}
    assert not [record for record in records if record.levelno >= least.get(record.name, logging.WARNING)]


class Spans(SpanProcessor):
    def __init__(self):
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.started = []
        self.ended = []

    def on_start(self, span, parent_context=None):
        self.started.append(span)

    def on_end(self, span):
        self.ended.append(span)

    def all_ended(self):
        return len(self.ended) == len(self.started)

    def having(self, attribute):
        found = [span for span in self.ended if attribute in span.attributes]
        return sorted(found, key=lambda span: span.start_time)

    @property
    def attempts(self):
        return self.having("hedgerow.attempt.number")

    @property
    def calls(self):
        return self.having("hedgerow.call.stop_reason")

    @property
    def reasons(self):
        return [span.attributes["hedgerow.call.stop_reason"] for span in self.calls]


@pytest.fixture
def spans():
    return Spans()


@pytest.fixture(params=adapters.ALL)
def adapter(request):
    """The name of a client adapter. Parametrize `adapter` to run a test on only some."""
    return request.param


@pytest.fixture
def new_witness(adapter):
    made = []

    def make(*args, **kwargs):
        made.append((GrpcWitness if adapter in adapters.GRPC else HttpWitness)(*args, **kwargs))
        return made[-1]

    yield make
    for witness in made:
        witness.close()


@pytest.fixture
def witness(new_witness):
    return new_witness()


@pytest.fixture
def dead_address(adapter):
    return f"{'' if adapter in adapters.GRPC else 'http://'}127.0.0.1:{free_port()}"


@pytest.fixture
async def connect(adapter, witness, spans, no_stray_logs):
    """Makes intercepted clients of the witness, or of the addresses in `to`."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))
    made = []

    def make(policy=None, to=None, **options):
        kind = adapters.GrpcAdapter if adapter in adapters.GRPC else adapters.HttpAdapter
        options.setdefault("tracer_provider", spans.provider)
        made.append(kind(adapter, to or [witness.address], policy, **options))
        return made[-1]

    yield make
    for client in made:
        await client.close()


@pytest.fixture
def first_replica_first(monkeypatch):
    """Of replicas that are equally good, the first is chosen."""
    monkeypatch.setattr("hedgerow._base.chance.draw", lambda: 0.0)
