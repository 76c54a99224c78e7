"""Reading source. A line with no `#!` mark must have no finding."""

# ruff: noqa: E501

import json

import pytest

from tests.audit.conftest import found, marked

TIMEOUTS = """
    import functools, httpx, aiohttp, grpc, urllib.request
    import requests as r
    from requests import get as fetch, Session
    from requests.adapters import HTTPAdapter
    from urllib.request import urlopen
    from hedgerow_http import intercept_client
    import hedgerow_grpc
    from protos import shop_pb2_grpc

    def direct(url, session: Session, cache, limit):
        r.get(url)  #! no-timeout
        fetch(url)  #! no-timeout
        r.post(url, timeout=None)  #! no-timeout
        r.post(url, timeout=(3, None))  #! no-timeout
        r.post(url, timeout=limit)
        urlopen(url)  #! no-timeout
        urllib.request.urlopen(url, b"")  #! no-timeout
        urlopen(url, None, 5)
        session.get(url)
        cache.get(url)
        httpx.get(url)
        aiohttp.ClientSession().get(url)

    RequestsInstrumentor().instrument()

    def shadowed(r, url):
        r.get(url)

    def options(url, *args, **kwargs):
        r.get(url, **kwargs)
        r.get(url, **{"verify": False})  #! no-timeout
        plain = {"verify": False}
        r.get(url, **plain)  #! no-timeout
        r.get(url, **{Option.TIMEOUT: 3})
        later = {}
        later["timeout"] = 3
        r.get(url, **later)
        merged = {}
        merged.update(kwargs)
        r.get(url, **merged)

    def defaults(url, timeout: float | None = None, limit=5, late=None):
        r.get(url, timeout=timeout)  #! no-timeout
        r.get(url, timeout=limit)
        late = late or 5
        r.get(url, timeout=late)

    def openers(url):
        urllib.request.build_opener().open(url)  #! no-timeout
        opener = urllib.request.build_opener()
        opener.open(url)  #! no-timeout
        opener.open(url, None, 5)
        open(url)

    def sessions(url):
        with Session() as one:
            one.get(url)  #! no-timeout
        pooled = r.Session()
        pooled.mount("https://", HTTPAdapter(pool_maxsize=5))
        pooled.get(url)  #! no-timeout
        mounted = r.Session()
        mounted.mount("https://", TimeoutAdapter())
        mounted.get(url)
        mounted.get("http://plain")  #! no-timeout
        patched = r.Session()
        patched.request = functools.partial(patched.request, timeout=3)
        patched.get(url)
        ours = r.Session()
        intercept_client(ours)
        ours.get(url)
        helped = r.Session()
        configure(helped)
        helped.get(url)
        r.Session().headers.get("accept")

    def configure(session):
        session.mount("https://", TimeoutAdapter())

    class TimeoutAdapter(HTTPAdapter): ...

    def stubs(request):
        stub = shop_pb2_grpc.OrdersStub(grpc.insecure_channel("orders"))
        stub.Place(request)  #! no-timeout
        stub.Place(request, 3)
        stub.Place(request, timeout=3)
        shop_pb2_grpc.OrdersStub(hedgerow_grpc.intercept_channel(grpc.insecure_channel("a"))).Place(request)

    def silenced(url):
        r.get(url)  # noqa: E501, S113
        r.get(
            url,
        )  # hedgerow: ignore[broad-retry, no-timeout]
        r.get(url)  # hedgerow: ignore[broad-retry]  #! no-timeout
"""
ACROSS_FILES = {
    "src/app/__init__.py": "from . import base\nfrom .base import shared",
    "src/app/base.py": """
        import requests

        def make():
            session = requests.Session()
            return session

        shared = make()

        class Base:
            def __init__(self, session=None):
                self._session = session or make()

            @property
            def session(self):
                return self._session
    """,
    "src/app/use.py": """
        import app
        from app.base import Base
        from . import shared

        class Vendor(Base):
            def orders(self):
                return self.session.get("/")  #! no-timeout

        Vendor().session.post("/")  #! no-timeout
        shared.get("/")  #! no-timeout
        app.base.shared.get("/")  #! no-timeout
    """,
    "src/app/covered.py": """
        import socket, hedgerow, requests, urllib.request
        hedgerow.instrument()
        socket.setdefaulttimeout(5)
        requests.get("/")
        urllib.request.urlopen("/")
    """,
    "circle.py": "from circle import a\na = b\nb = a\nclass C(C): ...\na.get()\nC().get()\ndef f(): return f()\nf().get()",
}
RETRIES = {
    "policy.py": """
        import time, tenacity

        def patiently(attempts):
            return tenacity.retry(
                stop=tenacity.stop_after_attempt(attempts), retry=tenacity.retry_if_exception_type(OSError)
            )

        def by_hand(times):
            def decorate(function):
                def wrapper():
                    for attempt in range(times):
                        try:
                            return function()
                        except OSError:
                            time.sleep(1)
                return wrapper
            return decorate
    """,
    "jobs.py": """
        import time, backoff, stamina, openai, requests, celery
        from tenacity import retry, Retrying, stop_after_attempt, retry_if_exception_type
        from urllib3 import Retry
        from policy import patiently, by_hand

        @retry  #! endless-retry broad-retry
        def bare(): ...

        @retry(stop=stop_after_attempt(3), retry=retry_if_exception_type((OSError, Exception)))  #! broad-retry
        def everything(): ...

        @backoff.on_exception(backoff.expo, Exception, max_tries=3)  #! broad-retry
        def backs_off(): ...

        @backoff.on_exception(backoff.expo, Exception, max_tries=3, giveup=is_fatal)
        def gives_up(): ...

        @celery.shared_task(autoretry_for=(Exception,))  #! broad-retry
        def task(): ...

        @patiently(3)  #! retry-never-fires
        def pages():
            yield 1

        @by_hand(3)  #! retry-never-fires
        async def more_pages():
            yield 1

        @stamina.retry(on=OSError)
        def stamina_retries_generators():
            yield 1

        @patiently(3)
        def returns_a_generator_function():
            def inner():
                yield 1
            return inner

        @by_hand(4)
        def inner(): ...

        def between():
            inner()

        @patiently(5)  #! nested-retries
        def outer():
            between()

        @patiently(2)
        def swallows():
            try:
                inner()
            except OSError:
                return None

        @patiently(2)
        def calls_itself():
            calls_itself()

        @patiently(2)  #! nested-retries
        def asks():
            openai.OpenAI().chat.completions.create()

        @patiently(2)
        def asks_once():
            openai.OpenAI(max_retries=0).chat.completions.create()

        session = requests.Session()
        session.mount("https://", requests.adapters.HTTPAdapter(max_retries=Retry(total=6)))

        @patiently(2)
        def other_scheme(path):
            session.get(f"http://plain/{path}", timeout=1)

        @patiently(2)  #! nested-retries
        def same_scheme():
            session.get("https://secure/", timeout=1)

        def block():
            for attempt in stamina.retry_context(on=OSError, attempts=2):  #! nested-retries
                with attempt:
                    session.get("/", timeout=1)

        def loops(items):
            for attempt in range(3):
                try:
                    return work()
                except Exception:  #! broad-retry
                    if attempt == 2:
                        raise
            for attempt in range(3):
                try:
                    return work()
                except Exception as error:
                    if attempt == 2 or not is_transient(error):
                        raise
            for attempt in range(3):
                try:
                    return work()
                except Exception as error:
                    limited = "429" in str(error)
                    if not limited:
                        raise
            while True:
                try:
                    work()
                    break
                except:  #! broad-retry
                    time.sleep(1)
            for number in range(3):
                try:
                    work(number)
                except Exception:
                    pass
            for item in items:
                try:
                    return work(item)
                except Exception:
                    pass
    """,
}


@pytest.mark.parametrize(
    "files", [{"calls.py": TIMEOUTS}, ACROSS_FILES, RETRIES], ids=["timeouts", "files", "retries"]
)
def test_it_finds_the_marked_faults_and_no_others(audit, tmp_path, files):
    status, output = audit(files, ".", "--format=json")
    assert found(json.loads(output)) == marked(tmp_path)
    assert status == 1 and not json.loads(output)["errors"]


def test_nested_retries_are_multiplied(audit):
    _, output = audit(RETRIES)
    assert "5 (tenacity) x 4 (a loop) = 20 attempts" in output
    assert "2 (tenacity) x 3 (openai) = 6 attempts" in output
    assert "2 (stamina) x 7 (urllib3) = 14 attempts" in output


def test_one_file_is_read_with_what_it_imports_as_pre_commit_needs(audit, tmp_path):
    _, output = audit(ACROSS_FILES, "--format=json", "src/app/use.py")
    assert found(json.loads(output)) == marked(tmp_path)
