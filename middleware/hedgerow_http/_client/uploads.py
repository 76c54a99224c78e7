"""Whether a request's body can be sent again whole, and what it holds."""

import email.message
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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


def content_of(
    query: str, headers: Mapping[str, str], body: Iterable[Any], rewind: Callable[[], None] | None = None
) -> Iterator[bytes]:
    """For `Sender.content`. A form's boundary is left out, as each library picks one at random."""
    parsed = email.message.Message()
    parsed["content-type"] = str(headers.get("content-type", ""))
    boundary = parsed.get_boundary("").encode()
    yield f"{query}\n".encode()
    for chunk in body:
        yield (chunk.encode() if isinstance(chunk, str) else bytes(chunk)).replace(boundary, b"")
    if rewind is not None:
        rewind()


def chunks_of(file: Any) -> Iterator[bytes | str]:
    while chunk := file.read(64 * 1024):
        yield chunk
