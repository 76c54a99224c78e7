"""Holds httpx's response bodies, and its blocking sockets, to a deadline."""

import contextvars
import functools
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from hedgerow._base import clock
from hedgerow._base.errors import DeadlineExceeded
from hedgerow._calling.engine import Attempt
from hedgerow._runtime.alarm import within
from hedgerow_http._client.call import Body, HttpCall, shrunk

_WRITE_SIZE = 64 * 1024

# While it is set, the reads and writes that this thread makes on a bound socket end at its instant.
io_deadline: contextvars.ContextVar[Callable[[], float] | None] = contextvars.ContextVar(
    "hedgerow.io_deadline", default=None
)


def _limit(own: float | None) -> float | None:
    instant = io_deadline.get()
    return own if instant is None else shrunk(own, instant())


def bind(stream: Any) -> None:
    """httpcore gives each read of a phase the same limit, which a peer that trickles never meets."""
    if stream is None or "read" in vars(stream):
        return
    read, write = stream.read, stream.write

    def bound_read(max_bytes: int, timeout: float | None = None) -> Any:
        return read(max_bytes, _limit(timeout))

    def bound_write(buffer: bytes, timeout: float | None = None) -> None:
        for start in range(0, len(buffer), _WRITE_SIZE):
            # A socket with room in its buffer takes a write however short the limit is.
            if (instant := io_deadline.get()) is not None and instant() <= clock.now():
                raise DeadlineExceeded
            write(buffer[start : start + _WRITE_SIZE], _limit(timeout))

    stream.read, stream.write = bound_read, bound_write


def bind_new_sockets(extensions: dict[str, Any], attempt: Attempt) -> None:
    """Add a `trace` extension that binds the request's connection, if it is a new one."""
    users_trace, connecting = extensions.get("trace"), False

    def trace(event: str, details: Any) -> None:
        nonlocal connecting
        if attempt.outcome is not None and event.endswith("send_request_headers.started"):
            raise RuntimeError("the attempt lost while it waited for a connection")
        connecting = connecting or ".connect_" in event
        if not connecting:  # it is reused, and tracing is not free
            extensions["trace"] = users_trace
        elif event.endswith(("connect_tcp.complete", "connect_unix_socket.complete", "start_tls.complete")):
            bind(details["return_value"])
        if users_trace is not None:
            users_trace(event, details)

    extensions["trace"] = trace


@functools.cache
def stream_class(body: type, library_base: type) -> Any:
    """Each library insists on its own base class."""
    return type(body.__name__, (body, library_base), {})


class _Body(Body):
    def __init__(self, call: HttpCall, attempt: Attempt, stream: Any) -> None:
        self.owner = (call, attempt)
        self._stream = stream

    def _call(self) -> HttpCall:
        if self.owner is None:
            raise RuntimeError("the response is closed")
        return self.owner[0]

    def closed(self) -> None:
        """httpx keeps a response in a reference cycle, which should not keep the whole call with it."""
        self.settle()
        self.owner = None


class BlockingBody(_Body):
    def __init__(self, call: HttpCall, attempt: Attempt, stream: Any) -> None:
        super().__init__(call, attempt, stream)
        bind(attempt.value.extensions.get("network_stream"))

    def __iter__(self) -> Iterator[bytes]:
        call, chunks = self._call(), iter(self._stream)
        try:
            while clock.now() < call.body_deadline():
                token = io_deadline.set(call.body_deadline)
                try:
                    chunk = next(chunks, None)
                finally:
                    io_deadline.reset(token)
                if chunk is None:
                    return
                yield chunk
            raise DeadlineExceeded
        except GeneratorExit:
            raise
        except BaseException as error:
            timeout = call.body_failed(error)
            self.close()
            if timeout is not None:
                raise timeout from error
            raise

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self.closed()


class AsyncBody(_Body):
    def __init__(self, call: HttpCall, attempt: Attempt, stream: Any) -> None:
        super().__init__(call, attempt, stream)
        self._repair_pool = attempt.handle

    async def __aiter__(self) -> AsyncIterator[bytes]:
        call, chunks = self._call(), aiter(self._stream)
        try:
            while clock.now() < call.body_deadline():
                chunk = await within(call.body_deadline, anext(chunks, None))
                if chunk is None:
                    return
                yield chunk
            raise DeadlineExceeded
        except GeneratorExit:
            raise
        except BaseException as error:
            timeout = call.body_failed(error)
            await self.aclose()
            await self._repair_pool()
            if timeout is not None:
                raise timeout from error
            raise

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        except BaseException:
            await self._repair_pool()
            raise
        finally:
            self.closed()
