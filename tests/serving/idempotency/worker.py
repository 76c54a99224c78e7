"""A server process to kill: `python -m tests.serving.idempotency.worker PROTOCOL PORT STORE LEDGER LEASE`."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import uvicorn

import hedgerow_grpc
from hedgerow_http import HedgerowMiddleware, IdempotencyMiddleware
from protos.witness_pb2 import Note


class Worker:
    def __init__(self, protocol, port, store, ledger, lease):
        self.port = port
        self.address = f"{'' if protocol == 'grpc' else 'http://'}127.0.0.1:{port}"
        self._command = [sys.executable, "-m", __name__, *map(str, (protocol, port, store, ledger, lease))]
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, cwd=Path(__file__).parents[3])

    def close(self):
        self._process.kill()
        self._process.wait()


async def serve(protocol, port, store, ledger, lease):
    descriptor = os.open(ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    settings = {"store": store, "caller": lambda source: "ann", "lease": float(lease)}

    async def work(text):
        os.write(descriptor, f"{text}\n".encode())
        await asyncio.sleep(60 if text == "hang" else 0.01)
        return f"{text} done"

    async def app(scope, receive, send):
        answer = (await work((await receive())["body"].decode())).encode()
        headers = [(b"content-length", b"%d" % len(answer))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": answer})

    async def write(request, context):
        return Note(text=await work(request.text))

    if protocol == "http":
        keyed = HedgerowMiddleware(IdempotencyMiddleware(app, **settings))
        config = uvicorn.Config(keyed, host="127.0.0.1", port=int(port), lifespan="off", log_config=None)
        return await uvicorn.Server(config).serve()
    layers = [hedgerow_grpc.aio.ServerInterceptor(), hedgerow_grpc.aio.IdempotencyInterceptor(**settings)]
    server = grpc.aio.server(ThreadPoolExecutor(1), interceptors=layers)
    handlers = {"Write": grpc.unary_unary_rpc_method_handler(write, Note.FromString, Note.SerializeToString)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("witness.Witness", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
