"""Every client adapter behind one async interface, so that one suite can run through them all."""

import asyncio
import dataclasses
import inspect

import grpc
import httpx
import httpx2
import requests

import hedgerow_grpc
import hedgerow_http
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub
from tests.support.witness import ANSWERS

GRPC = (
    *("grpc-plain", "grpc-with_call", "grpc-future", "grpc-interceptor", "grpc-interceptor-future"),
    *("grpc-aio", "grpc-aio-interceptors"),
)
HTTP = ("httpx", "httpx-async", "httpx2", "httpx2-async", "requests")
ALL = GRPC + HTTP
HEDGING = tuple(name for name in ALL if not name.startswith("grpc-interceptor"))
REPLICATED = tuple(name for name in ALL if "interceptor" not in name)
ASYNC = tuple(name for name in ALL if "aio" in name or "async" in name)

_ANSWER_OF = {status: answer for answer, statuses in ANSWERS.items() for status in statuses}
_VERBS = {"read": "GET", "put": "PUT", "write": "POST"}


@dataclasses.dataclass
class Reply:
    answer: str  # a key of ANSWERS, another status, or "error" if no status came
    text: str | None = None
    error: Exception | None = None
    response: object = None


class Adapter:
    async def read(self, text="", **options):
        return await self.call("read", text, **options)

    async def put(self, text="", **options):
        return await self.call("put", text, **options)

    async def write(self, text="", **options):
        return await self.call("write", text, **options)

    async def close(self):
        if inspect.isawaitable(closing := getattr(self.client, "aclose", None) and self.client.aclose()):
            return await closing
        if inspect.isawaitable(closing := self.client.close()):
            await closing


def grpc_channel(name, addresses, policy, credentials=None, **options):
    api = grpc.aio if "aio" in name else grpc

    def plain(address, **extra):
        if credentials:
            return api.secure_channel(address, credentials, **extra)
        return api.insecure_channel(address, **extra)

    if name == "grpc-aio-interceptors":
        return plain(addresses[0], interceptors=hedgerow_grpc.aio.client_interceptors(policy, **options))
    if "interceptor" in name:
        return grpc.intercept_channel(plain(addresses[0]), hedgerow_grpc.ClientInterceptor(policy, **options))
    package = hedgerow_grpc.aio if "aio" in name else hedgerow_grpc
    return package.intercept_channel([plain(address) for address in addresses], policy, **options)


class GrpcAdapter(Adapter):
    library_error = grpc.RpcError

    def __init__(self, name, addresses, policy, **options):
        self.name = name
        self.client = grpc_channel(name, addresses, policy, **options)
        self.stub = WitnessStub(self.client)

    def _block(self, method, note, options):
        if self.name.endswith("future"):
            return method.future(note, **options).result()
        return method.with_call(note, **options)[0] if self.name.endswith("call") else method(note, **options)

    async def call(self, kind, text, headers=(), **options):
        method, note = getattr(self.stub, kind.title()), Note(text=text)
        options["metadata"] = tuple(dict(headers).items())
        try:
            if "aio" in self.name:
                note = await method(note, **options)
            else:
                note = await asyncio.to_thread(self._block, method, note, options)
        except grpc.RpcError as error:
            return Reply(_ANSWER_OF.get(error.code().name, error.code().name), error=error)
        return Reply("ok", note.text)


def plain_http_client(name, **settings):
    if name == "requests":
        return requests.Session()
    library = httpx2 if "2" in name else httpx
    # Loading the system's certificates for every client would take most of the suite's time.
    settings.setdefault("verify", False)
    return (library.AsyncClient if "async" in name else library.Client)(**{"timeout": None, **settings})


class HttpAdapter(Adapter):
    def __init__(self, name, addresses, policy, client=None, **options):
        self.name = name
        self.origin = addresses[0]
        self.library = {"httpx": httpx, "httpx2": httpx2, "requests": requests}[name.split("-")[0]]
        self.library_error = requests.RequestException if name == "requests" else self.library.HTTPError
        replicas = addresses if addresses[1:] else None
        self.client = client or plain_http_client(name)
        hedgerow_http.intercept_client(self.client, policy, replicas=replicas, **options)

    async def call(self, kind, text, path=None, body=None, **options):
        if body is not None or text:
            options["data" if self.name == "requests" else "content"] = (
                text.encode() if body is None else body
            )
        if self.name != "requests":
            options["follow_redirects"] = True
        arguments = (_VERBS.get(kind, kind), self.origin + (path or f"/{kind}"))
        try:
            if "async" in self.name:
                response = await self.client.request(*arguments, **options)
            else:
                response = await asyncio.to_thread(self.client.request, *arguments, **options)
        except self.library_error as error:
            return Reply("error", error=error)
        return Reply(
            _ANSWER_OF.get(response.status_code, response.status_code), response.text, None, response
        )


def pattern(name, kind):
    return f"witness.Witness/{kind.title()}" if name in GRPC else f"{_VERBS[kind]} /{kind}"


def fallback_value(name, text):
    if name in GRPC:
        return Note(text=text)
    if name != "requests":
        return (httpx2 if "2" in name else httpx).Response(200, text=text)
    response = requests.Response()
    response.status_code, response._content = 200, text.encode()
    return response
