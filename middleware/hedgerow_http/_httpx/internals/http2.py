"""Lets one request give up on an HTTP/2 connection without harming the others on it.

In httpcore 1.0 and httpcore2 2.18:
- a stream that is given up is never reset, so the server works on, and after 100 the connection is full
  (https://github.com/encode/httpcore/issues/943);
- a cancellation between two steps drops bytes that were taken for writing, which corrupts the connection;
- a blocking read that times out fails every stream, and the wait for the turn to read has no limit;
- threads can be given the same stream number (https://github.com/pydantic/httpx2/pull/1153).
"""

import asyncio
import contextlib
import functools
import inspect
import selectors
import ssl
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from typing import Any, TypeVar

from hedgerow.adapter._toolkit import LONGEST, wrap
from hedgerow_http._client.progress import current_progress, shrunk
from hedgerow_http._httpx.internals.locks import wake_stranded

_Result = TypeVar("_Result")

_CANCEL = 0x8
# A new connection takes about 100 steps without waiting. Code that never waits must still be cancelled.
_MOST_STEPS = 256
_SHORTEST_WRITE = 1.0
_LONGEST_POLL = 2_000_000.0
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)

# The event loop holds its tasks only weakly.
_flushing: set[asyncio.Task[None]] = set()


@types.coroutine
def cancelled_only_in_waits(
    connection: Callable[[], object], awaitable: Awaitable[_Result]
) -> Generator[Any, None, _Result]:
    """Await, but hold a cancellation back until `awaitable` really waits on `connection()`, or ends."""
    steps, steps_left = awaitable.__await__(), _MOST_STEPS
    thrown: BaseException | None = None
    held: asyncio.CancelledError | None = None
    task = asyncio.current_task()
    assert task is not None
    try:
        while True:
            waiting = steps.send(None) if thrown is None else _throw(steps, thrown, connection())
            thrown = None
            if held is not None and (waiting is not None or (steps_left := steps_left - 1) <= 0):
                if task.cancelling():  # else it came from a timeout inside, which has since ended
                    task.cancel()
                    task.uncancel()
                held = None
            try:
                yield waiting
            except asyncio.CancelledError as error:
                # A cancellation with a message is anyio's. It repeats them, so one is never held back.
                if error.args or steps_left <= 0 or (waiting is not None and waiting.cancelled()):
                    thrown = error
                else:
                    held = error
            except BaseException as error:
                thrown = error
    except StopIteration as done:
        result: _Result = done.value
        return result
    finally:
        if held is not None and task.cancelling():
            raise held


def _throw(steps: Generator[Any, None, object], error: BaseException, connection: object) -> Any:
    try:
        return steps.throw(error)
    finally:
        wake_stranded(connection)


def _time_left() -> float:
    progress = current_progress.get()
    return float("inf") if progress is None else progress.time_left()


class _SharedState:
    """Stands for h2's state machine, and lets one thread at a time use it."""

    def __init__(self, state: Any, library: Any) -> None:
        self.state, self._library = state, library
        self.lock = threading.RLock()
        self.reads = 0
        self._opening: int | None = None

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.state, name)
        return functools.partial(self._locked, value) if inspect.ismethod(value) else value

    def _locked(self, method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        with self.lock:
            return method(*args, **kwargs)

    def receive_data(self, data: bytes) -> Any:
        self.reads += 1
        return self._locked(self.state.receive_data, data)

    def send_data(self, stream_id: int, data: bytes) -> None:
        if _time_left() <= 0:
            raise self._library.WriteTimeout("timed out")
        self._locked(self.state.send_data, stream_id, data)

    def get_next_available_stream_id(self) -> int:
        """h2 gives the same number again until headers are sent with it, so keep the lock until then."""
        with self.lock:
            stream_id: int = self.state.get_next_available_stream_id()
            if self._opening is None and current_progress.get() is not None:
                self._opening = stream_id
                self.lock.acquire()
            return stream_id

    def send_headers(self, stream_id: int, *args: object, **kwargs: object) -> None:
        try:
            self._locked(self.state.send_headers, stream_id, *args, **kwargs)
        except BaseException:
            self.opened(stream_id)
            raise

    def increment_flow_control_window(self, size: int, stream_id: int | None = None) -> None:
        """httpcore's last step in opening a stream, which fails if another thread has read its end."""
        try:
            self._locked(self.state.increment_flow_control_window, size, stream_id)
        finally:
            self.opened(stream_id)

    def opened(self, stream_id: int | None) -> None:
        with self.lock:
            if stream_id is not None and self._opening == stream_id:
                self._opening = None
                self.state.highest_outbound_stream_id = max(self.state.highest_outbound_stream_id, stream_id)
                self.lock.release()


class _TurnToRead:
    """A lock whose wait ends with the attempt. The thread that releases it cannot jump the queue."""

    def __init__(self, lock: Any, library: Any) -> None:
        self._lock, self._next, self._library = lock._lock, threading.Lock(), library

    def _acquire(self, lock: threading.Lock) -> None:
        while not lock.acquire(timeout=shrunk(None, _time_left()) or -1):
            if _time_left() <= 0:
                raise self._library.ReadTimeout("timed out")

    def __enter__(self) -> None:
        self._acquire(self._next)
        try:
            self._acquire(self._lock)
        finally:
            self._next.release()

    def __exit__(self, *exc_info: object) -> None:
        self._lock.release()


def _limited(name: str, seconds: float | None) -> object:
    """A stand-in request that holds one timeout. Never None, which would switch the shared socket's mode."""
    return types.SimpleNamespace(extensions={"timeout": {name: seconds or LONGEST}})


def _becomes_readable(stream: Any, seconds: float | None) -> bool:
    """The socket's own timeout cannot be relied on, since each thread that writes sets it too."""
    socket, tls = stream.get_extra_info("socket"), stream.get_extra_info("ssl_object")
    if socket is None or socket.fileno() < 0 or isinstance(tls, ssl.SSLObject) or (tls and tls.pending()):
        return True  # or it cannot be told, as for TLS inside a proxy's
    with _Selector() as selector:
        selector.register(socket, selectors.EVENT_READ)
        return bool(selector.select(seconds and min(seconds, _LONGEST_POLL)))


def _read(library: Any, connection: Any, read: Callable[[object], Any], request: Any) -> Any:
    own = request.extensions.get("timeout", {}).get("read")
    while (left := _time_left()) > 0:
        if connection._read_exception is not None:
            return read(request)
        if _becomes_readable(connection._network_stream, limit := shrunk(own, left)):
            try:
                return read(_limited("read", limit))
            except library.ReadTimeout:
                connection._read_exception = None
                connection._connection_error = connection._write_exception is not None
        if limit == own:
            connection._used_all_stream_ids = True  # a silent connection gets no new requests
            break
    raise library.ReadTimeout("timed out")


def _write(connection: object, write: Callable[[object], None], request: Any) -> None:
    """A write that is cut short ends the connection, so it gets a second even when its time is up."""
    own = request.extensions.get("timeout", {}).get("write")
    write(_limited("write", shrunk(own, max(_time_left(), _SHORTEST_WRITE))))


_sharing = threading.Lock()


def share(connection: Any, library: Any) -> None:
    with _sharing:
        if not isinstance(connection._h2_state, _SharedState):
            connection._h2_state = _SharedState(connection._h2_state, library)
            if isinstance(connection, library.HTTP2Connection):
                connection._read_lock = _TurnToRead(connection._read_lock, library)
                wrap(connection, "_read_incoming_data", functools.partial(_read, library), weak=True)
                wrap(connection, "_write_outgoing_data", _write, weak=True)


class Stream:
    def __init__(self, connection: Any, stream_id: int, request: object) -> None:
        self.connection, self._id, self._request = connection, stream_id, request
        self._shared: _SharedState = connection._h2_state
        self._reads = self._shared.reads

    @property
    def unanswered(self) -> bool:
        """Whether it was sent, and the connection has been silent since."""
        return self._id in self._shared.state.streams and self._shared.reads == self._reads

    def end(self, *, last: bool) -> None:
        """Reset the stream if it is open. With `last`, the connection closes once it has no streams."""
        connection, state = self.connection, self._shared.state
        connection._used_all_stream_ids |= last
        self._shared.opened(self._id)
        # These steps raise on a connection that has failed, which needs no clean-up.
        with contextlib.suppress(Exception):
            with self._shared.lock:
                for event in connection._events.get(self._id, ()):  # unread data holds the shared window
                    state.acknowledge_received_data(getattr(event, "flow_controlled_length", 0), self._id)
                if self._id not in state.streams or state.streams[self._id].closed:
                    return
                state.reset_stream(self._id, _CANCEL)
            if isinstance(connection._read_lock, _TurnToRead):
                connection._write_outgoing_data(_limited("write", _SHORTEST_WRITE))
            else:
                _flushing.add(task := asyncio.create_task(self._flush()))
                task.add_done_callback(_flushing.discard)

    async def _flush(self) -> None:
        with contextlib.suppress(Exception):
            await self.connection._write_outgoing_data(self._request)
