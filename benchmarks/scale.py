"""Cost per call as concurrency grows, the cost of calls that wait, and memory as hosts are added."""

import argparse
import asyncio
import functools
import gc
import logging
import multiprocessing
import statistics
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import grpc
import httpx
import psutil

import hedgerow_grpc
import hedgerow_http
from benchmarks import servers
from benchmarks.support import added, paired_rounds, print_table, serving
from hedgerow import Breaker, Hedge, Policy, Retry
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub

CALLS, ROUNDS = 2000, 15
WAITING, BATCH, WATCHED = 10_000, 1000, 3


async def cpu_per_call(read, callers):
    async def caller():
        for _ in range(CALLS // callers):
            await read(Note(), timeout=30)

    started = time.process_time()
    await asyncio.gather(*(caller() for _ in range(callers)))
    return (time.process_time() - started) / CALLS * 1e6


async def concurrency():
    rows = []
    with serving(servers.grpc_leaf) as address:
        plain = functools.partial(grpc.aio.insecure_channel, address)
        channels = {"bare": plain(), "ours": hedgerow_grpc.aio.intercept_channel(plain())}
        for callers in (10, 1000):
            runs = {
                name: functools.partial(cpu_per_call, WitnessStub(c).Read, callers)
                for name, c in channels.items()
            }
            costs = await paired_rounds(runs, ROUNDS)
            bare, extra = statistics.median(costs["bare"]), added(costs, "ours")
            rows.append([f"{callers:,}", f"{bare:.0f}", f"{extra:.0f}", f"{1 + extra / bare:.2f}x"])
    print_table(["Concurrent aio calls", "Bare (µs a call)", "Hedgerow adds", "Total to bare"], rows)


async def _waiting_calls(address, asynchronous, wait):
    api, package = (grpc.aio, hedgerow_grpc.aio) if asynchronous else (grpc, hedgerow_grpc)
    policy = Policy(timeout=3 * wait, retry=Retry(max_wait=2 * wait))
    read = WitnessStub(package.intercept_channel(api.insecure_channel(address), policy)).Read
    process, calls, arrived = psutil.Process(), [], 0
    memory, threads, give_up_at = process.memory_info().rss, 0, time.monotonic() + wait - WATCHED - 1
    while len(calls) < WAITING:
        calls += [(read if asynchronous else read.future)(Note()) for _ in range(BATCH)]
        while arrived < len(calls):
            if time.monotonic() > give_up_at:
                raise TimeoutError(f"only {arrived} calls arrived in time to be watched; raise --wait")
            await asyncio.sleep(0.2)
            arrived += await asyncio.to_thread(servers.arrivals, address)
        threads = threads or process.num_threads()
    await asyncio.sleep(0.5)
    cpu = time.process_time()
    await asyncio.sleep(WATCHED)
    cpu = (time.process_time() - cpu) / WATCHED
    memory, threads = process.memory_info().rss - memory, f"{threads}, {process.num_threads()}"
    waiting = sum(not call.done() for call in calls)

    for call in calls[::2]:
        call.cancel()
    codes = [await call.code() if asynchronous else call.code() for call in calls[1::2]]
    return [
        *("grpc.aio" if asynchronous else "futures of a blocking channel", f"{waiting:,}", f"{cpu:.2%}"),
        *(threads, f"{memory / WAITING / 1000:.1f}"),
        f"{codes.count(grpc.StatusCode.OK):,} with {servers.arrivals(address):,} requests",
    ]


def _waiting_row(address, asynchronous, wait):
    logging.disable(logging.WARNING)
    return asyncio.run(_waiting_calls(address, asynchronous, wait))


def waiting(wait):
    """Each in a fresh process, since one that has freed memory does not grow again."""
    rows = []
    for asynchronous in (True, False):
        with (
            serving(servers.limiting_leaf, WAITING, wait) as address,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
        ):
            rows.append(fresh.submit(_waiting_row, address, asynchronous, wait).result())
    header = ["Rate-limited calls", "Waiting", "CPU meanwhile", f"Threads at {BATCH:,} and at {WAITING:,}"]
    print_table([*header, "Memory (kB a call)", "Succeed once half are cancelled"], rows)


def hosts():
    transport = httpx.MockTransport(lambda request: httpx.Response(200))
    client = hedgerow_http.intercept_client(
        httpx.Client(transport=transport), Policy(hedge=Hedge(), breaker=Breaker())
    )
    rows = []
    tracemalloc.start()
    for count in range(1, 30_001):
        client.get(f"http://host{count}.test/")
        if count in (100, 10_000, 30_000):
            gc.collect()
            rows.append([f"{count:,}", f"{tracemalloc.get_traced_memory()[0] / 1e6:.1f}"])
    print_table(["Distinct hosts called", "Memory held (MB)"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["concurrency", "waiting", "hosts"])
    parser.add_argument(
        "--wait",
        type=float,
        default=25,
        help="the seconds that calls wait, which must outlast sending them all",
    )
    options = parser.parse_args()
    if options.only in (None, "concurrency"):
        asyncio.run(concurrency())
    if options.only in (None, "waiting"):
        waiting(options.wait)
    if options.only in (None, "hosts"):
        hosts()


if __name__ == "__main__":
    main()
