"""The table of other libraries' private names that Hedgerow uses, and the check that they are still there.

An adapter's minimum gives retries, deadline headers and spans. All else that needs a private name is a named
repair, which is left off if the installed library lacks one of its names.
"""

import functools
import importlib
import importlib.machinery
import logging
import os
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from hedgerow._base.errors import ConfigError


class Repair(NamedTuple):
    without: str  # what a user loses
    # By module, where `{io}` is both "sync" and "async". `Class.name` is looked up on the class. A bare name
    # is an instance's attribute or an event, and is looked for in the module's compiled functions.
    names: dict[str, str]


def _of_httpx(httpx: str, httpcore: str) -> dict[str, Repair]:
    return {
        f"{httpx} mounts": Repair(
            "a request to a replica uses the mount or proxy of its own URL",
            {httpx: "Client._transport_for_url AsyncClient._transport_for_url"},
        ),
        f"{httpx} uploads": Repair(
            "a file is sent only once", {f"{httpx}._content": "_stream", f"{httpx}._multipart": "fields file"}
        ),
        f"{httpcore} pool": Repair(
            "a cancelled request can lose a place in the pool, and a blocking one can outlast its deadline",
            {
                f"{httpcore}._{{io}}.connection_pool": "_requests _connections _optional_thread_lock _http1 "
                "_http2 _network_backend _assign_requests_to_connections _close_connections "
                "request connection wait_for_connection",
                f"{httpcore}._{{io}}.connection": "_connection connect_tcp connect_unix_socket start_tls",
                f"{httpcore}._{{io}}.http11": "_network_stream send_request_headers response_closed",
                f"{httpcore}._trace": ".started .complete .failed return_value",
            },
        ),
        f"{httpcore} HTTP/2": Repair(
            "its pool is not repaired, and a request that is given up can fail others on its connection",
            {
                f"{httpcore}._{{io}}.http2": "_h2_state _events _used_all_stream_ids _read_lock "
                "_read_exception _write_exception _connection_error _read_incoming_data _write_outgoing_data "
                "_network_stream send_connection_init send_request_headers response_closed stream_id",
                f"{httpcore}._synchronization": "_lock",
            },
        ),
        f"{httpcore} locks": Repair(
            "with anyio before 4.14, a cancellation can stall an HTTP/2 connection",
            {
                f"{httpcore}._synchronization": "_anyio_lock _anyio_semaphore",
                "anyio._backends._asyncio": "_owner_task _value",
            },
        ),
    }


REPAIRS = {
    **_of_httpx("httpx", "httpcore"),
    **_of_httpx("httpx2", "httpcore2"),
    "urllib3 pool": Repair(
        "a response that trickles, or a wait for a connection, can outlast its deadline",
        {
            "requests.adapters": "HTTPAdapter.get_connection_with_tls_context",
            "urllib3": "HTTPConnectionPool._get_conn HTTPConnectionPool._put_conn",
            "urllib3.connectionpool": "pool",
            "urllib3.connection": "HTTPConnection._new_conn",
        },
    ),
    "urllib3 read-ahead": Repair(
        "a failed response is read whole or, if streamed, holds its connection while its call waits",
        {"urllib3.response": "_original_response HTTPResponse.read1"},
    ),
    "botocore sockets": Repair(
        "a deadline ends a call only between its attempts",
        {
            "botocore.client": "_endpoint http_session",
            "botocore.httpsession": "URLLib3Session._setup_ssl_cert",
            "urllib3": "HTTPConnectionPool._get_conn HTTPConnectionPool._put_conn",
            "urllib3.connectionpool": "pool",
            "urllib3.connection": "HTTPConnection._new_conn",
        },
    ),
    "aiohttp base URL": Repair(
        "requests to a base_url are not spread over replicas, and each redirect gets the timeout anew",
        {"aiohttp.client": "_base_url"},
    ),
    "aiohttp pool": Repair(
        "a wait for a connection counts against the server, and stale connections are found one by one",
        {"aiohttp.client": "_trace_configs", "aiohttp.connector": "_conns"},
    ),
    "aiohttp retry": Repair(
        "aiohttp may repeat an idempotent call whose connection was lost",
        {"aiohttp.client": "_retry_connection"},
    ),
    "aiohttp fallback": Repair(
        "a fallback's response has no content_type", {"aiohttp.client_reqrep": "_headers"}
    ),
    "grpc channel": Repair(
        "a channel's address is unknown, and it always counts as connected",
        {
            "grpc._channel": "_channel",
            "grpc._cython.cygrpc": "Channel.check_connectivity_state Channel.target "
            "Channel.get_registered_call_handle",
        },
    ),
    "grpc.aio address": Repair(
        "a channel's address is unknown",
        {"grpc.aio._channel": "_channel", "grpc._cython.cygrpc": "AioChannel.target"},
    ),
    "grpc inner interceptors": Repair(
        "a second layer of Hedgerow is not noticed, and a Google client's own interceptors are not run",
        {
            "grpc._interceptor": "_channel _interceptor",
            "grpc.aio._channel": "_unary_unary_interceptors _unary_stream_interceptors "
            "_stream_unary_interceptors _stream_stream_interceptors",
        },
    ),
    "grpc closed channel": Repair(
        "closing a channel just as a call starts can crash the process, as with any interceptor",
        {"grpc._interceptor": "_thunk _registered_method"},
    ),
    "grpc.aio request streams": Repair(
        "client_interceptors leaves calls with a request stream alone",
        {
            "grpc.aio._interceptor": "_proxy_writes_as_request_iterator _write_to_iterator_queue "
            "_done_writing_flag"
        },
    ),
}

# The attributes of a client without which it cannot be intercepted. Only aiohttp's include private ones,
# since a session that exists can be given a middleware in no other way.
MINIMUM = {"httpx": "send", "httpx2": "send", "aiohttp": "_request _middlewares"}

# For each repair that this process has left off, why, and with what effect.
left_off: dict[str, str] = {}


def require(library: str, client: object) -> None:
    if missing := [name for name in MINIMUM[library].split() if not hasattr(client, name)]:
        raise ConfigError(
            f"this version of {library} cannot be intercepted, since its client has no {missing[0]}; "
            f"install the one that hedgerow[{library}] asks for"
        )


def check(*repairs: str) -> None:
    """Have the warnings, or the error, come at start-up and not at the first call."""
    for repair in repairs:
        works(repair)


@functools.cache
def works(repair: str) -> bool:
    """Whether the repair may be used. If not, warn once, or under `HEDGEROW_STRICT=1` raise `ConfigError`."""
    without, names = REPAIRS[repair]
    if (missing := next(_missing(names), None)) is None:
        return True
    if os.environ.get("HEDGEROW_STRICT") == "1":
        raise ConfigError(f"the repair '{repair}' needs {missing}, and HEDGEROW_STRICT is set")
    left_off[repair] = f"'{repair}' is off, for want of {missing}: {without}"
    logging.getLogger("hedgerow").warning(
        "the repair %s. Upgrade Hedgerow, or use a version of the library that it supports.", left_off[repair]
    )
    return False


def _missing(names: dict[str, str]) -> Iterator[str]:
    for pattern, wanted in names.items():
        for module in sorted({pattern.format(io=io) for io in ("sync", "async")}):
            yield from (f"{name} in {module}" for name in wanted.split() if not _has(module, name))


def _has(module: str, name: str) -> bool:
    owner, _, attribute = name.rpartition(".")
    try:
        if owner:
            return hasattr(getattr(importlib.import_module(module), owner), attribute)
        return name in _names_in(module)
    except (ImportError, AttributeError):
        return False


@functools.cache
def _names_in(module: str) -> frozenset[str]:
    """Read from its file, since instrumentation and mocks replace the functions that are loaded."""
    package = importlib.import_module(module.rpartition(".")[0])
    spec: Any = importlib.machinery.PathFinder.find_spec(module, package.__path__)
    parts: list[object] = [each for each in spec.loader.get_code(module).co_consts if type(each) is CodeType]
    for part in parts:  # the list grows as nested functions are opened
        if isinstance(part, CodeType):
            parts += (*part.co_names, *part.co_freevars, *part.co_consts)
        elif isinstance(part, tuple):
            parts += part
    return frozenset(part for part in parts if isinstance(part, str))
