"""The adapter for httpx and httpx2, blocking and async. `library` is whichever module the client is from."""

import contextlib
import datetime
import functools
import ssl
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

from hedgerow import CircuitOpen, DeadlineExceeded, Policy
from hedgerow.adapter import AsyncSender, Attempt, BlockingSender, Call, OwnError, Reply, blend
from hedgerow.adapter._toolkit import mix_in, mixed, repairs
from hedgerow_http._client.client import HttpClient, Settings
from hedgerow_http._client.exchange import Exchange, respond, respond_async
from hedgerow_http._client.origins import Endpoint, Origin
from hedgerow_http._client.progress import current_progress, shrunk
from hedgerow_http._client.sender import BodyKind, ErrorKind, HttpSender
from hedgerow_http._client.sockets import SocketDeadline
from hedgerow_http._client.uploads import chunks_of, content_of, rewinder
from hedgerow_http._httpx.bodies import AsyncBody, BlockingBody, Body
from hedgerow_http._httpx.internals import client as internals
from hedgerow_http._httpx.internals import http2, pool
from hedgerow_http._httpx.mixins import AsyncMixin, BlockingMixin

if TYPE_CHECKING:
    from httpx import URL, AsyncClient, Client, Request, Response

_TIMEOUTS = {"queued": "PoolTimeout", "connecting": "ConnectTimeout"}
# httpcore lets some errors of these libraries through unwrapped.
_BELOW_HTTPCORE = ("h2", "anyio")


def _endpoint(request: "Request") -> tuple[Endpoint, str]:
    url = request.url
    path, _, query = url.raw_path.decode("ascii").partition("?")
    origin = Origin.of(url.scheme, url.raw_host.decode("ascii"), url.port)
    return Endpoint(request.method, origin, path), query


class _Intercepted:
    """What the requests of one client share."""

    def __init__(self, library: ModuleType, client: HttpClient) -> None:
        self.library, self.client = library, client
        self.default_limit = internals.default_limit(library)
        self._latest: tuple[object, bool, bool] = (None, False, False)

    def watch(self, transport: object) -> tuple[bool, bool]:
        """Whether pools behind it report to us, and whether any may speak HTTP/2."""
        if (latest := self._latest)[0] is not transport:
            pools = list(pool.pools_behind(transport))
            watched = [pool.watch(each) for each in pools]
            latest = self._latest = (transport, any(watched), any(map(pool.may_multiplex, pools)))
        return latest[1:]


class _Sender(HttpSender):
    def __init__(self, shared: _Intercepted, choose: Callable[["URL"], Any], request: "Request") -> None:
        self._shared, self._library, self._choose, self._request = shared, shared.library, choose, request
        # httpx's own lookups decode every header each time.
        headers = {
            name.lower().decode("latin-1"): value.decode("latin-1") for name, value in request.headers.raw
        }
        super().__init__(shared.client, request, *_endpoint(request), headers)

    def described(self) -> Call[Self]:
        stream = self._request.stream
        files = [] if isinstance(stream, self._library.ByteStream) else internals.files(self._library, stream)
        self._files, self._rewind = files, rewinder(files) if files else None
        self._limits: dict[str, float | None] = self._request.extensions.get("timeout") or {}
        body: BodyKind = "memory" if not files else "rewindable" if self._rewind else "once"
        is_default = (read := self._limits.get("read")) is self._shared.default_limit
        # httpx has limits of its own unless its user has said None, so Hedgerow's default never applies.
        call = self.new_call(body, None if is_default else read)
        self._may_hedge = call.policy.hedge is not None
        if is_default and (call.policy.timeout or call.policy.attempt_timeout not in (None, "auto")):
            self._replace_default_limits(call.policy)
        return call

    def content(self) -> Iterator[bytes] | None:
        if self._files and self._rewind is None:
            return None
        stream: Any = self._request.stream
        is_file = self._files and not hasattr(stream, "fields")  # httpx2 would not read its stream again
        return content_of(
            self._query, self._headers, chunks_of(*self._files) if is_file else stream, self._rewind
        )

    def _replace_default_limits(self, policy: Policy) -> None:
        """The limit on connecting stays, since it is what moves a call on from a dead address."""
        limit = None
        if policy.timeout is None and isinstance(policy.attempt_timeout, int | float):
            # Nothing else would end a body that stalls.
            limit = shrunk(None, policy.attempt_timeout + (self._limits["read"] or 0))
        self._limits = {**self._limits, "read": limit, "write": limit, "pool": limit}

    def copy(self, attempt: Attempt) -> "Request":
        original = self._request
        # `copy.copy` would drop the stream.
        request = object.__new__(type(original))
        vars(request).update(vars(original))
        if attempt.number > 1 and self._rewind is not None:
            self._rewind()
            request.stream = internals.reopened(original.stream)
        request.headers = original.headers.copy()
        return request

    def signer(self, attempt: Attempt) -> Any:
        """The auth that is to sign a repeat afresh. It signed only the first request of its flow."""
        return self.exchange.auth if attempt.number > 1 and self._own and not self._earlier_sends else None

    def prepare(self, progress: pool.HttpcoreProgress, signed: "Request | None") -> tuple[Any, "Request"]:
        """Give the transport, and the attempt's own copy of the request."""
        original, request = self._request, self.copy(progress.attempt)
        if signed is not None and signed.url == original.url:  # a flow may begin by fetching a token
            request.headers = signed.headers
        for name in self.stale_headers.intersection(self._headers):
            del request.headers[name]
        for name, value in self.begin(progress).items():
            request.headers[name] = value
        request.extensions = {**original.extensions, "timeout": self._limits}
        origin, replica = self.endpoint.origin, self.replica_of(progress.attempt.replica)
        if replica != origin:
            request.url = original.url.copy_with(host=replica.host, port=replica.port)
            if self.client.keeps_name:
                request.extensions.setdefault("sni_hostname", origin.host)
                return self._choose(original.url), request
            if request.headers.get("host") == origin.netloc and not self.signed:
                request.headers["host"] = replica.netloc
        return self._choose(request.url), request

    def reply(self, attempt: Attempt, response: "Response", body: Body | None) -> Reply:
        if body is None:  # the transport has read it all, and a mock leaves it in a `ByteStream`
            read = response.stream if isinstance(response.stream, self._library.ByteStream) else ()
            return Reply(self.outcome(attempt, response, response.status_code, b"".join(read)), response)
        outcome = self.outcome(attempt, response, response.status_code, start := b"".join(body.ahead))
        if body.whole:
            response.stream = self._library.ByteStream(start)
            return Reply(outcome, response)
        attempt.responded()
        body.unfinished, response.stream = attempt, body  # type: ignore[assignment]
        return Reply(outcome, response, streaming=True)

    def error_kind(self, error: Exception) -> tuple[ErrorKind, bool]:
        library = self._library
        never = library.ConnectError | library.ConnectTimeout | library.PoolTimeout | library.ProxyError
        if isinstance(error, library.TimeoutException):
            return "timeout", isinstance(error, never)
        lost = library.NetworkError | library.RemoteProtocolError | library.ProxyError | ssl.SSLError
        if isinstance(error, lost) or type(error).__module__.partition(".")[0] in _BELOW_HTTPCORE:
            return "lost", isinstance(error, never)
        # httpcore reports a connection that the server has ended as a fault of the request.
        ended = isinstance(error, library.LocalProtocolError) and "ConnectionState.CLOSED" in str(error)
        return "lost" if ended else "local", False

    def own_error(self, kind: OwnError, message: str, stage: str = "unknown") -> Exception:
        name = "ConnectError" if kind is CircuitOpen else _TIMEOUTS.get(stage, "ReadTimeout")
        error: Exception = blend(getattr(self._library, name), kind)(message, request=self._request)
        return error

    def status_error(self, answer: "Response") -> Exception:
        answer.request = self._request
        if isinstance(answer.stream, self._library.ByteStream):
            with contextlib.suppress(self._library.DecodingError, self._library.StreamError):
                answer.read()
        message = f"the server answered {answer.status_code}"
        error: Exception = self._library.HTTPStatusError(message, request=self._request, response=answer)
        return error


class _BlockingSender(_Sender, BlockingSender):
    def send(self, attempt: Attempt) -> Reply:
        progress, body = pool.HttpcoreProgress(attempt), None
        transport, request = self.prepare(progress, self._signed_afresh(attempt) if self.signed else None)
        if not self._shared.watch(transport)[0]:  # only the transport's own timeouts can end the attempt
            left = attempt.time_left()
            request.extensions["timeout"] = {name: shrunk(own, left) for name, own in self._limits.items()}
        elif self._has_deadline or self._may_hedge:
            progress.deadline = SocketDeadline(attempt.time_left)
            attempt.on_cancel(progress.deadline.expire)
            progress.closed_by_others = type(transport) is not self._library.HTTPTransport
        token = current_progress.set(progress)
        try:
            response = transport.handle_request(request)
            if not response.is_closed:
                kind = mixed(BlockingBody, self._library.SyncByteStream)
                body = kind(self, progress, response.stream, response.status_code)
                body.read_ahead()
            if progress.deadline is not None and progress.deadline.expired:
                raise DeadlineExceeded  # a body whose socket we shut can look complete
        except BaseException as error:
            if body is not None:
                body.close()
            pool.repair(progress, error)
            raise
        finally:
            current_progress.reset(token)
            if body is None and progress.deadline is not None:
                progress.deadline.cancel()
        return self.reply(attempt, response, body)

    def _signed_afresh(self, attempt: Attempt) -> Any:
        if (auth := self.signer(attempt)) is None or callable(auth):
            return auth and auth(self.copy(attempt))
        with contextlib.closing(auth.sync_auth_flow(self.copy(attempt))) as flow:
            return next(flow)

    def discard(self, answer: "Response") -> None:
        answer.close()


class _AsyncSender(_Sender, AsyncSender):
    """An attempt is ended by cancellation, as a read timeout would break a shared HTTP/2 connection."""

    async def send(self, attempt: Attempt) -> Reply:
        progress, body = pool.HttpcoreProgress(attempt), None
        signed = await self._signed_afresh(attempt) if self.signed else None
        transport, request = self.prepare(progress, signed)
        _, may_multiplex = self._shared.watch(transport)

        def guard(step: Any) -> Any:
            return http2.cancelled_only_in_waits(progress.connection, step) if may_multiplex else step

        async def exchange() -> "Response":
            nonlocal body
            response: Response = await transport.handle_async_request(request)
            if not response.is_closed:
                kind = mixed(AsyncBody, self._library.AsyncByteStream)
                body = kind(self, progress, response.stream, response.status_code)
                body.guard = guard
                await body.read_ahead()
            return response

        token = current_progress.set(progress)
        try:
            response = await guard(exchange())
        except BaseException as error:
            if body is not None:
                await body.aclose()
            await pool.repair_async(progress, error)
            raise
        finally:
            current_progress.reset(token)
        return self.reply(attempt, response, body)

    async def _signed_afresh(self, attempt: Attempt) -> Any:
        if (auth := self.signer(attempt)) is None or callable(auth):
            return auth and auth(self.copy(attempt))
        async with contextlib.aclosing(auth.async_auth_flow(self.copy(attempt))) as flow:
            return await anext(flow)

    async def discard(self, answer: "Response") -> None:
        await answer.aclose()


class _Transport:
    """Stands before all of a client's transports. `choose` is the client's own choice among them."""

    def __init__(self, shared: _Intercepted, choose: Callable[["URL"], Any]) -> None:
        self._shared, self._choose = shared, choose

    def __getattr__(self, name: str) -> Any:
        """Where it replaces one transport, the client also opens and closes that through it."""
        return getattr(self._choose(self._shared.library.URL()), name)

    def handle_request(self, request: "Request") -> "Response":
        return self._checked(respond(_BlockingSender(self._shared, self._choose, request).described()))

    async def handle_async_request(self, request: "Request") -> "Response":
        call = _AsyncSender(self._shared, self._choose, request).described()
        return self._checked(await respond_async(call))

    def _checked(self, answer: Any) -> "Response":
        library = self._shared.library
        if not isinstance(answer, library.Response):
            raise TypeError(f"Policy.fallback must return a {library.__name__}.Response, not {answer!r}")
        response: Response = answer
        if response.is_closed:  # such as a fallback's, which httpx would never time
            response.elapsed = datetime.timedelta()
        return response


def intercept(library: ModuleType, client: "Client | AsyncClient", settings: Settings) -> HttpClient:
    repairs.works(f"{library.__name__} uploads")
    for holder, key in internals.transports(client):
        for each in pool.pools_behind(holder[key]):
            pool.repairable(each)
    blocking = isinstance(client, library.Client)
    base_url = str(client.base_url.copy_with(host=client.base_url.raw_host.decode("ascii")))
    ours = HttpClient(
        settings,
        blocking=blocking,
        has_limits=True,
        base_url=base_url if client.base_url.host else None,
        is_closed=lambda: client.is_closed,
    )

    def exchange(client: Any, request: "Request", options: dict[str, object]) -> Exchange:
        made = Exchange(ours, lambda: _endpoint(request)[0], request, bool(options.get("stream")))
        auth = options.get("auth", library.USE_CLIENT_DEFAULT)
        if not isinstance(auth, tuple):  # a user and password
            made.auth = client.auth if auth is library.USE_CLIENT_DEFAULT else auth
        return made

    stand_in = functools.partial(_Transport, _Intercepted(library, ours))
    internals.stand_before_transports(library, client, stand_in)
    vars(client).update(_hedgerow_exchange=exchange, _hedgerow=ours.core)
    mix_in(client, BlockingMixin if blocking else AsyncMixin, "send")
    return ours
