"""The adapter for httpx and httpx2, blocking and async. `library` is whichever module the client is from."""

import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from hedgerow._base import clock, wire
from hedgerow._base.clock import NEVER
from hedgerow._base.errors import CircuitOpen, DeadlineExceeded, blend
from hedgerow._base.outcome import LOCAL, Outcome
from hedgerow._calling import async_driver, thread_driver
from hedgerow._calling.client import ClientOptions
from hedgerow._calling.engine import Attempt
from hedgerow._policy.patterns import Policies
from hedgerow_http._client.call import Exchange, HttpCall, current_exchange, shrunk
from hedgerow_http._client.client import HttpClient, Origin
from hedgerow_http._client.uploads import rewinder
from hedgerow_http._httpx.internals import reclaim
from hedgerow_http._httpx.streams import AsyncBody, BlockingBody, bind_new_sockets, io_deadline, stream_class

# A connect limit ends this much before the attempt, so that the library can say that nothing was sent.
_CONNECT_LEAD = 0.005
_PREVIOUS_ATTEMPTS = wire.PREVIOUS_ATTEMPTS.encode()


def _origin(url: Any) -> Origin:
    return Origin.of(url.scheme, url.raw_host.decode("ascii"), url.port)


def _path(url: Any) -> str:
    return str(url.raw_path.decode("ascii"))


def _with_headers(headers: Any, ours: dict[str, str]) -> Any:
    """A copy. Each of httpx's own methods would search, and decode, all the headers again."""
    copy, added, replaced = type(headers)(), [], [_PREVIOUS_ATTEMPTS]
    for name, value in ours.items():
        raw = name.encode()
        replaced.append(raw.lower())
        added.append((raw, replaced[-1], value.encode()))
    copy._list = [entry for entry in headers._list if entry[1] not in replaced] + added
    return copy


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
        end = self.attempt.expires
        if name in ("pool", "connect"):
            end -= min(_CONNECT_LEAD, (end - self.attempt.started) / 10)
        return shrunk(own, end)

    __getitem__ = get


class _Call(HttpCall):
    # The library's limits that must end with the attempt.
    shrunk_limits: tuple[str, ...] = ("pool", "connect")

    def __init__(self, transport: "_Transport", request: Any) -> None:
        self._transport, self._library, self._request = transport, transport.library, request
        self._own_limits = request.extensions.get("timeout") or {}
        files = [] if isinstance(request.stream, self._library.ByteStream) else _files(request.stream)
        super().__init__(
            transport.client,
            request.method,
            _origin(request.url),
            _path(request.url),
            request.headers,
            read_limited=self._own_limits.get("read") is not None,
            in_memory=not files,
        )
        self._rewind = rewinder(files) if files else None
        self.engine.replayable = not files or self._rewind is not None
        if self.default_limit is not None:
            names = ("connect", "read", "write", "pool")
            self._own_limits = {name: self._own_limits.get(name) or self.default_limit for name in names}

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
        if attempt.expires < NEVER or self.default_limit is not None:
            request.extensions["timeout"] = limits = _Limits(self._own_limits)
            limits.attempt, limits.names = attempt, self.shrunk_limits
        replica = self.origins[attempt.replica]
        if replica != self.origin:
            request.url = original.url.copy_with(host=replica.host, port=replica.port)
            if request.headers.get("host") == self.origin.netloc:
                request.headers["host"] = replica.netloc
        return request

    def received(self, attempt: Attempt, request: Any, response: Any, body: type, stream: type) -> Outcome:
        attempt.value = response
        if isinstance(limits := request.extensions.get("timeout"), _Limits):
            limits.names = ()  # the body has a deadline of its own, which may yet lapse
            del limits.attempt
        if response.is_closed:  # the transport has read it all
            self.has_body = False
        else:
            response.stream = stream_class(body, stream)(self, attempt, response.stream)
        return self.answered(attempt, response.status_code, response.headers)

    def classify(self, attempt: Attempt, error: Exception) -> Outcome:
        library = self._library
        if type(error) is DeadlineExceeded and attempt.expires <= clock.now():  # from a bound socket
            return self.timed_out(attempt)
        unsent = isinstance(error, library.ConnectError | library.ConnectTimeout | library.PoolTimeout)
        if isinstance(error, library.TimeoutException):
            if attempt.nearly_expired(clock.now()):
                message = "no connection was made in time" if unsent else "no response came in time"
                attempt.error = blend(type(error), DeadlineExceeded)(message, request=self._request)
                attempt.error.__cause__ = error
            return Outcome("timeout", unsent=unsent)
        if isinstance(error, library.NetworkError | library.RemoteProtocolError | library.ProxyError):
            return Outcome("lost", unsent=unsent or isinstance(error, library.ProxyError))
        return LOCAL

    def own_error(self, kind: type[DeadlineExceeded] | type[CircuitOpen], message: str) -> Exception:
        theirs = self._library.ConnectError if kind is CircuitOpen else self._library.ReadTimeout
        error: Exception = blend(theirs, kind)(message, request=self._request)
        return error

    def status_error(self, attempt: Attempt) -> Exception:
        response = attempt.value
        response.request = self._request
        message = f"the server answered {response.status_code}"
        error: Exception = self._library.HTTPStatusError(message, request=self._request, response=response)
        return error


class _BlockingCall(_Call, thread_driver.BlockingCall):
    shrunk_limits = ("pool", "connect", "read", "write")

    def send(self, attempt: Attempt) -> Outcome:
        request = self.prepare(attempt)
        if attempt.expires < NEVER:
            bind_new_sockets(request.extensions, attempt)
        token = io_deadline.set(lambda: attempt.expires)
        try:
            response = self._transport.find(request.url).handle_request(request)
        finally:
            io_deadline.reset(token)
        return self.received(attempt, request, response, BlockingBody, self._library.SyncByteStream)

    def discard(self, attempt: Attempt) -> None:
        if attempt.value is not None:
            attempt.value.close()


class _AsyncCall(_Call, async_driver.AsyncCall):
    """It is cancelled when it expires. A read timeout would break an HTTP/2 connection for all its users."""

    async def send(self, attempt: Attempt) -> Outcome:
        request = self.prepare(attempt)
        transport = self._transport.find(request.url)
        attempt.handle = functools.partial(reclaim, transport, request.extensions)
        try:
            response = await transport.handle_async_request(request)
        except BaseException:
            await attempt.handle()
            raise
        return self.received(attempt, request, response, AsyncBody, self._library.AsyncByteStream)

    async def discard(self, attempt: Attempt) -> None:
        if attempt.value is not None:
            await attempt.value.aclose()


class _Transport:
    """Stands before all of a client's transports. `find` is the client's own choice among them."""

    def __init__(self, library: Any, client: HttpClient, find: Callable[[Any], Any]) -> None:
        self.library = library
        self.client = client
        self.find = find

    def handle_request(self, request: Any) -> Any:
        return self._checked(thread_driver.run(_BlockingCall(self, request)))

    async def handle_async_request(self, request: Any) -> Any:
        return self._checked(await async_driver.run(_AsyncCall(self, request)))

    def _checked(self, response: Any) -> Any:
        if not isinstance(response, self.library.Response):
            raise TypeError(
                f"Policy.fallback must return a {self.library.__name__}.Response, not {response!r}"
            )
        if response.is_closed:  # such as a fallback's, which httpx would never time
            response.elapsed = datetime.timedelta()
        return response


def intercept(
    library: Any,
    client: Any,
    policy: Policies,
    replicas: Sequence[str] | None,
    **options: Unpack[ClientOptions],
) -> None:
    blocking = isinstance(client, library.Client)
    base = _origin(client.base_url) if client.base_url.host else None
    ours = HttpClient(policy, replicas, base, blocking=blocking, **options)
    transport, send = _Transport(library, ours, client._transport_for_url), client.send

    def send_blocking(request: Any, **kwargs: Any) -> Any:
        token = current_exchange.set(Exchange(ours, request.method, lambda: _path(request.url)))
        try:
            return send(request, **kwargs)
        finally:
            current_exchange.reset(token)

    async def send_async(request: Any, **kwargs: Any) -> Any:
        token = current_exchange.set(Exchange(ours, request.method, lambda: _path(request.url)))
        try:
            return await send(request, **kwargs)
        finally:
            current_exchange.reset(token)

    # Replacing the choice of transport, and no transport, keeps every mount, proxy and pool as it is.
    client._transport_for_url = lambda url: transport
    client.send = send_blocking if blocking else send_async
