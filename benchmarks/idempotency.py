"""The time that a key adds to a request, by store and by the number of keys already in it.

Requests go one at a time to a server on loopback. Each round sends one without a key, one with a new key and
its repeat, to the small store and to the large one in turn. Figures are medians of the paired differences.
Both stores flush every write to disk, so the disk decides most of the result.
"""

import asyncio
import contextlib
import os
import statistics
import tempfile
import time
import uuid
from pathlib import Path

import httpx
import uvicorn
from starlette.responses import Response

from hedgerow._serving.idempotency import answers
from hedgerow._serving.idempotency.service import open_store
from hedgerow._serving.idempotency.store import Hold
from hedgerow_http import HedgerowMiddleware, IdempotencyMiddleware
from tests.serving.idempotency.servers import Http, http_caller, serving
from tests.serving.idempotency.stores import STORES
from tests.support import eventually, free_port

SIZES = (1_000, 100_000)
ROUNDS = 250
WARM_UP = 20


@contextlib.asynccontextmanager
async def http_server(url):
    app = HedgerowMiddleware(
        IdempotencyMiddleware(Response("tea"), store=url, service="bench", caller=http_caller)
    )
    config = uvicorn.Config(app, host="127.0.0.1", port=free_port(), log_config=None, lifespan="off")
    server, origin = uvicorn.Server(config), f"http://127.0.0.1:{config.port}"
    server.capture_signals = contextlib.nullcontext
    task = asyncio.create_task(server.serve())
    await eventually(lambda: server.started)
    async with httpx.AsyncClient(base_url=origin) as client:
        yield Http(origin, client)
    server.should_exit = True
    await task


PROTOCOLS = {"HTTP": http_server, "gRPC": lambda url: serving("grpc-aio", str, store=url, service="bench")}


def fill(store, size):
    opened, answer = open_store(store.url, "bench"), answers.encode(answers.Answer(200, b"x" * 200))
    for _ in range(size // 1000):
        opened.apply([Hold(os.urandom(32), bytes(16), os.urandom(32), 10, 3600, answer) for _ in range(1000)])
    opened.disconnect()
    assert store.count() == size


async def timed(server, key, *, replayed=False):
    started = time.perf_counter()
    got = await server.ask(key)
    milliseconds = (time.perf_counter() - started) * 1000
    assert got.means("ok") and got.replayed == replayed
    return milliseconds


async def one_round(server):
    key = str(uuid.uuid4())
    plain = await timed(server, None)
    return plain, await timed(server, key) - plain, await timed(server, key, replayed=True) - plain


async def measure(serve, stores):
    async with contextlib.AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(serve(store.url)) for store in stores]
        rounds = [[await one_round(server) for server in servers] for _ in range(WARM_UP + ROUNDS)]
    by_store = zip(*rounds[WARM_UP:], strict=True)
    return [[statistics.median(column) for column in zip(*rows, strict=True)] for rows in by_store]


def main():
    print(
        "| Store | Protocol | Keys at start | No key (ms) | New key adds (ms) | Ratio to no key "
        "| Repeat adds (ms) |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    for name, make in STORES.items():
        with contextlib.ExitStack() as stack:
            stores = []
            for size in SIZES:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                stores.append(stack.enter_context(contextlib.closing(make(folder))))
                fill(stores[-1], size)
            for protocol, serve in PROTOCOLS.items():
                for size, (plain, new, repeat) in zip(
                    SIZES, asyncio.run(measure(serve, stores)), strict=True
                ):
                    print(
                        f"| {name} | {protocol} | {size:,} | {plain:.2f} | {new:.2f} "
                        f"| {1 + new / plain:.2f} | {repeat:.2f} |"
                    )


if __name__ == "__main__":
    main()
