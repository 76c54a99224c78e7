"""Writes the fixtures in this folder. It must run on the code of commit 9aec81e, checked out at OLD:

    PYTHONPATH=OLD/core:OLD/interceptors:OLD/middleware python -m tests.serving.idempotency.released.record

`keys.db` is the SQLite file that it left. `recorded.json` has every hash that it left in Redis, the scripts
and statements that it claims keys with, and what it gave to a repeat of each request.
"""

import asyncio
import contextlib
import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

import hedgerow_grpc
from hedgerow_http import IdempotencyMiddleware
from protos.witness_pb2 import Note
from tests.serving.idempotency.stores import Redis, Sqlite

FOLDER = Path(__file__).parent
SETTINGS = {"caller": lambda source: "ann", "max_answer": 100}
CASES = ("answered", "failed", "unknown", "too-large")


async def ask_http(runs, **settings):
    async def app(scope, receive, send):
        runs.append(case := Request(scope).url.path[1:])
        if case == "unknown":
            raise RuntimeError
        response = {
            "answered": Response(b"\xff\x00\nplaced", 201, {"x-name": "é"}),
            "failed": Response("down", 503, {"retry-after": "2"}),
            "too-large": Response("x" * 101),
            "redirected": RedirectResponse("/answered?moved", 307),
        }[case]
        response.set_cookie("a", "1")
        response.set_cookie("b", "2")
        await response(scope, receive, send)

    seen = {}
    transport = httpx.ASGITransport(IdempotencyMiddleware(app, **SETTINGS, **settings), False)
    async with httpx.AsyncClient(
        transport=transport, base_url="http://shop", follow_redirects=True
    ) as client:
        for case in (*CASES, "redirected"):
            last = await client.post(
                f"/{case}?a=1", content="tea", headers={"idempotency-key": f"http-{case}"}
            )
            seen[f"http-{case}"] = [
                repr((hop.status_code, hop.headers.raw, hop.content)) for hop in (*last.history, last)
            ]
    return seen


def ask_grpc(runs, **settings):
    def write(request, context):
        runs.append(case := request.text)
        context.send_initial_metadata([("first", "1")])
        context.set_trailing_metadata([("last-bin", b"\x00\xff")])
        if case == "unknown":
            raise RuntimeError
        if case == "failed":
            context.abort(grpc.StatusCode.UNAVAILABLE, "déjà")
        return Note(text="placed" if case == "answered" else "x" * 101)

    handler = grpc.unary_unary_rpc_method_handler(write, Note.FromString, Note.SerializeToString)
    service = grpc.method_handlers_generic_handler("witness.Witness", {"Write": handler})
    keyed = hedgerow_grpc.IdempotencyInterceptor(**SETTINGS, **settings)
    server, seen = grpc.server(ThreadPoolExecutor(1), [service], [keyed]), {}
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        stub = channel.unary_unary("/witness.Witness/Write", Note.SerializeToString)
        for case in CASES:
            call = stub.future(Note(text=case), metadata=[("idempotency-key", f"grpc-{case}")], timeout=30)
            message = None if call.exception() else call.result()
            metadata = [
                list(map(tuple, pairs)) for pairs in (call.initial_metadata(), call.trailing_metadata())
            ]
            seen[f"grpc-{case}"] = [repr((call.code().name, call.details(), metadata, message))]
    server.stop(0).wait()
    return seen


def ask_all(runs, **settings):
    return asyncio.run(ask_http(runs, **settings)) | ask_grpc(runs, **settings)


def main():
    from hedgerow._idempotency import redis, sqlite

    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Redis(Path(folder))) as server:
        file = Sqlite(Path(folder))
        _, replays, _, from_redis = (ask_all([], store=each.url) for each in (file, file, server, server))
        assert replays == from_redis
        file.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        shutil.copy(file.path, FOLDER / "keys.db")
        hashes = {
            name.decode(): {
                key.decode(): value.decode("latin-1") for key, value in server.client.hgetall(name).items()
            }
            for name in server.client.scan_iter()
        }
    statements = {"find": sqlite._FIND, "hold": sqlite._HOLD, "script": redis._HOLD}
    recorded = {"replays": replays, "redis": hashes, "statements": statements}
    (FOLDER / "recorded.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main()
