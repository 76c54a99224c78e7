"""Holds httpx's response bodies, and its blocking sockets, to a deadline."""

import contextvars
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from hedgerow import DeadlineExceeded
from hedgerow.adapter import Attempt, within
from hedgerow_http._client.call import Body, HttpSender, shrunk

_WRITE_SIZE = 64 * 1024

# While it is set, the reads and writes that this thread makes on a bound socket end when it runs out.
io_deadline: contextvars.ContextVar[Callable[[], float] | None] = contextvars.ContextVar(
    "hedgerow.io_deadline", default=None
)


def _limit(own: float | None) -> float | None:
    time_left = io_deadline.get()
    return own if time_left is None else shrunk(own, time_left())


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
            if (time_left := io_deadline.get()) is not None and time_left() <= 0:
                raise DeadlineExceeded
            write(buffer[start : start + _WRITE_SIZE], _limit(timeout))

    stream.read, stream.write = bound_read, bound_write


def bind_new_sockets(extensions: dict[str, Any], attempt: Attempt) -> None:
    """Add a `trace` extension that binds the request's connection, if it is a new one."""
    users_trace, connecting = extensions.get("trace"), False

    def trace(event: str, details: Any) -> None:
        nonlocal connecting
        if attempt.abandoned and event.endswith("send_request_headers.started"):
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
    def __init__(self, sender: HttpSender, attempt: Attempt, response: Any) -> None:
        self.attempt = attempt
        self._sender = sender
        self._stream = response.stream

    def _open_attempt(self) -> Attempt:
        if self.attempt is None:
            raise RuntimeError("the response is closed")
        return self.attempt


class BlockingBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        attempt, chunks = self._open_attempt(), iter(self._stream)
        try:
            while attempt.time_left() > 0:
                token = io_deadline.set(attempt.time_left)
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
            timeout = self._sender.body_failed(attempt, error)
            self.close()
            if timeout is not None:
                raise timeout from error
            raise

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self.settle()


class AsyncBody(_Body):
    repair_pool: Callable[[], Awaitable[None]]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        attempt, chunks = self._open_attempt(), aiter(self._stream)
        try:
            while attempt.time_left() > 0:
                chunk = await within(attempt.time_left, anext(chunks, None))
                if chunk is None:
                    return
                yield chunk
            raise DeadlineExceeded
        except GeneratorExit:
            raise
        except BaseException as error:
            timeout = self._sender.body_failed(attempt, error)
            await self.aclose()
            await self.repair_pool()
            if timeout is not None:
                raise timeout from error
            raise

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        except BaseException:
            await self.repair_pool()
            raise
        finally:
            self.settle()
