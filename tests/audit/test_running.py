"""Watching a program. A line with no `#!` mark must have no finding."""

# ruff: noqa: E501

import collections
import json
import os
import signal
import subprocess
import sys
from urllib.request import urlopen

import pytest

from examples.nightly.mocks import serving
from hedgerow_audit.report import RULES
from tests.audit.conftest import found, marked, write
from tests.support import free_port, wait_for_port
from tests.support.witness import DOWN, GrpcWitness, HttpWitness
from tests.test_docs import FENCE, ROOT
from tests.test_sqlalchemy import postgres  # noqa: F401


@pytest.fixture
def http():
    yield (witness := HttpWitness())
    witness.close()


@pytest.fixture
def check(start, tmp_path):
    """Runs a program, and checks its marks. Gives its calls by the text of their line."""

    def run(source, *arguments, options=(), env=os.environ):
        write(tmp_path, {"job.py": source})
        report = start("job.py", *arguments, options=options, env=env)[1]()
        assert not report["errors"]
        assert found(report) == marked(tmp_path)
        assert "secret" not in json.dumps(report)
        lines = (tmp_path / "job.py").read_text().splitlines()
        return lambda text: next(call for call in report["calls"] if text in lines[call["line"] - 1])

    return run


def test_the_careless_job_has_all_ten_faults_and_sends_the_same_requests(start, audit):
    def requests(mocks):
        varying = ("host", "authorization", "x-amz-date", "amz-sdk-invocation-id")
        return [(*one[:2], {**one[2], **dict.fromkeys(varying)}, one[3]) for one in mocks.requests]

    job = ["-m", "examples.nightly.careless"]
    seed = {"PYTHONHASHSEED": "0"}  # it orders a part of botocore's user agent
    with serving(quota=10) as alone, serving(quota=10) as watched:
        _, report = start(*job, options=["--deadline=600"], env=watched.environment | seed, cwd=ROOT)
        subprocess.run([sys.executable, *job], env=alone.environment | seed, cwd=ROOT, check=True)
        ran = report()
    assert requests(watched) == requests(alone) and len(alone.requests) == 11
    read = json.loads(audit({}, "--format=json", str(ROOT / "examples/nightly/careless.py"))[1])
    assert {rule for _, _, rule in found(ran)} == RULES.keys() - {"retry-never-fires"}
    assert "retry-never-fires" in {rule for _, _, rule in found(read)}
    assert {path for path, _, _ in found(ran)} == {"examples/nightly/careless.py"}
    assert "(5 x (3 x 600 s timeout + 1.5 s of waits) + 1.6 s of waits) = 9009.1 s" in str(ran["calls"])
    assert ran["status"] == 1 and "secret" not in json.dumps(ran)


def test_the_manuals_job_goes_from_hung_to_clean(start, audit, tmp_path):
    page = (ROOT / "docs" / "audit.md").read_text()
    blocks = {language: code for _, language, code in FENCE.findall(page)}
    assert audit({"job.py": blocks["python"]}, "job.py")[1].splitlines()[-1] in page
    assert "Found 1 fault." in audit({"pyproject.toml": blocks["ini"]}, "job.py")[1]
    (tmp_path / "pyproject.toml").unlink()
    imports, _, session, _ = (line[1:] for line in blocks["diff"].splitlines())
    fixed = blocks["python"].replace("session = requests.Session()", f"{imports}\n{session}")
    with serving() as mocks:
        for source, faults in ((blocks["python"], 6), (fixed.replace("@retry", ""), 0)):
            write(tmp_path, {"job.py": source})
            report = start("job.py", options=["--deadline=600"], env=mocks.environment)[1]()
            assert len(report["findings"]) == faults and len(report["calls"]) == 1


CLIENTS = """
    import asyncio, socket, sys, urllib.request, concurrent.futures
    import aiohttp, grpc, httpx, requests, hedgerow, hedgerow_grpc, hedgerow_http
    from protos.witness_pb2 import Note
    from protos.witness_pb2_grpc import WitnessStub

    url, target = sys.argv[1] + "/secret?token=secret", sys.argv[2]
    requests.post(url.replace("//", "//me:secret@"), data="secret", headers={"x-key": "secret"})  #! no-timeout
    requests.get(url, timeout=(1, 7))
    requests.get(url, timeout=(1, None))  #! no-timeout
    requests.get(url)  # hedgerow: ignore[no-timeout]
    requests.get(
        url,
    )  # hedgerow: ignore[no-timeout]
    urllib.request.urlopen(url)  #! no-timeout
    httpx.get(url)
    httpx.get(url, timeout=None)  #! no-timeout
    concurrent.futures.ThreadPoolExecutor().submit(requests.get, url).result()  #! no-timeout
    stub = WitnessStub(grpc.insecure_channel(target))
    stub.Read(Note())  #! no-timeout
    stub.Read(Note(), timeout=9)

    ours = hedgerow_http.intercept_client(requests.Session(), hedgerow.Policy(timeout=20))
    ours.get(url)
    ours.post(url)
    hedgerow.protect(on=OSError, safety="read")(lambda: ours.head(url))()
    WitnessStub(hedgerow_grpc.intercept_channel(grpc.insecure_channel(target))).Read(Note())

    async def main():
        async with aiohttp.ClientSession() as session, httpx.AsyncClient(timeout=None) as client:
            await session.get(url)
            await session.get(url, timeout=aiohttp.ClientTimeout())  #! no-timeout
            await asyncio.gather(client.get(url), client.get(url))  #! no-timeout
            await hedgerow_http.intercept_client(client, hedgerow.Policy(timeout=20)).get(url)
        async with grpc.aio.insecure_channel(target) as channel:
            await WitnessStub(channel).Read(Note())  #! no-timeout
            await WitnessStub(channel).Read(Note(), timeout=9)
        async with hedgerow_grpc.aio.intercept_channel(grpc.aio.insecure_channel(target)) as channel:
            await WitnessStub(channel).Read(Note())

    import hedgerow_grpc.aio
    asyncio.run(main())
    socket.setdefaulttimeout(11)
    urllib.request.urlopen(url).close()
"""


def test_each_client_shows_its_real_timeout(check, http):
    rpc = GrpcWitness()
    try:
        call = check(CLIENTS, http.address, rpc.address)
    finally:
        rpc.close()
    assert call("timeout=(1, 7)")["host"] == http.address.removeprefix("http://")
    timeouts = {"(1, 7)": 7, "httpx.get(url)": 5, "timeout=9": 9, "session.get(url)": 300, ".close()": 11}
    assert {text: call(text)["timeout"] for text in timeouts} == timeouts
    assert (call("ours.get")["layers"], call("ours.get")["attempts"]) == (["hedgerow"], 3)
    assert call("ours.get")["worst_case"] <= 20


LAYERS = """
    import asyncio, contextlib, logging, sys, time
    import backoff, celery, httpx, requests, stamina, tenacity as t, urllib3

    time.sleep = lambda seconds: None
    url, Error = sys.argv[1], requests.HTTPError
    logs = dict(before_sleep=t.before_sleep_log(logging.getLogger(), logging.INFO))
    careful = dict(retry=t.retry_if_exception_type(requests.Timeout), stop=t.stop_after_attempt(2), **logs)

    def run(function):
        with contextlib.suppress(Exception):
            function()

    def session(**settings):
        made = requests.Session()
        made.mount("http://", requests.adapters.HTTPAdapter(max_retries=urllib3.Retry(**settings)))
        return made

    @run
    @t.retry(stop=t.stop_after_attempt(3), wait=t.wait_exponential(min=2), retry=t.retry_if_exception_type(OSError))
    def _():
        session(total=3, status_forcelist=[503]).get(url + "/nested", timeout=10)  #! nested-retries silent-retry over-deadline

    @run
    @backoff.on_exception(backoff.expo, Exception, max_tries=4, logger=None)
    def _():
        requests.post(url + "/backoff", timeout=1).raise_for_status()  #! broad-retry silent-retry retried-write ignores-retry-after

    @run
    @stamina.retry(on=Error, attempts=5, wait_initial=0, wait_max=0)
    def _():
        requests.post(url + "/stamina", timeout=1, headers={"Idempotency-Key": "1"}).raise_for_status()  #! ignores-retry-after

    @run
    def _():
        for attempt in t.Retrying(stop=t.stop_after_attempt(2), wait=lambda state: 0, **logs):
            with attempt:
                requests.get(url + "/block", timeout=1).raise_for_status()  #! broad-retry

    @run
    def _():
        for attempt in t.Retrying(retry=t.retry_if_exception_type(requests.ConnectTimeout), **logs):
            with attempt:
                requests.post(url, timeout=1)  #! endless-retry over-deadline
        requests.get(url + "/after", timeout=1)

    @run
    @t.retry(**careful | dict(stop=t.stop_after_delay(20)))
    def _():
        requests.get(url, timeout=3)

    @run
    def _():
        deaf = session(total=1, status_forcelist=[503], allowed_methods=None, respect_retry_after_header=False)
        deaf.post(url + "/urllib3", timeout=1)  #! retried-write ignores-retry-after

    slow = careful | dict(wait=t.wait_fixed(3))
    t.Retrying(**slow | dict(stop=t.stop_after_delay(1)))(requests.get, url + "/last-wait", timeout=5)
    t.Retrying(**slow | dict(stop=t.stop_before_delay(1)))(requests.get, url + "/before-delay", timeout=5)
    stamina.retry(on=requests.Timeout, attempts=4)(lambda: requests.get(url + "/jitter", timeout=1))()

    @run
    @t.retry(stop=t.stop_after_attempt(2), retry=t.retry_if_exception_type(requests.RequestException))
    def _():
        try:
            requests.get(url + "/no-status", timeout=1)
        except requests.RequestException:
            logging.warning("failed")
            raise

    @run
    @t.retry(**careful | dict(retry=t.retry_if_exception_type(KeyError)))
    def _():
        requests.post(url + "/unrelated", timeout=1)

    @run
    @t.retry(**careful | dict(retry=careful["retry"] | t.retry_if_exception_type(KeyError)))
    def _():
        requests.post(url + "/either", timeout=1)  #! retried-write

    run(lambda: session(total=2, status_forcelist=[503]).post(url, timeout=1))

    @celery.Celery(broker="memory://").task(autoretry_for=[Exception], max_retries=2)
    def task():
        requests.get(url + "/celery", timeout=1).raise_for_status()  #! broad-retry ignores-retry-after

    task.apply()

    @t.retry(**careful)
    async def in_other_tasks():
        async with httpx.AsyncClient() as client:
            await asyncio.wait_for(client.patch(url), 30)  #! retried-write
        await asyncio.to_thread(requests.post, url, timeout=1)  #! retried-write

    asyncio.run(in_other_tasks())
"""


def test_each_retry_library_shows_the_attempts_that_the_server_counts(check, http):
    http.script(then=DOWN)
    call = check(LAYERS, http.address, options=["--deadline=100"])
    expected = {
        "/nested": 12,
        "/backoff": 4,
        "/stamina": 5,
        "/block": 2,
        "/after": 1,
        "/urllib3": 2,
        "/celery": 3,
    }
    arrived = collections.Counter(arrival.method.split()[-1] for arrival in http.arrivals)
    assert {path: call(path)["attempts"] for path in expected} == expected
    assert {path: arrived[path] for path in expected} == expected
    assert call("/nested")["arithmetic"] == "(3 x (4 x 10 s timeout + 0 s of waits) + 4 s of waits) = 124 s"
    assert call("timeout=3")["arithmetic"] == "(20 s of retrying + 3 s timeout) = 23 s"
    assert call("/last-wait")["worst_case"] == 1 + 3 + 5
    assert call("/before-delay")["worst_case"] == 1 + 5
    assert call("/jitter")["worst_case"] == pytest.approx(4 * 1 + (0.1 + 0.2 + 0.4) + 3 * 1)


BY_HAND = """
    import contextlib, sys, time, requests

    url = sys.argv[1]

    def retry(times):
        def decorate(function):
            def wrapper():
                for attempt in range(1, times + 1):
                    try:
                        return function()
                    except requests.HTTPError:
                        if attempt == times:
                            raise
                    except KeyError:
                        pass
            return wrapper
        return decorate

    @retry(4)
    def write():
        requests.post(url + "/write", timeout=1).raise_for_status()  #! retried-write

    @retry(2)
    @retry(3)
    def nested():
        requests.get(url + "/nested", timeout=1).raise_for_status()  #! nested-retries

    def endless():
        while True:
            try:
                return requests.get(url + "/endless", timeout=1)  #! endless-retry
            except requests.Timeout:
                time.sleep(1)

    def counted(left=2):
        while True:
            try:
                return requests.get(url + "/counted", timeout=1)
            except requests.Timeout:
                if left == 0:
                    raise
                left -= 1
                time.sleep(1)

    def by_status():
        for delay in (1, 2):
            if requests.post(url + "/status", timeout=1).ok:
                break

    for function in (write, nested, endless, counted, by_status):
        with contextlib.suppress(requests.HTTPError):
            function()
    for item in range(3):
        try:
            requests.post(url + "/items", timeout=1)
        except OSError:
            pass
"""


def test_a_loop_written_by_hand_is_counted_or_called_unknown(check, http):
    http.script(then=DOWN)
    call = check(BY_HAND, http.address)
    for path, attempts in {"/write": 4, "/nested": 6}.items():
        assert call(path)["attempts"] == sum(path in one.method for one in http.arrivals) == attempts
    expected = {"/endless": "unlimited", "/counted": "unknown", "/status": "unknown", "/items": 1}
    assert {path: call(path)["attempts"] for path in expected} == expected
    assert call("/status")["layers"] == ["unknown"]


SDKS = """
    import contextlib, io, sys, time
    import anthropic, boto3, httpx2, hedgerow, hedgerow_http

    time.sleep = lambda seconds: None
    url, ask = sys.argv[1], dict(model="m", max_tokens=1, messages=[])
    with contextlib.suppress(Exception):
        anthropic.Anthropic(base_url=url + "/alone", api_key="secret", max_retries=3).messages.create(**ask)
    ours = hedgerow_http.intercept_client(httpx2.Client(), {"POST /ours/*": hedgerow.Policy(safety="read", retry=hedgerow.Retry(attempts=2))})
    with contextlib.suppress(Exception):
        anthropic.Anthropic(base_url=url + "/ours", api_key="secret", http_client=ours).messages.create(**ask)
    with contextlib.suppress(Exception), hedgerow.deadline(60):
        anthropic.Anthropic(base_url=url + "/write", api_key="secret", http_client=ours).messages.create(**ask)
    with contextlib.suppress(Exception):
        boto3.client("s3", endpoint_url=url).upload_fileobj(io.BytesIO(b"secret"), "upload", "secret")
"""


def test_an_sdks_own_retries_are_counted_and_are_no_fault(check, http):
    http.script(then=DOWN)
    with serving() as mocks:
        call = check(SDKS, http.address, env=mocks.environment)
    for name, text in {
        "/alone": "/alone",
        "/ours": '"/ours"',
        "/write": "/write",
        "/upload": "upload_fileobj",
    }.items():
        assert call(text)["attempts"] == sum(name in arrival.method for arrival in http.arrivals) > 1
    assert call("/write")["worst_case"] <= 60


DATABASES = """
    import asyncio, sys
    import asyncpg, psycopg, sqlalchemy, tenacity, hedgerow, hedgerow.sqlalchemy

    url = "postgresql://" + sys.argv[1].replace("@", ":secret@")
    plain = psycopg.connect(url)
    plain.execute("SELECT 'secret'")  #! no-statement-timeout
    plain.execute("SET statement_timeout = '2min'")
    plain.execute("SELECT 120")
    limited = psycopg.connect(url, options="-c statement_timeout=1500")
    limited.execute("SELECT 1.5")

    lost = tenacity.retry_if_exception_type(psycopg.OperationalError)
    @tenacity.retry(stop=tenacity.stop_after_attempt(2), retry=lost, before_sleep=print)
    def insert():
        limited.execute("insert into notes (n) values (1)")  #! retried-write
        limited.execute("INSERT INTO notes (n) VALUES (1) ON CONFLICT DO NOTHING")
    insert()

    for driver in ("psycopg", "psycopg2"):
        engine = sqlalchemy.create_engine(url.replace(":", f"+{driver}:", 1))
        with engine.connect() as connection:
            connection.exec_driver_sql("SELECT 1")  #! no-statement-timeout
        with hedgerow.deadline(30), hedgerow.sqlalchemy.intercept_engine(sqlalchemy.create_engine(engine.url)).connect() as ours:
            ours.exec_driver_sql("SELECT 2")

    async def main():
        await (await asyncpg.connect(url)).fetch("SELECT 1")  #! no-statement-timeout
        await (await asyncpg.connect(url, command_timeout=4)).fetch("SELECT 4")
    asyncio.run(main())
"""


def test_postgresql_sessions_are_judged_without_asking_the_server(check, postgres):  # noqa: F811
    call = check(DATABASES, postgres.address)
    assert [call(f"SELECT {seconds}")["timeout"] for seconds in (120, 1.5, 4)] == [120, 1.5, 4]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_job_that_hangs_and_is_interrupted_gets_its_report(start, number):
    with serving(stalls=[("vendor", 1)]) as mocks:
        process, report = start("-c", f"import urllib.request as u; u.urlopen('{mocks.url}/vendor/orders')")
        assert mocks.stalled.wait(60)
        process.send_signal(number)
        assert found(report()) == {("<string>", 1, "no-timeout")}
    assert f"status -{number}" in report()["errors"][0]


def test_a_crash_gets_its_report_and_an_error_of_the_audit_stays_out_of_the_program(start, http):
    source = f"""if True:
        import os, urllib.request as u, hedgerow_audit.running.recorder as recorder
        u.urlopen("{http.address}")
        recorder.worst_case = None
        u.urlopen("{http.address}")
        u.urlopen("{http.address}")
        os.kill(os.getpid(), 9)
    """
    report = start("-c", source)[1]()
    assert http.count == 3 and found(report) == {("<string>", 3, "no-timeout")}
    assert "TypeError" in report["errors"][0] and "status -9" in report["errors"][1]


def test_it_watches_pytest_and_a_forking_server(start, http, tmp_path):
    source = f"""
        from urllib.request import urlopen

        def test_call():
            urlopen("{http.address}")  #! no-timeout

        def app(environ, respond):
            test_call()
            respond("200 OK", [])
            return []
    """
    write(tmp_path, {"test_app.py": source})
    report = start("-m", "pytest", "-q", env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})[1]()
    assert found(report) == marked(tmp_path)
    port = free_port()
    process, report = start(
        "-m", "gunicorn", "--preload", "--workers=2", f"--bind=127.0.0.1:{port}", "test_app:app"
    )
    wait_for_port(port)
    urlopen(f"http://127.0.0.1:{port}", timeout=30).close()
    process.terminate()
    assert found(report()) == marked(tmp_path) and not report()["errors"]
