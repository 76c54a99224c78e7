"""A server process to kill or to stop, which exits the way its server's own examples do.

Each run of its handler adds the request's text to the ledger. The text "hang" then waits for the file
LEDGER.go, and adds "finished". The program's own clean-up adds "closed".
"""

import asyncio
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import hypercorn.asyncio
import uvicorn

import hedgerow_grpc
from hedgerow._serving.idempotency import claim, keyed, sqlite
from hedgerow_http import HedgerowMiddleware, IdempotencyMiddleware
from protos.witness_pb2 import Note

GRACE = 30

# Importing the servers takes far longer than any of these processes lives, so it is done once.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload([__name__, "redis"])


class Worker:
    def __init__(self, kind, port, store, ledger, lease=10, grace=GRACE):
        self.port = port
        self.address = f"{'' if kind.startswith('grpc') else 'http://'}127.0.0.1:{port}"
        self._arguments = (kind, port, store, str(ledger), lease, grace)
        self.start()

    def start(self):
        self.process = _PROCESSES.Process(target=_main, args=self._arguments)
        self.process.start()

    def close(self):
        self.process.kill()
        self.process.join()


class _Shop:
    def __init__(self, ledger):
        self._ledger = ledger
        self._descriptor = os.open(ledger, os.O_WRONLY | os.O_APPEND)

    def note(self, line):
        os.write(self._descriptor, f"{line}\n".encode())

    async def _hang(self):
        while not os.path.exists(f"{self._ledger}.go"):
            await asyncio.sleep(0.01)
        self.note("finished")

    async def work(self, text):
        self.note(text)
        # In a task, since a loop that closes cancels those too.
        await asyncio.create_task(self._hang() if text == "hang" else asyncio.sleep(0.01))
        return f"{text} done"

    async def http_only(self, scope, receive, send):
        if scope["type"] != "http":
            raise ValueError("as Django does")
        answer = (await self.work((await receive())["body"].decode())).encode()
        headers = [(b"content-length", b"%d" % len(answer))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": answer})

    async def app(self, scope, receive, send):
        if scope["type"] == "http":
            return await self.http_only(scope, receive, send)
        await receive()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        self.note("closed")
        await send({"type": "lifespan.shutdown.complete"})

    async def write(self, request, context):
        return Note(text=await self.work(request.text))

    def write_blocking(self, request, context):
        return asyncio.run(self.write(request, context))


def _grpc_server(grpc_module, package, behavior, port, settings):
    layers = [package.ServerInterceptor(), package.IdempotencyInterceptor(**settings)]
    handler = grpc.unary_unary_rpc_method_handler(behavior, Note.FromString, Note.SerializeToString)
    service = grpc.method_handlers_generic_handler("witness.Witness", {"Write": handler})
    server = grpc_module.server(ThreadPoolExecutor(4), [service], layers)
    server.add_insecure_port(f"127.0.0.1:{port}")
    return server


async def _serve_aio(kind, shop, port, settings, grace):
    behavior = shop.write_blocking if kind == "grpc-aio-def" else shop.write
    server, stopping = _grpc_server(grpc.aio, hedgerow_grpc.aio, behavior, port, settings), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    await server.start()
    await stopping.wait()
    stop = asyncio.create_task(server.stop(grace))
    await (server.wait_for_termination() if kind == "grpc-aio-waiting" else stop)
    shop.note("closed")


def _main(kind, port, store, ledger, lease, grace):
    claim._RETRY_PAUSE, claim._SHORTEST_HINT, claim._RECHECK_AFTER = 0.03, 0.03, min(lease, 1.0)
    keyed._WRITE_TIMEOUT, sqlite._BUSY_SECONDS = 0.2, 0.05
    shop = _Shop(ledger)
    settings = {"store": store, "service": "shop", "caller": lambda source: "ann", "lease": lease}
    if kind == "grpc":
        server = _grpc_server(grpc, hedgerow_grpc, shop.write_blocking, port, settings)
        signal.signal(signal.SIGTERM, lambda *_: server.stop(grace))
        server.start()
        server.wait_for_termination()
    elif kind.startswith("grpc"):
        asyncio.run(_serve_aio(kind, shop, port, settings, grace))
    else:
        inner = shop.http_only if kind.endswith("no-lifespan") else shop.app
        app = HedgerowMiddleware(IdempotencyMiddleware(inner, **settings))
        if kind == "hypercorn":
            options = {"bind": f"127.0.0.1:{port}", "graceful_timeout": grace, "errorlog": None}
            asyncio.run(hypercorn.asyncio.serve(app, hypercorn.Config.from_mapping(options)))
        else:
            uvicorn.run(app, host="127.0.0.1", port=port, log_config=None, ws="none")
