"""The table of other libraries' private names that Hedgerow uses, and the check that they are still there.

An adapter's minimum gives retries, deadline headers and spans. All else that needs a private name is a named
repair, which is left off if the installed library lacks one of its names.
"""

import functools
import importlib
import importlib.machinery
import logging
import os
from types import CodeType
from typing import Any

from hedgerow._base.errors import ConfigError

# What a client must have. A session that exists can be given a middleware in no public way.
MINIMUM = {"httpx": "send", "httpx2": "send", "aiohttp": "_request _middlewares"}

_NOT_CANCELLED = "an HTTP handler that has timed out runs on to its end"

# Each repair has what a user loses without it, and then lines of a module and its names. `Class.name` is
# looked up on the class. A `name` or a 'text' is looked for in the module's compiled functions, and
# `Class().name` in that class's. `{io}` is both "sync" and "async". `{2}` makes a second repair, for httpx2.
_TABLE = {
    "httpx{2} mounts": (
        "a request to a replica uses the mount or proxy of its own URL",
        "httpx{2} Client._transport_for_url AsyncClient._transport_for_url",
    ),
    "httpx{2} uploads": (
        "a file is sent only once",
        "httpx{2}._content IteratorByteStream()._stream",
        "httpx{2}._multipart fields file",
    ),
    "httpcore{2} pool": (
        "a cancelled request can lose a place in the pool, and a blocking one can outlast its deadline",
        "httpcore{2}._{io}.connection_pool _requests _connections _optional_thread_lock _network_backend",
        "httpcore{2}._{io}.connection_pool _http1 _http2 _assign_requests_to_connections _close_connections",
        "httpcore{2}._{io}.connection_pool request connection wait_for_connection",
        "httpcore{2}._{io}.connection _connection 'connect_tcp' 'connect_unix_socket' 'start_tls'",
        "httpcore{2}._{io}.http11 _network_stream 'send_request_headers' 'response_closed'",
        "httpcore{2}._trace '.started' '.complete' '.failed' 'return_value'",
    ),
    "httpcore{2} HTTP/2": (
        "its pool is not repaired, and a request that is given up can fail others on its connection",
        "httpcore{2}._{io}.http2 _h2_state _events _used_all_stream_ids _read_lock _read_incoming_data",
        "httpcore{2}._{io}.http2 _read_exception _write_exception _connection_error _write_outgoing_data",
        "httpcore{2}._{io}.http2 _network_stream 'send_connection_init' 'send_request_headers'",
        "httpcore{2}._{io}.http2 'response_closed'",
        "httpcore{2}._synchronization Lock()._lock",
    ),
    "httpcore{2} locks": (
        "with anyio before 4.14, a cancellation can stall an HTTP/2 connection",
        "httpcore{2}._synchronization _anyio_lock _anyio_semaphore",
        "anyio._backends._asyncio Lock()._owner_task Semaphore()._value",
    ),
    "urllib3 pool": (
        "a response that trickles, or a wait for a connection, can outlast its deadline",
        "urllib3.connectionpool HTTPConnectionPool._get_conn HTTPConnectionPool._put_conn pool",
        "urllib3.connection HTTPConnection._new_conn",
    ),
    "requests adapters": (
        "a response that trickles can outlast its deadline, and TLS to a resolved replica may fail",
        "requests.adapters HTTPAdapter.get_connection_with_tls_context",
        "requests.adapters HTTPAdapter.build_connection_pool_key_attributes",
    ),
    "urllib3 read-ahead": (
        "a failed response is read whole or, if streamed, holds its connection while its call waits",
        "urllib3.response _original_response HTTPResponse.read1",
    ),
    "botocore sockets": (
        "a deadline ends a call only between its attempts",
        "botocore.client _endpoint",
        "botocore.endpoint http_session",
        "botocore.awsrequest AWSPreparedRequest().context",
        "botocore.httpsession URLLib3Session._setup_ssl_cert",
    ),
    "aiohttp base URL": ("requests to a base_url are not spread over replicas", "aiohttp.client _base_url"),
    "aiohttp retry": ("aiohttp may repeat an idempotent call by itself", "aiohttp.client _retry_connection"),
    "aiohttp fallback": ("a fallback's response has no content_type", "aiohttp.client_reqrep _headers"),
    "aiohttp pool": (
        "a wait for a connection counts against the server, and stale connections are found one by one",
        "aiohttp.client _trace_configs",
        "aiohttp.connector _conns",
    ),
    "grpc channel": (
        "a channel has no address, always counts as connected, and may hide a second layer of Hedgerow",
        "grpc._channel Channel()._channel",
        "grpc._interceptor _channel _interceptor",
        "grpc._cython.cygrpc Channel.check_connectivity_state Channel.target",
        "grpc._cython.cygrpc Channel.get_registered_call_handle",
    ),
    "grpc closed channel": (
        "closing a channel just as a call starts can crash the process, as with any interceptor",
        "grpc._interceptor _thunk _registered_method",
    ),
    "grpc.aio channel": (
        "a channel has no address, and may hide a second layer of Hedgerow",
        "grpc.aio._channel Channel()._channel _unary_unary_interceptors _unary_stream_interceptors",
        "grpc.aio._channel _stream_unary_interceptors _stream_stream_interceptors",
        "grpc._cython.cygrpc AioChannel.target",
    ),
    "grpc.aio request streams": (
        "client_interceptors leaves calls with a request stream alone",
        "grpc.aio._interceptor _proxy_writes_as_request_iterator _write_to_iterator_queue _done_writing_flag",
    ),
    "grpc.aio graceful stop": (
        "a server's stop does not wait for keyed handlers whose callers have left",
        "grpc.aio._server Server.stop Server.wait_for_termination",
    ),
    "asyncio cancellation": (
        _NOT_CANCELLED,
        "asyncio.tasks _fut_waiter _children",
        "asyncio.futures _callbacks _chain_future",
        "asyncio.taskgroups _tasks",
    ),
    "anyio cancellation": (_NOT_CANCELLED, "anyio._backends._asyncio _task_states TaskGroup()._tasks"),
    "starlette cancellation": (_NOT_CANCELLED, "starlette.middleware.base call_next task_group"),
    "sqlalchemy errors": (
        "a failure to set a statement's timeout raises asyncpg's own error",
        "sqlalchemy.dialects.postgresql.asyncpg _handle_exception",
    ),
}
REPAIRS = {
    name.replace("{2}", version): [line.replace("{2}", version) for line in lines]
    for name, lines in _TABLE.items()
    for version in ("", "2")
}

# For each repair that this process has left off: why, and with what effect.
left_off: dict[str, str] = {}


def require(library: str, client: object) -> None:
    if missing := [name for name in MINIMUM[library].split() if not hasattr(client, name)]:
        raise ConfigError(
            f"this version of {library} cannot be intercepted, since its client has no {missing[0]}; "
            f"install the one that hedgerow[{library}] asks for"
        )


@functools.cache
def works(repair: str) -> bool:
    """If not, warn once, or under `HEDGEROW_STRICT=1` raise. Ask at start-up, so that either comes then."""
    loss, *lines = REPAIRS[repair]
    for module, *names in (line.format(io=io).split() for line in lines for io in ("sync", "async")):
        if missing := [name for name in names if not _has(module, name)]:
            text = f"the repair '{repair}' is off, since {module} has no {missing[0]}: {loss}"
            if os.environ.get("HEDGEROW_STRICT") == "1":
                raise ConfigError(f"{text} (HEDGEROW_STRICT is set)")
            left_off[repair] = text
            logging.getLogger("hedgerow").warning("%s. Upgrade Hedgerow, or pin that library.", text)
            return False
    return True


def _has(module: str, name: str) -> bool:
    try:
        if name[0].isupper() and "()" not in name:
            owner, attribute = name.split(".")
            return hasattr(getattr(importlib.import_module(module), owner), attribute)
        return name in _names_in(module)
    except (ImportError, AttributeError):
        return False


@functools.cache
def _names_in(module: str) -> set[str]:
    """Read from its file, since instrumentation and mocks replace the functions that are loaded."""
    package = importlib.import_module(module.rpartition(".")[0])
    spec: Any = importlib.machinery.PathFinder.find_spec(module, package.__path__)
    parts, names = list(spec.loader.get_code(module).co_consts), set[str]()
    while parts:
        if isinstance(code := parts.pop(), CodeType):
            parts += code.co_consts
            names.update([code.co_name], code.co_names, code.co_freevars, map(repr, code.co_consts))
            names.update(f"{code.co_qualname.partition('.')[0]}().{name}" for name in code.co_names)
    return names
