"""Follows a request through httpcore's pool, and repairs the pool after it.

- The pool does not say when a request waits in it, or which connection it got.
- httpcore 1.0 loses a place for good if a request times out or is cancelled just as it gets a connection,
  or is cancelled as it closes its response. Either version loses one to a transport that is cancelled
  while it holds a response: https://github.com/encode/httpcore/issues/1093
- The blocking pool starts its limit again each time another thread takes the connection, and applies the
  connect limit to each address of a name.
- No timeout ends a response that trickles: https://github.com/encode/httpx/issues/1450
"""

import asyncio
import functools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from hedgerow.adapter._toolkit import repairs
from hedgerow_http._client.progress import GIVE_WAY_SECONDS, AttemptProgress, current_progress, shrunk
from hedgerow_http._client.sockets import SocketDeadline, connect_within
from hedgerow_http._httpx.internals import http2

_LIBRARIES = ("httpcore", "httpcore2")
# How many of a user's transports may wrap one another.
_DEEPEST = 8

_watching = threading.Lock()


class HttpcoreProgress(AttemptProgress):
    pool: Any = None
    url: Any = None
    deadline: SocketDeadline | None = None  # for a blocking attempt
    closed_by_others = False  # a user's transport may close the response, which frees its socket
    entry: "weakref.ref[Any] | None" = None  # in the pool's list; weak, as it refers back to this

    def connection(self) -> object:
        return getattr(self.entry and self.entry(), "connection", None)


def pools_behind(transport: object, depth: int = 0) -> Iterator[Any]:
    transport = getattr(transport, "__self__", transport)
    if not (hasattr(transport, "handle_request") or hasattr(transport, "handle_async_request")):
        return
    if _library_of(transport) is not None:
        yield transport
    elif depth < _DEEPEST:
        for value in getattr(transport, "__dict__", {}).values():
            value = list(value.values()) if isinstance(value, dict) else value
            for each in value[:_DEEPEST] if isinstance(value, list | tuple) else (value,):
                yield from pools_behind(each, depth + 1)


def _library_of(pool: object) -> Any:
    for library in filter(None, map(sys.modules.get, _LIBRARIES)):
        if isinstance(pool, library.ConnectionPool | library.AsyncConnectionPool):
            return library
    return None


def may_multiplex(pool: Any) -> bool:
    return not repairs.works(f"{_library_of(pool).__name__} pool") or bool(pool._http2)


def repairable(pool: Any) -> bool:
    library = _library_of(pool)
    if not repairs.works(f"{library.__name__} pool"):
        return False
    if pool._http2 and isinstance(pool, library.AsyncConnectionPool):
        repairs.works(f"{library.__name__} locks")
    return not pool._http2 or repairs.works(f"{library.__name__} HTTP/2")


def watch(pool: Any) -> bool:
    """Have the pool report to the current attempt. False if it cannot."""
    if not repairable(pool):
        return False
    if not isinstance(pool._requests, _Queue):
        with _watching, pool._optional_thread_lock:
            if not isinstance(pool._requests, _Queue):
                pool._requests = queue = _Queue(pool)
                if queue.blocking:
                    pool._network_backend = _Backend(pool._network_backend, queue.library)
    return True


class _Queue(list[Any]):
    """The pool's list of requests."""

    def __init__(self, pool: Any) -> None:
        super().__init__(pool._requests)
        self.pool: Callable[[], Any] = weakref.ref(pool)
        self.library = _library_of(pool)
        self.blocking = isinstance(pool, self.library.ConnectionPool)

    def append(self, entry: Any) -> None:
        progress = current_progress.get()
        if isinstance(progress, HttpcoreProgress) and progress.stage != "answered":
            entry.hedgerow_place = _Place(self, entry, progress)
        super().append(entry)

    def remove(self, entry: Any) -> None:
        if place := vars(entry).pop("hedgerow_place", None):
            place.entry = None
        if entry in self:  # else `_reclaim` has removed it already
            super().remove(entry)


class _Backend:
    def __init__(self, backend: Any, library: Any) -> None:
        self._backend, self._library = backend, library

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def connect_tcp(self, host: str, port: int, timeout: float | None = None, **options: object) -> Any:
        connect = functools.partial(self._backend.connect_tcp, host, port, timeout=timeout, **options)
        if (progress := current_progress.get()) is None:
            return connect()
        if (stream := connect_within(progress.time_left, host, connect)) is None:
            raise self._library.ConnectTimeout("timed out")
        return stream


class _Place:
    """One request in the pool. It hears httpcore's `trace` events, and passes them on to the user's."""

    _stream: http2.Stream | None = None
    _before_tls: Any = None

    def __init__(self, queue: _Queue, entry: Any, progress: HttpcoreProgress) -> None:
        self.entry, self.progress, self._queue = entry, progress, queue
        self._task = None if queue.blocking else asyncio.current_task()
        request = entry.request
        self._users_trace = request.extensions.get("trace")
        request.extensions = {**request.extensions, "trace": self._trace if queue.blocking else self._atrace}
        entry.wait_for_connection = self._wait_for_connection if queue.blocking else self._await_connection
        progress.pool, progress.url, progress.entry = queue.pool(), request.url, weakref.ref(entry)
        progress.queued()

    def goes_on_elsewhere(self) -> bool:
        """A user's transport may have shielded the request in a task of its own."""
        return not (self._task is None or self._task.done() or self._task is asyncio.current_task())

    def _wait_for_connection(self, timeout: float | None = None) -> Any:
        while True:
            limit = shrunk(timeout, self.progress.time_left())
            try:
                connection = type(self.entry).wait_for_connection(self.entry, limit)
            except self._queue.library.PoolTimeout:
                if limit == timeout or self.progress.time_left() <= 0:
                    raise
            else:
                if self.progress.overtaken:
                    time.sleep(GIVE_WAY_SECONDS)
                self.progress.ready()
                return connection

    async def _await_connection(self, timeout: float | None = None) -> Any:
        connection = await type(self.entry).wait_for_connection(self.entry, timeout)
        self.progress.ready()
        return connection

    def _trace(self, event: str, details: dict[str, Any]) -> None:
        if step := _STEPS.get(event.partition(".")[2]):
            step(self, details)
        if self._users_trace is not None:
            self._users_trace(event, details)

    async def _atrace(self, event: str, details: dict[str, Any]) -> None:
        if self.progress.overtaken and event == "http11.send_request_headers.started":
            await asyncio.sleep(GIVE_WAY_SECONDS)
        if step := _STEPS.get(event.partition(".")[2]):
            step(self, details)
        elif event.endswith("start_tls.failed") and self._before_tls is not None:
            await self._before_tls.aclose()  # httpcore does not, after a cancellation
        if self._users_trace is not None:
            await self._users_trace(event, details)

    def _connection(self) -> Any:
        connection = self.entry.connection
        while hasattr(connection, "_connection"):  # proxies, and the choice of HTTP version
            connection = connection._connection
        return connection

    def _hold(self, stream: Any) -> None:
        if self.progress.deadline is not None:
            self.progress.deadline.hold(stream and stream.get_extra_info("socket"))

    def _connecting(self, arguments: dict[str, Any]) -> None:
        self.progress.connecting()
        if self._queue.blocking:
            arguments["timeout"] = shrunk(arguments.get("timeout"), self.progress.time_left())

    def _connected(self, details: dict[str, Any]) -> None:
        self.progress.ready()
        self._before_tls = details["return_value"]
        if self.progress.pool._http1:  # else other requests may be waiting to share it
            self._hold(self._before_tls)

    def _secured(self, details: dict[str, Any]) -> None:
        self.progress.ready()
        self._hold(None)

    def _multiplexing(self, details: dict[str, Any]) -> None:
        http2.share(self._connection(), self._queue.library)

    def _sending(self, details: dict[str, Any]) -> None:
        request, progress, library = details["request"], self.progress, self._queue.library
        if request.method == b"CONNECT" and self.entry.request.method != b"CONNECT":
            progress.connecting()  # through a proxy's tunnel
            return self._hold(getattr(self._connection(), "_network_stream", None))
        if "stream_id" in details:
            self._multiplexing(details)
            self._stream = http2.Stream(self._connection(), details["stream_id"], request)
            if not self._stream.connection.is_available():  # it ended while this waited for a stream
                raise library.ConnectionNotAvailable
        else:
            if progress.deadline is not None:
                self._hold(getattr(self._connection(), "_network_stream", None))
            if not progress.closed_by_others:  # no later event matters, and each costs time
                request.extensions["trace"] = self._users_trace
        if progress.time_left() <= 0:
            raise library.ConnectTimeout("timed out")
        for name, value in progress.sending(value for _, value in request.headers).items():
            others = (pair for pair in request.headers if pair[0] != name.encode())
            request.headers = [*others, (name.encode(), value.encode())]

    def _closing(self, details: dict[str, Any]) -> None:
        self._hold(None)
        stream, self._stream = self._stream, None
        if stream is None or self.entry is None:
            return
        pool, pooled = self.progress.pool, self.entry.connection
        silent = self.progress.attempt.time_left() <= 0 and stream.unanswered
        with pool._optional_thread_lock:
            if silent and pooled in pool._connections:
                pool._connections.remove(pooled)
            dropped = pooled not in pool._connections
        stream.end(last=dropped)


_STEPS = {
    "connect_tcp.started": _Place._connecting,
    "connect_unix_socket.started": _Place._connecting,
    "start_tls.started": _Place._connecting,
    "connect_tcp.complete": _Place._connected,
    "connect_unix_socket.complete": _Place._connected,
    "start_tls.complete": _Place._secured,
    "send_connection_init.complete": _Place._multiplexing,
    "send_request_headers.started": _Place._sending,
    "response_closed.started": _Place._closing,
}


def _reclaim(progress: HttpcoreProgress, stale: bool) -> list[Any]:
    """Take back what a failed attempt still holds. Give the connections that are to be closed."""
    pool, url = progress.pool, progress.url
    with pool._optional_thread_lock:
        for entry in list(pool._requests):
            place = getattr(entry, "hedgerow_place", None)
            if place is not None and place.progress is progress and not place.goes_on_elsewhere():
                pool._requests.remove(entry)
        owned = {entry.connection for entry in pool._requests}
        unwanted = [
            each
            for each in pool._connections
            if not (each in owned or each.is_closed())
            and (not each.is_idle() or (stale and each.can_handle_request(url.origin)))
        ]
        for each in unwanted:
            pool._connections.remove(each)
        return [*unwanted, *pool._assign_requests_to_connections()]


def repair(progress: HttpcoreProgress, error: BaseException) -> None:
    stale = progress.fail(error)
    if progress.pool is not None:
        progress.pool._close_connections(_reclaim(progress, stale))


async def repair_async(progress: HttpcoreProgress, error: BaseException) -> None:
    stale = progress.fail(error)
    if progress.pool is not None:
        await progress.pool._close_connections(_reclaim(progress, stale))
