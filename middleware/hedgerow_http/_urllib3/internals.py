"""Every use of the private parts of urllib3's pools, which requests and botocore share.

urllib3 does not say when a request waits for its pool, or which socket it got. Its timeouts apply to each
read and each address, so a peer that trickles, or a name with several dead addresses, outlasts them:
https://github.com/psf/requests/issues/3099
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import urllib3

from hedgerow.adapter._toolkit import wrap
from hedgerow_http._client.progress import GIVE_WAY_SECONDS, AttemptProgress, current_progress, shrunk
from hedgerow_http._client.sockets import SocketDeadline, connect_within

_DEADLINE = "hedgerow_deadline"


class Urllib3Progress(AttemptProgress):
    deadline: SocketDeadline
    server_name: str | None = None  # for TLS, where the URL has a replica's address
    step_limit: float | None = None  # for connecting and reading, where the adapter gives its pool no limit
    pool: Any = None

    def fail(self, error: BaseException) -> bool:
        if (stale := super().fail(error)) and (idle := self.pool.pool) is not None:
            with getattr(idle, "mutex", contextlib.nullcontext()):  # gevent's queue needs no lock
                for connection in filter(None, idle.queue):
                    connection.close()
        return stale


def _progress() -> Urllib3Progress | None:
    progress = current_progress.get()
    return progress if isinstance(progress, Urllib3Progress) else None


def watch_pool(pool: object) -> None:
    """Have it report to the current attempt."""
    if isinstance(pool, urllib3.HTTPConnectionPool):
        wrap(pool, "_put_conn", _put_connection, weak=True)
        wrap(pool, "_get_conn", _get_connection, weak=True)
        if (progress := _progress()) and progress.step_limit:
            wrap(pool, "urlopen", _open, weak=True)


def _open(pool: object, urlopen: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    own, progress = kwargs.get("timeout"), _progress()
    if progress and (limit := progress.step_limit) and isinstance(own, urllib3.Timeout) and own.total is None:
        kwargs["timeout"] = urllib3.Timeout(
            connect=own.connect_timeout or limit, read=own.read_timeout or limit
        )
    return urlopen(*args, **kwargs)


def _get_connection(pool: object, get: Callable[..., Any], timeout: float | None = None) -> Any:
    if (progress := _progress()) is None:
        return get(timeout=timeout)
    progress.pool, connection = pool, None
    progress.queued()
    while connection is None:
        limit = shrunk(timeout, progress.time_left())
        try:
            connection = get(timeout=limit)
        except urllib3.exceptions.EmptyPoolError:
            if limit == timeout or progress.time_left() <= 0:
                raise
    progress.resume()
    if progress.overtaken:
        time.sleep(GIVE_WAY_SECONDS)
    progress.ready()
    if hasattr(type(connection), "_new_conn"):  # a recording tool's stand-in has none
        vars(connection)[_DEADLINE] = progress.deadline
        wrap(connection, "_new_conn", _open_socket, weak=True)
        wrap(connection, "connect", _connect, weak=True)
        wrap(connection, "request", _request, weak=True)
    return connection


def _put_connection(pool: object, put: Callable[[object], None], conn: object) -> None:
    if deadline := getattr(conn, "__dict__", {}).pop(_DEADLINE, None):
        deadline.hold(None)
    put(conn)


def _connect(connection: object, connect: Callable[[], None]) -> None:
    """It covers a proxy's tunnel and the TLS handshake, as well as opening the socket."""
    if progress := _progress():
        progress.connecting()
    connect()
    if progress:
        progress.ready()


def _open_socket(connection: Any, connect: Callable[[], object]) -> object:
    if (progress := _progress()) is None:
        return connect()
    own = connection.timeout
    own = own if isinstance(own, int | float) else None
    try:
        connection.timeout = shrunk(own, progress.time_left())
        made = connect_within(progress.time_left, connection.host, connect)
    finally:
        connection.timeout = own
    if made is None:
        raise urllib3.exceptions.ConnectTimeoutError(
            connection, f"Connection to {connection.host} timed out."
        )
    made.settimeout(shrunk(own, progress.time_left()))  # for the TLS handshake
    progress.deadline.hold(made)
    return made


def _request(connection: Any, request: Callable[..., None], *args: object, **kwargs: Any) -> None:
    if progress := _progress():
        if connection.sock is None:
            connection.connect()
        progress.deadline.hold(connection.sock)
        if progress.time_left() <= 0:
            raise urllib3.exceptions.ConnectTimeoutError(connection, "timed out")
        headers = kwargs.get("headers") or {}
        if fresh := progress.sending(headers.values()):
            kwargs["headers"] = {**headers, **fresh}
    request(*args, **kwargs)
