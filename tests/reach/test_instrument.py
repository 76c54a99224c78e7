"""`instrument`: clients that nobody intercepted by hand."""

import asyncio
import copy
import datetime
import gc
import importlib
import json
import logging
import pickle
import weakref

import aiohttp
import botocore.exceptions
import botocore.session
import grpc
import httpx
import httpx2
import pytest
import requests
import urllib3
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import hedgerow
import hedgerow.botocore
import hedgerow_grpc
import hedgerow_http
from hedgerow import Hedge, Policy, Retry
from hedgerow._calling.automatic import instrumentation
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub
from tests.reach import aws
from tests.support.witness import DOWN, HANG, Step

EAGER = Policy(retry=Retry(attempts=5, initial_backoff=0.001), hedge=Hedge(delay=0.001), budget=None)
TWICE = Policy(retry=Retry(attempts=2))


async def _aiohttp(address):
    async with aiohttp.request("GET", address) as response:
        return response.status


async def _httpx_async(address):
    async with httpx.AsyncClient(verify=False) as client:
        return (await client.get(address)).status_code


async def _grpc_aio(address):
    async with grpc.aio.insecure_channel(address) as channel:
        return (await (call := WitnessStub(channel).Read(Note()))) and call


def _grpc(address):
    with grpc.insecure_channel(address) as channel:
        return WitnessStub(channel).Read(Note())


# Each makes a client, and one read with it. Loading certificates would take most of a short deadline.
READS = {
    "requests": requests.get,
    "httpx": lambda address: httpx.get(address, verify=False),
    "httpx2": lambda address: httpx2.get(address, verify=False),
    "httpx-async": lambda address: asyncio.run(_httpx_async(address)),
    "aiohttp": lambda address: asyncio.run(_aiohttp(address)),
    "grpc": _grpc,
    "grpc-aio": lambda address: asyncio.run(_grpc_aio(address)),
}
every_library = pytest.mark.parametrize("library", READS)


@pytest.fixture
def server(library, request):
    return request.getfixturevalue("rpc" if "grpc" in library else "http")


def sent(witness, call, *args):
    """How many requests a call makes in an outage."""
    witness.arrivals.clear()
    witness.script(then=DOWN)
    try:
        call(*args)
    except Exception as error:
        assert not isinstance(error, hedgerow.ConfigError | TypeError | AttributeError), error
    return witness.count


def trace_to(monkeypatch, provider):
    """The global provider can be set only once in a process."""
    monkeypatch.setattr(instrumentation, "active", lambda: instrumentation.applies())
    monkeypatch.setattr(instrumentation, "tracer", provider.get_tracer("hedgerow"))


@every_library
def test_a_client_for_each_call_gets_retries_and_deadlines_until_it_is_undone(library, server, caplog):
    read = READS[library]
    hedgerow.instrument()
    assert sent(server, read, server.address) == 3
    server.script(then=HANG)
    with pytest.raises(hedgerow.DeadlineExceeded), hedgerow.deadline(0.3):
        read(server.address)
    hedgerow.uninstrument()
    assert sent(server, read, server.address) == 1
    assert "leaves" not in caplog.text


def test_uninstrument_restores_the_libraries_and_quiets_their_clients(http):
    def constructors():
        kinds = (requests.Session, httpx.Client, httpx2.AsyncClient, aiohttp.ClientSession)
        functions = (grpc.secure_channel, grpc.aio.insecure_channel, botocore.session.Session.create_client)
        return [*(kind.__init__ for kind in kinds), *functions]

    before, older = constructors(), requests.Session()
    hedgerow.instrument()
    session = requests.Session()
    hedgerow.instrument(TWICE)
    assert (sent(http, session.get, http.address), sent(http, older.get, http.address)) == (2, 1)
    hedgerow.uninstrument()
    with hedgerow.deadline(0):
        assert sent(http, session.get, http.address) == 1
    assert constructors() == before and "not in force" in hedgerow.explain()


def test_a_write_is_not_repeated(http):
    hedgerow.instrument()
    assert sent(http, requests.post, http.address) == 1


def test_the_file_in_the_environment_is_the_default_policy(http, tmp_path, monkeypatch):
    monkeypatch.setenv("HEDGEROW_POLICY", str(path := tmp_path / "policy.toml"))
    with pytest.raises(FileNotFoundError):
        hedgerow.instrument()
    assert "not in force" in hedgerow.explain()
    path.write_text('["GET 127.0.0.1/*"]\nretry.attempts = 2\n')
    hedgerow.instrument()
    assert sent(http, requests.get, http.address) == 2


@pytest.mark.parametrize("used", [False, True])
async def test_intercepting_by_hand_replaces_the_policy(http, rpc, used):
    hedgerow.instrument(Policy(retry=Retry(attempts=4), budget=None))
    http.script(then=DOWN)
    rpc.script(then=DOWN)

    async def count(witness, call):
        witness.arrivals.clear()
        try:
            if hasattr(result := call(), "__await__"):
                await result
        except grpc.RpcError:
            pass
        return witness.count

    async with httpx2.AsyncClient() as first, aiohttp.ClientSession() as second:
        for client in (requests.Session(), httpx.Client(), first, second):
            assert not used or await count(http, lambda: client.get(http.address)) == 4  # noqa: B023
            hedgerow_http.intercept_client(client, TWICE)
            assert await count(http, lambda: client.get(http.address)) == 2  # noqa: B023
            with pytest.raises(hedgerow.ConfigError, match="already"):
                hedgerow_http.intercept_client(client)
    hedgerow.testing.reset()
    for channel in (
        hedgerow_grpc.intercept_channel(grpc.insecure_channel(rpc.address), TWICE),
        hedgerow_grpc.intercept_channel(grpc.insecure_channel, TWICE, replicas=[rpc.address]),
        grpc.intercept_channel(grpc.insecure_channel(rpc.address), hedgerow_grpc.ClientInterceptor(TWICE)),
        hedgerow_grpc.aio.intercept_channel(grpc.aio.insecure_channel(rpc.address), TWICE),
        grpc.aio.insecure_channel(rpc.address, interceptors=hedgerow_grpc.aio.client_interceptors(TWICE)),
    ):
        assert await count(rpc, lambda: WitnessStub(channel).Read(Note())) == 2  # noqa: B023
        await count(rpc, channel.close)
    s3 = hedgerow.botocore.intercept_client(aws.client(http.address), Policy(retry=None))
    assert sent(http, s3.list_buckets) == 1


def test_a_session_keeps_the_retries_of_its_adapter(http):
    hedgerow.instrument(EAGER)
    session = requests.Session()
    retry = urllib3.Retry(total=1, status_forcelist=[503], raise_on_status=False)
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
    assert sent(http, session.get, http.address) == 2
    http.script(then=HANG)
    with pytest.raises(hedgerow.DeadlineExceeded), hedgerow.deadline(0.3):
        session.get(http.address)
    with pytest.raises(hedgerow.ConfigError, match="max_retries"):
        hedgerow_http.intercept_client(session)


def test_a_keyed_policy_reaches_an_adapter_with_retries_and_is_logged_for_an_sdk(http, caplog):
    hedgerow.instrument({"POST /*": Policy(safety="keyed")})
    session = requests.Session()
    retry = urllib3.Retry(total=1, status_forcelist=[503], allowed_methods=None, raise_on_status=False)
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
    http.script(then=DOWN)
    for _ in range(2):
        with hedgerow.job("nightly", id=7):
            session.post(http.address, "tea")
    keys = [arrival.headers["idempotency-key"] for arrival in http.arrivals]
    assert keys == [keys[0]] * 4 and "adds no key" not in caplog.text
    for _ in range(2):
        requests.post(http.address, "tea", headers={"x-stainless-retry-count": "0"})
    assert "idempotency-key" not in http.arrivals[-1].headers and caplog.text.count("adds no key") == 1


def test_a_channel_keeps_the_retries_of_its_service_config(rpc):
    backoff = {"initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1}
    retry = {"maxAttempts": 2, "retryableStatusCodes": ["UNAVAILABLE"], **backoff}
    config = json.dumps({"methodConfig": [{"name": [{}], "retryPolicy": retry}]})
    hedgerow.instrument(EAGER)
    with grpc.insecure_channel(rpc.address, [("grpc.service_config", config)]) as channel:
        assert sent(rpc, WitnessStub(channel).Read, Note()) == 2


def _stainless(vendor, kind, monkeypatch, address):
    package = importlib.import_module(vendor)
    monkeypatch.setattr(f"{vendor}._base_client.INITIAL_RETRY_DELAY", 0.001)
    result = getattr(package, kind)(api_key="test", base_url=address).get("/models", cast_to=object)
    if "Async" in kind:
        asyncio.run(result)


def _stripe(monkeypatch, address):
    import stripe

    monkeypatch.setattr(stripe.HTTPClient, "INITIAL_DELAY", 0.001)
    client = stripe.StripeClient("sk_test", base_addresses={"api": address}, max_network_retries=2)
    client.v1.customers.retrieve("cus_1")


def _google(transport, monkeypatch, address):
    from google.api_core import retry
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import language_v2
    from google.cloud.language_v2.services.language_service import transports

    failures = []
    twice = retry.Retry(lambda error: failures.append(error) or len(failures) < 2, initial=0.001)
    if transport == "rest":
        made = transports.LanguageServiceRestTransport(host=address, credentials=AnonymousCredentials())
    else:
        made = transports.LanguageServiceGrpcTransport(channel=grpc.insecure_channel(address))
    language_v2.LanguageServiceClient(transport=made).analyze_sentiment({}, retry=twice)


def _boto3(monkeypatch, address):
    monkeypatch.setattr("botocore.retryhandler.random.random", lambda: 0.001)
    aws.client(address, retries={"mode": "legacy"}).list_buckets()


SDKS = {
    "openai": (3, lambda *args: _stainless("openai", "OpenAI", *args)),
    "openai-async": (3, lambda *args: _stainless("openai", "AsyncOpenAI", *args)),
    "anthropic": (3, lambda *args: _stainless("anthropic", "Anthropic", *args)),
    "stripe": (3, _stripe),
    "google-rest": (2, lambda *args: _google("rest", *args)),
    "google-grpc": (2, lambda *args: _google("grpc", *args)),
    "boto3": (5, _boto3),
}


@pytest.mark.parametrize("library", SDKS)
def test_an_sdk_sends_as_many_requests_as_alone_and_gets_the_deadline(library, server, monkeypatch):
    alone, call = SDKS[library]
    if library == "google-grpc":
        method = grpc.unary_unary_rpc_method_handler(lambda _, context: server.Read(Note(), context))
        service = "google.cloud.language.v2.LanguageService"
        server._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service, {"AnalyzeSentiment": method})]
        )
    assert sent(server, call, monkeypatch, server.address) == alone
    safe = Policy(retry=EAGER.retry, hedge=EAGER.hedge, safety="read")
    hedgerow.instrument({"*": EAGER, "POST /*": safe, "google.cloud.language.v2.LanguageService/*": safe})
    with hedgerow.deadline(50):
        assert sent(server, call, monkeypatch, server.address) == alone
    assert all(0 < arrival.timeout <= 50 for arrival in server.arrivals)


@pytest.mark.parametrize("library", ["rest", "grpc", "grpc-asyncio"])
async def test_googles_retries_end_with_the_deadline(library, server):
    """Many of its methods retry a timeout for minutes."""
    from google.api_core import exceptions, retry
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import language_v2
    from google.cloud.language_v2.services.language_service import transports

    hedgerow.instrument()
    kind, retrying = language_v2.LanguageServiceClient, retry.Retry
    if library == "rest":
        made = transports.LanguageServiceRestTransport(
            host=server.address, credentials=AnonymousCredentials()
        )
    elif library == "grpc":
        made = transports.LanguageServiceGrpcTransport(channel=grpc.insecure_channel(server.address))
    else:
        made = transports.LanguageServiceGrpcAsyncIOTransport(
            channel=grpc.aio.insecure_channel(server.address)
        )
        kind, retrying = language_v2.LanguageServiceAsyncClient, retry.AsyncRetry
    timeouts = retrying(retry.if_exception_type(exceptions.DeadlineExceeded, requests.Timeout), timeout=3)
    with pytest.raises(hedgerow.DeadlineExceeded), hedgerow.deadline(0):
        await kind(transport=made).analyze_sentiment({}, retry=timeouts)


def test_googles_fetch_of_credentials_is_left_alone(http):
    from google.auth.transport.requests import Request

    hedgerow.instrument()
    with hedgerow.deadline(0):
        assert sent(http, Request(), http.address) == 1
        own_session = Request(requests.Session())
        assert sent(http, lambda: own_session(http.address, headers={"Metadata-Flavor": "Google"})) == 1
    assert "google.auth.transport.requests: it fetches credentials" in hedgerow.explain()


def test_botocores_fetch_of_credentials_is_left_alone(http, tmp_path, monkeypatch):
    expiry = (datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)).isoformat()
    fields = {"AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": "c", "Expiration": expiry}
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    result = "AssumeRoleWithWebIdentityResult"
    body = f"<Response><{result}><Credentials>{inner}</Credentials></{result}></Response>"
    http.script(Step(raw=f"HTTP/1.0 200 OK\r\n\r\n{body}".encode()))
    (tmp_path / "token").write_text("token")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/test")
    monkeypatch.setenv("AWS_ENDPOINT_URL", http.address)
    hedgerow.instrument()
    client = botocore.session.get_session().create_client("sts", "us-east-1", endpoint_url=http.address)
    with pytest.raises(hedgerow.DeadlineExceeded), hedgerow.deadline(0):
        client.get_caller_identity()
    assert [arrival.body[0][:32] for arrival in http.arrivals] == ["Action=AssumeRoleWithWebIdentity"]


@pytest.mark.parametrize("own_session", [False, True])
def test_an_export_gets_no_span_and_no_deadline(http, spans, monkeypatch, own_session):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    hedgerow.instrument()
    options = {"session": requests.Session()} if own_session else {}
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(http.address, **options)))
    trace_to(monkeypatch, spans.provider)
    with hedgerow.deadline(0):
        provider.get_tracer("test").start_span("work").end()
    assert http.count == 1 and not spans.started
    requests.get(http.address)
    assert len(spans.attempts) == 1


def test_a_client_that_cannot_be_intercepted_works_as_before_with_one_warning(http, caplog):
    class Final(type):
        def __init__(cls, name, bases, members):
            if any(isinstance(base, Final) for base in bases):
                raise TypeError("no subclasses")

    class Sealed(httpx.Client, metaclass=Final):
        pass

    hedgerow.instrument()
    clients = [Sealed(verify=False), Sealed(verify=False)]
    assert [sent(http, client.get, http.address) for client in clients] == [1, 1]
    assert [(each.levelno, "Sealed alone" in each.message) for each in caplog.records] == [
        (logging.WARNING, True)
    ]
    assert "Sealed: TypeError('no subclasses')" in hedgerow.explain()
    assert "covers           aiohttp, botocore, grpc, httpx, httpx2, requests" in hedgerow.explain()


class Based(requests.Session):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def request(self, method, url, **options):
        return super().request(method, self.base + url, **options)


def test_sessions_can_be_subclassed_copied_and_given_other_schemes(http):
    class Files(requests.adapters.BaseAdapter):
        def send(self, request, **options):
            response = requests.Response()
            response.status_code, response.url = 204, request.url
            return response

    hedgerow.instrument()
    session = Based(http.address)
    assert sent(http, session.get, "/") == 3 and type(session).__name__ == "Based"
    assert sent(http, type(session)(http.address).get, "/") == 3
    for other in (copy.deepcopy(requests.Session()), pickle.loads(pickle.dumps(requests.Session()))):
        assert other.get(http.address).status_code == 503
    (session := requests.Session()).mount("file://", Files())
    assert session.get("file:///etc/motd").status_code == 204
    with pytest.raises(requests.exceptions.InvalidSchema):
        session.get("gopher://nowhere")


def test_a_channel_stays_grpcios_own(rpc):
    plain = type(grpc.insecure_channel(rpc.address))
    hedgerow.instrument()
    with grpc.insecure_channel(rpc.address) as channel:
        grpc.channel_ready_future(channel).result(10)
        stub = WitnessStub(channel)
        assert type(channel) is plain and "witness.Witness/Read" in hedgerow.explain(
            channel, "witness.Witness/Read"
        )
        assert [note.text for note in stub.Chat(iter([Note(text="a"), Note(text="b")]))] == ["a", "b"]
    with pytest.raises(ValueError, match="closed channel"):
        stub.Read(Note())


async def test_an_asyncio_channel_lives_as_long_as_its_stubs_and_calls(rpc):
    hedgerow.instrument()
    rpc.script(DOWN)
    call = WitnessStub(grpc.aio.insecure_channel(rpc.address)).Read(Note(text="a"))
    gc.collect(1)
    assert (await call).text == "a"


def test_nothing_keeps_a_client(http, rpc):
    hedgerow.instrument()
    session, client, channel = (
        requests.Session(),
        httpx.Client(verify=False),
        grpc.insecure_channel(rpc.address),
    )
    session.get(http.address), client.get(http.address), WitnessStub(channel).Read(Note())
    left = [weakref.ref(each) for each in (session, client, channel)]
    del session, channel
    assert not left[0]() and not left[2]()  # at once, since that is what closes their sockets
    del client
    gc.collect()
    assert not left[1]()
