"""Cost per call as concurrency grows, and memory as the number of hosts does."""

import asyncio
import functools
import gc
import statistics
import time
import tracemalloc

import grpc
import httpx

import hedgerow_grpc
import hedgerow_http
from benchmarks import servers
from benchmarks.support import added, paired_rounds, print_table, serving
from hedgerow import Breaker, Hedge, Policy
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub

CALLS, ROUNDS = 2000, 15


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


def hosts():
    transport = httpx.MockTransport(lambda request: httpx.Response(200))
    client = hedgerow_http.intercept_client(
        httpx.Client(transport=transport), Policy(hedge=Hedge(), breaker=Breaker())
    )
    rows = []
    tracemalloc.start()
    for count in range(1, 100_001):
        client.get(f"http://host{count}.test/")
        if count in (100, 10_000, 100_000):
            gc.collect()
            rows.append([f"{count:,}", f"{tracemalloc.get_traced_memory()[0] / 1e6:.1f}"])
    print_table(["Distinct hosts called", "Memory held (MB)"], rows)


if __name__ == "__main__":
    asyncio.run(concurrency())
    hosts()
