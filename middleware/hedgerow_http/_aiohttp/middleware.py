"""The adapter for `aiohttp.ClientSession`: the innermost of each request's middlewares."""

import asyncio
import contextlib
import copy
import functools
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, Self

import aiohttp
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, ClientSession, ClientTimeout, web
from aiohttp.client import DEFAULT_TIMEOUT
from multidict import CIMultiDict
from yarl import URL

from hedgerow import CircuitOpen, DeadlineExceeded
from hedgerow.adapter import AsyncSender, Attempt, Call, GiveUp, OwnError, Reply, blend, now
from hedgerow.adapter._toolkit import mark, wrap
from hedgerow_http._aiohttp import internals
from hedgerow_http._client import vendors
from hedgerow_http._client.client import HttpClient, Settings
from hedgerow_http._client.exchange import Exchange, respond_async
from hedgerow_http._client.origins import Endpoint, Origin
from hedgerow_http._client.progress import GIVE_WAY_SECONDS, AttemptProgress, current_progress, shrunk
from hedgerow_http._client.sender import READ_AHEAD_SECONDS, BodyKind, ErrorKind, HttpSender
from hedgerow_http._client.uploads import content_of

# The call ends this long before aiohttp's `total` would cancel it, so that it can say why.
_LEAD = 0.005


def _endpoint(method: str, url: URL) -> Endpoint:
    return Endpoint(method.upper(), Origin.of(url.scheme, url.raw_host, url.port), url.raw_path)


def _body_kind(body: aiohttp.Payload | bytes) -> BodyKind:
    if isinstance(body, bytes | aiohttp.BytesPayload):
        return "memory"
    # aiohttp rewinds a file itself, and knows the size only of one that it can rewind.
    seekable = isinstance(body, aiohttp.IOBasePayload | aiohttp.MultipartWriter) and body.size is not None
    return "rewindable" if seekable else "once"


def _parts(body: Any) -> Iterator[bytes | str]:
    """aiohttp rewinds a file before each read of it."""
    if isinstance(body, aiohttp.MultipartWriter):
        for part, _, _ in body:
            yield f"{list(part.headers.items())}{part.size}"
            yield from _parts(part)
    else:
        yield body if isinstance(body, bytes) else body.decode("latin-1")


class _AiohttpProgress(AttemptProgress):
    request: ClientRequest


def _dequeued(progress: AttemptProgress) -> None:
    progress.resume()
    progress.ready()


def _listener(step: Callable[[_AiohttpProgress], object]) -> Callable[..., Awaitable[None]]:
    async def listen(session: ClientSession, context: object, details: object) -> None:
        progress = current_progress.get()
        if isinstance(progress, _AiohttpProgress) and progress.request.session is session:
            if progress.overtaken and step is _dequeued:
                await asyncio.sleep(GIVE_WAY_SECONDS)
            step(progress)

    return listen


_TRACE = aiohttp.TraceConfig()
_TRACE.on_connection_queued_start.append(_listener(AttemptProgress.queued))
_TRACE.on_connection_queued_end.append(_listener(_dequeued))
_TRACE.on_connection_create_start.append(_listener(AttemptProgress.connecting))
_TRACE.on_connection_create_end.append(_listener(AttemptProgress.ready))
# It comes just before they are written.
_TRACE.on_request_headers_sent.append(_listener(lambda each: each.request.headers.update(each.sending(()))))
_TRACE.freeze()


class _Sender(HttpSender, AsyncSender):
    _sent: ClientRequest | None = None

    def __init__(self, client: HttpClient, request: ClientRequest, handler: ClientHandlerType) -> None:
        self._request, self._handler, url = request, handler, request.url
        self.streamed: dict[ClientResponse, Attempt] = {}
        endpoint = _endpoint(request.method, url)
        super().__init__(client, (request.method, url), endpoint, url.raw_query_string, request.headers)

    def described(self, limits: ClientTimeout) -> Call[Self]:
        self._body = _body_kind(self._request.body)
        total = None
        if limits.total and limits is not DEFAULT_TIMEOUT:
            total = limits.total - (now() - self.exchange.started) - _LEAD
        call = self.new_call(self._body, limits.sock_read or total, total=total)
        self._may_repeat = call.may_repeat and self._body != "once"
        self._is_write = call.route.safety == "write"
        return call

    def content(self) -> Iterator[bytes] | None:
        return None if self._body == "once" else content_of(self._query, {}, _parts(self._request.body))

    def _prepare(self, progress: _AiohttpProgress) -> ClientRequest:
        progress.request = request = copy.copy(self._request)
        request.headers = headers = request.headers.copy()
        for name in self.stale_headers:
            headers.popall(name, None)
        headers.update(self.begin(progress))
        request.update_expect_continue()
        origin, replica = self.endpoint.origin, self.replica_of(progress.attempt.replica)
        if replica != origin:
            request.url = request.url.with_host(replica.host).with_port(replica.port)
            if self.client.keeps_name:
                request.server_hostname = request.server_hostname or origin.host if request.is_ssl() else None
            elif headers.get("host") == origin.netloc and not self.signed:
                headers["Host"] = replica.netloc
        return request

    async def send(self, attempt: Attempt) -> Reply:
        progress, response = _AiohttpProgress(attempt), None
        if self._body == "rewindable" and self._sent is not None:
            await self._sent.close()  # the last attempt must have let go of the file
        self._sent = request = self._prepare(progress)
        token = current_progress.set(progress)
        try:
            response = await self._handler(request)
            streaming = await self._read_ahead(response, self.answered(progress, response.status))
        except BaseException as error:
            if progress.fail(error):
                internals.close_idle_connections(request)
            if response is not None:
                response.close()
            raise
        finally:
            current_progress.reset(token)
            if self._body == "rewindable" and getattr(request.body, "consumed", False):
                attempt.commit()
        if streaming:
            attempt.responded()
            self.streamed[response] = attempt
        return Reply(self.outcome(attempt, response, response.status), response, streaming)

    async def _read_ahead(self, response: ClientResponse, failed: bool) -> bool:
        """Say whether more follows. aiohttp never says if its caller will stream, so the length decides."""
        content = response.content
        if content.is_eof() or response.status == 101:
            return False
        short = (response.content_length or math.inf) <= content.get_read_buffer_limits()[0]
        if (failed or short) and self._could_be_retried(response):
            try:
                async with asyncio.timeout(READ_AHEAD_SECONDS) as limit:
                    await internals.fill_buffer(content)
            except TimeoutError:
                if not limit.expired():
                    raise
        return not content.is_eof() and response.connection is not None

    def _could_be_retried(self, response: ClientResponse) -> bool:
        """Otherwise reading ahead gains nothing, and a broken body would hide the status from the caller."""
        if self._is_write and self._may_repeat:
            outcome = vendors.failed_outcome(self.endpoint, response.status, response.headers)
            return response.status >= 400 and (outcome.unprocessed or outcome.rate_limited)
        return self._may_repeat

    async def discard(self, answer: ClientResponse) -> None:
        self.streamed.pop(answer, None)
        answer.close()

    def edit_headers(self, response: ClientResponse, changes: Mapping[str, str | None]) -> None:
        kept = [(name, value) for name, value in response.headers.items() if name.lower() not in changes]
        added = [(name, value) for name, value in changes.items() if value is not None]
        internals.set_headers(response, CIMultiDict(kept + added))

    def amend(self, answer: ClientResponse | Exception, give_up: GiveUp) -> object:
        if isinstance(answer, ClientResponse):
            wrap(answer, "raise_for_status", functools.partial(_raise_marked, give_up))
        return super().amend(answer, give_up)

    def error_kind(self, error: Exception) -> tuple[ErrorKind, bool]:
        unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        if isinstance(error, aiohttp.ServerTimeoutError):
            return "timeout", unsent
        # A response that cannot be parsed, and a proxy's error, are each a ClientResponseError.
        lost = aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | aiohttp.ClientResponseError
        mismatch = isinstance(error, aiohttp.ServerFingerprintMismatch)
        return "lost" if isinstance(error, lost) and not mismatch else "local", unsent

    def own_error(self, kind: OwnError, message: str, stage: str = "unknown") -> Exception:
        unsent = stage in ("queued", "connecting")
        timeout = aiohttp.ConnectionTimeoutError if unsent else aiohttp.SocketTimeoutError
        return blend(aiohttp.ClientConnectionError if kind is CircuitOpen else timeout, kind)(message)

    def status_error(self, answer: ClientResponse) -> Exception:
        return aiohttp.ClientResponseError(
            answer.request_info, (), status=answer.status, message=answer.reason or "", headers=answer.headers
        )


def _raise_marked(give_up: GiveUp, response: ClientResponse, raise_for_status: Callable[[], None]) -> None:
    """aiohttp's error does not refer to its response, which is what tells a server why the call failed."""
    try:
        raise_for_status()
    except aiohttp.ClientResponseError as error:
        mark(error, give_up)
        raise


class _Body:
    """Ends a streamed body at the deadline, and the call when the body gives up its connection."""

    _timer: asyncio.TimerHandle | None = None

    def __init__(self, sender: _Sender, attempt: Attempt, response: ClientResponse) -> None:
        self._sender, self._attempt, self._content = sender, attempt, response.content
        if response.connection is None:  # it ended while its call was being decided
            self._ended()
        else:
            self._connection = response.connection
            self._connection.add_callback(self._ended)
            self._wait()

    def _wait(self) -> None:
        if (seconds := shrunk(None, self._attempt.time_left())) is not None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    def _check(self) -> None:
        if self._attempt.time_left() > 0:
            return self._wait()
        if not self._content.is_eof():
            timeout = self._sender.body_failed(self._attempt, DeadlineExceeded())
            self._content.set_exception(timeout or DeadlineExceeded())
        self._connection.close()

    def _ended(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        error = self._content.exception()
        # Exactly this type is what aiohttp leaves in a body that its caller has closed.
        if error is not None and type(error) is not aiohttp.ClientConnectionError:
            self._sender.body_failed(self._attempt, error)
        self._attempt.finish()


async def _middleware(
    client: HttpClient, limits: ClientTimeout, request: ClientRequest, handler: ClientHandlerType
) -> ClientResponse:
    sender = _Sender(client, request, handler)
    answer = await respond_async(sender.described(limits))
    if isinstance(answer, web.Response):
        return internals.made_up(request, answer)
    if not isinstance(answer, ClientResponse):
        raise TypeError(f"Policy.fallback must return an aiohttp.web.Response, not {answer!r}")
    if attempt := sender.streamed.pop(answer, None):
        _Body(sender, attempt, answer)
    return answer


def intercept(session: ClientSession, settings: Settings) -> HttpClient:
    base = internals.base_url(session)
    ours = HttpClient(
        settings,
        blocking=False,
        has_limits=True,
        base_url=None if base is None else str(base.origin()),
        is_closed=lambda: session.closed,
    )

    async def request(
        _: object, send: Callable[..., Awaitable[object]], method: str, url: str | URL, **options: Any
    ) -> object:
        endpoint = None
        with contextlib.suppress(ValueError, TypeError):  # aiohttp has errors of its own for a bad URL
            full = URL(url) if base is None or URL(url).absolute else base.join(URL(url))
            endpoint = _endpoint(method, full) if full.absolute else None
        limits = options.get("timeout", session.timeout)
        if not isinstance(limits, ClientTimeout):
            limits = ClientTimeout(limits) if isinstance(limits, int | float | None) else session.timeout
        if limits is DEFAULT_TIMEOUT and endpoint is not None and ours.policy_for(endpoint).timeout:
            limits = options["timeout"] = ClientTimeout(sock_connect=limits.sock_connect)
        theirs = options.get("middlewares")
        theirs = internals.middlewares(session) if theirs is None else theirs
        options["middlewares"] = (*theirs, functools.partial(_middleware, ours, limits))
        with Exchange(ours, lambda: endpoint):
            return await send(method, url, **options)

    async def close(_: object, close_session: Callable[[], Awaitable[None]]) -> None:
        ours.core.close(functools.partial(RuntimeError, "Session is closed"))
        await close_session()

    wrap(session, "close", close)
    internals.take_over(session, request, _TRACE)
    return ours
