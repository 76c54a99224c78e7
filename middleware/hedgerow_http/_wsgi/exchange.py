"""One WSGI request on its way through the middleware."""

import http
import io
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from wsgiref.types import InputStream, StartResponse, WSGIApplication, WSGIEnvironment

from hedgerow.adapter import ErrorAnswer, read_headers
from hedgerow_http._django.internals import calling_frames, djangos_route
from hedgerow_http._methods import span_name
from hedgerow_http._serving import HttpServer, problem

ExcInfo = tuple[type[BaseException], BaseException, TracebackType] | tuple[None, None, None]


def _decoded(path: str) -> str:
    """WSGI gives a path's bytes as Latin-1."""
    return path.encode("latin-1", "replace").decode(errors="replace")


def _status_line(status: int) -> str:
    return f"{status} {http.HTTPStatus(status).phrase}"


class _Body(io.BufferedIOBase):
    """Stands in for `wsgi.input`, to notice its end."""

    def __init__(self, stream: InputStream, length: float, on_end: Callable[[], None]) -> None:
        self._stream = stream
        self._unread = length
        self._on_end = on_end

    def _counted(self, data: bytes, *, is_all: bool) -> bytes:
        self._unread -= len(data)
        if is_all or self._unread <= 0:
            self._on_end()
        return data

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        size = -1 if size is None else size
        data = self._stream.read(size)
        return self._counted(data, is_all=size < 0 or (size > 0 and not data))

    def readline(self, size: int | None = -1) -> bytes:
        line = self._stream.readline(-1 if size is None else size)
        return self._counted(line, is_all=size != 0 and not line)


class Exchange:
    """It is also the response's iterable, so that the request lasts until its body has been sent.

    The request is ambient only while the application runs, since a test may never close its response.
    """

    _chunks: Iterable[bytes] = ()
    _iterator: Iterator[bytes] | None = None

    def __init__(self, server: HttpServer, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        self._environ = environ
        self._start_response = start_response
        self._method = method = environ["REQUEST_METHOD"]
        prefix = _decoded(environ.get("SCRIPT_NAME", ""))
        path = prefix + _decoded(environ.get("PATH_INFO", ""))
        scheme, query = environ.get("wsgi.url_scheme", "http"), environ.get("QUERY_STRING", "")
        headers = read_headers(
            (key[5:].replace("_", "-"), value)
            for key, value in environ.items()
            if key.startswith("HTTP_") and isinstance(value, str)
        )
        length = str(environ.get("CONTENT_LENGTH", ""))
        unread = math.inf if "transfer-encoding" in headers else float(length) if length.isdecimal() else 0
        raw = environ.get("RAW_URI") or environ.get("REQUEST_URI", "")  # gunicorn's, and uWSGI's
        self.request = request = server.request(method, scheme, path, raw, query, headers, prefix, unread > 0)
        request.keep_open = True
        if request.awaits_body:
            environ["wsgi.input"] = _Body(environ["wsgi.input"], unread, request.body_ended)

    def run(self, app: WSGIApplication) -> Iterable[bytes]:
        try:
            with self.request as request:
                chunks = self._answer(request.refusal) if request.refusal else app(self._environ, self._start)
        except BaseException as error:
            chunks = self._answer_or_raise(error)
        # Servers treat these specially: a list has a known length, and a file goes by sendfile.
        is_file = type(chunks) is self._environ.get("wsgi.file_wrapper") or isinstance(chunks, io.IOBase)
        if self.request.status is not None and (is_file or type(chunks) is list):
            self.request.close()
            return chunks
        self._chunks = chunks
        return self

    def _start(
        self, status: str, headers: list[tuple[str, str]], exc_info: ExcInfo | None = None
    ) -> Callable[[bytes], object]:
        request, own = self.request, int(status[:3])
        if request.observed:
            # Flask forgets its request as soon as it has made the response.
            rule = getattr(self._environ.get("werkzeug.request"), "url_rule", None)
            if route := djangos_route(calling_frames()) if rule is None else rule.rule:
                request.routed(route, span_name(self._method, route))
        number, sent = request.respond(own, headers, sys.exception())
        return self._start_response(status if number == own else _status_line(int(number)), [*sent], exc_info)

    def _answer_or_raise(self, error: BaseException) -> list[bytes]:
        """The application's error is left to the server: WSGI cannot safely both answer and raise it."""
        request = self.request
        if request.status is None and request.absorbs(error) and (answer := request.answer_for(error)):
            return self._answer(answer)
        request.close()
        raise error

    def _answer(self, answer: ErrorAnswer) -> list[bytes]:
        headers, body = problem(int(answer.status), answer.detail)
        self._start_response(_status_line(int(answer.status)), [*headers, *answer.headers])
        return [b"" if self._method == "HEAD" else body]

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        try:
            with self.request:  # a generator starts its response only now
                self._iterator = self._iterator or iter(self._chunks)
                chunk = next(self._iterator, None)
        except BaseException as error:
            self._iterator = iter(self._answer_or_raise(error))
            return next(self._iterator)
        if chunk is None:
            self.request.close()
            raise StopIteration
        return chunk

    def close(self) -> None:
        self.request.close()  # what a framework runs on closing is no part of the request
        if hasattr(self._chunks, "close"):
            with self.request:
                self._chunks.close()
