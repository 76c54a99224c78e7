"""Whether a request's body can be sent again whole."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any


def _is_plain_file(file: Any) -> bool:
    methods = [getattr(file, name, None) for name in ("read", "seek", "tell", "seekable")]
    return all(callable(method) and not inspect.iscoroutinefunction(method) for method in methods)


def rewinder(files: Sequence[Any]) -> Callable[[], None] | None:
    """A function that puts the files back where they are now. None if one is an iterator or a pipe."""
    try:
        if not all(_is_plain_file(file) and file.seekable() for file in files):
            return None
        positions = [file.tell() for file in files]
    except (OSError, ValueError):
        return None

    def rewind() -> None:
        for file, position in zip(files, positions, strict=True):
            file.seek(position)

    return rewind
