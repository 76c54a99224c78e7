"""The adapter for httpx and httpx2, blocking and async. `library` is whichever module the client is from."""

import datetime
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

from hedgerow import CircuitOpen, DeadlineExceeded
from hedgerow.adapter import (
    AsyncSender,
    Attempt,
    BlockingSender,
    Call,
    Client,
    Failure,
    Outcome,
    OwnError,
    Reply,
    blend,
    run,
    run_async,
    wire,
)
from hedgerow_http._client.call import Exchange, HttpSender, current_exchange, shrunk
from hedgerow_http._client.client import HttpClient, Origin
from hedgerow_http._client.uploads import rewinder
from hedgerow_http._httpx.internals import reclaim
from hedgerow_http._httpx.streams import (
    AsyncBody,
    BlockingBody,
    bind,
    bind_new_sockets,
    io_deadline,
    stream_class,
)

# A connect limit ends this much before the attempt, so that the library can say that nothing was sent.
_CONNECT_LEAD = 0.005


def _origin(url: Any) -> Origin:
    return Origin.of(url.scheme, url.raw_host.decode("ascii"), url.port)


def _path(url: Any) -> str:
    return str(url.raw_path.decode("ascii"))


def _with_headers(headers: Any, ours: dict[str, str]) -> Any:
    pairs = [
        (name, value)
        for name, value in headers.raw
        if (key := name.decode("latin-1").lower()) not in ours and key not in wire.OF_ONE_ATTEMPT
    ]
    return type(headers)([*pairs, *((name.encode(), value.encode()) for name, value in ours.items())])


def _files(stream: Any) -> list[Any]:
    """What a streamed body reads from: the files of a multipart form, or the one file or iterator."""
    if not hasattr(stream, "fields"):
        return [getattr(stream, "_stream", stream)]
    files = (getattr(field, "file", b"") for field in stream.fields)
    return [file for file in files if not isinstance(file, bytes | str)]


class _Limits(dict[str, float | None]):
    """The `timeout` extension. httpcore gets each limit as its phase starts, so they cannot add up."""

    attempt: Attempt
    names: tuple[str, ...] = ()

    def get(self, name: str, default: Any = None) -> Any:
        own = dict.get(self, name, default)
        if name not in self.names:
            return own
        left = self.attempt.time_left()
        return shrunk(
            own,
            left - min(_CONNECT_LEAD, left / 10) if name in ("pool", "connect") and left < math.inf else left,
        )

    __getitem__ = get


class _Sender(HttpSender):
    # The library's limits that must end with the attempt.
    shrunk_limits: tuple[str, ...] = ("pool", "connect")

    def __init__(self, transport: "_Transport", request: Any) -> None:
        self._transport, self._library, self._request = transport, transport.library, request
        self._own_limits = request.extensions.get("timeout") or {}
        super().__init__(
            transport.client, request.method, _origin(request.url), _path(request.url), request.headers
        )

    def described(self) -> Call[Self]:
        stream = self._request.stream
        files = [] if isinstance(stream, self._library.ByteStream) else _files(stream)
        self._rewind = rewinder(files) if files else None
        # httpx has limits of its own unless its user has said None, so the default one never applies.
        return self.call(
            "memory" if not files else "rewindable" if self._rewind else "once",
            self._own_limits.get("read"),
            by_default=False,
        )

    def prepare(self, attempt: Attempt) -> Any:
        original = self._request
        # `copy.copy` would drop the stream.
        request = object.__new__(type(original))
        vars(request).update(vars(original))
        if attempt.number > 1 and self._rewind is not None:
            self._rewind()
            if hasattr(file := getattr(original.stream, "_stream", None), "seek"):
                request.stream = type(original.stream)(file)  # httpx2 lets a stream be read once only
        request.headers = _with_headers(original.headers, self.own_headers(attempt))
        request.extensions = dict(original.extensions)
        if attempt.time_left() < math.inf:
            request.extensions["timeout"] = limits = _Limits(self._own_limits)
            limits.attempt, limits.names = attempt, self.shrunk_limits
        replica = self.replica_of(attempt.replica)
        if replica != self.origin:
            request.url = original.url.copy_with(host=replica.host, port=replica.port)
            if request.headers.get("host") == self.origin.netloc:
                request.headers["host"] = replica.netloc
        return request

    def received(self, attempt: Attempt, request: Any, response: Any, body: type, stream: type) -> Reply:
        if isinstance(limits := request.extensions.get("timeout"), _Limits):
            limits.names = ()  # the body has a deadline of its own, which may yet lapse
            del limits.attempt
        if not response.is_closed:  # else the transport has read it all
            response.stream = stream_class(body, stream)(self, attempt, response)
        return Reply(
            self.outcome(attempt, response.status_code, response.headers), response, not response.is_closed
        )

    def classify(self, attempt: Attempt, error: Exception) -> Failure:
        library = self._library
        if type(error) is DeadlineExceeded and attempt.time_left() <= 0:  # from a bound socket
            return self.timed_out(attempt, "no response came in time")
        unsent = isinstance(error, library.ConnectError | library.ConnectTimeout | library.PoolTimeout)
        if isinstance(error, library.TimeoutException):
            if attempt.nearly_expired():
                message = "no connection was made in time" if unsent else "no response came in time"
                cause, error = error, blend(type(error), DeadlineExceeded)(message, request=self._request)
                error.__cause__ = cause
            return Failure(Outcome("timeout", unsent=unsent), error)
        if isinstance(error, library.NetworkError | library.RemoteProtocolError | library.ProxyError):
            return Failure(Outcome("lost", unsent=unsent or isinstance(error, library.ProxyError)), error)
        return Failure(Outcome("local"), error)

    def own_error(self, kind: OwnError, message: str) -> Exception:
        theirs = self._library.ConnectError if kind is CircuitOpen else self._library.ReadTimeout
        error: Exception = blend(theirs, kind)(message, request=self._request)
        return error

    def status_error(self, answer: Any) -> Exception:
        answer.request = self._request
        message = f"the server answered {answer.status_code}"
        error: Exception = self._library.HTTPStatusError(message, request=self._request, response=answer)
        return error


class _BlockingSender(_Sender, BlockingSender):
    shrunk_limits = ("pool", "connect", "read", "write")

    def send(self, attempt: Attempt) -> Reply:
        request = self.prepare(attempt)
        if attempt.time_left() < math.inf:
            bind_new_sockets(request.extensions, attempt)
        token = io_deadline.set(attempt.time_left)
        try:
            response = self._transport.find(request.url).handle_request(request)
        finally:
            io_deadline.reset(token)
        bind(response.extensions.get("network_stream"))
        return self.received(attempt, request, response, BlockingBody, self._library.SyncByteStream)

    def discard(self, answer: Any) -> None:
        answer.close()


class _AsyncSender(_Sender, AsyncSender):
    """It is cancelled when it expires. A read timeout would break an HTTP/2 connection for all its users."""

    async def send(self, attempt: Attempt) -> Reply:
        request = self.prepare(attempt)
        transport = self._transport.find(request.url)
        repair_pool = functools.partial(reclaim, transport, request.extensions)
        try:
            response = await transport.handle_async_request(request)
        except BaseException:
            await repair_pool()
            raise
        reply = self.received(attempt, request, response, AsyncBody, self._library.AsyncByteStream)
        if reply.streaming:
            response.stream.repair_pool = repair_pool
        return reply

    async def discard(self, answer: Any) -> None:
        await answer.aclose()


class _Transport:
    """Stands before all of a client's transports. `find` is the client's own choice among them."""

    def __init__(self, library: Any, client: HttpClient, find: Callable[[Any], Any]) -> None:
        self.library = library
        self.client = client
        self.find = find

    def handle_request(self, request: Any) -> Any:
        return self._checked(run(_BlockingSender(self, request).described()))

    async def handle_async_request(self, request: Any) -> Any:
        return self._checked(await run_async(_AsyncSender(self, request).described()))

    def _checked(self, response: Any) -> Any:
        if not isinstance(response, self.library.Response):
            raise TypeError(
                f"Policy.fallback must return a {self.library.__name__}.Response, not {response!r}"
            )
        if response.is_closed:  # such as a fallback's, which httpx would never time
            response.elapsed = datetime.timedelta()
        return response


def intercept(library: Any, client: Any, core: Client, replicas: Sequence[str] | None) -> None:
    blocking = isinstance(client, library.Client)
    base = _origin(client.base_url) if client.base_url.host else None
    ours = HttpClient(core, replicas, base)
    transport, send = _Transport(library, ours, client._transport_for_url), client.send

    def send_blocking(request: Any, **kwargs: Any) -> Any:
        token = current_exchange.set(Exchange(ours, request.method, _origin(request.url), _path(request.url)))
        try:
            return send(request, **kwargs)
        finally:
            current_exchange.reset(token)

    async def send_async(request: Any, **kwargs: Any) -> Any:
        token = current_exchange.set(Exchange(ours, request.method, _origin(request.url), _path(request.url)))
        try:
            return await send(request, **kwargs)
        finally:
            current_exchange.reset(token)

    # Replacing the choice of transport, and no transport, keeps every mount, proxy and pool as it is.
    client._transport_for_url = lambda url: transport
    client.send = send_blocking if blocking else send_async
