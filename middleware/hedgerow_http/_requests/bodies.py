"""The bodies of requests' streamed responses, under the call's deadline."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import requests
import urllib3

from hedgerow import DeadlineExceeded
from hedgerow.adapter import now
from hedgerow.adapter._toolkit import from_finalizer, mixed
from hedgerow_http._client.sender import READ_AHEAD_BYTES, READ_AHEAD_SECONDS, HttpSender, StreamedBody
from hedgerow_http._urllib3.internals import Urllib3Progress

_AS_REQUESTS_RAISES: dict[type[Exception], type[Exception]] = {
    urllib3.exceptions.ProtocolError: requests.exceptions.ChunkedEncodingError,
    urllib3.exceptions.ReadTimeoutError: requests.ConnectionError,
    urllib3.exceptions.SSLError: requests.exceptions.SSLError,
}


class ReadAhead(io.BufferedIOBase):
    """The start of a failed response's body, read at once, and then the rest of it, if any."""

    def __init__(self, raw: urllib3.HTTPResponse) -> None:
        self._raw, self._start = raw, io.BytesIO()
        until = now() + READ_AHEAD_SECONDS
        try:
            while raw.connection is not None and self._start.tell() <= READ_AHEAD_BYTES and now() < until:
                if not self._start.write(raw.read1(READ_AHEAD_BYTES, decode_content=False)):
                    break
        except tuple(_AS_REQUESTS_RAISES) as error:
            theirs = next(each for kind, each in _AS_REQUESTS_RAISES.items() if isinstance(error, kind))
            raise theirs(error) from error
        self._start.seek(0)
        self.start = self._start.getvalue()

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return self._start.read() + self._raw.read(decode_content=False)
        return self.read1(size)

    def read1(self, size: int = -1) -> bytes:
        size = size if size >= 0 else READ_AHEAD_BYTES
        return self._start.read(size) or self._raw.read1(size, decode_content=False)

    def close(self) -> None:
        self._raw.close()
        self._raw.release_conn()
        super().close()

    def __del__(self) -> None:
        """Does nothing. The inherited one closes, and taking the pool's lock in a finalizer can deadlock."""


class WatchedBody(StreamedBody):
    """It holds no reference to the response, so a response that is dropped still closes its socket."""

    def __init__(self, sender: HttpSender, progress: Urllib3Progress, raw: urllib3.HTTPResponse) -> None:
        self._sender, self._deadline = sender, progress.deadline
        self.unfinished = self._attempt = progress.attempt
        self._reading = False
        raw.__class__ = mixed(_WatchedResponse, raw.__class__)
        vars(raw)["hedgerow_body"] = self

    def read(self, raw: Any, read: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        if self._reading:
            return read(*args, **kwargs)
        self._reading = True
        try:
            data = read(*args, **kwargs)
            if self._deadline.expired:  # a body with no stated length seems to end where it is cut
                raise DeadlineExceeded
        except BaseException as error:
            timeout = self._sender.body_failed(self._attempt, error)
            raw.close()
            raw.release_conn()
            self.finish()
            if timeout is not None:
                raise timeout from error
            raise
        finally:
            self._reading = False
        if raw.isclosed():
            self.finish()
        return data

    def end(self, end: Callable[[], None]) -> None:
        self._deadline.cancel()
        end()
        if not self._reading:
            self.finish()

    def finish(self) -> None:
        self._deadline.cancel()
        self.settle()

    def __del__(self) -> None:
        if self.unfinished is not None:
            from_finalizer(self._deadline.cancel)
        super().__del__()


class _WatchedResponse(urllib3.HTTPResponse):
    """Its ways of reading and ending go through its `WatchedBody`."""

    hedgerow_body: WatchedBody

    def read(self, *args: Any, **kwargs: Any) -> Any:
        return self.hedgerow_body.read(self, super().read, *args, **kwargs)

    def read1(self, *args: Any, **kwargs: Any) -> Any:
        return self.hedgerow_body.read(self, super().read1, *args, **kwargs)

    def stream(self, *args: Any, **kwargs: Any) -> Any:
        chunks: Iterator[bytes] = super().stream(*args, **kwargs)
        while (chunk := self.hedgerow_body.read(self, next, chunks, None)) is not None:
            yield chunk
        self.hedgerow_body.finish()

    def release_conn(self) -> None:
        self.hedgerow_body.end(super().release_conn)

    def close(self) -> None:
        self.hedgerow_body.end(super().close)

    def __del__(self) -> None:
        super().close()  # our own `close` takes locks, which a finalizer must not
