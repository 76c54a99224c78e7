"""What `instrument` costs a program that calls `requests.get`: CPU, and memory over many calls."""

import argparse
import asyncio
import functools
import gc
import itertools
import operator
import statistics
import threading
import time

import psutil
import requests
from opentelemetry import trace

import hedgerow
import hedgerow_http
from benchmarks import servers
from benchmarks.support import paired_rounds, print_table, sdk, serving

CALLS = 25


async def cpu_per_call(get, url, instrumented=False):
    if instrumented:
        hedgerow.instrument()
    gc.collect()
    started = time.process_time()
    for _ in range(CALLS):
        get(url)
    gc.collect()  # what only the collector frees is a cost too
    spent = time.process_time() - started
    hedgerow.uninstrument()
    return spent / CALLS * 1e6


def session_get(intercepted, connection):
    session = requests.Session()
    session.headers["connection"] = connection
    return (hedgerow_http.intercept_client(session) if intercepted else session).get


def cpu(case, url, rounds):
    variants = {
        ("get", ours): functools.partial(cpu_per_call, requests.get, url, ours) for ours in (False, True)
    }
    for connection, ours in itertools.product(("keep-alive", "close"), (False, True)):
        variants[connection, ours] = functools.partial(cpu_per_call, session_get(ours, connection), url)
    costs = asyncio.run(paired_rounds(variants, rounds))
    get, *sessions = (
        statistics.median(map(operator.sub, costs[name, True], costs[name, False]))
        for name in ("get", "keep-alive", "close")
    )
    bare = statistics.median(costs["get", False])
    return [case, f"{bare:.0f}", f"{get:.0f}", *(f"{each:.0f} ({get / each:.2f}x)" for each in sessions)]


def growth(url, calls):
    hedgerow.instrument(hedgerow.Policy(timeout=30))
    process, made = psutil.Process(), 0
    for mark in (calls // 10, calls // 2, calls):
        for number in range(made, mark):
            requests.get(f"{url}?item={number}").raise_for_status()
        made = mark
        trace.get_tracer_provider().force_flush()
        gc.collect()
        memory = f"{process.memory_info().rss / 2**20:.1f}"
        yield [f"{made:,}", memory, len(gc.get_objects()), process.num_fds(), threading.active_count()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=120)
    parser.add_argument("--calls", type=int, default=100_000, help="for the leak check; 0 skips it")
    options = parser.parse_args()
    with serving(servers.asgi_variants) as address:
        url = f"http://{address}/bare/1"
        gc.freeze()
        rows = [cpu("no SDK", url, options.rounds)]
        trace.set_tracer_provider(sdk())
        rows.append(cpu("every span sampled", url, options.rounds))
        peers = ["An intercepted session adds", "One that reconnects for each call"]
        print_table(["Case", "`requests.get` (µs)", "`instrument` adds", *peers], rows)
        if options.calls:
            print_table(
                ["Calls", "Memory (MiB)", "Objects", "Open files", "Threads"], growth(url, options.calls)
            )


if __name__ == "__main__":
    main()
