"""Running the fallback of a call that gave up, and what is noted of that."""

from collections.abc import Callable
from typing import Any

from hedgerow._calling.call import AnyCall
from hedgerow._calling.record import falling_back
from hedgerow._telemetry import log


class FallingBack:
    """Gives the fallback for a driver to run, and ends the call when it has."""

    def __init__(self, call: AnyCall, error: Exception) -> None:
        self._call, self._error = call, error

    def __enter__(self) -> Callable[[Exception], Any]:
        assert self._call.route.fallback is not None
        falling_back.set((*falling_back.get(), self._call))
        return self._call.route.fallback

    def __exit__(self, raised: type[BaseException] | None, *exc_info: object) -> None:
        call, engine = self._call, self._call.engine
        assert engine.reason is not None
        falling_back.set(tuple(each for each in falling_back.get() if each is not call))
        if raised is None:
            log.fell_back(call.subject())
            if call.hop is not None:
                call.hop.latest = None
        call.end(engine.reason, engine.last.outcome if engine.last else None, self._error, raised is None)
