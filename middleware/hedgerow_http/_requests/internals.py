"""Holds urllib3 to a deadline. Its own limits are per read, so a peer that trickles could outlast any."""

import contextvars
import functools
import math
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from hedgerow import DeadlineExceeded
from hedgerow.adapter import Attempt, Timer, call_later, from_finalizer
from hedgerow_http._client.call import Body, HttpSender, shrunk

# A connection that is still being made has no socket to shut yet.
_SEVER_AGAIN = 0.02

_current: contextvars.ContextVar["Tether | None"] = contextvars.ContextVar("hedgerow.tether", default=None)


class Tether:
    """Shuts a connection down once `time_left()` runs out, unless it has been let go."""

    def __init__(self, time_left: Callable[[], float], shutdown: Callable[[], None] | None = None) -> None:
        self.time_left = time_left
        self.shutdown = shutdown
        self.cut = False
        self._lock = threading.Lock()
        self._held = True
        self._timer: Timer | None = None
        self._check()

    def _check(self) -> None:
        seconds = self.time_left()
        if seconds <= 0:
            self.sever()
        elif seconds < math.inf and self._held:
            self._timer = call_later(seconds, self._check)

    def sever(self) -> None:
        with self._lock:
            if not self._held:
                return
            self.cut = True
            try:
                if self.shutdown is None:
                    raise OSError
                self.shutdown()
            except (OSError, RuntimeError, ValueError, ReferenceError):
                self._timer = call_later(_SEVER_AGAIN, self.sever)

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
    connection = get(timeout=shrunk(timeout, tether.time_left()))  # a blocking pool would wait forever
    if tether.cut:  # it lost while it waited
        connection.close()
        raise DeadlineExceeded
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
    """Nothing here holds the response, so one that is dropped closes its socket as it always did."""

    def __init__(self, sender: HttpSender, attempt: Attempt, raw: Any) -> None:
        self._sender = sender
        self.attempt = self._attempt = attempt
        self._reading = False
        weak = weakref.proxy(raw)
        self._tether = Tether(attempt.time_left, lambda: weak.shutdown())
        raw.__class__ = _watched(raw.__class__)
        raw.hedgerow_body = self

    def read(self, raw: Any, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._reading:
            return read(*args, **kwargs)
        self._reading = True
        try:
            data = read(*args, **kwargs)
            if self._tether.cut:  # a body with no stated length seems to end where it is cut
                raise DeadlineExceeded
        except BaseException as error:
            timeout = self._sender.body_failed(
                self._attempt, DeadlineExceeded() if self._tether.cut else error
            )
            raw.close()
            raw.release_conn()
            self.finish()
            if timeout is not None:
                raise timeout from error
            raise
        finally:
            self._reading = False
        if raw.isclosed():
            self.finish()
        return data

    def end(self, end: Callable[[], None]) -> None:
        self._tether.let_go()
        end()
        if not self._reading:
            self.finish()

    def finish(self) -> None:
        self._tether.let_go()
        self.settle()

    def __del__(self) -> None:
        if self.attempt is not None:
            from_finalizer(self._tether.let_go)
        super().__del__()


@functools.cache
def _watched(base: Any) -> type:
    """A urllib3 response class whose ways of reading and ending go through its `WatchedBody`."""

    class Watched(base):  # type: ignore[misc]
        hedgerow_body: WatchedBody

        def read(self, *args: Any, **kwargs: Any) -> Any:
            return self.hedgerow_body.read(self, super().read, *args, **kwargs)

        def read1(self, *args: Any, **kwargs: Any) -> Any:
            return self.hedgerow_body.read(self, super().read1, *args, **kwargs)

        def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
            chunks = super().stream(*args, **kwargs)
            while (chunk := self.hedgerow_body.read(self, next, chunks, None)) is not None:
                yield chunk
            self.hedgerow_body.finish()

        def release_conn(self) -> None:
            self.hedgerow_body.end(super().release_conn)

        def close(self) -> None:
            self.hedgerow_body.end(super().close)

        def __del__(self) -> None:
            super().close()  # as a file's finalizer does, but not through ours, which takes locks

    return Watched
