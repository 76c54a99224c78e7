"""When a call that gave up is answered by its policy's fallback, and what is noted of that."""

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hedgerow._telemetry import log

if TYPE_CHECKING:
    from hedgerow._calling.call import AnyCall

# The calls whose fallbacks are running.
_running: contextvars.ContextVar[tuple["AnyCall", ...]] = contextvars.ContextVar(
    "hedgerow.falling_back", default=()
)


def falls_back(call: "AnyCall") -> bool:
    engine, fallback = call.engine, call.route.fallback
    if fallback is None or engine.reason in ("ok", "cancelled"):
        return False
    if any(not outer.ended and outer.route.fallback == fallback for outer in _running.get()):
        return False  # that fallback made this call, and would make it again without end
    outcome = engine.last.outcome if engine.last else None
    return outcome is None or outcome.server_fault or outcome.out_of_time or outcome.result == "relayed"


class FallingBack:
    """Gives the fallback for a driver to run, and ends the call when it has."""

    def __init__(self, call: "AnyCall", error: Exception) -> None:
        self._call, self._error = call, error

    def __enter__(self) -> Callable[[Exception], Any]:
        assert self._call.route.fallback is not None
        _running.set((*_running.get(), self._call))
        return self._call.route.fallback

    def __exit__(self, raised: type[BaseException] | None, *exc_info: object) -> None:
        call, engine = self._call, self._call.engine
        assert engine.reason is not None
        _running.set(tuple(each for each in _running.get() if each is not call))
        if raised is None:
            log.fell_back(call.subject())
            if call.hop is not None:
                call.hop.latest = None
        call.end(engine.reason, engine.last.outcome if engine.last else None, self._error, raised is None)
