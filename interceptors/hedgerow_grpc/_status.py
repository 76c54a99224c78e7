"""From a gRPC status to a neutral outcome."""

from collections.abc import Iterable, Iterator
from typing import Protocol, cast

import grpc
from google.protobuf import duration_pb2, empty_pb2, message, unknown_fields

from hedgerow.adapter import Outcome
from hedgerow.adapter._toolkit import wire

Pairs = Iterable[tuple[str, str | bytes]]

SUCCESS = Outcome("ok", "OK")
TIMED_OUT = Outcome("status", "DEADLINE_EXCEEDED")

_STATUS_DETAILS = "grpc-status-details-bin"
_RETRY_INFO = b"/google.rpc.RetryInfo"
# grpcio reports these mistakes of the caller's as if a server had failed.
_CALLERS_MISTAKES = ("Invalid metadata", "Exception serializing request!", "Exception iterating requests!")


class Status(Protocol):
    """How a call ended, as the errors of both of grpcio's APIs tell it."""

    def code(self) -> grpc.StatusCode: ...
    def details(self) -> str: ...
    def initial_metadata(self) -> Pairs | None: ...
    def trailing_metadata(self) -> Pairs | None: ...


def status_in(error: object) -> Status | None:
    """`RpcError` itself has no methods, and an interceptor may raise a bare one."""
    has_status = isinstance(error, grpc.RpcError) and hasattr(error, "trailing_metadata")
    return cast(Status, error) if has_status else None


def as_headers(metadata: Pairs | None) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    for key, value in metadata or ():
        if isinstance(value, str):
            values.setdefault(key, []).append(value)
    return {key: ",".join(each) for key, each in values.items()}


def outcome_of(error: Exception, method: str) -> Outcome:
    status = status_in(error)
    if status is None or status.details() in _CALLERS_MISTAKES:
        return Outcome("local")
    trailers = tuple(status.trailing_metadata() or ())
    headers = as_headers(trailers)
    wait, stop = _retry_info(trailers), False
    if wire.PUSHBACK in headers:
        pushback = wire.read_pushback(headers[wire.PUSHBACK])
        wait, stop = (None, True) if pushback is None else (max(pushback, wait or 0.0), False)
    unprocessed = wire.proves_unprocessed(headers, "POST", f"/{method}")
    replayed = wire.says(headers, wire.REPLAYED, "true")
    return Outcome("status", status.code().name, wait, stop, unprocessed, replayed=replayed)


def _fields(encoded: bytes, number: int) -> Iterator[bytes]:
    """Reads `google.rpc` messages by field number, so that users need no package for one field."""
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(encoded))
    for field in fields:  # type: ignore[attr-defined]
        if field.field_number == number and isinstance(field.data, bytes):
            yield field.data


def _retry_info(trailers: Pairs) -> float | None:
    statuses = (value for key, value in trailers if key == _STATUS_DETAILS and isinstance(value, bytes))
    try:
        delays = [
            duration_pb2.Duration.FromString(delay)
            for status in statuses
            for detail in _fields(status, 3)
            if any(type_url.endswith(_RETRY_INFO) for type_url in _fields(detail, 1))
            for retry_info in _fields(detail, 2)
            for delay in _fields(retry_info, 1)
        ]
    except message.DecodeError:
        return None
    seconds = max((delay.seconds + delay.nanos / 1e9 for delay in delays), default=-1.0)
    return min(seconds, wire.LONGEST_HINT) if seconds >= 0 else None
