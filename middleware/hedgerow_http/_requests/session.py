"""The adapter for `requests.Session`."""

import contextvars
import math
import urllib.parse
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self, SupportsIndex

import requests
import urllib3
from requests import PreparedRequest, Response
from requests.adapters import BaseAdapter

from hedgerow import CircuitOpen, ConfigError, DeadlineExceeded
from hedgerow.adapter import Attempt, BlockingSender, Call, OwnError, Reply, blend
from hedgerow.adapter._toolkit import DEFAULT_TIMEOUT, Mixin, mark, marked, mix_in, repairs
from hedgerow_http._client.client import HttpClient, Settings
from hedgerow_http._client.exchange import Exchange, current_exchange, respond
from hedgerow_http._client.origins import Endpoint, Origin
from hedgerow_http._client.progress import current_progress, shrunk
from hedgerow_http._client.sender import BodyKind, ErrorKind, HttpSender, is_signed
from hedgerow_http._client.sockets import SocketDeadline
from hedgerow_http._client.uploads import chunks_of, content_of, rewinder
from hedgerow_http._requests import internals
from hedgerow_http._requests.bodies import ReadAhead, WatchedBody
from hedgerow_http._urllib3.internals import Urllib3Progress

_SEND_OPTIONS = ("stream", "timeout", "verify", "cert", "proxies")
_LOST = (requests.ConnectionError, requests.exceptions.ChunkedEncodingError)

# `Session.request` passes `timeout=None` on to `send` whether or not its caller said so.
_timeout_omitted = contextvars.ContextVar("hedgerow.timeout_omitted", default=False)
# Not kept on the request, where a pickled response would take the secret along.
_signers: weakref.WeakKeyDictionary[PreparedRequest, object] = weakref.WeakKeyDictionary()


def _endpoint(request: PreparedRequest) -> Endpoint:
    method, url = request.method or "", str(request.url)
    try:
        return Endpoint.of(method, url)
    except ValueError:  # the port is no number, which is for the adapter to judge
        parts = urllib.parse.urlsplit(url)
        return Endpoint(method, Origin(parts.scheme, parts.hostname or "", 0), parts.path or "/")


def _has_own_retries(adapter: BaseAdapter) -> bool:
    retry = getattr(adapter, "max_retries", None)
    if not isinstance(retry, urllib3.Retry):
        return False
    kinds = (retry.connect, retry.read, retry.status, retry.other)
    return bool(retry.total or (retry.total is None and any(count is None or count for count in kinds)))


def _refuse_own_retries(adapter: BaseAdapter, client: HttpClient) -> None:
    """Under `instrument` they stay, and Hedgerow makes none."""
    if client.core.automatic is None and _has_own_retries(adapter):
        raise ConfigError(
            "an adapter of this session has max_retries, and urllib3's retries would multiply Hedgerow's; "
            "remove it and use Policy(retry=...)"
        )


class _Sender(HttpSender, BlockingSender):
    def __init__(self, adapter: "_Adapter", request: PreparedRequest, options: dict[str, Any]) -> None:
        self._adapter, self._request, self._options = adapter, request, options
        self._url = urllib.parse.urlsplit(url := str(request.url))
        timeout = options.get("timeout")
        self._own_limits = timeout if isinstance(timeout, tuple) else (timeout, timeout)
        self.own_retries = _has_own_retries(adapter._chosen)
        endpoint = _endpoint(request)
        super().__init__(adapter._hedgerow, (request.method, url), endpoint, self._url.query, request.headers)

    def described(self) -> Call[Self]:
        body, read = self._request.body, self._own_limits[-1]
        files: list[object] = [] if isinstance(body, bytes | str | bytearray | None) else [body]
        self._rewind = rewinder(files)
        kind: BodyKind = "memory" if not files else "rewindable" if self._rewind else "once"
        read_limit = read if isinstance(read, int | float) else None
        needs_default = read is None and not self.exchange.wants_no_limit
        call = self.new_call(kind, read_limit, unlimited=needs_default and not files)
        # With no limit at all, each step of a streamed upload is bounded, but not its length.
        unlimited = call.time_left() == math.inf and not (call.policy.timeout or call.policy.attempt_timeout)
        self._step_limit = DEFAULT_TIMEOUT if unlimited and needs_default else None
        return call

    def content(self) -> Iterator[bytes] | None:
        body = self._request.body
        chunks = [body or b""] if isinstance(body, bytes | str | bytearray | None) else chunks_of(body)
        return self._rewind and content_of(self._query, self._headers, chunks, self._rewind)

    def _timeout(self, left: float) -> object:
        """For an adapter whose pools are not watched, so that only its own timeouts can end the attempt."""
        connect, read = self._own_limits
        if isinstance(connect, urllib3.Timeout):
            timeout = connect.clone()
            timeout.total = shrunk(timeout.total if isinstance(timeout.total, int | float) else None, left)
            return timeout
        limits = tuple(shrunk(self._step_limit if own is None else own, left) for own in (connect, read))
        return self._options.get("timeout") if limits == self._own_limits else limits

    def _prepare(self, progress: Urllib3Progress) -> tuple[BaseAdapter, PreparedRequest]:
        if progress.attempt.number > 1 and self._rewind is not None:
            self._rewind()
        request = self._request.copy()
        if progress.attempt.number > 1 and self.signed:
            self._sign_afresh(request)
        for name in [name for name in request.headers if name.lower() in self.stale_headers]:
            del request.headers[name]
        request.headers.update(self.begin(progress))
        origin, replica = self.endpoint.origin, self.replica_of(progress.attempt.replica)
        if replica != origin:
            request.url = self._url._replace(netloc=replica.netloc).geturl()
            if self.client.keeps_name or self.signed:
                request.headers.setdefault("Host", origin.netloc)
            if self.client.keeps_name:
                progress.server_name = origin.host
        adapter = self._adapter._choose(str((self._request if progress.server_name else request).url))
        _refuse_own_retries(adapter, self.client)
        return adapter, request

    def _sign_afresh(self, request: PreparedRequest) -> None:
        # The copy that requests makes for a redirect or a challenge has no auth, and is not signed by it.
        if callable(auth := _signers.get(self._request)):
            draft = request.copy()
            draft.hooks = requests.hooks.default_hooks()  # a copy shares them, and auth may add its own again
            if (signed := auth(draft)).url == request.url:
                request.headers = signed.headers

    def send(self, attempt: Attempt) -> Reply:
        progress, response, streaming, error_body = Urllib3Progress(attempt), None, False, b""
        adapter, request = self._prepare(progress)
        # Many adapters put a default of their own in place of None, or expect the caller's number.
        watched = internals.watch(adapter, progress)
        timeout = self._options.get("timeout") if watched else self._timeout(attempt.time_left())
        progress.step_limit = self._step_limit
        progress.deadline = deadline = SocketDeadline(attempt.time_left)
        attempt.on_cancel(deadline.expire)
        token = current_progress.set(progress)
        try:
            response = adapter.send(request, **{**self._options, "timeout": timeout})
            failed = self.answered(progress, response.status_code)
            if internals.holds_a_connection(response):
                streaming, error_body = self._read(response, failed)
            if deadline.expired:  # a body whose socket we shut can look complete
                raise DeadlineExceeded
        except BaseException as error:
            streaming = False
            progress.fail(error)
            if response is not None:
                self.discard(response)
            raise
        finally:
            current_progress.reset(token)
            if not streaming:
                deadline.cancel()
        if streaming:
            attempt.responded()
            WatchedBody(self, progress, response.raw)
        # Cookies, redirects and digest authentication go on from these.
        if response.url == request.url:
            response.url = str(self._request.url)
        vars(response).update(request=self._request, connection=self._adapter)
        return Reply(self.outcome(attempt, response, response.status_code, error_body), response, streaming)

    def _read(self, response: Response, failed: bool) -> tuple[bool, bytes]:
        """Read what is to be read inside the attempt. Give whether more follows, and an error's body."""
        raw = response.raw
        if failed and repairs.works("urllib3 read-ahead"):
            response.raw = internals.with_body(raw, ahead := ReadAhead(raw), self.endpoint.method)
            return raw.connection is not None, ahead.start
        # A redirect's body is left to requests, which ignores an error in it.
        return bool(self._options.get("stream")) or response.is_redirect or response.content is None, b""

    def discard(self, answer: Response) -> None:
        if answer.raw is not None:
            answer.close()

    def error_kind(self, error: Exception) -> tuple[ErrorKind, bool]:
        cause = error.args[0] if error.args else None
        reason = getattr(cause, "reason", None)
        # A refused connection and a failed lookup are subclasses of it. `original_error` is a proxy's.
        unsent = isinstance(getattr(reason, "original_error", reason), urllib3.exceptions.ConnectTimeoutError)
        if isinstance(error, urllib3.exceptions.EmptyPoolError):
            return "timeout", True
        # A body that stalls is reported as a lost connection.
        if isinstance(error, requests.Timeout) or isinstance(cause, urllib3.exceptions.ReadTimeoutError):
            return "timeout", unsent
        return "lost" if isinstance(error, _LOST) else "local", unsent

    def own_error(self, kind: OwnError, message: str, stage: str = "unknown") -> Exception:
        timeout = requests.ConnectTimeout if stage in ("queued", "connecting") else requests.ReadTimeout
        theirs = requests.ConnectionError if kind is CircuitOpen else timeout
        return blend(theirs, kind)(message, request=self._request)

    def status_error(self, answer: Response) -> Exception:
        return requests.HTTPError(f"the server answered {answer.status_code}", response=answer)


class _Adapter:
    """Stands before the adapter that the session chose, whose attributes show through."""

    def __init__(self, client: HttpClient, choose: Callable[[str], BaseAdapter], url: str) -> None:
        self._chosen = choose(url)
        self._hedgerow = client
        self._choose = choose

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen, name)

    def send(self, request: PreparedRequest, *args: object, **options: object) -> Response:
        options.update(zip(_SEND_OPTIONS, args, strict=False))
        response = respond(_Sender(self, request, options).described())
        if not isinstance(response, Response):
            raise TypeError(f"Policy.fallback must return a requests.Response, not {response!r}")
        if not response.request:  # a fallback's
            response.request, response.url = request, str(request.url)
        return response


class _Session(Mixin, requests.Session):
    """Mixed into the session's class. Mocking tools replace `get_adapter` on the session itself."""

    _hedgerow: HttpClient

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A copy keeps only what requests lists, and so is a plain session."""
        return object.__new__, (type(self).__bases__[-1],), self.__getstate__()

    @property
    def get_adapter(self) -> Callable[[str], Any]:
        """The stand-in is for `send` alone. Choosing at each request covers adapters mounted later."""
        choose: Callable[[str], BaseAdapter] = vars(self).get("get_adapter") or super().get_adapter
        exchange = current_exchange.get()
        if exchange is None or exchange.client is not self._hedgerow or exchange.locate is None:
            return choose
        return lambda url: _Adapter(self._hedgerow, choose, url)

    @get_adapter.setter
    def get_adapter(self, choose: Callable[[str], BaseAdapter]) -> None:
        vars(self)["get_adapter"] = choose

    @get_adapter.deleter
    def get_adapter(self) -> None:
        del vars(self)["get_adapter"]

    def mount(self, prefix: Any, adapter: BaseAdapter) -> None:
        _refuse_own_retries(adapter, self._hedgerow)
        super().mount(prefix, adapter)

    def request(self, *args: Any, **kwargs: Any) -> Response:
        token = _timeout_omitted.set("timeout" not in kwargs)
        try:
            return super().request(*args, **kwargs)
        finally:
            _timeout_omitted.reset(token)

    def prepare_request(self, request: requests.Request) -> PreparedRequest:
        with Exchange(self._hedgerow, None):  # `auth` runs here, and may fetch a token
            prepared = super().prepare_request(request)
        if is_signed(prepared.headers):
            _signers[prepared] = request.auth or self.auth
        return prepared

    def send(self, request: PreparedRequest, hedgerow_own: Any = None, **kwargs: Any) -> Response:
        send: Callable[..., Response] = hedgerow_own or super().send
        outer = current_exchange.get()
        # A redirect comes back through here.
        redirect = outer and outer.client is self._hedgerow and outer.redirected and not outer.ended
        if not isinstance(request, PreparedRequest) or (redirect and kwargs.get("allow_redirects") is False):
            return send(request, **kwargs)
        try:
            with Exchange(self._hedgerow, lambda: _endpoint(request)) as exchange:
                exchange.wants_no_limit = kwargs.get("timeout", 0) is None and not _timeout_omitted.get()
                return send(request, **kwargs)
        except requests.RequestException as error:
            # requests wraps the error of a streamed body that broke, which is the one that was marked.
            cause = error.args[0] if error.args else None
            if isinstance(cause, Exception) and (give_up := marked(cause)):
                mark(error, give_up)
                error.__notes__ = cause.__notes__
            raise


def intercept(session: requests.Session, settings: Settings) -> HttpClient:
    for repair in ("urllib3 pool", "requests adapters", "urllib3 read-ahead"):
        repairs.works(repair)
    shared = getattr(settings.policy, "for_sessions", None)
    ours = shared or HttpClient(settings, blocking=True, has_limits=False)
    if ours.core.automatic is not None:
        ours.core.automatic.for_sessions = ours
    for adapter in session.adapters.values():
        _refuse_own_retries(adapter, ours)
    vars(session)["_hedgerow"] = ours
    mix_in(session, _Session, "send")
    return ours
