"""Holds urllib3 to a deadline. Its own limits are per read, so a peer that trickles could outlast any."""

import contextvars
import functools
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from hedgerow import _clock, _timers
from hedgerow._clock import LONGEST, NEVER
from hedgerow._engine import Attempt
from hedgerow._errors import DeadlineExceeded
from hedgerow_http._call import Body, HttpCall, shrunk

# A connection that is still being made has no socket to shut yet.
_SEVER_AGAIN = 0.02

_current: contextvars.ContextVar["Tether | None"] = contextvars.ContextVar("hedgerow.tether", default=None)


class Tether:
    """Shuts a connection down at `instant()`, unless it has been let go, perhaps to another request."""

    def __init__(self, instant: Callable[[], float], shutdown: Callable[[], None] | None = None) -> None:
        self.instant = instant
        self.shutdown = shutdown
        self.cut = False
        self._lock = threading.Lock()
        self._held = True
        self._timer: _timers.Timer | None = None
        self._check()

    def _check(self) -> None:
        seconds = self.instant() - _clock.now()
        if seconds <= 0:
            self.sever()
        elif seconds < NEVER and self._held:
            self._timer = _timers.call_later(min(seconds, LONGEST), self._check)

    def sever(self) -> None:
        with self._lock:
            if not self._held:
                return
            self.cut = True
            try:
                if self.shutdown is None:
                    raise OSError
                self.shutdown()
            except (OSError, RuntimeError, ValueError):
                self._timer = _timers.call_later(_SEVER_AGAIN, self.sever)

    def let_go(self) -> None:
        with self._lock:
            self._held, self.shutdown = False, None
            if self._timer is not None:
                self._timer.cancel()

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *exc_info: object) -> None:
        _current.reset(self._token)
        self.let_go()


def _shut(connection: Any) -> None:
    raw = getattr(connection.sock, "socket", connection.sock)  # TLS inside a proxy's TLS
    if not isinstance(raw, socket.socket):
        raise OSError
    # Not the TLS socket's own method, after which a write under way would go out in the clear.
    socket.socket.shutdown(raw, socket.SHUT_RDWR)


def _tethered_connection(get: Callable[..., Any], timeout: float | None = None) -> Any:
    tether = _current.get()
    if tether is None:
        return get(timeout=timeout)
    connection = get(timeout=shrunk(timeout, tether.instant()))  # a blocking pool would wait forever
    tether.shutdown = functools.partial(_shut, connection)
    return connection


def _watched_pool(find: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    pool = find(*args, **kwargs)
    if "_get_conn" not in vars(pool):
        pool._get_conn = functools.partial(_tethered_connection, pool._get_conn)
    return pool


def watch_pools(adapter: Any) -> bool:
    """Have the adapter's pools hand each connection to the current tether. False if it has no pools."""
    find = getattr(adapter, "get_connection_with_tls_context", None)
    if find is not None and getattr(find, "func", None) is not _watched_pool:
        adapter.get_connection_with_tls_context = functools.partial(_watched_pool, find)
    return find is not None


class WatchedBody(Body):
    """Puts itself into a urllib3 response's ways of reading and ending, until the body has ended."""

    _PATCHED = ("read", "read1", "stream", "release_conn", "close")

    def __init__(self, call: HttpCall, attempt: Attempt, raw: Any) -> None:
        self.call = call
        self.owner = (call, attempt)
        self._raw = raw
        self._reading = False
        self._tether = Tether(call.body_deadline, raw.shutdown)
        stream = raw.stream
        raw.stream = lambda *args, **kwargs: self._stream(stream(*args, **kwargs))
        raw.read, raw.read1 = (functools.partial(self._read, read) for read in (raw.read, raw.read1))
        raw.release_conn, raw.close = (
            functools.partial(self._end, end) for end in (raw.release_conn, raw.close)
        )

    def _stream(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        while (chunk := self._read(next, chunks, None)) is not None:
            yield chunk
        self._finish()

    def _read(self, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._reading:
            return read(*args, **kwargs)
        self._reading = True
        try:
            data = read(*args, **kwargs)
            if self._tether.cut:  # a body with no stated length seems to end where it is cut
                raise DeadlineExceeded
        except BaseException as error:
            timeout = self.call.body_failed(DeadlineExceeded() if self._tether.cut else error)
            self._raw.close()
            self._raw.release_conn()
            self._finish()
            if timeout is not None:
                raise timeout from error
            raise
        finally:
            self._reading = False
        if self._raw.isclosed():
            self._finish()
        return data

    def _end(self, end: Callable[[], None]) -> None:
        self._tether.let_go()
        end()
        if not self._reading:
            self._finish()

    def _finish(self) -> None:
        self._tether.let_go()
        if not self._tether.cut:
            for name in self._PATCHED:
                vars(self._raw).pop(name, None)
        self.settle()
