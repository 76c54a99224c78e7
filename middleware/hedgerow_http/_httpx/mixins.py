"""Ends the calls that wait for a retry when their httpx client is closed. Closing a copy ends none."""

import functools
from typing import Any

from hedgerow.adapter import Client
from hedgerow_http._client.patching import mixed, shallow_copy

_CLOSED = functools.partial(RuntimeError, "Cannot send a request, as the client has been closed.")


def _end_calls(client: object) -> None:
    if (core := vars(client).get("_hedgerow")) is not None:
        core.close(_CLOSED)


class _Copyable:
    def __copy__(self) -> object:
        other = shallow_copy(self)
        vars(other).pop("_hedgerow", None)
        return other


class _Blocking(_Copyable):
    def close(self) -> None:
        _end_calls(self)
        super().close()  # type: ignore[misc]

    def __exit__(self, *exc_info: object) -> Any:
        _end_calls(self)
        return super().__exit__(*exc_info)  # type: ignore[misc]


class _Async(_Copyable):
    async def aclose(self) -> None:
        _end_calls(self)
        await super().aclose()  # type: ignore[misc]

    async def __aexit__(self, *exc_info: object) -> Any:
        _end_calls(self)
        return await super().__aexit__(*exc_info)  # type: ignore[misc]


def end_calls_on_close(client: object, core: Client, *, blocking: bool) -> None:
    """It takes a subclass, since `with` looks its methods up on the class and they do not call `close`."""
    plain: type = type(client)
    vars(client)["_hedgerow"] = core
    client.__class__ = mixed(_Blocking if blocking else _Async, plain)
