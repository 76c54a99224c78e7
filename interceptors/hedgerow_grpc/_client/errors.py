"""Statuses that arise on this side of a call, with the interface that grpcio gives its own."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn, Self

import grpc

from hedgerow_grpc._status import Status

CLOSED = "Channel closed!"


class Finished(grpc.Call):
    """A status. It has the metadata of `like`, if that is given, less the trailer named `without`."""

    def __init__(
        self, code: grpc.StatusCode, details: str = "", like: Status | None = None, without: str = ""
    ) -> None:
        self._code = code
        self._details = details
        self._initial = tuple(like.initial_metadata() or ()) if like else ()
        trailers = like.trailing_metadata() or () if like else ()
        self._trailing = tuple(pair for pair in trailers if pair[0] != without)
        # A blocking call that was ended on this side never gets this text, and would wait for it forever.
        self._debug: str = like.debug_error_string() if isinstance(like, grpc.aio.AioRpcError) else ""

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details

    def initial_metadata(self) -> Any:
        return self._initial

    def trailing_metadata(self) -> Any:
        return self._trailing

    def debug_error_string(self) -> str:
        return self._debug

    def is_active(self) -> bool:
        return False

    def time_remaining(self) -> Any:
        return None

    def cancel(self) -> bool:
        return False

    def add_callback(self, callback: Callable[[], None]) -> bool:
        return False


class LocalRpcError(Finished, grpc.RpcError, grpc.Future):  # type: ignore[type-arg]
    """A future too, because the `continuation` of an outer interceptor returns errors as futures."""

    def __str__(self) -> str:
        return f"{self._code.name}: {self._details}"

    cancelled = running = Finished.is_active

    def done(self) -> bool:
        return True

    def result(self, timeout: float | None = None) -> NoReturn:
        raise self

    def exception(self, timeout: float | None = None) -> Exception:
        return self

    def traceback(self, timeout: float | None = None) -> TracebackType | None:
        return self.__traceback__

    def add_done_callback(self, fn: Callable[[Self], None]) -> None:
        fn(self)
