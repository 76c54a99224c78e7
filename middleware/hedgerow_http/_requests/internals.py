"""Every use of the private parts of requests 2.32 and later, and urllib3 2.x.

urllib3 does not say when a request waits for its pool, or which socket it got. Its limits are for each
read and each address, so a peer that trickles, or a name with several dead addresses, outlasts any.
"""

import contextlib
import io
import socket
import time
from collections.abc import Callable
from typing import Any

import requests
import urllib3

from hedgerow_http._client.patching import require, wrap
from hedgerow_http._client.progress import GIVE_WAY_SECONDS, Progress, current_progress, shrunk
from hedgerow_http._client.sockets import SocketDeadline, connect_within

_DEADLINE = "hedgerow_deadline"


class PoolProgress(Progress):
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


def probe() -> None:
    adapter, pool = requests.adapters.HTTPAdapter, urllib3.HTTPConnectionPool
    require("requests", "2.32.3 or a later 2.x", adapter, "build_connection_pool_key_attributes")
    require("urllib3", "2.3 or a later 2.x", pool, "_get_conn", "_put_conn")
    require("urllib3", "2.3 or a later 2.x", urllib3.HTTPResponse, "read1", "shutdown")


def watch(adapter: object) -> bool:
    """Have the adapter's pools report to the current attempt. False if it has none."""
    if watchable := isinstance(adapter, requests.adapters.HTTPAdapter):
        wrap(adapter, "get_connection_with_tls_context", _find_pool, weak=True)
        wrap(adapter, "build_connection_pool_key_attributes", _pool_key, weak=True)
    return watchable


def _progress() -> PoolProgress | None:
    progress = current_progress.get()
    return progress if isinstance(progress, PoolProgress) else None


def _pool_key(adapter: object, build: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    host, settings = build(*args, **kwargs)
    if (progress := _progress()) and progress.server_name and host["scheme"] == "https":
        settings = {"server_hostname": progress.server_name, **settings}
    return host, settings


def _find_pool(adapter: object, find: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    pool = find(*args, **kwargs)
    if isinstance(pool, urllib3.HTTPConnectionPool):
        wrap(pool, "_put_conn", _put_connection, weak=True)
        wrap(pool, "_get_conn", _get_connection, weak=True)
        wrap(pool, "urlopen", _open, weak=True)
    return pool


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
    progress.dequeued()
    if progress.overtaken:
        time.sleep(GIVE_WAY_SECONDS)
    if hasattr(type(connection), "_new_conn"):
        vars(connection)[_DEADLINE] = progress.deadline
        wrap(connection, "_new_conn", _connect, weak=True)
        wrap(connection, "request", _request, weak=True)
        wrap(connection, "putrequest", _put_request, weak=True)
    else:  # a recording tool's stand-in, which will not say when it sends
        progress.sending(())
    return connection


def _put_connection(pool: object, put: Callable[[object], None], conn: object) -> None:
    if deadline := getattr(conn, "__dict__", {}).pop(_DEADLINE, None):
        deadline.hold(None)
    put(conn)


def _connect(connection: Any, connect: Callable[[], socket.socket]) -> socket.socket:
    if (progress := _progress()) is None:
        return connect()
    progress.connecting()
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


def _put_request(connection: object, put: Callable[..., None], *args: object, **kwargs: object) -> None:
    """An adapter may write its request by hand, which must not pass for one that was never sent."""
    if (progress := _progress()) and progress.unsent:
        progress.stage = "sent"
    put(*args, **kwargs)


def holds_a_connection(response: requests.Response) -> bool:
    return isinstance(response.raw, urllib3.HTTPResponse) and response.raw.connection is not None


def with_body(raw: urllib3.HTTPResponse, body: io.IOBase, method: str) -> urllib3.HTTPResponse:
    """The same response, over a body that is still encoded. requests reads cookies from the original."""
    return urllib3.HTTPResponse(
        body,
        raw.headers,
        raw.status,
        raw.version,
        reason=raw.reason,
        original_response=raw._original_response,
        preload_content=False,
        decode_content=False,
        request_method=method,
        request_url=raw.url,
    )
