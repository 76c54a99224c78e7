"""What a server still answers in time at three and ten times its capacity, bare and with `Shedding()`.

Each run starts a new server in another process, so the limiter starts cold. Arrivals are open loop and
Poisson. Every request states a 500 ms deadline, is abandoned then unless that is soft, and is not retried.
Capacity is measured first, on the bare server, by callers that each wait for their answer. Latency counts
from when a request was due to be sent.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import random
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import uvicorn
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import hedgerow
import hedgerow_grpc
from hedgerow_http import HedgerowMiddleware

DEADLINE = 0.5
MILLISECONDS = f"{DEADLINE * 1000:.0f}"
SOFT_HEADER = "x-request-soft-timeout-ms"
LONGEST_WAIT = 10  # of a caller whose deadline is soft
WORKERS, WAIT = 8, 0.08  # 100 a second
CPU = 0.02  # 50 a second
CASES = {
    "asgi": "ASGI, semaphore",
    "aio": "aio gRPC, semaphore",
    "sync": "sync gRPC, thread pool",
    "asgi-cpu": "ASGI, CPU-bound",
    "aio-cpu": "aio gRPC, CPU-bound",
    "asgi-post": "ASGI, semaphore, POSTs",
    "asgi-soft": "ASGI, semaphore, soft deadline",
    "aio-soft": "aio gRPC, semaphore, soft deadline",
    "sync-soft": "sync gRPC, thread pool, soft deadline",
}


async def serve(case, shedding, parent):
    semaphore = asyncio.Semaphore(WORKERS)

    async def work(*_):
        if case.endswith("cpu"):
            until = time.thread_time() + CPU
            while time.thread_time() < until:
                sum(range(1000))
        else:
            async with semaphore:
                await asyncio.sleep(WAIT)
        return Response() if case.startswith("asgi") else b""

    def blocking_work(*_):
        time.sleep(WAIT)
        return b""

    options, blocking = {"shedding": hedgerow.Shedding()}, case.startswith("sync")
    if case.startswith("asgi"):
        app = Starlette(routes=[Route("/work", work, methods=["GET", "POST"])])
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            HedgerowMiddleware(app, **options) if shedding else app, log_level="error", timeout_keep_alive=60
        )
        parent.send(listener.getsockname()[1])
        await uvicorn.Server(config).serve([listener])
        return
    if blocking:
        interceptors = [hedgerow_grpc.ServerInterceptor(**options)] if shedding else []
        server = grpc.server(ThreadPoolExecutor(WORKERS), interceptors=interceptors)
    else:
        server = grpc.aio.server(
            interceptors=[hedgerow_grpc.aio.ServerInterceptor(**options)] if shedding else []
        )
    handler = grpc.unary_unary_rpc_method_handler(blocking_work if blocking else work)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench.Bench", {"Work": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start() if blocking else await server.start()
    parent.send(port)
    await asyncio.Event().wait()


def run_server(*arguments):
    asyncio.run(serve(*arguments))


@contextlib.asynccontextmanager
async def http_client(port, case):
    """On bare sockets, since a full client would run out of CPU before the server does."""
    method = "POST" if case.endswith("post") else "GET"
    header = SOFT_HEADER if case.endswith("soft") else "x-request-timeout-ms"
    request = f"{method} /work HTTP/1.1\r\nhost: bench\r\n{header}: {MILLISECONDS}\r\n\r\n".encode()
    idle = []

    async def ask():
        writer = None
        try:
            async with asyncio.timeout(LONGEST_WAIT if case.endswith("soft") else DEADLINE):
                reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        except TimeoutError:
            if writer is not None:
                writer.close()
            return "late"
        if b"connection: close" in head:
            writer.close()
        else:
            idle.append((reader, writer))
        return {b"200": "ok", b"503": "shed", b"504": "late"}[head.split()[1]]

    yield ask
    for _, writer in idle:
        writer.close()


@contextlib.asynccontextmanager
async def grpc_client(port, case):
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        method = channel.unary_unary("/bench.Bench/Work")

        async def ask():
            if case.endswith("soft"):  # such a caller is never cut short, so it waits for a late answer too
                call = method(b"", timeout=LONGEST_WAIT, metadata=[(SOFT_HEADER, MILLISECONDS)])
            else:
                call = method(b"", timeout=DEADLINE)
            if (await call.trailing_metadata()).get("x-request-unprocessed"):
                return "shed"
            return "ok" if await call.code() is grpc.StatusCode.OK else "late"

        yield ask


@contextlib.asynccontextmanager
async def started(case, *, shedding):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=run_server, args=(case, shedding, theirs), daemon=True)
    process.start()
    try:
        if not ours.poll(30):
            raise RuntimeError("the server did not start")
        async with (http_client if case.startswith("asgi") else grpc_client)(ours.recv(), case) as ask:
            if not await answers(ask):
                raise RuntimeError("the server does not answer")
            yield ask
    finally:
        process.kill()
        process.join()


async def answers(ask):
    for _ in range(20):
        if await ask() == "ok":
            return True
    return False


async def capacity_of(ask, seconds=2.5):
    """Twelve callers keep the server busy, with a queue too short to miss a deadline."""
    finished, until = [], time.monotonic() + seconds

    async def caller():
        while time.monotonic() < until:
            if await ask() == "ok":
                finished.append(time.monotonic())

    await asyncio.gather(*(caller() for _ in range(12)))
    steady = finished[
        WORKERS : len(finished) // WORKERS * WORKERS - WORKERS + 1
    ]  # whole rounds of the workers
    return (len(steady) - 1) / (steady[-1] - steady[0])


async def offer(ask, rate, seconds):
    """The latencies of each kind of answer, and the answers a second that came in time while load was on."""
    chance, began = random.Random(0), time.monotonic()
    latencies, good = {"ok": [], "shed": [], "late": []}, 0

    async def send(due):
        nonlocal good
        answer = await ask()
        now = time.monotonic()
        answer = answer if now - due <= DEADLINE else "late"
        latencies[answer].append(now - due)
        good += answer == "ok" and now <= began + seconds

    async with asyncio.TaskGroup() as tasks:
        due = began
        while (due := due + chance.expovariate(rate)) < began + seconds:
            await asyncio.sleep(due - time.monotonic())
            tasks.create_task(send(due))
    return latencies, good / seconds


def percentiles(latencies):
    if len(latencies) < 2:
        return "-"
    cuts = statistics.quantiles(latencies, n=100, method="inclusive")
    return " / ".join(f"{cuts[percent - 1] * 1000:.0f}" for percent in (50, 90, 99))


async def measure(case, loads, seconds):
    async with started(case, shedding=False) as ask:
        capacity = await capacity_of(ask)
    async with started(case, shedding=True) as ask:
        calm, _ = await offer(ask, capacity / 2, seconds / 2)
    for load in loads:
        async with started(case, shedding=False) as ask:
            _, bare = await offer(ask, load * capacity, seconds)
        async with started(case, shedding=True) as ask:
            overloaded, good = await offer(ask, load * capacity, seconds)
        print(
            f"| {CASES[case]} | {capacity:.0f} | {load:g}x | {bare / capacity:.0%} | {good / capacity:.0%} "
            f"| {percentiles(overloaded['ok'])} | {percentiles(overloaded['shed'])} "
            f"| {len(calm['shed'])} of {sum(map(len, calm.values()))} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=CASES, action="append", help="run only this; may be repeated")
    parser.add_argument("--seconds", type=float, default=10, help="the length of each overload (default 10)")
    parser.add_argument("--load", type=float, action="append", help="times capacity (default 3 and 10)")
    arguments = parser.parse_args()
    print(
        "| Server | Capacity (/s) | Load | In time, bare | In time, shedding "
        "| Answer p50 / p90 / p99 (ms) "
        "| Refusal p50 / p90 / p99 (ms) | Shed at 0.5x |\n|---|--:|--:|--:|--:|--:|--:|--:|"
    )
    for case in arguments.case or CASES:
        usual = (3,) if case.endswith(("post", "soft")) else (3, 10)
        asyncio.run(measure(case, arguments.load or usual, arguments.seconds))


if __name__ == "__main__":
    main()
