"""The route that Django matched. It is on Django's request alone, which no signal or outer layer is given."""

import sys
from collections.abc import Iterable, Iterator
from types import FrameType

_HANDLERS = ("django.core.handlers.wsgi", "django.core.handlers.asgi")


def calling_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)  # not this one, which would then hold itself
    while frame is not None:
        yield frame
        frame = frame.f_back


def called_by_django() -> bool:
    return any(frame.f_globals.get("__name__") in _HANDLERS for frame in calling_frames())


def djangos_route(frames: Iterable[FrameType]) -> str | None:
    """Read from the frame of Django's handler. To resolve the path again would rerun users' converters."""
    for frame in frames if "django" in sys.modules else ():
        for value in frame.f_locals.values() if frame.f_globals.get("__name__") in _HANDLERS else ():
            if match := getattr(value, "resolver_match", None):
                return f"/{match.route.removeprefix('^')}"
    return None
