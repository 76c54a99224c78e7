"""The adapter for `requests.Session`."""

import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import requests
import urllib3

from hedgerow._base import clock, wire
from hedgerow._base.clock import NEVER
from hedgerow._base.errors import CircuitOpen, ConfigError, DeadlineExceeded, blend
from hedgerow._base.outcome import LOCAL, Outcome, mark, marked
from hedgerow._calling import thread_driver
from hedgerow._calling.client import ClientOptions
from hedgerow._calling.engine import Attempt
from hedgerow._policy.patterns import Policies
from hedgerow_http._client.call import Exchange, HttpCall, current_exchange, shrunk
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


class _Call(HttpCall, thread_driver.BlockingCall):
    def __init__(self, adapter: "_Adapter", request: Any, options: dict[str, Any]) -> None:
        self._adapter, self._request, self._options = adapter, request, options
        self._url = url = urllib.parse.urlsplit(request.url)
        timeout = options.get("timeout")
        self._own_limits = timeout if isinstance(timeout, tuple) else (timeout, timeout)
        files = [] if isinstance(request.body, bytes | str | bytearray | None) else [request.body]
        super().__init__(
            adapter.client,
            request.method,
            Origin.of(url.scheme, url.hostname, url.port),
            request.path_url,
            request.headers,
            read_limited=self._own_limits[-1] is not None,
            in_memory=not files,
        )
        self._rewind = rewinder(files)
        self.engine.replayable = self._rewind is not None

    def _timeout(self, attempt: Attempt, tethered: bool) -> Any:
        connect, read = self._own_limits
        if isinstance(connect, urllib3.Timeout):
            timeout = connect.clone()
            timeout.total = shrunk(
                timeout.total if isinstance(timeout.total, int | float) else None, attempt.expires
            )
            return timeout
        connect, read = (self.default_limit if own is None else own for own in (connect, read))
        # The socket would keep a shrunk read limit for the body, so the tether ends that wait instead.
        return shrunk(connect, attempt.expires), read if tethered else shrunk(read, attempt.expires)

    def send(self, attempt: Attempt) -> Outcome:
        if attempt.number > 1 and self._rewind is not None:
            self._rewind()
        request = self._request.copy()
        request.headers.pop(wire.PREVIOUS_ATTEMPTS, None)
        request.headers.update(self.own_headers(attempt))
        replica = self.origins[attempt.replica]
        if replica != self.origin:
            request.url = self._url._replace(netloc=replica.netloc).geturl()
        adapter = self._adapter.find(request.url)
        _refuse_own_retries(adapter)
        timeout = self._timeout(attempt, attempt.expires < NEVER and watch_pools(adapter))
        attempt.handle = tether = Tether(lambda: attempt.expires)
        with tether:
            response = attempt.value = adapter.send(request, **{**self._options, "timeout": timeout})
        if tether.cut:  # headers that were cut short can look whole
            response.close()
            raise requests.ReadTimeout
        # Cookies, redirects and digest authentication go on from these.
        if response.url == request.url:
            response.url = self._request.url
        response.request, response.connection = self._request, self._adapter
        if isinstance(response.raw, urllib3.HTTPResponse) and not response._content_consumed:
            WatchedBody(self, attempt, response.raw)
        else:
            self.has_body = False
        return self.answered(attempt, response.status_code, response.headers)

    def interrupt(self, attempt: Attempt) -> None:
        if attempt.handle is not None:
            attempt.handle.sever()

    def discard(self, attempt: Attempt) -> None:
        if attempt.value is not None and attempt.value.raw is not None:
            attempt.value.close()

    def classify(self, attempt: Attempt, error: Exception) -> Outcome:
        pool_full = isinstance(error, urllib3.exceptions.EmptyPoolError)
        unsent = pool_full or _never_connected(error)
        cut = attempt.handle is not None and attempt.handle.cut
        # A write that times out is reported as a lost connection.
        late = isinstance(error, requests.ConnectionError) and attempt.expires <= clock.now()
        if cut or pool_full or late or isinstance(error, requests.Timeout):
            if attempt.nearly_expired(clock.now()):
                theirs = requests.ConnectTimeout if unsent else requests.ReadTimeout
                attempt.error = blend(theirs, DeadlineExceeded)(
                    "no response came in time", request=self._request
                )
                attempt.error.__cause__ = error
            return Outcome("timeout", unsent=unsent)
        return Outcome("lost", unsent=unsent) if isinstance(error, requests.ConnectionError) else LOCAL

    def own_error(self, kind: type[DeadlineExceeded] | type[CircuitOpen], message: str) -> Exception:
        theirs = requests.ConnectionError if kind is CircuitOpen else requests.ReadTimeout
        error: Exception = blend(theirs, kind)(message, request=self._request)
        return error

    def status_error(self, attempt: Attempt) -> Exception:
        return requests.HTTPError(f"the server answered {attempt.value.status_code}", response=attempt.value)


class _Adapter:
    """Stands before the adapter that the session chose, whose attributes show through."""

    def __init__(self, client: HttpClient, find: Callable[[str], Any], url: str) -> None:
        self._chosen = find(url)
        self.client = client
        self.find = find

    def __getattr__(self, name: str) -> Any:
        return getattr(self._chosen, name)

    def send(self, request: Any, **options: Any) -> requests.Response:
        response = thread_driver.run(_Call(self, request, options))
        if not isinstance(response, requests.Response):
            raise TypeError(f"Policy.fallback must return a requests.Response, not {response!r}")
        if response.request is None:  # a fallback's
            response.request, response.url = request, request.url
        return response


def intercept(
    session: Any, policy: Policies, replicas: Sequence[str] | None, **options: Unpack[ClientOptions]
) -> None:
    for adapter in session.adapters.values():
        _refuse_own_retries(adapter)
    ours = HttpClient(policy, replicas, None, blocking=True, **options)
    find, send = session.get_adapter, session.send

    def send_once(request: Any, **kwargs: Any) -> Any:
        exchange = current_exchange.get()
        # A redirect comes back through here.
        if not isinstance(request, requests.PreparedRequest) or (exchange and exchange.client is ours):
            return send(request, **kwargs)
        token = current_exchange.set(Exchange(ours, request.method or "", lambda: request.path_url))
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
