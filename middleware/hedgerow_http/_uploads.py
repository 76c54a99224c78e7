"""Whether a request's body can be sent again whole."""

import io
from collections.abc import Callable, Sequence
from typing import Any


def rewinder(files: Sequence[Any]) -> Callable[[], None] | None:
    """A function that puts the files back where they are now. None if one is an iterator or a pipe."""
    try:
        if not all(isinstance(file, io.IOBase) and file.seekable() for file in files):
            return None
        positions = [file.tell() for file in files]
    except (OSError, ValueError):
        return None

    def rewind() -> None:
        for file, position in zip(files, positions, strict=True):
            file.seek(position)

    return rewind
