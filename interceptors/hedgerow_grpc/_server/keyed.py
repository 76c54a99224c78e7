"""One incoming RPC with an idempotency key, as both servers see it."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeAlias, cast

import grpc
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import Message

from hedgerow import ConfigError, remaining
from hedgerow.adapter._toolkit import Answer, KeyedRequest, KeyedService, Problem, idempotency_keys
from hedgerow_grpc._server.methods import Behavior, behavior_of, safety_of
from hedgerow_grpc._status import Pairs

# Ignoring the key would let a caller that trusts it run the stream twice.
_STREAM = Problem(501, "UNIMPLEMENTED", "An idempotency key is honoured only on a unary method.")
# What the blocking server's `time_remaining` gives when there is no deadline.
_NO_DEADLINE = float(2**63)
_CODES = {code.value[0]: code for code in grpc.StatusCode}

Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
# grpcio gives a servicer context of three unrelated classes, depending on the server and the handler.
Context: TypeAlias = Any
Keyed: TypeAlias = KeyedRequest[Context]


def keys_of(details: grpc.HandlerCallDetails, handler: Handler) -> list[str]:
    """The keys that the call came with. Empty if it is to pass untouched."""
    if getattr(behavior_of(handler), "__module__", "").startswith("hedgerow_grpc."):
        raise ConfigError("IdempotencyInterceptor must be in the list once, and after ServerInterceptor")
    if not (keys := idempotency_keys(details.invocation_metadata or ())):
        return []
    declared = safety_of(details.method.removeprefix("/"))
    return [] if declared == "read" or (declared == "idempotent" and _is_stream(handler)) else keys


def _is_stream(handler: Handler) -> bool:
    return bool(handler.request_streaming or handler.response_streaming)


class _Serialized(NamedTuple):
    """A stored response that cannot be made into an object again."""

    data: bytes


class Reply(NamedTuple):
    """An answer in grpcio's terms."""

    code: grpc.StatusCode
    details: str
    trailers: Pairs
    initial: Pairs = ()
    response: object = None


def _stored(metadata: Pairs) -> list[tuple[str, str]]:
    return [(key, value.decode("latin-1") if isinstance(value, bytes) else value) for key, value in metadata]


def _restored(pairs: Iterable[tuple[str, str]]) -> Pairs:
    return tuple((key, value.encode("latin-1") if key.endswith("-bin") else value) for key, value in pairs)


def _message_class(name: str) -> type[Message] | None:
    try:
        return message_factory.GetMessageClass(descriptor_pool.Default().FindMessageTypeByName(name))
    except KeyError:
        return None


class KeyedCall:
    """Translates one RPC's messages and metadata for a `KeyedRequest`."""

    def __init__(
        self, service: KeyedService[Context], keys: list[str], method: str, handler: Handler
    ) -> None:
        self._bodies: list[bytes] = []
        self.behavior = behavior_of(handler)
        self._service = service
        self._keys = keys
        self._method = method
        self._handler = handler

    def handler(self, behavior: Behavior) -> Handler:
        if _is_stream(self._handler):
            return grpc.stream_unary_rpc_method_handler(behavior)
        return grpc.unary_unary_rpc_method_handler(behavior, self._deserialize, self._serialize)

    def _deserialize(self, data: bytes) -> object:
        deserialize = self._handler.request_deserializer
        request = deserialize(data) if deserialize else data
        # Encodings differ in the order of a map's entries. Our own may differ across a change of schema.
        self._bodies = [data]
        if isinstance(request, Message):
            self._bodies.append(request.SerializePartialToString(deterministic=True))
        return request

    def _serialize(self, response: object) -> bytes:
        if isinstance(response, _Serialized):
            return response.data
        serialize = self._handler.response_serializer
        return serialize(response) if serialize else cast(bytes, response)

    async def admit(self, context: Context, *, blocks: bool, loop: Any = None) -> Keyed | Reply:
        """The request, with its key claimed, or else the reply to give."""
        if _is_stream(self._handler):
            return _reply_for(_STREAM)
        if not self._bodies:
            raise ConfigError("an interceptor before IdempotencyInterceptor dropped its request_deserializer")
        if len(self._bodies[0]) > self._service.max_body:
            return _reply_for(self._service.body_too_large)
        keyed = KeyedRequest(self._service, self._keys, "POST", self._method)
        keyed.blocks, problem = blocks, None
        # Of grpcio's own contexts, one would block the event loop in `abort`, and one needs that awaited.
        with (check := Recorder(context, None)).answering():
            problem = await keyed.identify(check, loop)
        if check.aborted:
            return check.reply(None)
        verdict = problem or await keyed.admit(self._bodies)
        return keyed if verdict is None else _reply_for(verdict)

    def record(self, reply: Reply) -> Answer:
        body, message_type, response = b"", "", reply.response
        if reply.code is grpc.StatusCode.OK:
            if isinstance(response, Message) and _message_class(response.DESCRIPTOR.full_name):
                body, message_type = response.SerializeToString(), response.DESCRIPTOR.full_name
            else:
                body = self._serialize(response)
        initial, trailers = _stored(reply.initial), _stored(reply.trailers)
        return Answer(reply.code.name, body, initial, trailers, reply.details, message_type)


def _reply_for(verdict: Answer | Problem) -> Reply:
    if isinstance(verdict, Problem):
        return Reply(grpc.StatusCode[verdict.grpc_code], verdict.detail, tuple(verdict.headers))
    # Interceptors further out expect a message, as they got the first time.
    kind, code = _message_class(verdict.message_type), grpc.StatusCode[str(verdict.status)]
    response = kind.FromString(verdict.body) if kind else _Serialized(verdict.body)
    return Reply(code, verdict.details, _restored(verdict.trailers), _restored(verdict.headers), response)


class Recorder:
    """Stands in for the servicer context. It holds the answer back, and hides that the caller has left."""

    _no_deadline: float | None = _NO_DEADLINE

    def __init__(self, context: Context, keyed: Keyed | None) -> None:
        self._context = context
        self._keyed = keyed
        self._code: grpc.StatusCode | int | None = None
        self._details: str | bytes = ""
        self._initial: Pairs = ()
        self._trailers: Pairs = ()
        self.aborted = False
        self._callbacks: list[Callable[[], object]] | None = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def is_active(self) -> bool:
        return self._callbacks is not None

    def time_remaining(self) -> float | None:
        left = remaining()
        return self._no_deadline if left is None else left

    def add_callback(self, callback: Callable[[], object]) -> bool:
        if self._callbacks is not None:
            self._callbacks.append(callback)
        return self._callbacks is not None

    def send_initial_metadata(self, initial_metadata: Pairs) -> object:
        self._initial = tuple(initial_metadata or ())
        return None

    def set_trailing_metadata(self, trailing_metadata: Pairs) -> None:
        self._trailers = tuple(trailing_metadata or ())

    def trailing_metadata(self) -> Pairs:
        return self._trailers

    def set_code(self, code: grpc.StatusCode) -> None:
        self._code = code

    def code(self) -> grpc.StatusCode | int | None:
        return self._code

    def set_details(self, details: str) -> None:
        self._details = details

    def details(self) -> str | bytes:
        return self._details

    def abort(self, code: grpc.StatusCode, details: str = "", trailing_metadata: Pairs = ()) -> NoReturn:
        self.aborted = True
        self._code = grpc.StatusCode.UNKNOWN if code is grpc.StatusCode.OK else code
        self._details = details or self._details
        self._trailers = tuple(trailing_metadata or self._trailers)
        raise grpc.aio.AbortError("Locally aborted.")

    def abort_with_status(self, status: Any) -> NoReturn:
        self.abort(status.code, status.details, status.trailing_metadata)

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Around the handler or `caller`. An abort is an answer; any other error is left to the server."""
        try:
            with self._keyed.running() if self._keyed else contextlib.nullcontext():
                yield
        except Exception:
            if self.aborted:
                return
            self._context.set_trailing_metadata(self.reply(None).trailers)
            if self._code is not None:
                self._context.set_code(self._code)
            if self._details:
                self._context.set_details(self._details)
            raise

    def reply(self, response: object) -> Reply:
        code = self._code or grpc.StatusCode.OK
        if isinstance(code, int):  # `grpc.aio` takes a number too
            code = _CODES[code]
        trailers = self._trailers
        if self._keyed is not None:
            trailers = _restored(self._keyed.answer_headers(code.name, _stored(trailers)))
        details = self._details.decode() if isinstance(self._details, bytes) else self._details
        return Reply(code, details, trailers, self._initial, response)

    def close(self) -> None:
        """For the handler, the RPC ends now."""
        callbacks, self._callbacks = self._callbacks, None
        for callback in callbacks or ():
            try:
                callback()
            except Exception:
                logging.getLogger("hedgerow").exception("a callback of a keyed RPC failed")


grpc.ServicerContext.register(Recorder)
grpc.aio.ServicerContext.register(Recorder)
