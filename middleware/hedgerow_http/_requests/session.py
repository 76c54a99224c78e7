"""The adapter for `requests.Session`."""

import math
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any, Self

import requests
import urllib3

from hedgerow import CircuitOpen, ConfigError, DeadlineExceeded
from hedgerow.adapter import (
    DEFAULT_TIMEOUT,
    Attempt,
    BlockingSender,
    Call,
    Client,
    Failure,
    Outcome,
    OwnError,
    Reply,
    blend,
    mark,
    marked,
    run,
    wire,
)
from hedgerow_http._client.call import Exchange, HttpSender, current_exchange, shrunk
from hedgerow_http._client.client import HttpClient, Origin
from hedgerow_http._client.uploads import rewinder
from hedgerow_http._requests.internals import Tether, WatchedBody, watch_pools


def _refuse_own_retries(adapter: Any) -> None:
    retry = getattr(adapter, "max_retries", None)
    if not isinstance(retry, urllib3.Retry):
        return
    kinds = (retry.connect, retry.read, retry.status, retry.other)
    if retry.total or (retry.total is None and any(count is None or count for count in kinds)):
        raise ConfigError(
            "an adapter of this session has max_retries, and urllib3's retries would multiply Hedgerow's; "
            "remove it and use Policy(retry=...)"
        )


def _never_connected(error: Exception) -> bool:
    cause = getattr(error.args[0], "reason", None) if error.args else None
    cause = getattr(cause, "original_error", cause)  # of a proxy
    # A refusal and a failed name lookup are subclasses of this.
    return isinstance(cause, urllib3.exceptions.ConnectTimeoutError)


class _Sender(HttpSender, BlockingSender):
    def __init__(self, adapter: "_Adapter", request: Any, options: dict[str, Any]) -> None:
        self._adapter, self._request, self._options = adapter, request, options
        self._url = url = urllib.parse.urlsplit(request.url)
        timeout = options.get("timeout")
        self._own_limits = timeout if isinstance(timeout, tuple) else (timeout, timeout)
        self._tethers: dict[int, Tether] = {}
        origin = Origin.of(url.scheme, url.hostname, url.port)
        super().__init__(adapter.client, request.method, origin, request.path_url, request.headers)

    def described(self) -> Call[Self]:
        body, read = self._request.body, self._own_limits[-1]
        files = [] if isinstance(body, bytes | str | bytearray | None) else [body]
        self._rewind = rewinder(files)
        call = self.call(
            "memory" if not files else "rewindable" if self._rewind else "once",
            read if isinstance(read, int | float) else None,
            by_default=read is None and not files,
        )
        # With no limit at all, each step of a streamed upload is bounded, but not its length.
        unlimited = call.time_left() == math.inf and not (call.policy.timeout or call.policy.attempt_timeout)
        self.default_limit = DEFAULT_TIMEOUT if unlimited and read is None else None
        return call

    def _timeout(self, attempt: Attempt, tethered: bool) -> Any:
        connect, read = self._own_limits
        if isinstance(connect, urllib3.Timeout):
            timeout = connect.clone()
            timeout.total = shrunk(
                timeout.total if isinstance(timeout.total, int | float) else None, attempt.time_left()
            )
            return timeout
        connect, read = (self.default_limit if own is None else own for own in (connect, read))
        # The socket would keep a shrunk read limit for the body, so the tether ends that wait instead.
        return shrunk(connect, attempt.time_left()), read if tethered else shrunk(read, attempt.time_left())

    def send(self, attempt: Attempt) -> Reply:
        if attempt.number > 1 and self._rewind is not None:
            self._rewind()
        request = self._request.copy()
        for name in wire.OF_ONE_ATTEMPT:
            request.headers.pop(name, None)
        request.headers.update(self.own_headers(attempt))
        replica = self.replica_of(attempt.replica)
        if replica != self.origin:
            request.url = self._url._replace(netloc=replica.netloc).geturl()
        adapter = self._adapter.find(request.url)
        _refuse_own_retries(adapter)
        timeout = self._timeout(attempt, attempt.time_left() < math.inf and watch_pools(adapter))
        self._tethers[attempt.number] = tether = Tether(attempt.time_left)
        attempt.on_cancel(tether.sever)
        with tether:
            response = adapter.send(request, **{**self._options, "timeout": timeout})
        if tether.cut:  # headers that were cut short can look whole
            response.close()
            raise requests.ReadTimeout
        # Cookies, redirects and digest authentication go on from these.
        if response.url == request.url:
            response.url = self._request.url
        response.request, response.connection = self._request, self._adapter
        if streaming := isinstance(response.raw, urllib3.HTTPResponse) and not response._content_consumed:
            attempt.responded()
            WatchedBody(self, attempt, response.raw)
        del self._tethers[attempt.number]
        return Reply(self.outcome(attempt, response.status_code, response.headers), response, streaming)

    def discard(self, answer: Any) -> None:
        if answer.raw is not None:
            answer.close()

    def classify(self, attempt: Attempt, error: Exception) -> Failure:
        pool_full = isinstance(error, urllib3.exceptions.EmptyPoolError)
        unsent = pool_full or _never_connected(error)
        cut = (tether := self._tethers.pop(attempt.number, None)) is not None and tether.cut
        # A write that times out is reported as a lost connection.
        late = isinstance(error, requests.ConnectionError) and attempt.time_left() <= 0
        if cut or pool_full or late or isinstance(error, requests.Timeout):
            if attempt.nearly_expired():
                theirs = requests.ConnectTimeout if unsent else requests.ReadTimeout
                cause, error = (
                    error,
                    blend(theirs, DeadlineExceeded)("no response came in time", request=self._request),
                )
                error.__cause__ = cause
            return Failure(Outcome("timeout", unsent=unsent), error)
        return Failure(
            Outcome("lost" if isinstance(error, requests.ConnectionError) else "local", unsent=unsent), error
        )

    def own_error(self, kind: OwnError, message: str) -> Exception:
        theirs = requests.ConnectionError if kind is CircuitOpen else requests.ReadTimeout
        error: Exception = blend(theirs, kind)(message, request=self._request)
        return error

    def status_error(self, answer: Any) -> Exception:
        return requests.HTTPError(f"the server answered {answer.status_code}", response=answer)


class _Adapter:
    """Stands before the adapter that the session chose, whose attributes show through."""

    def __init__(self, client: HttpClient, find: Callable[[str], Any], url: str) -> None:
        self._chosen = find(url)
        self.client = client
        self.find = find

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen, name)

    def send(self, request: Any, **options: Any) -> requests.Response:
        response = run(_Sender(self, request, options).described())
        if not isinstance(response, requests.Response):
            raise TypeError(f"Policy.fallback must return a requests.Response, not {response!r}")
        if response.request is None:  # a fallback's
            response.request, response.url = request, request.url
        return response


def intercept(session: Any, core: Client, replicas: Sequence[str] | None) -> None:
    for adapter in session.adapters.values():
        _refuse_own_retries(adapter)
    ours = HttpClient(core, replicas, None)
    find, send = session.get_adapter, session.send

    def send_once(request: Any, **kwargs: Any) -> Any:
        exchange = current_exchange.get()
        # A redirect comes back through here.
        if not isinstance(request, requests.PreparedRequest) or (exchange and exchange.client is ours):
            return send(request, **kwargs)
        url = urllib.parse.urlsplit(str(request.url))
        origin = Origin.of(url.scheme, url.hostname, url.port)
        token = current_exchange.set(Exchange(ours, request.method or "", origin, request.path_url))
        try:
            return send(request, **kwargs)
        except requests.RequestException as error:
            # requests wraps the error of a body that broke, which is the one that was marked.
            cause = error.args[0] if error.args else None
            if isinstance(cause, Exception) and (give_up := marked(cause)):
                mark(error, give_up)
                error.__notes__ = cause.__notes__
            raise
        finally:
            current_exchange.reset(token)

    # Replacing the choice of adapter, and no adapter, also covers those that are mounted later.
    session.get_adapter = lambda url: _Adapter(ours, find, url)
    session.send = send_once
