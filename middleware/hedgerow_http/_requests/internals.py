"""Every use of the private parts of requests. Each belongs to a named repair."""

import io
from collections.abc import Callable
from typing import Any

import requests
import urllib3

from hedgerow.adapter._toolkit import repairs, wrap
from hedgerow_http._client.progress import current_progress
from hedgerow_http._urllib3.internals import Urllib3Progress, watch_pool


def watch(adapter: object, progress: Urllib3Progress) -> bool:
    """Have the adapter's pools report to the current attempt. False if they cannot, or it has none."""
    if not isinstance(adapter, requests.adapters.HTTPAdapter):
        return False
    if progress.server_name:
        wrap(adapter, "build_connection_pool_key_attributes", _pool_key, weak=True)
    if watched := repairs.works("urllib3 pool") and repairs.works("requests adapters"):
        wrap(adapter, "get_connection_with_tls_context", _find_pool, weak=True)
    return watched


def _pool_key(adapter: object, build: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    host, settings = build(*args, **kwargs)
    progress = current_progress.get()
    if isinstance(progress, Urllib3Progress) and progress.server_name and host["scheme"] == "https":
        settings = {"server_hostname": progress.server_name, **settings}
    return host, settings


def _find_pool(adapter: object, find: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    watch_pool(pool := find(*args, **kwargs))
    return pool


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
