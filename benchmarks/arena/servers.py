"""The dependency in trouble. It runs in a process of its own, and counts what arrives."""

import asyncio
import functools
import gc
import itertools
import math
import random
import time

import grpc

from benchmarks.arena.stalls import Stalls

BLOCKED = "Bearer blocked"
_BACKLOG = 10_000
_HTTP_ANSWERS = {
    200: b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok",
    429: b"HTTP/1.1 429 Too Many Requests\r\nretry-after: 1\r\ncontent-length: 0\r\n\r\n",
    503: b"HTTP/1.1 503 Service Unavailable\r\ncontent-length: 0\r\n\r\n",
}


class Bucket:
    def __init__(self, rate, size, *, steady):
        self._rate, self._size, self._steady = rate, size, steady
        self._tokens, self._filled_at = size, 0.0

    def take(self, now):
        now = now if self._steady else math.floor(now)
        self._tokens = min(self._tokens + (now - self._filled_at) * self._rate, self._size)
        self._filled_at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Dependency:
    """Decides each answer, whatever the protocol. Its time starts with the first arrival."""

    def __init__(self, scene):
        self.scene = scene
        self.arrivals = 0
        self.served = 0  # while calls are still being made at the scene's rate
        self.started = asyncio.Event()
        self._started_at = 0.0
        self._chance = random.Random(1)
        self._capacity = self._quota = None
        if scene.overload:
            capacity = scene.rate / scene.overload
            self._capacity = Bucket(capacity, max(capacity / 10, 2), steady=True)
        if scene.quota:
            self._quota = Bucket(scene.quota, math.ceil(scene.quota), steady=scene.quota_refills)

    def arrive(self):
        if not self.arrivals:
            self._started_at = time.monotonic()
            self.started.set()
        self.arrivals += 1
        return time.monotonic() - self._started_at

    def answer(self, replica, blocked):
        """The status, or None for a dead replica, and the seconds of work before it."""
        scene, now = self.scene, self.arrive()
        sickness = scene.sickness if replica < scene.sick and now < scene.sick_for else ""
        if sickness == "dead":
            return None, 0
        if sickness == "refusing" or self._chance.random() < scene.errors:
            return 503, 0
        if self._capacity and not self._capacity.take(now):
            return 503, 0
        if blocked or (self._quota and not self._quota.take(now)):
            return 429, 0
        self.served += now < scene.calls / scene.rate
        return 200, scene.slow_work if sickness == "slow" else scene.work


class Http(asyncio.Protocol):
    """HTTP/1.1 for requests with no body. Any path but /item is a warm-up, and is not counted."""

    def __init__(self, dependency, replicas):
        self._dependency, self._replicas, self._received = dependency, replicas, b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._received += data
        if not self._received.endswith(b"\r\n\r\n"):
            return
        head, self._received = self._received, b""
        status, work = 200, 0
        if head.startswith(b"GET /item "):
            status, work = self._dependency.answer(next(self._replicas), BLOCKED.encode() in head)
        if work:
            asyncio.get_running_loop().call_later(work, self._send, status)
        else:
            self._send(status)

    def _send(self, status):
        if status is None:
            self._transport.abort()
        elif not self._transport.is_closing():
            self._transport.write(_HTTP_ANSWERS[status])


class Dropping(asyncio.Protocol):
    """A dead gRPC replica. A closed port would do, but nothing could count what came to it."""

    def __init__(self, dependency):
        self._dependency = dependency

    def connection_made(self, transport):
        self._dependency.arrive()
        transport.abort()


async def _listen(protocol):
    server = await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", 0, backlog=_BACKLOG)
    return server, f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def _http_servers(dependency):
    """One for each replica, and last a balancer that gives each request to the next replica in turn."""
    replicas = range(dependency.scene.replicas)
    choices = [*map(itertools.repeat, replicas), itertools.cycle(replicas)]
    return [await _listen(functools.partial(Http, dependency, choice)) for choice in choices]


async def _grpc_server(dependency, replica, address="127.0.0.1:0"):
    async def read(request, context):
        blocked = (
            dependency.scene.blocked_tenant and ("authorization", BLOCKED) in context.invocation_metadata()
        )
        status, work = dependency.answer(replica, blocked)
        if status == 200:
            await asyncio.sleep(work)
        elif status == 429:
            context.set_trailing_metadata((("grpc-retry-pushback-ms", "1000"),))
            context.set_code(grpc.StatusCode.RESOURCE_EXHAUSTED)
        else:
            context.set_code(grpc.StatusCode.UNAVAILABLE)
        return b""

    methods = {"Read": grpc.unary_unary_rpc_method_handler(read)}
    limits = ("grpc.server.max_pending_requests", "grpc.server.max_pending_requests_hard_limit")
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("witness.Witness", methods)],
        options=[(limit, _BACKLOG) for limit in limits],
    )
    port = server.add_insecure_port(address)
    await server.start()
    return server, f"127.0.0.1:{port}"


async def _grpc_replica(dependency, replica):
    scene = dependency.scene
    if scene.sickness != "dead" or replica >= scene.sick:
        return await _grpc_server(dependency, replica)
    dropping, address = await _listen(functools.partial(Dropping, dependency))

    async def come_back():
        await dependency.started.wait()
        await asyncio.sleep(scene.sick_for)
        dropping.close()
        return await _grpc_server(dependency, replica, address)

    return asyncio.create_task(come_back()), address


def serve(pipe, scene, protocol):
    """Sends its addresses; then, when asked, how many requests arrived and were served, and how it fared."""

    async def run():
        dependency = Dependency(scene)
        if protocol == "http":
            servers = await _http_servers(dependency)
        else:
            servers = [await _grpc_replica(dependency, replica) for replica in range(scene.replicas)]
        stalls = Stalls()
        pipe.send([address for _, address in servers])
        await asyncio.to_thread(pipe.recv)
        pipe.send((dependency.arrivals, dependency.served, stalls.seconds, stalls.cpu))
        await asyncio.to_thread(pipe.recv)

    gc.freeze()
    asyncio.run(run())
