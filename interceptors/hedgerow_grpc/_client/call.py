"""The part of a gRPC call that is the same for blocking and asyncio channels."""

import abc
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Generic, Literal, Self, TypeVar

import grpc
from google.protobuf.message import Message

from hedgerow import CircuitOpen, ConfigError, DeadlineExceeded
from hedgerow.adapter import Attempt, Call, Description, Failure, GiveUp, Outcome, OwnError, Sender
from hedgerow.adapter._toolkit import DEFAULT_TIMEOUT, wire
from hedgerow_grpc._client.errors import Finished
from hedgerow_grpc._client.methods import Endpoint, span_attributes
from hedgerow_grpc._client.replicas import TWICE, NoChannel
from hedgerow_grpc._status import TIMED_OUT, Pairs, as_headers, outcome_of, status_in

# grpcio's own object for one attempt.
Rpc = TypeVar("Rpc")
Started = TypeVar("Started")

CANCELLED_BY_CALLER = "Locally cancelled by application!"


class Stamped:
    """Marks metadata that has been through Hedgerow, to catch an interceptor put on top of another."""


def snapshot(request: object) -> object:
    """grpcio serializes a request at once, so callers reuse the object. A later attempt must not see that."""
    if not isinstance(request, Message):
        return request
    copy = type(request)()
    copy.CopyFrom(request)
    return copy


class GrpcSender(Sender, Generic[Rpc]):
    # Both turn pairs into the channel's kind of metadata. `stamp` marks it, for a channel with inner layers.
    stamp: Callable[[Pairs], Stamped]
    plain: Callable[[Pairs], object]
    backstop = math.inf
    _metadata: Sequence[tuple[str, str | bytes]] = ()

    def __init__(
        self,
        endpoint: Endpoint,
        request: object,
        timeout: float | None = None,
        metadata: Pairs | None = None,
        credentials: grpc.CallCredentials | None = None,
        wait_for_ready: bool | None = None,
        compression: grpc.Compression | None = None,
    ) -> None:
        """After `endpoint` come the arguments of grpcio's multi-callables."""
        self.endpoint, self.request, self._timeout = endpoint, request, timeout
        self._credentials, self._wait_for_ready, self._compression = credentials, wait_for_ready, compression
        self.rpcs: dict[int | None, Rpc] = {}  # by the attempt's number
        if isinstance(metadata, Stamped):  # even if it is empty
            raise ConfigError(TWICE)
        if metadata:
            # OpenTelemetry's interceptor takes a dict, though grpcio does not.
            pairs = metadata.items() if isinstance(metadata, dict) else metadata
            self._metadata = [(key, value) for key, value in pairs if key not in wire.OF_ONE_ATTEMPT]

    def call(self, body: Literal["memory", "rewindable"] = "memory") -> Call[Self]:
        description = Description(self.endpoint.operation, None, self._timeout, DEFAULT_TIMEOUT, body)
        call = Call(self.endpoint.client.client, description, self)
        self._headers_commit = call.service_config
        if self._wait_for_ready is None:
            self._wait_for_ready = call.wait_for_ready
        self.prepare(call)
        return call

    def prepare(self, call: Call[Self]) -> None:
        """The call has been made, and no attempt has started."""

    @abc.abstractmethod
    def as_error(self, status: Finished, kind: OwnError | None = None) -> Exception:
        """The status as this API's `RpcError`, which is also a `kind` if one is given."""

    def invoke(self, start: Callable[..., Started], attempt: Attempt, request: object) -> Started:
        headers, timeout = attempt.headers(), attempt.delegate_timeout()
        metadata: Iterable[tuple[str, str | bytes]] = headers.items()
        if self._metadata:
            metadata = [*(pair for pair in self._metadata if pair[0] not in headers), *metadata]
        return start(
            request,
            timeout=timeout,
            metadata=self.stamp(metadata) if self.endpoint.operation.inner_layers else self.plain(metadata),
            credentials=self._credentials,
            wait_for_ready=self._wait_for_ready,
            compression=self._compression,
        )

    def request_headers(self) -> Mapping[str, str]:
        return as_headers(self._metadata)

    def content(self) -> list[bytes] | None:
        request, serializer = self.request, self.endpoint.serializer
        if isinstance(request, Message):  # the order of a map's entries would otherwise vary
            return [request.SerializePartialToString(deterministic=True)]
        if serializer is not None and not self.endpoint.operation.request_streaming:
            request = serializer(request)
        return [request] if isinstance(request, bytes) else None

    def describe(self, replica: str | None, number: int) -> dict[str, str | int]:
        operation = self.endpoint.operation
        return span_attributes(operation.name, replica if operation.replicas else None).copy()

    def own_error(self, kind: OwnError, message: str) -> Exception:
        code = grpc.StatusCode.UNAVAILABLE if kind is CircuitOpen else grpc.StatusCode.DEADLINE_EXCEEDED
        return self.as_error(Finished(code, message), kind)

    def amend(self, answer: object, give_up: GiveUp) -> object:
        """Drop the server's word that the attempt did no work, if an earlier attempt may have."""
        status = status_in(answer)
        if not (
            status and give_up.may_have_run and wire.UNPROCESSED in as_headers(status.trailing_metadata())
        ):
            return answer
        kind = DeadlineExceeded if isinstance(answer, DeadlineExceeded) else None
        return self.as_error(Finished(status.code(), status.details(), status, wire.UNPROCESSED), kind)

    def classify(self, attempt: Attempt, error: Exception) -> Failure:
        if isinstance(error, NoChannel):
            return Failure(Outcome("lost", unsent=True), self.own_error(CircuitOpen, str(error)))
        outcome, status = outcome_of(error, self.endpoint.operation.name), status_in(error)
        if status is None:
            return Failure(outcome, error)
        # A server cancels the call at its deadline, and that news can beat the channel's own timer.
        if outcome.status == "CANCELLED" and attempt.time_left() < 0.005:
            outcome = TIMED_OUT
        if self._headers_commit and outcome.result == "status" and status.initial_metadata():
            attempt.commit()  # under A6, response headers commit even a unary call
        if not (outcome.out_of_time and attempt.nearly_expired()):
            return Failure(outcome, error)
        late = Finished(grpc.StatusCode.DEADLINE_EXCEEDED, status.details(), status)
        ours = self.as_error(late, DeadlineExceeded)
        ours.__cause__ = error
        return Failure(outcome, ours)


def time_remaining(call: Call[Sender]) -> float | None:
    seconds = call.time_left()
    return None if seconds == math.inf else max(seconds, 0.0)


def winner(call: Call[GrpcSender[Rpc]]) -> Rpc | None:
    """grpcio's own object for the attempt that answered, if one did."""
    return call.sender.rpcs.get(call.winner)
