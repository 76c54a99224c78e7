"""httpx has no public way to stand before all of a client's transports, or to see what a body reads from."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from hedgerow import ConfigError
from hedgerow.adapter._toolkit import Mixin, mix_in, repairs


class _Choice(Mixin):
    """Replacing the choice of transport, and no transport, keeps every mount, proxy and pool as it is."""

    _hedgerow_stand_in: Callable[..., object]

    def _transport_for_url(self, url: object, hedgerow_own: object = None) -> object:
        return self._hedgerow_stand_in(hedgerow_own or super()._transport_for_url)  # type: ignore[misc]


def transports(client: object) -> Iterator[tuple[dict[Any, Any], object]]:
    """Each place that holds one of a client's transports, as a dict and a key. It needs no private name."""
    for holder in (vars(client), *(each for each in vars(client).values() if isinstance(each, dict))):
        for key, value in list(holder.items()):
            if hasattr(value, "handle_request") or hasattr(value, "handle_async_request"):
                yield holder, key


def stand_before_transports(library: ModuleType, client: object, stand_in: Callable[..., object]) -> None:
    """`stand_in` takes a function from a URL to its transport."""
    if repairs.works(f"{library.__name__} mounts"):
        vars(client)["_hedgerow_stand_in"] = stand_in
        return mix_in(client, _Choice, "_transport_for_url")
    # Copies of the client share its dict of mounts.
    vars(client).update({name: each.copy() for name, each in vars(client).items() if isinstance(each, dict)})
    if not (places := list(transports(client))):
        raise ConfigError(f"this version of {library.__name__} cannot be intercepted: no transport was found")
    for holder, key in places:
        holder[key] = stand_in(lambda url, transport=holder[key]: transport)


@functools.cache
def default_limit(library: ModuleType) -> object:
    """httpx hands on this very float, so `is` tells its default of 5 s from a 5 that the user chose."""
    default = inspect.signature(library.Client).parameters.get("timeout")
    return getattr(default and default.default, "read", NotImplemented)


def files(library: ModuleType, stream: Any) -> list[Any]:
    """What a streamed body reads from: the files of a multipart form, or the one file or iterator."""
    if not repairs.works(f"{library.__name__} uploads"):
        return [stream]  # which cannot be rewound
    if not hasattr(stream, "fields"):
        return [getattr(stream, "_stream", stream)]
    found = (getattr(field, "file", b"") for field in stream.fields)
    return [file for file in found if not isinstance(file, bytes | str)]


def reopened(stream: Any) -> Any:
    """httpx2 lets a stream be read once only, even if its file has been rewound."""
    file = getattr(stream, "_stream", None)
    return type(stream)(file) if hasattr(file, "seek") else stream
