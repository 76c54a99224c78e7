"""Runs calls on a library in which one name has changed, as a later release might change it.

As a program it reads one case from each line of its input, and runs it in a fork of itself. The library is
loaded afresh there, with the name replaced in its source, so that it still works on its own.
"""

import contextlib
import gc
import importlib
import importlib.machinery
import json
import logging
import os
import re
import signal
import sys
import tempfile
import traceback
import types
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Loaded before the forks, to save their time. grpcio must not be.
WARM = "hedgerow hedgerow_http httpx httpx2 httpcore httpcore2 h2 requests aiohttp.web"
WARM += " anyio._backends._asyncio starlette.middleware.base protos.witness_pb2"
# These are also the names of other things, in other modules.
LOCAL = "request connection pool _channel _interceptor _tasks _network_stream"
# These are no attributes.
WORDS = "_registered_method _task_states _chain_future task_group call_next"
# Another library uses these too, and would have to follow.
ALSO_IN = {"_original_response": "requests", "_fut_waiter": "anyio"}
# The packages that hold on to another, and so are loaded afresh with it.
USERS = {
    "asyncio": "anyio starlette httpcore hedgerow hedgerow_http",
    "anyio": "starlette httpcore httpcore2",
    "urllib3": "requests",
}

Loader = importlib.machinery.SourceFileLoader
load = Loader.get_code
compiled = {}


def renamed_source(source, name, owner=None):
    if owner is not None:  # other classes keep the name
        body = rf"^class {owner}\b.*?(?=^[^\s)]|\Z)"
        return re.sub(body, lambda found: renamed_source(found[0], name), source, flags=re.M | re.S)
    if name[0] == "'":  # a whole string, or the end of an f-string
        text = name.strip("'")
        return re.sub(rf'(?<=["}}]){re.escape(text)}(?=")', f"{text}_new", source)
    if name in WORDS.split():
        return re.sub(rf"\b{name}\b", f"{name}_new", source)
    private = rf'|(?<="){name}(?=")|(?<=^    ){name}(?=:| =)' if name[0] == "_" else ""
    method = "" if name in LOCAL.split() else rf"|(?<=def ){name}\b"
    return re.sub(
        rf"(?<=[\w)]\.){name}\b(?! import|\.Channel){method}{private}", f"{name}_new", source, flags=re.M
    )


def rename(module, name):
    owner = name.partition("()")[0] if "()" in name else None
    if owner == "TaskGroup":  # it also uses a cancel scope's attribute of that name
        owner = None
    library, name = module.partition(".")[0], name.partition(".")[2] if name[0].isupper() else name
    is_local = owner is not None or name in LOCAL.split() or name[0] == "'"
    scope = re.escape(module).replace(r"\{io\}", "a?sync") if is_local else rf"{library}(\..*)?"
    if name in ALSO_IN:
        scope += rf"|{ALSO_IN[name]}\..*"

    def get_code(loader, fullname):
        source = Path(loader.path).read_text() if re.fullmatch(scope, fullname) else ""
        if name.strip("'") in source and (changed := renamed_source(source, name, owner)) != source:
            return compile(changed, loader.path, "exec", dont_inherit=True)
        return compiled.get(loader.path) or load(loader, fullname)

    Loader.get_code = get_code
    stale = {library, *USERS.get(library, "").split()}
    # An older httpx imports httpcore when it is itself imported.
    if "httpcore" in stale and hasattr(sys.modules["httpx._transports.default"], "httpcore"):
        stale.add("httpx")
    for loaded in [each for each in sys.modules if each.partition(".")[0] in stale]:
        del sys.modules[loaded]
    if library == "asyncio":
        sys.modules["_asyncio"] = None  # the names are then in Python alone


def rename_in_extension(owner, name):
    """Puts a class that forwards to grpcio's in its place, since that one cannot be changed."""
    from grpc._cython import cygrpc

    real = getattr(cygrpc, owner)

    def start(self, *args):
        self.real = real(*args)

    members = {
        f"{each}_new" if each == name else each: property(lambda self, each=each: getattr(self.real, each))
        for each in dir(real)
        if not each.startswith("__")
    }
    setattr(cygrpc, owner, type(owner, (), {**members, "__init__": start, "__module__": real.__module__}))


async def done(value):
    return await value if hasattr(value, "__await__") else value


async def close(client):
    await done(client.aclose() if hasattr(client, "aclose") else client.close())


async def http_calls(case, library, kind, **settings):
    """A read without Hedgerow, and then a read and a write with it."""
    import hedgerow
    import hedgerow_http

    module, url = importlib.import_module(library), case["address"]
    client = getattr(module, kind)(**settings)
    await done(client.get(f"{url}/control"))
    hedgerow_http.intercept_client(client, hedgerow.Policy(timeout=30, retry=quick_retry()))
    response = await done(client.get(f"{url}/read"))
    assert (getattr(response, "status_code", None) or response.status) == 200
    with contextlib.suppress(
        OSError, getattr(module, "TransportError", getattr(module, "ClientError", OSError))
    ):
        await done(client.post(f"{url}/write", json="pay"))
    explained = hedgerow.explain(client, f"GET {url}/read")
    await close(client)
    if settings.get("http2"):
        shared = hedgerow_http.intercept_client(getattr(module, kind)(**settings, http1=False))
        assert (await done(shared.post(case["http2_address"]))).http_version == "HTTP/2"
        await close(shared)
    return explained


async def grpc_calls(case, is_async, as_interceptor):
    import grpc

    import hedgerow
    import hedgerow_grpc
    from protos import witness_pb2_grpc
    from protos.witness_pb2 import Note

    api, ours = (grpc.aio, hedgerow_grpc.aio) if is_async else (grpc, hedgerow_grpc)
    policy = hedgerow.Policy(timeout=30, retry=quick_retry())
    plain = api.insecure_channel(case["address"])
    await done(plain.unary_unary("/witness.Witness/Put")(b""))
    if not as_interceptor:
        channel = described = ours.intercept_channel(plain, policy)
    elif is_async:
        described, *others = ours.client_interceptors(policy)
        channel = api.insecure_channel(case["address"], interceptors=[described, *others])
    else:
        channel = grpc.intercept_channel(plain, described := ours.ClientInterceptor(policy))
    stub = witness_pb2_grpc.WitnessStub(channel)
    await done(stub.Read(Note()))
    with contextlib.suppress(grpc.RpcError):
        await done(stub.Write(Note()))
    return hedgerow.explain(described, "witness.Witness/Read")


def quick_retry():
    import hedgerow

    return hedgerow.Retry(initial_backoff=0.001)


async def timed_out_handler(case):
    """It gets its 504 on time. That it is not cancelled shows that the repair is off."""
    import asyncio

    import httpx
    import starlette.middleware.base

    import hedgerow_http

    answered, ran = asyncio.Event(), []

    async def handler(scope, receive, send):
        await answered.wait()
        await asyncio.sleep(0.05)
        ran.append(scope["path"])
        await starlette.responses.Response()(scope, receive, send)

    async def server(scope, receive, send):
        async def sends(message):
            answered.set()
            await send(message)

        await app(scope, receive, sends)

    inner = starlette.middleware.base.BaseHTTPMiddleware(handler, lambda request, call: call(request))
    app = hedgerow_http.HedgerowMiddleware(inner, timeout=0.3)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(server)) as caller:
        assert ((await caller.get("http://shop/slow")).status_code, ran) == (504, ["/slow"])
    return await http_calls(case, "requests", "Session")


async def keyed_server(case):
    import grpc

    import hedgerow_grpc

    with tempfile.TemporaryDirectory() as folder:
        keys = hedgerow_grpc.aio.IdempotencyInterceptor(store=f"sqlite:///{folder}/keys.db", caller=str)
        server = grpc.aio.server(interceptors=[keys])
        await server.start()
        await server.stop(0)
    return await grpc_calls(case, is_async=True, as_interceptor=False)


async def intercepted_engine(case):
    from sqlalchemy.ext.asyncio import create_async_engine

    from hedgerow.sqlalchemy import intercept_engine

    intercept_engine(create_async_engine("postgresql+asyncpg://"))
    return await http_calls(case, "requests", "Session")


async def botocore_calls(case):
    import botocore.config
    import botocore.endpoint
    import botocore.session

    import hedgerow
    from hedgerow.botocore import intercept_client

    botocore.endpoint.time = types.SimpleNamespace(sleep=lambda seconds: None)
    config = botocore.config.Config(signature_version=botocore.UNSIGNED)
    s3 = botocore.session.Session().create_client(
        "s3", "us-east-1", endpoint_url=case["address"], config=config
    )
    s3.get_object(Bucket="shop", Key="control")
    intercept_client(s3, hedgerow.Policy(timeout=30)).get_object(Bucket="shop", Key="read")
    return hedgerow.explain(s3, "s3/GetObject")


def clients(case):
    """The calls to make for a repair, one coroutine for each kind of client."""
    repair, library = case["repair"], case["repair"].split()[0].replace("httpcore", "httpx")
    others = {"cancellation": timed_out_handler, "stop": keyed_server, "errors": intercepted_engine}
    if calls := others.get(repair.split()[-1]):
        return [calls(case)]
    if library.startswith("grpc"):
        return [grpc_calls(case, "aio" in library, as_interceptor) for as_interceptor in (False, True)]
    if library == "botocore":
        return [botocore_calls(case)]
    if library == "aiohttp":
        return [http_calls(case, library, "ClientSession")]
    if library.startswith("httpx"):
        settings = {"verify": False, "http2": repair.endswith(("HTTP/2", "locks"))}
        return [http_calls(case, library, kind, **settings) for kind in ("Client", "AsyncClient")]
    return [http_calls(case, "requests", "Session")]


def run(case):
    module, name = case["module"], case["name"]
    os.environ["HEDGEROW_STRICT"] = "1" if case["strict"] else ""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    warnings = []
    logging.getLogger("hedgerow").addFilter(lambda record: warnings.append(record.getMessage()))
    if module == "grpc.aio._server":  # the module moves
        importlib.import_module("grpc")
        sys.modules[module] = None
    elif name is not None:
        rename(module, name)
        if module.endswith("cygrpc"):
            rename_in_extension(*name.split("."))
        if name == "_registered_method":  # stubs are generated anew for such a release
            path = ROOT / "protos/witness_pb2_grpc.py"
            compiled[str(path)] = compile(renamed_source(path.read_text(), name), path, "exec")

    async def main():
        return [await calls for calls in clients(case)]

    explained = importlib.import_module("asyncio").run(main())
    return {"warnings": warnings, "explained": explained, "error": None}


def serve():
    for module in WARM.split():
        importlib.import_module(module)
    for folder in ("interceptors", "middleware", "protos"):
        for path in (ROOT / folder).rglob("*.py"):
            compiled[str(path)] = compile(path.read_text(), path, "exec")
    gc.disable()
    for line in sys.stdin:
        if not (child := os.fork()):
            signal.alarm(60)
            try:
                print(json.dumps(run(json.loads(line))), flush=True)
            except BaseException:
                print(json.dumps({"error": traceback.format_exc(-2)}), flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print(json.dumps({"error": f"the process ended with the status {status}"}), flush=True)


if __name__ == "__main__":
    serve()
