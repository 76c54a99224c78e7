"""What a caller's trace headers, and the secrets in a URL, may reach."""

import contextlib
import socket

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry import baggage, context, propagate
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.propagators.textmap import TextMapPropagator

import hedgerow
from hedgerow import Policy
from hedgerow._cli import main
from hedgerow._telemetry.propagation import inject_trace, is_inside
from tests.support import adapters, eventually
from tests.support.servers import ALL_KINDS, GRPC_KINDS, serving

PARENT = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
EMAIL = "email=ada%40example.test"
TOKEN = "xK3j9dLq82mZp01vBn7TyR4w"


@contextlib.contextmanager
def called_with(**headers):
    token = context.attach(propagate.extract(PARENT | headers))
    try:
        yield
    finally:
        context.detach(token)


@pytest.fixture
def vendor(adapter, witness, monkeypatch):
    """The witness, under an address that does not show it to be an inside host."""
    if adapter in adapters.GRPC:
        return f"ipv4:{witness.address}"
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *args, **kw: look_up("127.0.0.1", *args, **kw))
    monkeypatch.setenv("no_proxy", "*")
    return f"http://api.vendor.test:{witness.port}"


async def test_baggage_leaves_for_an_outside_host_only_when_asked(adapter, connect, witness, vendor, caplog):
    with called_with(baggage=EMAIL):
        for setting in (None, None, False, True):
            assert (await connect(Policy(baggage=setting), to=[vendor]).read()).answer == "ok"
        await connect(Policy(baggage=False)).read()
        await connect().read()
    inside = None if "interceptor" in adapter else EMAIL  # an interceptor is not told its channel's address
    assert [each.headers.get("baggage") for each in witness.arrivals] == [
        None,
        None,
        None,
        EMAIL,
        None,
        inside,
    ]
    assert all("traceparent" in each.headers for each in witness.arrivals)
    assert caplog.text.count("Policy(baggage=True)") == 1


async def test_baggage_that_the_caller_put_on_the_request_is_kept(connect, witness):
    with called_with(baggage=EMAIL):
        await connect(Policy(baggage=True)).read(headers={"baggage": "plan=gold"})
    sent = witness.arrivals[0].headers
    assert sent["baggage"] == "plan=gold" and "traceparent" in sent


@pytest.mark.parametrize("adapter", ["requests"])
async def test_a_replica_is_an_inside_host(connect, witness, vendor):
    with called_with(baggage=EMAIL):
        await connect(to=[vendor], replicas=[vendor]).read()
    assert witness.arrivals[0].headers["baggage"] == EMAIL


@pytest.mark.parametrize("adapter", ["requests"])
async def test_without_an_sdk_baggage_is_sent_only_when_asked(connect, witness, caplog):
    with called_with(baggage=EMAIL):
        for setting in (None, True):
            await connect(Policy(baggage=setting), tracer_provider=None).read()
    assert [each.headers.get("baggage") for each in witness.arrivals] == [None, EMAIL] and not caplog.text


def test_which_hosts_are_inside():
    inside = """http://stock stock:50051 https://10.0.0.7:8443 [::1]:80 http://[fd00::1] http://a.localhost
        a.b.svc:1 a.b.svc.cluster.local.:1 https://DB.Internal unix:/run/a.sock xds:///stock"""
    outside = """https://api.vendor.test a.internal.vendor.test:443 8.8.8.8:53 http://[2606:4700::1]
        ipv4:8.8.8.8:53 dns://10.0.0.2/api.vendor.test:443 https://notlocal.test http://134744072 http://"""
    assert [each for each in (*inside.split(), *outside.split()) if is_inside(each)] == inside.split()


@pytest.mark.parametrize("adapter", ["httpx"])
async def test_a_file_sets_baggage_and_both_reports_show_it(connect, tmp_path, capsys):
    (file := tmp_path / "policy.toml").write_text('["GET /partner"]\nbaggage = true\n')
    client = connect(hedgerow.load(file)).client
    assert "sent, by the policy" in hedgerow.explain(client, "GET https://api.vendor.test/partner")
    assert "held back, by default" in hedgerow.explain(client, "GET https://api.vendor.test/other")
    assert main(["check", str(file)]) == 0 and "sent to any host" in capsys.readouterr().out
    file.write_text('["*"]\nbaggage = "yes"\n')
    with pytest.raises(hedgerow.ConfigError, match=r'\["\*"\] baggage must be'):
        hedgerow.load(file)


async def test_long_trace_headers_lose_whole_entries_and_the_call_succeeds(connect, witness):
    states = [f"{'k' * 253}{number:02}={'v' * 255}" for number in range(15)]
    items = [f"item{number}={'v' * 1000}" for number in range(8)]
    with called_with(tracestate=",".join(["a=b", *states, "c=d"]), baggage=",".join([*items, EMAIL])):
        assert (await connect(Policy(baggage=True, timeout=30)).write()).answer == "ok"
    sent = witness.arrivals[0].headers
    assert sent["traceparent"].startswith(f"00-{'1' * 32}-") and sent["tracestate"] == "a=b,c=d"
    assert sent["baggage"].split(",") == [*items[:3], EMAIL]


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("adapter", ["grpc-plain"])
async def test_no_trace_header_of_a_callers_fails_the_call_below(kind, connect, witness, spans, caplog):
    stub = connect(Policy(baggage=True)).stub
    junk = [
        "",
        ",,,",
        "=",
        "a=" + "b" * 3000,
        "a=%0d%0a%ff",
        "a=b;" * 700,
        ",".join(["k=v"] * 700),
        "%" * 3000,
    ]
    if kind not in GRPC_KINDS:
        junk.append(b"a=\xff\xe9")

    def work():
        stub.Write(adapters.Note())

    async with serving(kind, work, tracer_provider=spans.provider) as ask:
        for value in junk:
            assert (await ask([*PARENT.items(), ("tracestate", value), ("baggage", value)])).answer == "ok"
            assert (await ask([("traceparent", value)])).answer == "ok"
    assert witness.count == 2 * len(junk)
    caplog.clear()  # OpenTelemetry warns of each


class HeaderForEachItem(TextMapPropagator):
    """Sends baggage as Jaeger's and OpenTracing's formats do, and checks nothing."""

    fields = frozenset()

    def extract(self, carrier, context=None, getter=None):
        return context

    def inject(self, carrier, context=None, setter=None):
        for name, value in baggage.get_all(context).items():
            carrier[f"ctx-{name}"] = value


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.text(max_size=8), st.text(max_size=20)), st.integers(0, 200), st.integers(1, 900))
def test_whatever_a_propagator_offers_what_is_sent_is_legal_and_fits(monkeypatch, items, count, length):
    current = propagate.extract(PARENT)
    for name, value in (items | {str(number): "v" * length for number in range(count)}).items():
        current = baggage.set_baggage(name, value, current)
    both = CompositePropagator([HeaderForEachItem(), propagate.get_global_textmap()])
    with monkeypatch.context() as patch:
        patch.setattr(propagate, "_HTTP_TEXT_FORMAT", both)
        inject_trace(sent := {}, current, True)
        inject_trace(held := {}, current, False)
    assert held == PARENT and sent["traceparent"] == PARENT["traceparent"]
    text = "".join(f"{name}: {value}" for name, value in sent.items())
    assert len(text) < 3600 and len(sent) < 60 and text.isascii() and text.isprintable()


@pytest.mark.parametrize("adapter", adapters.HTTP)
async def test_a_token_in_a_path_is_sent_and_is_in_no_client_span(connect, witness, spans):
    plain = "/a-long-name-with-no-digits/12345678901234567890123/annual%20report%20final/v2/order-7"
    uuid = "/123e4567-e89b-12d3-a456-426614174000"
    await connect().read(path=f"{plain}/{TOKEN}{uuid}/bot1:{TOKEN}.json")
    assert TOKEN in witness.arrivals[0].method
    assert spans.attempts[0].attributes["url.full"] == f"{witness.address}{plain}/REDACTED{uuid}/REDACTED"


@pytest.mark.parametrize("kind", [kind for kind in ALL_KINDS if kind not in GRPC_KINDS])
@pytest.mark.parametrize("token", [TOKEN, "k3J9x%2FQ7mZp2%2fR8tLw4Vn6"], ids=["plain", "with slashes"])
async def test_a_token_in_a_path_is_in_no_server_span(kind, token, spans):
    async with (
        serving(kind, lambda: None, tracer_provider=spans.provider) as ask,
        adapters.plain_http_client("httpx-async") as client,
    ):
        await client.get(f"{ask.address}/work/{token}")
        await eventually(lambda: spans.ended)
    (span,) = spans.ended
    assert span.attributes["url.path"] == "/work/REDACTED" and token[-8:] not in span.to_json()
