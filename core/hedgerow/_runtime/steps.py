"""Steps that are written once, as a coroutine, for blocking code and for async code."""

from collections.abc import Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def finish(steps: Coroutine[Any, Any, _Result]) -> _Result:
    """Run them with no event loop. Each of their waits must block, so that they never suspend."""
    try:
        steps.send(None)
    except StopIteration as done:
        result: _Result = done.value
        return result
    raise AssertionError("blocking steps do not suspend")
