"""Every client adapter behind one async interface, so that one suite can run through them all."""

import asyncio
import dataclasses
import inspect

import aiohttp
import grpc
import httpx
import httpx2
import requests
from aiohttp import web

import hedgerow_grpc
import hedgerow_http
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub
from tests.support.witness import ANSWERS

GRPC = (
    *("grpc-plain", "grpc-with_call", "grpc-future", "grpc-interceptor", "grpc-interceptor-future"),
    *("grpc-aio", "grpc-aio-interceptors"),
)
HTTP = ("httpx", "httpx-async", "httpx2", "httpx2-async", "requests", "aiohttp")
HTTPX = HTTP[:4]
ALL = GRPC + HTTP
HEDGING = tuple(name for name in ALL if not name.startswith("grpc-interceptor"))
REPLICATED = tuple(name for name in ALL if "interceptor" not in name)
ASYNC = tuple(name for name in ALL if "aio" in name or "async" in name)

_ANSWER_OF = {status: answer for answer, statuses in ANSWERS.items() for status in statuses}
_BASE_ERRORS = {"requests": "RequestException", "aiohttp": "ClientError"}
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
    if name == "aiohttp":
        return aiohttp.ClientSession(**settings)
    library = httpx2 if "2" in name else httpx
    # Loading the system's certificates for every client would take most of the suite's time.
    settings.setdefault("verify", False)
    return (library.AsyncClient if "async" in name else library.Client)(**{"timeout": None, **settings})


class HttpAdapter(Adapter):
    def __init__(self, name, addresses, policy, client=None, **options):
        self.name = name
        self.origin = addresses[0]
        self.library = library_of(name)
        self.library_error = getattr(self.library, _BASE_ERRORS.get(name, "HTTPError"))
        options.setdefault("replicas", addresses if addresses[1:] else None)
        self.client = client or plain_http_client(name)
        hedgerow_http.intercept_client(self.client, policy, **options)

    async def call(self, kind, text, path=None, body=None, **options):
        if body is not None or text:
            options["content" if self.name in HTTPX else "data"] = text.encode() if body is None else body
        if self.name in HTTPX:
            options["follow_redirects"] = True
        arguments = (_VERBS.get(kind, kind), self.origin + (path or f"/{kind}"))
        try:
            if self.name == "aiohttp":
                response = await self._aiohttp_request(*arguments, **options)
                return Reply(
                    _ANSWER_OF.get(response.status, response.status), await response.text(), None, response
                )
            if "async" in self.name:
                response = await self.client.request(*arguments, **options)
            else:
                response = await asyncio.to_thread(self.client.request, *arguments, **options)
        except self.library_error as error:
            return Reply("error", error=error)
        return Reply(
            _ANSWER_OF.get(response.status_code, response.status_code), response.text, None, response
        )

    async def open(self, method="GET", body=None, **options):
        """A response whose body is still to be streamed."""
        if self.name == "aiohttp":
            return await self._aiohttp_request(method, self.origin, data=body, **options)
        if self.name == "requests":
            send = self.client.request
            return await asyncio.to_thread(send, method, self.origin, data=body, stream=True, **options)
        request = self.client.build_request(method, self.origin, content=body, **options)
        if "async" in self.name:
            return await self.client.send(request, stream=True)
        return await asyncio.to_thread(self.client.send, request, stream=True)

    async def rest_of(self, response):
        if self.name == "aiohttp":
            return await response.content.read()
        if self.name == "requests":
            return await asyncio.to_thread(b"".join, response.iter_content(4096))
        return await (response.aread() if "async" in self.name else asyncio.to_thread(response.read))

    async def shut(self, response):
        await response.aclose() if "async" in self.name else response.close()

    async def _aiohttp_request(self, method, url, files=None, **options):
        """Takes the others' options, and gives a response with their name for its status."""
        if isinstance(seconds := options.get("timeout"), int | float):
            options["timeout"] = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
        if files:
            options["data"] = files
        response = await self.client.request(method, url, **options)
        response.status_code = response.status
        return response


def pooled_http_client(name, connections, **settings):
    """A plain client whose callers wait for one of so many connections."""
    if name == "requests":
        session = requests.Session()
        session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=connections, pool_block=True))
        return session
    if name == "aiohttp":
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=connections))
    return plain_http_client(name, limits=library_of(name).Limits(max_connections=connections), **settings)


def library_of(name):
    return {"httpx": httpx, "httpx2": httpx2, "requests": requests, "aiohttp": aiohttp}[name.split("-")[0]]


def pattern(name, kind):
    return f"witness.Witness/{kind.title()}" if name in GRPC else f"{_VERBS[kind]} /{kind}"


def fallback_value(name, text):
    if name in GRPC:
        return Note(text=text)
    if name == "aiohttp":
        return web.Response(text=text)
    if name != "requests":
        return (httpx2 if "2" in name else httpx).Response(200, text=text)
    response = requests.Response()
    response.status_code, response._content = 200, text.encode()
    return response
