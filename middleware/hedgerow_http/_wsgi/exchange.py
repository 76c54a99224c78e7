"""One WSGI request on its way through the middleware."""

import http
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from wsgiref.types import InputStream, StartResponse, WSGIApplication, WSGIEnvironment

from hedgerow.adapter import ErrorAnswer, Request, Server, read_headers
from hedgerow_http._django.internals import calling_frames, djangos_route
from hedgerow_http._methods import DECLARED_SAFETY, span_name
from hedgerow_http._serving import describe, problem

ExcInfo = tuple[type[BaseException], BaseException, TracebackType] | tuple[None, None, None]


def _decoded(path: str) -> str:
    """WSGI gives a path's bytes as Latin-1."""
    return path.encode("latin-1", "replace").decode(errors="replace")


class _Body:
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

    def read(self, size: int | None = -1) -> bytes:
        size = -1 if size is None else size
        data = self._stream.read(size)
        return self._counted(data, is_all=size < 0 or (size > 0 and not data))

    def readline(self, size: int = -1) -> bytes:
        line = self._stream.readline(size)
        return self._counted(line, is_all=size != 0 and not line)

    def readlines(self, hint: int = -1) -> list[bytes]:
        return list(self)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.readline, b"")


class Exchange:
    """It is also the response's iterable, so that the request lasts until the server closes that."""

    _status: int | None = None
    _route: str | None = None
    _substitute: ErrorAnswer | None = None  # for the 500 that a framework made of an error of ours
    _chunks: Iterable[bytes] = ()
    _error: Exception | None = None

    def __init__(self, server: Server, environ: WSGIEnvironment, start_response: StartResponse) -> None:
        self._environ = environ
        self._start_response = start_response
        self._method = method = environ["REQUEST_METHOD"]
        self.prefix = _decoded(environ.get("SCRIPT_NAME", ""))
        self.path = self.prefix + _decoded(environ.get("PATH_INFO", ""))
        headers = read_headers(
            (key[5:].replace("_", "-"), value)
            for key, value in environ.items()
            if key.startswith("HTTP_") and isinstance(value, str)
        )
        length = str(environ.get("CONTENT_LENGTH", ""))
        unread = math.inf if "transfer-encoding" in headers else float(length) if length.isdecimal() else 0
        self.request = request = Request(
            server,
            headers,
            method=method,
            path=self.path,
            prefix=self.prefix,
            declared=DECLARED_SAFETY.get(method, "write"),
            has_body=unread > 0,
        )
        if request.awaits_body:
            environ["wsgi.input"] = _Body(environ["wsgi.input"], unread, request.body_ended)

    def run(self, app: WSGIApplication) -> Iterable[bytes]:
        environ, request = self._environ, self.request
        scheme, query = environ.get("wsgi.url_scheme", "http"), environ.get("QUERY_STRING", "")
        request.begin(span_name(self._method), lambda: describe(self._method, scheme, self.path, query))
        try:
            refusal = request.start()
            self._chunks = [self._answer(refusal)] if refusal else app(environ, self._start)
        except BaseException as error:
            if (answer := self._answer_for(error)) is None:
                self._end()
                raise
            self._chunks = [self._answer(answer)]
        # Servers know these two by their type: one has a known length, and the other goes by sendfile.
        sendfile = type(self._chunks) is environ.get("wsgi.file_wrapper")
        if self._status is not None and (sendfile or type(self._chunks) is list):
            self._end()
            return self._chunks
        return self

    def _start(
        self, status: str, headers: list[tuple[str, str]], exc_info: ExcInfo | None = None
    ) -> Callable[[bytes], object]:
        request, number = self.request, int(status[:3])
        # Flask forgets its request as soon as it has made the response.
        rule = getattr(self._environ.get("werkzeug.request"), "url_rule", None)
        if request.observed:
            self._route = djangos_route(calling_frames()) if rule is None else rule.rule
        if number == 500 and self._status is None and request.error is not None:
            self._substitute = request.answer_for(request.error)
            if self._substitute is not None:
                return lambda data: None
        self._status = number
        request.responding(own=True)
        headers = list(request.answer_headers(number, headers, sys.exception()))
        return self._start_response(status, headers, exc_info)

    def _answer_for(self, error: BaseException) -> ErrorAnswer | None:
        if not isinstance(error, Exception):
            return None
        answer = self.request.answer_for(error) if self._status is None else None
        self._error = error if answer is None else None
        return answer

    def _answer(self, answer: ErrorAnswer) -> bytes:
        self._status = status = int(answer.status)
        self.request.responding(own=False)
        headers, body = problem(status, answer.detail)
        self._start_response(f"{status} {http.HTTPStatus(status).phrase}", [*headers, *answer.headers])
        return body

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._chunks:  # a generator starts its response only now
                if self._substitute is not None:
                    break
                yield chunk
        except Exception as error:
            self._substitute = self._answer_for(error)
            if self._substitute is None:
                raise
        if self._substitute is not None:
            yield self._answer(self._substitute)

    def close(self) -> None:
        try:
            self._record()  # what a framework runs on closing is no part of the request
            if hasattr(self._chunks, "close"):
                self._chunks.close()
        finally:
            self._end()

    def _record(self) -> None:
        route = self._route
        self.request.record(self._status, self._error, route, route and span_name(self._method, route))

    def _end(self) -> None:
        self._record()
        self.request.end(self._status)
        self.request.leave()
