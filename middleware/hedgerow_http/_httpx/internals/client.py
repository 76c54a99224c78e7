"""httpx has no public way to stand before all of a client's transports, or to see what a body reads from."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hedgerow_http._client.patching import require, wrap


def transports(library: ModuleType, client: Any) -> list[object]:
    versions = "2.18 or a later 2.x" if library.__name__ == "httpx2" else "0.28 or a later 0.x"
    require(library.__name__, versions, client, "_transport_for_url", "_transport", "_mounts", "send")
    return [client._transport, *client._mounts.values()]


def stand_before_transports(client: object, stand_in: Callable[[Callable[[Any], Any]], object]) -> None:
    """Replacing the choice of transport, and no transport, keeps every mount, proxy and pool as it is."""
    wrap(client, "_transport_for_url", lambda client, choose, url: stand_in(choose))


@functools.cache
def default_limit(library: ModuleType) -> object:
    """httpx hands on this very float, so `is` tells its default of 5 s from a 5 that the user chose."""
    default = inspect.signature(library.Client).parameters.get("timeout")
    return getattr(default and default.default, "read", NotImplemented)


def files(stream: Any) -> list[Any]:
    """What a streamed body reads from: the files of a multipart form, or the one file or iterator."""
    if not hasattr(stream, "fields"):
        return [getattr(stream, "_stream", stream)]
    found = (getattr(field, "file", b"") for field in stream.fields)
    return [file for file in found if not isinstance(file, bytes | str)]


def reopened(stream: Any) -> Any:
    """httpx2 lets a stream be read once only, even if its file has been rewound."""
    file = getattr(stream, "_stream", None)
    return type(stream)(file) if hasattr(file, "seek") else stream
