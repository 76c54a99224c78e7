"""Makes a graceful stop of a `grpc.aio` server wait for keyed handlers whose callers have left.

grpcio counts such an RPC as over, so `stop(grace)` returns at once, and the program closes its event loop and
its pools under the handler. An interceptor is not told of the server or of its stop, so the two methods
that wait for a stop are wrapped, on grpcio's private server class.
"""

import asyncio
import contextlib
import functools
import math
import time
import weakref
from collections.abc import Iterator

from hedgerow.adapter._toolkit import repairs

# Threads end handlers too, and a second `stop` may shorten the grace, so the wait polls.
_POLL_SECONDS = 0.02

_handlers: dict[object, asyncio.AbstractEventLoop] = {}
_grace_ends: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def delaying_stop(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """A server on `loop` that stops during this block waits for it, within its grace."""
    _handlers[handler := object()] = loop
    try:
        yield
    finally:
        del _handlers[handler]


async def _wait_for_handlers(server: object, give_up: float) -> bool:
    """True if `give_up` came first."""
    loop = asyncio.get_running_loop()
    running = [handler for handler, its_loop in _handlers.copy().items() if its_loop is loop]
    while any(handler in _handlers for handler in running) and time.monotonic() < _grace_ends.get(server, 0):
        if time.monotonic() >= give_up:
            return True
        await asyncio.sleep(_POLL_SECONDS)
    return False


@functools.cache
def patch_stop() -> None:
    if not repairs.works("grpc.aio graceful stop"):
        return
    from grpc.aio._server import Server

    plain_stop, plain_wait = Server.stop, Server.wait_for_termination

    @functools.wraps(plain_stop)
    async def stop(self: Server, grace: float | None) -> None:
        _grace_ends[self] = min(_grace_ends.get(self, math.inf), time.monotonic() + (grace or 0))
        await plain_stop(self, grace)
        await _wait_for_handlers(self, math.inf)

    @functools.wraps(plain_wait)
    async def wait_for_termination(self: Server, timeout: float | None = None) -> bool:
        give_up = math.inf if timeout is None else time.monotonic() + timeout
        return await plain_wait(self, timeout) or await _wait_for_handlers(self, give_up)

    Server.stop, Server.wait_for_termination = stop, wait_for_termination  # type: ignore[method-assign]
