"""The part of a gRPC call that is the same for blocking and asyncio channels."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import grpc
from google.protobuf.message import Message

from hedgerow import CircuitOpen, ConfigError, DeadlineExceeded
from hedgerow.adapter import (
    Attempt,
    Call,
    Description,
    Failure,
    GiveUp,
    Operation,
    Outcome,
    OwnError,
    Sender,
    wire,
)
from hedgerow_grpc._client.methods import TWICE, GrpcClient, span_attributes
from hedgerow_grpc._status import as_headers, outcome_of

# The arguments of a call that follow `timeout` and `metadata`, in grpcio's order.
OPTIONS = ("credentials", "wait_for_ready", "compression")


class Stamped:
    """Marks metadata that has been through Hedgerow, to catch an interceptor put on top of another."""

    __slots__ = ()


class Endpoint(NamedTuple):
    """A method of an intercepted channel: how to start it on each replica."""

    client: GrpcClient
    operation: Operation
    callables: Sequence[Any]
    serializer: Callable[[Any], bytes] | None = None


def snapshot(request: Any) -> Any:
    """grpcio serializes a request at once, so callers reuse the object. A later attempt must not see that."""
    if not isinstance(request, Message):
        return request
    copy = type(request)()
    copy.CopyFrom(request)
    return copy


class GrpcSender(Sender):
    # Makes pairs into the kind of metadata that the channel takes.
    stamp: Callable[[Any], Stamped]
    _metadata: Sequence[tuple[str, Any]] = ()
    _headers_commit = False

    def __init__(self, endpoint: Endpoint, request: Any, metadata: Any, options: dict[str, Any]) -> None:
        """`options` are the remaining keywords of grpcio's call, such as `credentials`."""
        self.endpoint = endpoint
        self.request = request
        self.options = options
        self.rpcs: dict[int | None, Any] = {}  # grpcio's own object for each attempt, by its number
        if metadata:
            if isinstance(metadata, Stamped):
                raise ConfigError(TWICE)
            self._metadata = [(key, value) for key, value in metadata if key not in wire.OF_ONE_ATTEMPT]

    @classmethod
    def call(
        cls, endpoint: Endpoint, request: Any, timeout: float | None, metadata: Any, options: dict[str, Any]
    ) -> Call[Self]:
        sender = cls(endpoint, request, metadata, options)
        call = Call(endpoint.client.client, Description(endpoint.operation, None, timeout), sender)
        sender.prepare(call)
        return call

    def prepare(self, call: Call[Self]) -> None:
        self._headers_commit = call.service_config
        if call.wait_for_ready is not None and self.options.get("wait_for_ready") is None:
            self.options["wait_for_ready"] = call.wait_for_ready

    @abc.abstractmethod
    def status_as(
        self, kind: type[Exception] | None, code: grpc.StatusCode, details: str, like: Any, without: str = ""
    ) -> Exception:
        """An `RpcError` that is also a `kind`, with the metadata of `like`, if any, less one trailer."""

    def callable_for(self, attempt: Attempt) -> Any:
        return self.endpoint.callables[self.endpoint.client.positions.get(attempt.replica, 0)]

    def invoke(
        self, start: Callable[..., Any], attempt: Attempt, request: Any, backstop: float = math.inf
    ) -> Any:
        timeout, headers = attempt.delegate_timeout(backstop), attempt.headers()
        metadata: Any = headers.items()
        if self._metadata:
            metadata = [*(pair for pair in self._metadata if pair[0] not in headers), *metadata]
        return start(request, timeout=timeout, metadata=self.stamp(metadata), **self.options)

    def request_headers(self) -> Mapping[str, str]:
        return as_headers(self._metadata)

    def describe(self, replica: str | None, number: int) -> dict[str, Any]:
        return span_attributes(
            self.endpoint.operation.name, self.endpoint.client.addresses.get(replica)
        ).copy()

    def own_error(self, kind: OwnError, message: str) -> Exception:
        code = grpc.StatusCode.UNAVAILABLE if kind is CircuitOpen else grpc.StatusCode.DEADLINE_EXCEEDED
        return self.status_as(kind, code, message, None)

    def amend(self, answer: Any, give_up: GiveUp) -> Any:
        """A refusal is true of its own attempt, but an earlier one may have run."""
        trailers: Any = (
            getattr(answer, "trailing_metadata", tuple)() if isinstance(answer, grpc.RpcError) else ()
        )
        if not give_up.may_have_run or wire.UNPROCESSED not in as_headers(trailers):
            return answer
        kind = DeadlineExceeded if isinstance(answer, DeadlineExceeded) else None
        return self.status_as(kind, answer.code(), answer.details(), answer, without=wire.UNPROCESSED)

    def classify(self, attempt: Attempt, error: Exception) -> Failure:
        outcome = outcome_of(error, self.endpoint.operation.name)
        status: Any = error
        # A server cancels the call at its deadline, and that news can beat the channel's own timer.
        if outcome.status == "CANCELLED" and attempt.time_left() < 0.005:
            outcome = Outcome("status", "DEADLINE_EXCEEDED")
        if self._headers_commit and outcome.result == "status" and status.initial_metadata():
            attempt.commit()  # under A6, response headers commit even a unary call
        if outcome.out_of_time and attempt.nearly_expired():
            error = self.status_as(
                DeadlineExceeded, grpc.StatusCode.DEADLINE_EXCEEDED, status.details(), status
            )
            error.__cause__ = status
        return Failure(outcome, error)


def time_remaining(call: Call[GrpcSender]) -> float | None:
    seconds = call.time_left()
    return None if seconds == math.inf else max(seconds, 0.0)


def winner(call: Call[GrpcSender]) -> Any:
    """grpcio's own object for the attempt that answered, if one did."""
    return call.sender.rpcs.get(call.winner)
