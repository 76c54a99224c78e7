"""Patterns that name a host, and those that can never apply."""

import grpc
import httpx
import pytest

import hedgerow
import hedgerow_grpc
import hedgerow_http
from hedgerow import Policy, Retry
from hedgerow._cli import main
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub
from tests.support.witness import DOWN, Step

PATTERNS = [
    "GET /repos/a/b",
    "* *.example.com/*",
    "* *.eu.example.com/*",
    "* api.example.com/*",
    "GET API.example.com/repos/*",
    "* api.example.com:8443/*",
    "* secure.test:443/*",
    "* [::1]/*",
]


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        ("GET https://api.example.com/repos/a/b", "GET API.example.com/repos/*"),
        ("POST http://api.example.com:81/repos/a/b", "* api.example.com/*"),
        ("GET https://api.example.com:8443/repos/a/b", "* api.example.com:8443/*"),
        ("GET https://a.b.example.com/repos/a/b", "* *.example.com/*"),
        ("GET https://a.eu.example.com/", "* *.eu.example.com/*"),
        ("GET https://secure.test/", "* secure.test:443/*"),
        ("GET http://[::1]/", "* [::1]/*"),
        ("GET http://[::1]:81/", "* [::1]/*"),
        ("GET https://example.com/repos/a/b", "GET /repos/a/b"),
        ("GET http://secure.test/", None),
        ("GET https://notexample.com/", None),
        ("GET https://api.example.com.evil.test/", None),
        ("GET https://evil.test/api.example.com/", None),
    ],
)
def test_the_most_specific_host_wins(call, pattern):
    client = hedgerow_http.intercept_client(httpx.Client(verify=False), dict.fromkeys(PATTERNS, Policy()))
    assert (f'"{pattern}"' if pattern else "none matches") in hedgerow.explain(client, call)


@pytest.mark.parametrize(("pattern", "sent"), [("POST 127.0.0.1/*", 3), ("* 127.0.0.1/*", 1)])
def test_a_host_alone_makes_no_write_safe(http, pattern, sent):
    http.script(then=DOWN)
    hedgerow_http.intercept_client(httpx.Client(), {pattern: Policy(safety="keyed")}).post(http.address)
    assert http.count == sent


def test_a_servers_safety_cannot_name_a_host():
    with pytest.raises(hedgerow.ConfigError, match="host"):
        hedgerow_http.WSGIMiddleware(lambda environ, start: [], safety={"POST shop.test/search": "read"})


@pytest.mark.parametrize(
    ("policy", "advice"),
    [
        ({"api.vendor.test/*": Policy()}, 'for a host, say "* api.vendor.test/*"'),
        (Policy(safety="read"), 'safety "read" has no effect under "*"'),
        ({"shop.Catalog/*": Policy(), "s3/*": Policy(), "*": Policy(safety="write")}, None),
    ],
)
def test_a_policy_that_can_never_apply_is_warned_of_once(http, caplog, policy, advice):
    for _ in range(2):
        hedgerow_http.intercept_client(httpx.Client(verify=False), policy).get(http.address)
    assert [advice in record.message for record in caplog.records] == [True] * bool(advice)


@pytest.mark.parametrize(
    ("pattern", "right"),
    [("Witness/*", "witness.Witness/*"), ("witness.Witness/read", "witness.Witness/Read"), ("ness/*", None)],
)
def test_a_near_miss_suggests_the_right_pattern(rpc, caplog, pattern, right):
    with hedgerow_grpc.intercept_channel(grpc.insecure_channel(rpc.address), {pattern: Policy()}) as channel:
        WitnessStub(channel).Read(Note())
    assert [f'did you mean "{right}"' in record.message for record in caplog.records] == [True] * bool(right)


def test_check_finds_a_host_that_is_read_as_a_service(tmp_path, capsys):
    (path := tmp_path / "policy.toml").write_text('["api.vendor.test/*"]\ntimeout = 2\n')
    assert main(["check", str(path)]) == 1 and '"* api.vendor.test/*"' in capsys.readouterr().out


def test_a_status_can_be_added_to_the_default_ones(http):
    http.script(Step(500), DOWN, Step(403, wait=0.01))
    policy = Policy(retry=Retry(attempts=4, on={*hedgerow.RETRIED_BY_DEFAULT, 500}))
    assert hedgerow_http.intercept_client(httpx.Client(), policy).get(http.address).status_code == 200
