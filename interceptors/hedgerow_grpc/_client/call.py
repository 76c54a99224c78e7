"""The part of a gRPC call that is the same for blocking and asyncio channels."""

import abc
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import Message

from hedgerow._base import clock, wire
from hedgerow._base.clock import NEVER
from hedgerow._base.errors import CircuitOpen, ConfigError, DeadlineExceeded
from hedgerow._base.outcome import CANCELLED, Outcome
from hedgerow._calling.call import Call
from hedgerow._calling.engine import Attempt
from hedgerow._runtime.scope import current_scope
from hedgerow_grpc._client.methods import TWICE, GrpcClient, Method
from hedgerow_grpc._status import SUCCESS, outcome_of

# The arguments of a call that follow `timeout` and `metadata`, in grpcio's order.
OPTIONS = ("credentials", "wait_for_ready", "compression")

_REPLACED = (wire.TIMEOUT, wire.PREVIOUS_ATTEMPTS)


class Stamped:
    """Marks metadata that has been through Hedgerow, to catch an interceptor put on top of another."""

    __slots__ = ()


class Endpoint(NamedTuple):
    """A method of an intercepted channel: how to start it on each replica."""

    client: GrpcClient
    path: str | bytes
    callables: Sequence[Any]
    request_streaming: bool = False
    response_streaming: bool = False
    serializer: Callable[[Any], bytes] | None = None


def snapshot(request: Any) -> Any:
    """grpcio serializes a request at once, so callers reuse the object. A later attempt must not see that."""
    if not isinstance(request, Message):
        return request
    copy = type(request)()
    copy.CopyFrom(request)
    return copy


class GrpcCall(Call):
    protocol = "grpc"
    times_itself = True
    # Makes pairs into the kind of metadata that the channel takes.
    stamp: Callable[[Any], Stamped]
    _metadata: Sequence[tuple[str, Any]] = ()

    def __init__(
        self, endpoint: Endpoint, request: Any, timeout: float | None, metadata: Any, options: dict[str, Any]
    ) -> None:
        """`options` are the remaining keywords of grpcio's call, such as `credentials`."""
        client, scope = endpoint.client, current_scope.get()
        stream = endpoint.request_streaming or endpoint.response_streaming
        if scope.changes:
            method = Method(client, endpoint.path, stream, scope.changes)
        else:
            method = client.method(endpoint.path, stream)
        now = clock.now()
        seconds = method.timeout
        if timeout is not None and not timeout >= seconds:
            seconds = timeout if timeout > 0 else 0.0
        deadline = scope.deadline()
        if now + seconds < deadline:
            deadline = now + seconds
        elif deadline == NEVER and timeout is None:
            deadline = now + method.default_timeout
        Call.__init__(self, method.name, method.route, client.telemetry, scope, deadline)
        self.safety_fix = method.safety_fix
        self.has_inner_layers = client.has_inner_layers
        self.endpoint = endpoint
        self.method = method
        self.request = request
        self.options = options
        if method.wait_for_ready is not None and options.get("wait_for_ready") is None:
            options["wait_for_ready"] = method.wait_for_ready

        if metadata:
            if isinstance(metadata, Stamped):
                raise ConfigError(TWICE)
            # A handler that forwards its own metadata must not forward these.
            self._metadata = [(key, value) for key, value in metadata if key not in _REPLACED]
        if method.route.safety == "keyed" and all(key != wire.IDEMPOTENCY_KEY for key, _ in self._metadata):
            self._metadata = [*self._metadata, (wire.IDEMPOTENCY_KEY, str(uuid.uuid4()))]

    @abc.abstractmethod
    def status_as(
        self, kind: type[Exception] | None, code: grpc.StatusCode, details: str, like: Any, without: str = ""
    ) -> Exception:
        """An `RpcError` that is also a `kind`, with the metadata of `like`, if any, less one trailer."""

    def invoke(self, start: Callable[..., Any], attempt: Attempt, request: Any) -> Any:
        seconds = attempt.expires - clock.now()
        headers = self.wire_headers(attempt, seconds)
        metadata: Any = headers.items()
        if self._metadata:
            metadata = [*(pair for pair in self._metadata if pair[0] not in headers), *metadata]
        timeout = None if seconds == NEVER else seconds
        return start(request, timeout=timeout, metadata=self.stamp(metadata), **self.options)

    def describe(self, attempt: Attempt | None) -> dict[str, Any]:
        return self.method.attributes[attempt.replica if attempt else 0].copy()

    def own_error(self, kind: type[DeadlineExceeded] | type[CircuitOpen], message: str) -> Exception:
        code = grpc.StatusCode.UNAVAILABLE if kind is CircuitOpen else grpc.StatusCode.DEADLINE_EXCEEDED
        return self.status_as(kind, code, message, None)

    def drop_unprocessed(self, attempt: Attempt) -> None:
        error: Any = attempt.error
        kind = DeadlineExceeded if isinstance(error, DeadlineExceeded) else None
        attempt.error = self.status_as(kind, error.code(), error.details(), error, without=wire.UNPROCESSED)

    def expiry(self, attempt: Attempt) -> float:
        """Only a backstop, for when grpcio's own timeout cannot get through."""
        return attempt.expires + 0.1

    def classify(self, attempt: Attempt, error: Exception) -> Outcome:
        outcome = outcome_of(error)
        status: Any = error
        # A server cancels the call at its deadline, and that news can beat the channel's own timer.
        if outcome.status == "CANCELLED" and attempt.expires - clock.now() < 0.005:
            outcome = Outcome("status", "DEADLINE_EXCEEDED")
        if outcome.out_of_time and attempt.nearly_expired(clock.now()):
            code = grpc.StatusCode.DEADLINE_EXCEEDED
            attempt.error = self.status_as(DeadlineExceeded, code, status.details(), error)
            attempt.error.__cause__ = error
        if self.method.service_config and outcome.result == "status" and status.initial_metadata():
            self.engine.replayable = False  # under A6, response headers commit even a unary call
        return outcome

    def time_remaining(self) -> float | None:
        deadline = self.engine.deadline
        return None if deadline == NEVER else max(deadline - clock.now(), 0.0)

    def winner(self) -> Any:
        """grpcio's own object for the attempt that answered, if one did."""
        last = self.engine.last
        return last.handle if last is not None and self.engine.reason == "ok" else None

    def end_stream(self, error: Exception | None, *, cancelled: bool = False) -> Exception | None:
        """The winner's stream has ended. Give the error for the caller."""
        last = self.engine.last
        if cancelled or error is None or last is None:
            self.settle(CANCELLED if cancelled else SUCCESS)
            return error
        last.error = error
        outcome = self.classify(last, error)
        error = last.error
        self.settle(outcome, error)
        return error
