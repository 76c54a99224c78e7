"""A deadline for a blocking socket, whose own timeout applies afresh to each read and each address."""

import concurrent.futures
import contextlib
import functools
import ipaddress
import math
import socket
import threading
import weakref
from collections.abc import Callable
from typing import Any

from hedgerow.adapter._toolkit import Timer, call_later, in_thread
from hedgerow_http._client.progress import shrunk

# A name lookup that hangs keeps its thread. Past this many, a caller connects on its own thread.
_connecting_threads = threading.Semaphore(256)


class SocketDeadline:
    """Shuts the socket that it holds down once `time_left()` runs out, or on `expire()`."""

    expired = False
    _socket: "weakref.ref[socket.socket] | None" = None
    _timer: Timer | None = None

    def __init__(self, time_left: Callable[[], float]) -> None:
        self._time_left: Callable[[], float] | None = time_left
        self._lock = threading.Lock()
        self._check()

    def _check(self) -> None:
        if (time_left := self._time_left) is None:
            return
        if (seconds := time_left()) <= 0:
            self.expire()
        elif seconds < math.inf:
            self._timer = call_later(seconds, self._check)

    def hold(self, held: object) -> None:
        """Pass None before the socket returns to its pool. It is held weakly, so it closes when dropped."""
        held = getattr(held, "socket", held)  # TLS inside a proxy's TLS
        with self._lock:
            self._socket = weakref.ref(held) if isinstance(held, socket.socket) else None
        if self.expired:
            self.expire()

    def expire(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.expired |= self._time_left is not None
            if self._socket is not None and (held := self._socket()) is not None:
                # Not the TLS socket's own method, after which a write under way would go out in the clear.
                socket.socket.shutdown(held, socket.SHUT_RDWR)

    def cancel(self) -> None:
        with self._lock:
            self._time_left = self._socket = None
        if self._timer is not None:
            self._timer.cancel()


@functools.lru_cache(1024)
def _is_address(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")) is not None
    except ValueError:
        return False


def connect_within(time_left: Callable[[], float], host: str, connect: Callable[[], Any]) -> Any:
    """The connection, or None if time runs out. Nothing interrupts a name's lookup, so that gets a thread."""
    if time_left() == math.inf or _is_address(host) or not _connecting_threads.acquire(blocking=False):
        return connect()
    made: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def work() -> None:
        try:
            made.set_result(connect())
        except BaseException as error:
            made.set_exception(error)
        finally:
            _connecting_threads.release()

    in_thread(work)
    taken = False
    try:
        while not taken and (seconds := time_left()) > 0:
            taken = bool(concurrent.futures.wait([made], shrunk(None, seconds)).done)
        return made.result() if taken else None
    finally:
        if not taken:
            made.add_done_callback(lambda late: late.exception() or late.result().close())
