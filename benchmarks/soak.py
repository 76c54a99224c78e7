"""Mixed calls through every client adapter to faulty replicas, and what is left behind afterwards.

Three replicas, each a process with Hedgerow's gRPC and ASGI servers, stall or fail at random. One is killed
halfway. Memory is read at rest, after a tenth of the calls and after all of them. Whatever any process writes
to stderr is a stray record, but for one that grpcio's aio server also writes without Hedgerow. The exit
status is 1 if a check fails.

Then each HTTP client has three times more callers than connections, which time out, hedge and cancel.
"""

import argparse
import asyncio
import collections
import contextlib
import gc
import itertools
import logging
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import grpc
import httpx
import httpx2
import psutil
import requests
import uvicorn
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from starlette.applications import Starlette
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

import hedgerow
import hedgerow_grpc
import hedgerow_http
from hedgerow import Breaker, Hedge, Policy
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub, add_WitnessServicer_to_server
from tests.support import Stopwatch, adapters
from tests.support.pools import churn

CALLERS = 64
DEADLINE = 3.0
HUNG = 30.0  # a call that takes this long ends the run
CANCELLED_SHARE = 0.1
HURRIED_SHARE = 0.05
# Per thousand arrivals.
FAULTS = {None: 925, "unavailable": 30, "wait": 5, "internal": 10, "slow": 20, "stall": 5, "broken": 5}
# Long enough that the calls overlap on the servers, and do not merely queue for the client's processor.
MEAN_LATENCY = 0.2
PARTS = 3  # messages in a stream

MB = 1_000_000
CHUNK = Note(text="big", padding=bytes(100_000))
CHUNKS = 10_000
HEDGED_AT_ONCE = 200
POOL = 10
POOL_SECONDS = 10

GRPC_SHAPES = ("Read", "Read", "Put", "Write", "Download", "Upload", "Append", "Chat")
HTTP_SHAPES = ("GET", "GET", "PUT", "POST", "stream")
FAILURES = (grpc.RpcError, httpx.HTTPError, httpx2.HTTPError, requests.RequestException, aiohttp.ClientError)


class Replica:
    """Echoes, after a random fault. It notes each write in `ledger` first, so a kill loses no record."""

    def __init__(self, seed, ledger):
        self._random = random.Random(seed)
        self._ledger = ledger
        self._held = 0

    async def _fault(self):
        (fault,) = self._random.choices(list(FAULTS), FAULTS.values())
        usual = self._random.uniform(0, 2 * MEAN_LATENCY)
        await asyncio.sleep({"slow": 0.8, "stall": 2 * DEADLINE}.get(fault, usual))
        return fault

    async def _grpc_fault(self, context):
        fault = await self._fault()
        if fault in ("unavailable", "wait", "internal"):
            code = grpc.StatusCode.INTERNAL if fault == "internal" else grpc.StatusCode.UNAVAILABLE
            await context.abort(code, fault, [("grpc-retry-pushback-ms", "20")] if fault == "wait" else ())
        return fault

    async def Read(self, note, context):
        if note.text == "tasks":
            return Note(text=str(len(asyncio.all_tasks())))
        if note.text == "held":
            return Note(text=str(self._held))
        if note.text == "hold":
            self._held += 1
            await asyncio.sleep(1)
        else:
            await self._grpc_fault(context)
        return note

    Put = Read

    async def Write(self, note, context):
        print(note.text, file=self._ledger, flush=True)
        return await self.Read(note, context)

    async def Download(self, note, context):
        big = note.text == CHUNK.text
        fault = None if big else await self._grpc_fault(context)
        for _ in range(CHUNKS if big else PARTS):
            yield note
            if fault == "broken":
                await context.abort(grpc.StatusCode.UNAVAILABLE, fault)

    async def Upload(self, notes, context, write=False):
        first, count = await anext(aiter(notes), None), 1
        if first is None:
            return Note()
        if write:
            print(first.text, file=self._ledger, flush=True)
        # A reader that falls behind is what would make a sender buffer.
        await (asyncio.sleep(1) if first.text == CHUNK.text else self._grpc_fault(context))
        async for _ in notes:
            count += 1
        return Note(text=f"{count} {first.text}" if first.padding else first.text * count)

    async def Append(self, notes, context):
        return await self.Upload(notes, context, write=True)

    async def Chat(self, notes, context):
        fault = await self._grpc_fault(context)
        async for note in notes:
            yield note
            if fault == "broken":
                await context.abort(grpc.StatusCode.UNAVAILABLE, fault)

    async def route(self, request):
        text = request.headers["x-text"]
        if request.method == "POST":
            print(text, file=self._ledger, flush=True)
        fault = await self._fault()
        if fault in ("unavailable", "wait", "internal"):
            hint = {"retry-after-ms": "20"} if fault == "wait" else None
            return Response(fault, 500 if fault == "internal" else 503, hint)

        async def parts():
            for _ in range(PARTS):
                yield text
                await asyncio.sleep(2 * DEADLINE if fault == "broken" else 0.002)

        return StreamingResponse(parts()) if request.url.path == "/stream" else Response(text)


async def serve(seed, ledger):
    # grpcio logs this when a caller leaves just as the status is being sent.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: "ExecuteBatchError raised in core" not in record.getMessage()
    )
    replica = Replica(seed, ledger)
    server = grpc.aio.server(interceptors=[hedgerow_grpc.aio.ServerInterceptor()])
    add_WitnessServicer_to_server(replica, server)
    port, listener = server.add_insecure_port("127.0.0.1:0"), socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    app = Starlette(routes=[Route("/{shape}", replica.route, methods=["GET", "PUT", "POST"])])
    config = uvicorn.Config(hedgerow_http.HedgerowMiddleware(app), log_config=None, timeout_keep_alive=600)
    await server.start()
    serving = asyncio.create_task(uvicorn.Server(config).serve([listener]))
    print(f"127.0.0.1:{port} http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)  # until the parent has gone
    os._exit(serving.done())


class ReplicaProcess:
    def __init__(self, seed, ledger):
        command = [sys.executable, "-m", "benchmarks.soak", "--serve", str(seed), ledger]
        self.child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.process = psutil.Process(self.child.pid)
        self.grpc, self.http = self.child.stdout.readline().split()
        # A pool of its own keeps this connection apart from those under test.
        self._channel = grpc.aio.insecure_channel(self.grpc, [("grpc.use_local_subchannel_pool", 1)])

    async def ask(self, question):
        return int((await WitnessStub(self._channel).Read(Note(text=question), timeout=HUNG)).text)


def blocking_grpc(name, stub, shape, note, patience):
    """Each shape gives the text that came back, or None if its caller left after `patience` seconds."""
    method = getattr(stub, shape)
    request = iter([note] * PARTS) if shape in ("Upload", "Append", "Chat") else note
    if shape in ("Download", "Chat"):
        responses = method(request)
        if patience is None:
            return "".join(response.text for response in responses)
        next(responses)
        return None  # dropped, with no cancel
    if patience is None and not name.endswith("future"):
        return (method.with_call(request)[0] if name.endswith("call") else method(request)).text
    future = method.future(request)
    try:
        return future.result(patience).text
    except grpc.FutureTimeoutError:
        future.cancel()


async def aio_grpc(stub, shape, note, by_writes):
    uploads = shape in ("Upload", "Append", "Chat")
    call = getattr(stub, shape)(None if uploads and by_writes else iter([note] * PARTS) if uploads else note)
    if uploads and by_writes:
        with contextlib.suppress(asyncio.InvalidStateError):  # it has ended, and reading says how
            for _ in range(PARTS):
                await call.write(note)
            await call.done_writing()
    if shape in ("Download", "Chat"):
        return "".join([response.text async for response in call])
    return (await call).text


def http_request(origin, shape, text):
    return {
        "method": shape if shape.isupper() else "GET",
        "url": f"{origin}/{shape}",
        "headers": {"x-text": text},
    }


def blocking_http(client, request, patience):
    if patience is None:
        response = client.request(**request)
        response.raise_for_status()
        return response.text
    with client.request(**request, stream=True) if hasattr(client, "mount") else client.stream(**request):
        return None  # closed unread


async def async_http(client, request):
    if isinstance(client, aiohttp.ClientSession):
        async with client.request(**request, raise_for_status=True) as response:
            return await response.text()
    return (await client.request(**request)).raise_for_status().text


class Fleet:
    """One client of each adapter, shared by all callers."""

    def __init__(self, replicas):
        self._origin = replicas[0].http
        self._random = random.Random(0)
        self._numbers = itertools.count()
        self.results = collections.Counter()
        self.longest = collections.defaultdict(float)  # by whether the adapter is aio gRPC
        self.clients = {name: self._client(name, replicas) for name in adapters.ALL}
        self._stubs = {name: WitnessStub(self.clients[name]) for name in adapters.GRPC}

    def _client(self, name, replicas):
        policy = Policy(
            attempt_timeout=1.0, hedge=Hedge() if name in adapters.HEDGING else None, breaker=Breaker()
        )
        if name in adapters.GRPC:
            return adapters.grpc_channel(name, [replica.grpc for replica in replicas], policy, target=name)
        client = adapters.plain_http_client(name)
        if name == "requests":
            client.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=CALLERS))
        origins = [replica.http for replica in replicas]
        return hedgerow_http.intercept_client(client, policy, replicas=origins, target=name)

    async def _send(self, name, shape, text, patience):
        client, stub, request = (
            self.clients[name],
            self._stubs.get(name),
            http_request(self._origin, shape, text),
        )
        if name not in adapters.ASYNC:
            if stub:
                return await asyncio.to_thread(blocking_grpc, name, stub, shape, Note(text=text), patience)
            return await asyncio.to_thread(blocking_http, client, request, patience)
        by_writes = self._random.random() < 0.5
        task = asyncio.create_task(
            aio_grpc(stub, shape, Note(text=text), by_writes) if stub else async_http(client, request)
        )
        if not (await asyncio.wait([task], timeout=patience))[0]:
            task.cancel()
            await asyncio.wait([task])
        return None if patience is not None and task.cancelled() else task.result()

    async def _call(self):
        draw, text = self._random, f"[{next(self._numbers)}]"
        name = draw.choice(adapters.ALL)
        shape = draw.choice(GRPC_SHAPES if name in adapters.GRPC else HTTP_SHAPES)
        soon = 2 * MEAN_LATENCY * draw.random() ** 3  # often while it is still connecting
        patience = soon if draw.random() < CANCELLED_SHARE else None
        expected = text * (1 if shape in ("Read", "Put", "Write") or shape.isupper() else PARTS)
        watch = Stopwatch()
        try:
            with hedgerow.deadline(soon if draw.random() < HURRIED_SHARE else DEADLINE):
                async with asyncio.timeout(HUNG):
                    got = await self._send(name, shape, text, patience)
            result = {None: "cancelled", expected: "answered"}.get(got, "wrong")
        except FAILURES:
            result = "failed"
        except (Exception, asyncio.CancelledError):
            logging.exception("%s, %s", name, shape)
            result = "hung" if watch.seconds >= HUNG else "wrong"
        self.results[result] += 1
        self.longest["grpc-aio" in name] = max(self.longest["grpc-aio" in name], watch.seconds)

    async def run(self, calls, halfway=None):
        turns = iter(range(calls))

        async def caller():
            for turn in turns:
                if self.results["hung"]:
                    return
                if halfway and turn == halfway[0]:
                    halfway[1]()
                await self._call()

        await asyncio.gather(*(caller() for _ in range(CALLERS)))

    def busy_connections(self):
        """Closing a client would hide a connection that never went back to its pool."""
        pools = self.clients["requests"].adapters["http://"].poolmanager.pools
        busy = sum(CALLERS - pools[key].pool.qsize() for key in pools.keys())  # noqa: SIM118
        busy += len(self.clients["aiohttp"].connector._acquired)
        for name in adapters.HTTPX:
            connections = self.clients[name]._transport._pool.connections
            busy += sum(not (each.is_idle() or each.is_closed()) for each in connections)
        return busy

    async def close(self):
        for name, client in self.clients.items():
            closing = client.aclose() if "async" in name else client.close()
            if name in adapters.ASYNC:
                await closing


class SpanCount(SpanProcessor):
    def __init__(self):
        self._lock = threading.Lock()
        self.open = 0
        self.kinds = collections.Counter()

    def on_start(self, span, parent_context=None):
        with self._lock:
            self.open += 1

    def on_end(self, span):
        with self._lock:
            self.open -= 1
            self.kinds[span.attributes.get("hedgerow.attempt.kind")] += 1


def check(name, measured, limit, passed):
    print(f"| {name} | {measured} | {limit} | {'ok' if passed else 'FAILED'} |", flush=True)
    return passed


def at_most(name, measured, limit, unit=""):
    return check(name, f"{round(measured, 1):,}{unit}", f"at most {limit:,}{unit}", measured <= limit)


def threads():
    """Those that run Python. gRPC's C core sizes its own pool."""
    return len(sys._current_frames())


def sockets(process):
    return len(process.net_connections("tcp"))


async def census(survivors):
    return {
        "Client threads": threads(),
        "Client tasks": len(asyncio.all_tasks()),
        "Server tasks": sum([await replica.ask("tasks") for replica in survivors]),
        "Client sockets": sockets(psutil.Process()),
        "Server sockets": sum(sockets(replica.process) for replica in survivors),
    }


async def memory_at_rest(survivors):
    await asyncio.sleep(2 * DEADLINE + 1)  # stalled writes run on
    gc.collect()
    return {
        "Client memory (MB)": psutil.Process().memory_info().rss / MB,
        "Server memory (MB)": max(replica.process.memory_info().rss for replica in survivors) / MB,
        "Client Python allocations (thousands)": sys.getallocatedblocks() / 1000,
    }


async def mixed_calls(calls, replicas, ledger, spans):
    *survivors, victim = replicas
    await census(survivors)  # opens its connections
    before, fleet, first = await census(survivors), Fleet(replicas), calls // 10
    await fleet.run(first)
    early = await memory_at_rest(survivors)
    await fleet.run(calls - first, halfway=(calls // 2 - first, victim.child.kill))
    late, results = await memory_at_rest(survivors), fleet.results

    outcomes = ", ".join(f"{results[name]:,} {name}" for name in ("answered", "failed", "cancelled"))
    yield check("Calls", outcomes, "over half answered", results["answered"] > calls / 2)
    retries, hedges = spans.kinds["retry"], spans.kinds["hedge"]
    yield check("Repeats", f"{retries:,} retries, {hedges:,} hedges", "some of each", retries and hedges)
    yield at_most("Wrong answers or foreign errors", results["wrong"], 0)
    longest = f"Longest call under a {DEADLINE:g} s deadline"
    yield at_most(f"{longest}, HTTP and blocking gRPC", fleet.longest[False], DEADLINE + 2, " s")
    # grpcio hands a busy event loop one event a turn, so even a plain aio channel can answer seconds late.
    yield at_most(f"{longest}, aio gRPC", fleet.longest[True], HUNG, " s")
    writes = Path(ledger).read_text().split()
    yield at_most(f"Writes that ran twice, of {len(writes):,}", len(writes) - len(set(writes)), 0)
    yield at_most("Spans left open", spans.open, 0)
    yield at_most("Connections not back in their pool", fleet.busy_connections(), 0)
    for name, value in late.items():
        # The bounded samples behind learned hedge delays are still filling up, and take part of this.
        growth = 5 if "Python" in name else 15
        measured = f"{early[name]:.0f} after {first:,} calls, {value:.0f} after {calls:,}"
        yield check(name, measured, f"at most {growth}% more", value <= early[name] * (1 + growth / 100))

    await fleet.close()
    del fleet
    gc.collect()
    watch = Stopwatch()
    while (after := await census(survivors)) != before and watch.seconds < 10:
        await asyncio.sleep(0.2)
    for name, value in after.items():
        yield check(name, f"{before[name]} before, {value} after", "no more", value <= before[name])


async def peak_growth(work, *gauges):
    """The result of `work`, and the most that any gauge rose while it ran."""
    start, rise, task = [gauge() for gauge in gauges], 0, asyncio.ensure_future(work)
    async with asyncio.timeout(10 * HUNG):
        while not (await asyncio.wait([task], timeout=0.01))[0]:
            rise = max(rise, *(gauge() - first for gauge, first in zip(gauges, start, strict=True)))
    return task.result(), rise


async def big_stream(name, direction, stub):
    """Gives the number of messages that arrived. The reader begins by falling a second behind."""
    if direction == "upload":
        chunks = itertools.repeat(CHUNK, CHUNKS)
        note = await (stub.Upload(chunks) if "aio" in name else asyncio.to_thread(stub.Upload, chunks))
        return int(note.text.split()[0])
    responses = stub.Download(CHUNK)
    await asyncio.sleep(1)
    if "aio" in name:
        return sum([1 async for _ in responses])
    return await asyncio.to_thread(sum, (1 for _ in responses))


async def hedged_reads(name, stub):
    note = Note(text="hold")
    if "aio" in name:
        return await asyncio.gather(*(stub.Read(note) for _ in range(HEDGED_AT_ONCE)))
    futures = [stub.Read.future(note) for _ in range(HEDGED_AT_ONCE)]
    while not all(future.done() for future in futures):
        await asyncio.sleep(0.01)
    return [future.result() for future in futures]


async def streams_and_hedges(replica):
    memory = [lambda each=each: each.memory_info().rss for each in (psutil.Process(), replica.process)]
    for name, label in (("grpc-future", "blocking"), ("grpc-aio", "aio")):
        policy = Policy(hedge=Hedge(delay=0.1), budget=None)
        client = adapters.GrpcAdapter(name, [replica.grpc], policy)
        for direction in ("upload", "download"):
            count, rise = await peak_growth(big_stream(name, direction, client.stub), *memory)
            row = (
                f"{count * len(CHUNK.padding) / 1e9:g} GB {direction}, {label}: rise in either side's memory"
            )
            yield check(
                row, f"{rise / MB:.0f} MB", "all of it, in 100 MB", count == CHUNKS and rise <= 100 * MB
            )
        held = await replica.ask("held")
        _, rise = await peak_growth(hedged_reads(name, client.stub), threads)
        attempts = await replica.ask("held") - held
        row = f"{HEDGED_AT_ONCE} hedged gRPC calls at once, {label}"
        measured = f"{rise} more threads for {attempts} attempts"
        yield check(row, measured, "at most 2 more", rise <= 2 and attempts == 2 * HEDGED_AT_ONCE)
        await client.close()


async def pools():
    for name, http2 in itertools.product(adapters.HTTP, (False, True)):
        if http2 and name not in adapters.HTTPX:
            continue
        results = await churn(name, POOL, POOL_SECONDS, http2)
        whole = results.pop("whole pool")
        counts = ", ".join(f"{count:,} {result}" for result, count in sorted((+results).items()))
        yield check(
            f"Calls at once after {POOL_SECONDS} s of timeouts, {name}, HTTP/{2 if http2 else 1.1}",
            f"{whole} (after {counts})",
            f"{POOL}, and no other error",
            whole == POOL and set(+results) <= {"answered", "timed out", "cancelled"},
        )


async def soak(calls, ledger):
    provider, spans = TracerProvider(), SpanCount()
    provider.add_span_processor(spans)
    trace.set_tracer_provider(provider)
    # Every caller's thread is started now, so that all are in the first count.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(CALLERS))
    barrier = threading.Barrier(CALLERS)
    await asyncio.gather(*(asyncio.to_thread(barrier.wait) for _ in range(CALLERS)))

    print("| Check | Measured | Limit | Result |\n|---|---|---|---|")
    passed = []
    if calls:
        replicas = [ReplicaProcess(seed, ledger) for seed in range(3)]
        passed += [row async for row in mixed_calls(calls, replicas, ledger, spans)]
        passed += [row async for row in streams_and_hedges(replicas[0])]
        for replica in replicas:
            replica.child.kill()
            replica.child.communicate()
    return all(passed + [row async for row in pools()])


@contextlib.contextmanager
def stderr_lines():
    """Collects what this process and its children write to stderr, C libraries included, then shows it."""
    lines, original = [], os.dup(2)
    with tempfile.TemporaryFile("a+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(original, 2)
            file.seek(0)
            lines += file
            sys.stderr.writelines(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="0 runs only the checks of HTTP pools")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    logging.basicConfig()
    logging.getLogger("hedgerow").setLevel(logging.ERROR)  # give-ups are expected
    warnings.simplefilter("default", ResourceWarning)
    if arguments.serve:
        with open(arguments.serve[1], "a") as ledger:
            asyncio.run(serve(int(arguments.serve[0]), ledger))
    with tempfile.NamedTemporaryFile() as ledger, stderr_lines() as stray:
        passed = asyncio.new_event_loop().run_until_complete(soak(arguments.calls, ledger.name))
    passed &= at_most("Stray lines on stderr", len(stray), 0)
    os._exit(not passed)  # a thread that hangs would block an ordinary exit


if __name__ == "__main__":
    main()
