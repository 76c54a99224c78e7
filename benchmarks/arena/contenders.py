"""Each way of retrying, as an async function of a credential that raises if its call fails."""

import asyncio
import json
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import httpx_retries
import stamina
import tenacity
import urllib3

import hedgerow_grpc
import hedgerow_http
from hedgerow import Policy, RateLimit, Retry
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub

HEDGEROW = "hedgerow"
NOTE = Note()
FAILURES = (httpx.HTTPError, urllib3.exceptions.HTTPError, grpc.RpcError, TimeoutError)
_RETRIED_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED)
_RETRIED_STATUSES = (429, 502, 503, 504)

# Each one's settings, and what changes in the scenes that allow more than 2 s.
SETTINGS = {
    HEDGEROW: ("defaults", "`Retry(attempts=None)` in the restarts; `RateLimit()` where stated"),
    "httpx-retries": ("defaults: 10 retries, no backoff", "`backoff_factor=0.1`"),
    "stamina": ("defaults, with a hook that obeys the server's wait", "`attempts=None`"),
    "tenacity": (
        "5 attempts, `wait_random_exponential(0.1, max=5)` or the server's wait",
        "no limit on attempts",
    ),
    "urllib3": ("`Retry(total=3, backoff_factor=0.1)` on 429 and 502 to 504", "`total=10`"),
    "grpcio": (
        "5 attempts from 0.1 s, throttled with 10 tokens and a ratio of 0.1",
        "`waitForReady`",
    ),
}


class Connections(httpx.AsyncBaseTransport):
    """httpx's own transport, one for each request in flight.

    The pool of httpcore 1 takes time quadratic in its size, which would measure the CPU and not the retries.
    """

    def __init__(self):
        self._idle, self._tls = {}, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    async def handle_async_request(self, request):
        idle = self._idle.setdefault(request.url.port, [])
        transport = idle.pop() if idle else httpx.AsyncHTTPTransport(verify=self._tls)
        try:
            response = await transport.handle_async_request(request)
            body = httpx.ByteStream(await response.aread())
            return httpx.Response(response.status_code, headers=response.headers, stream=body)
        finally:
            idle.append(transport)


def _policy(scene):
    return Policy(
        timeout=scene.allowed,
        retry=Retry(attempts=None) if scene.patient else Retry(),
        rate_limit=RateLimit() if scene.rate_limit else None,
    )


def transient(error):
    if isinstance(error, grpc.RpcError):
        return error.code() in _RETRIED_CODES
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code in _RETRIED_STATUSES
    return isinstance(error, httpx.TransportError)


def servers_wait(error):
    if isinstance(error, grpc.RpcError):
        return int(dict(tuple(error.trailing_metadata() or ())).get("grpc-retry-pushback-ms", 0)) / 1000
    return (
        float(error.response.headers.get("retry-after", 0)) if isinstance(error, httpx.HTTPStatusError) else 0
    )


def with_stamina(long, call):
    stamina.instrumentation.set_on_retry_hooks([])
    attempts = {"attempts": None} if long else {}
    return stamina.retry(on=lambda error: transient(error) and (servers_wait(error) or True), **attempts)(
        call
    )


def with_tenacity(long, call):
    backoff = tenacity.wait_random_exponential(0.1, max=5)
    return tenacity.retry(
        retry=tenacity.retry_if_exception(transient),
        wait=lambda state: servers_wait(state.outcome.exception()) or backoff(state),
        stop=tenacity.stop_never if long else tenacity.stop_after_attempt(5),
        reraise=True,
    )(call)


def _within(scene, call):
    """These libraries have no deadline of their own."""

    async def limited(credential):
        async with asyncio.timeout(scene.allowed):
            await call(credential)

    return limited


# HTTP. The last address is a round-robin balancer's, which the peers need in order to reach every replica.


def _httpx_client(scene, address, transport=None):
    return httpx.AsyncClient(
        base_url=f"http://{address}",
        transport=transport or Connections(),
        timeout=scene.allowed,
        trust_env=False,
    )


def _getter(client):
    async def get(credential):
        (await client.get("/item", headers={"authorization": credential})).raise_for_status()

    return get


async def warm_up(scene, address):
    """httpx imports much of its code during its first request."""
    await _httpx_client(scene, address).get("/")


def _hedgerow_http(scene, addresses):
    replicas = [f"http://{address}" for address in addresses[:-1]] if scene.replicas > 1 else None
    client = _httpx_client(scene, addresses[0])
    return _getter(hedgerow_http.intercept_client(client, _policy(scene), replicas=replicas))


def _httpx_retries(scene, addresses):
    retry = httpx_retries.Retry(backoff_factor=0.1) if scene.long else httpx_retries.Retry()
    transport = httpx_retries.RetryTransport(Connections(), retry)
    return _within(scene, _getter(_httpx_client(scene, addresses[-1], transport)))


def _over_http(retrying):
    return lambda scene, addresses: _within(
        scene, retrying(scene.long, _getter(_httpx_client(scene, addresses[-1])))
    )


def _urllib3(scene, addresses):
    current = threading.local()

    class UntilDeadline(urllib3.Retry):
        """A thread cannot be cancelled, and its late retries would count against urllib3 alone."""

        def sleep(self, response=None):
            super().sleep(response)
            if time.monotonic() > current.deadline:
                raise TimeoutError

    retry = UntilDeadline(
        total=10 if scene.long else 3, backoff_factor=0.1, status_forcelist=_RETRIED_STATUSES
    )
    pool = urllib3.connection_from_url(
        f"http://{addresses[-1]}", maxsize=1000, retries=retry, timeout=scene.allowed
    )
    threads = ThreadPoolExecutor(1000)

    def get(credential, deadline):
        current.deadline = deadline
        pool.request("GET", "/item", headers={"authorization": credential})

    async def call(credential):
        await asyncio.wrap_future(threads.submit(get, credential, time.monotonic() + scene.allowed))

    return _within(scene, call)


# gRPC. The peers use grpcio's own round robin, which leaves out a replica that it cannot connect to.


def _reader(channel, timeout):
    read = WitnessStub(channel).Read

    async def call(credential):
        await read(NOTE, timeout=timeout, metadata=(("authorization", credential),))

    return call


def _reconnecting(scene):
    """By default grpcio may wait past a restart's deadline before it connects again."""
    soon = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 1000)]
    return soon if scene.patient else []


def _balanced(scene, addresses, **config):
    config["loadBalancingConfig"] = [{"round_robin": {}}]
    return grpc.aio.insecure_channel(
        "ipv4:" + ",".join(addresses), [("grpc.service_config", json.dumps(config)), *_reconnecting(scene)]
    )


def _hedgerow_grpc(scene, addresses):
    channels = [grpc.aio.insecure_channel(address, _reconnecting(scene)) for address in addresses]
    return _reader(hedgerow_grpc.aio.intercept_channel(channels, _policy(scene)), None)


def _over_grpc(retrying):
    return lambda scene, addresses: _within(
        scene, retrying(scene.long, _reader(_balanced(scene, addresses), scene.allowed))
    )


def _grpcio(scene, addresses):
    policy = {"maxAttempts": 5, "initialBackoff": "0.1s", "maxBackoff": "5s", "backoffMultiplier": 2}
    policy["retryableStatusCodes"] = [code.name for code in _RETRIED_CODES]
    channel = _balanced(
        scene,
        addresses,
        methodConfig=[{"name": [{}], "retryPolicy": policy, "waitForReady": scene.long}],
        retryThrottling={"maxTokens": 10, "tokenRatio": 0.1},
    )
    return _reader(channel, scene.allowed)


CONTENDERS = {
    "http": {
        HEDGEROW: _hedgerow_http,
        "httpx-retries": _httpx_retries,
        "stamina": _over_http(with_stamina),
        "tenacity": _over_http(with_tenacity),
        "urllib3": _urllib3,
    },
    "grpc": {
        HEDGEROW: _hedgerow_grpc,
        "grpcio": _grpcio,
        "stamina": _over_grpc(with_stamina),
        "tenacity": _over_grpc(with_tenacity),
    },
}
