"""Makes a scene's calls. It runs in a fresh process, so every contender starts cold."""

import asyncio
import gc
import logging
import math
import time

from benchmarks.arena import handlers
from benchmarks.arena.contenders import CONTENDERS, FAILURES, warm_up
from benchmarks.arena.servers import BLOCKED
from benchmarks.arena.stalls import Stalls


def _percentile(values, rank):
    return sorted(values)[math.ceil(len(values) * rank / 100) - 1]


async def _make_calls(scene, call):
    ended, numbers = [], iter(range(scene.calls))

    async def one(number):
        blocked, began = scene.blocked_tenant and number % 2, time.monotonic()
        try:
            await call(BLOCKED if blocked else "Bearer welcome")
            succeeded = True
        except FAILURES:
            succeeded = False
        if not blocked:
            ended.append((succeeded, time.monotonic() - began))

    async def worker():
        for number in numbers:
            await one(number)

    stalls, started = Stalls(), time.monotonic()
    async with asyncio.TaskGroup() as group:
        for _ in range(scene.workers):
            group.create_task(worker())
        for number in () if scene.workers else numbers:
            if (early := started + number / scene.rate - time.monotonic()) > 0:
                await asyncio.sleep(early)
            group.create_task(one(number))
    seconds, latencies = time.monotonic() - started, [latency for _, latency in ended]
    return {
        "success": sum(succeeded for succeeded, _ in ended) / len(ended),
        "p90": _percentile(latencies, 90),
        "p99": _percentile(latencies, 99),
        "seconds": seconds,
        "stalled": stalls.seconds,
        "cpu": stalls.cpu,
    }


def call(pipe, scene, protocol, contender, addresses):
    async def run():
        if protocol == "http":
            await warm_up(scene, addresses[-1])
        if scene.name == handlers.SCENE.name:
            front = handlers.Front(scene, protocol, contender, addresses[0])
            pipe.send(await _make_calls(scene, front.call) | {"most_waiting": front.most_waiting})
        else:
            pipe.send(await _make_calls(scene, CONTENDERS[protocol][contender](scene, addresses)))
        await asyncio.to_thread(pipe.recv)

    logging.disable(logging.WARNING)
    gc.freeze()
    asyncio.run(run())
