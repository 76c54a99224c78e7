"""What is particular to WSGI. The rules that every server shares are in tests/serving."""

import asyncio
import io
import subprocess
import sys
import time
import wsgiref.validate

import django.core.asgi
import fastapi
import flask
import httpx
import pytest
from aiohttp import web
from django.http import FileResponse, HttpResponse, StreamingHttpResponse
from django.urls import path
from opentelemetry import trace
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

import hedgerow
from hedgerow_http import HedgerowMiddleware, IdempotencyMiddleware, WSGIMiddleware
from tests.support import eventually, free_port, wait_for_port
from tests.support.servers import django_wsgi, gunicorn_serving

STATED = {"x-request-timeout-ms": "5000"}


def left():
    seconds = hedgerow.remaining()
    return str(seconds and round(seconds))


def site():
    app = flask.Flask(__name__)
    app.route("/")(left)
    app.route("/stream", endpoint="stream")(lambda: (left() for _ in range(2)))
    app.route("/file", endpoint="file")(lambda: flask.send_file(io.BytesIO(b"x" * 9), "text/plain"))
    app.route("/late", endpoint="late")(late)
    app.post("/upload", endpoint="upload")(lambda: f"{left()} {len(flask.request.get_data())} {left()}")
    app.wsgi_app = WSGIMiddleware(app.wsgi_app)
    return app


def late():
    raise hedgerow.DeadlineExceeded


async def get(app, *paths, method="GET", **options):
    async with gunicorn_serving(app) as origin, httpx.AsyncClient(base_url=origin, verify=False) as client:
        return [await client.request(method, path, **options) for path in paths]


def django_site():
    return WSGIMiddleware(
        django_wsgi(
            path("", lambda request: HttpResponse(left())),
            path("stream", lambda request: StreamingHttpResponse(left() for _ in range(2))),
            path("file", lambda request: FileResponse(io.BytesIO(b"x" * 9))),
            path("late", lambda request: late()),
        )
    )


@pytest.mark.parametrize("factory", ["site", "django_site"], ids=["flask", "django"])
def test_under_the_gunicorn_command(factory):
    port = free_port()
    command = [sys.executable, "-m", "gunicorn", "-b", f"127.0.0.1:{port}", "--no-control-socket"]
    with subprocess.Popen([*command, f"{__name__}:{factory}()"], stderr=subprocess.DEVNULL) as server:
        try:
            wait_for_port(port)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", verify=False, timeout=60) as client:
                texts = [client.get(path, headers=STATED).text for path in ("/", "/stream", "/file")]
                assert (texts, client.get("/").text) == (["5", "NoneNone", "x" * 9], "None")
                assert client.get("/late").status_code == 504
        finally:
            server.terminate()


async def test_djangos_spans_have_a_route(spans):
    app = django_wsgi(
        path("items/<int:number>", lambda request, number: HttpResponse() if number else late())
    )
    await get(WSGIMiddleware(app, tracer_provider=spans.provider), "/items/7", "/items/0", "/missing")
    await eventually(lambda: len(spans.ended) == 3)
    assert sorted(span.name for span in spans.ended) == ["GET", *["GET /items/<int:number>"] * 2]


@pytest.mark.parametrize("chunked", [False, True])
async def test_envoys_timeout_counts_from_the_end_of_the_body(chunked):
    async def parts():
        yield b"abc"
        await asyncio.sleep(0.01)
        yield b"def"

    headers = {"x-envoy-expected-rq-timeout-ms": "5000"}
    (response,) = await get(
        site(), "/upload", method="POST", headers=headers, content=parts() if chunked else b"abcdef"
    )
    assert response.text == "None 6 5"


async def test_a_generator_keeps_to_the_protocol_and_is_closed_once(spans):
    closed = []

    def app(environ, start_response):
        try:
            while environ["PATH_INFO"] == "/late":
                hedgerow.check()
                time.sleep(0.01)
            seconds = left()
            start_response("200 OK", [("content-type", "text/plain")])
            yield seconds.encode()
        finally:
            closed.append(True)

    wrapped = wsgiref.validate.validator(WSGIMiddleware(app, tracer_provider=spans.provider))
    (fine,) = await get(wrapped, "/", headers=STATED)
    (failed,) = await get(wrapped, "/late", headers={"x-request-timeout-ms": "200"})
    await eventually(lambda: len(spans.ended) == 2)
    assert (fine.text, failed.status_code, closed) == ("5", 504, [True, True])


def test_a_body_behind_envoy_can_be_read_in_every_way():
    def app(environ, start_response):
        body = environ["wsgi.input"]
        parts = [next(body), body.readline(), *body.readlines(), left().encode()]
        start_response("200 OK", [])
        return parts

    headers = {"x-envoy-expected-rq-timeout-ms": "5000"}
    assert Client(WSGIMiddleware(app)).post(data=b"a\nb\nc\n", headers=headers).text == "a\nb\nc\n5"


def test_a_setting_that_wsgi_cannot_honour_is_refused():
    with pytest.raises(hedgerow.ConfigError, match=r"^cancel_on_disconnect"):
        WSGIMiddleware(site(), cancel_on_disconnect=True)


def test_our_answer_to_head_has_no_body():
    environ = flask.Request.from_values(method="HEAD", headers={"x-request-timeout-ms": "0"}).environ
    statuses = []
    chunks = site()(environ, lambda status, headers: statuses.append(status))
    assert (b"".join(chunks), statuses) == (b"", ["504 Gateway Timeout"])


def test_a_file_wrapper_that_is_a_function_gets_its_file_back():
    file = io.BytesIO(b"x" * 9)

    def app(environ, start_response):
        start_response("200 OK", [])
        return environ["wsgi.file_wrapper"](file)

    environ = flask.Request.from_values().environ | {"wsgi.file_wrapper": lambda file: file}  # as uWSGI's
    assert WSGIMiddleware(app)(environ, lambda *response: None) is file


def test_a_test_client_that_never_closes_its_response_leaves_nothing_behind(spans):
    app = flask.Flask(__name__)
    app.route("/")(late)
    app.wsgi_app = WSGIMiddleware(app.wsgi_app, timeout=5, tracer_provider=spans.provider)
    response = app.test_client().get("/")
    assert (response.status_code, hedgerow.remaining()) == (504, None)
    assert not trace.get_current_span().is_recording()
    assert response.text and len(spans.ended) == 1


async def test_a_mounted_application_may_have_the_middleware_too(spans):
    inner = flask.Flask(__name__)
    inner.route("/")(left)
    mounts = {"/inner": WSGIMiddleware(inner, timeout=2, tracer_provider=spans.provider)}
    app = WSGIMiddleware(DispatcherMiddleware(inner, mounts), timeout=9, tracer_provider=spans.provider)
    assert [response.text for response in await get(app, "/inner/", "/")] == ["2", "9"]
    assert (len(spans.started), spans.all_ended()) == (2, True)


def test_the_wrong_kind_of_application_names_the_right_middleware():
    for app in (flask.Flask(__name__), django_wsgi(), WSGIMiddleware(django_wsgi())):
        with pytest.raises(hedgerow.ConfigError, match=r"to WSGIMiddleware$"):
            HedgerowMiddleware(app)
    for app in (fastapi.FastAPI(), django.core.asgi.get_asgi_application()):
        with pytest.raises(hedgerow.ConfigError, match=r"to HedgerowMiddleware$"):
            WSGIMiddleware(app)


def test_what_is_no_application_is_refused_at_once(tmp_path):
    for middleware in (HedgerowMiddleware, WSGIMiddleware):
        for app, advice in (
            (None, "not NoneType"),
            (django.core.asgi.get_asgi_application, "not function"),
            (web.Application(), "aiohttp_middleware"),
        ):
            with pytest.raises(hedgerow.ConfigError, match=advice):
                middleware(app)
    with pytest.raises(
        hedgerow.ConfigError, match=r"IdempotencyMiddleware is for ASGI, and has no form for WSGI"
    ):
        IdempotencyMiddleware(flask.Flask(__name__), store=f"sqlite:///{tmp_path}/keys.db", caller=str)
