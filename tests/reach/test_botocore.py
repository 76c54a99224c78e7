"""boto3 against moto's server, and against witnesses that fail or stall."""

import contextlib
import io
import logging
import random
import socket
import types

import botocore.auth
import botocore.awsrequest
import botocore.credentials
import botocore.exceptions
import botocore.stub
import pytest
from boto3.s3.transfer import TransferConfig

import hedgerow
from hedgerow import Breaker, Policy, RateLimit, Retry
from hedgerow.botocore import intercept_client
from tests.reach import aws
from tests.support import Stopwatch, eventually, free_port
from tests.support.servers import serving
from tests.support.witness import DOWN, HANG, OK, Step

OBJECT = {"Bucket": "bucket", "Key": "key"}
MEGABYTE = 2**20
PARTS = TransferConfig(multipart_threshold=5 * MEGABYTE, multipart_chunksize=5 * MEGABYTE)
every_mode = pytest.mark.parametrize("mode", ["legacy", "standard"])


@pytest.fixture
def waits(monkeypatch):
    """botocore's backoffs, which are recorded and not slept."""
    asked = []
    monkeypatch.setattr("botocore.endpoint.time", types.SimpleNamespace(sleep=asked.append))
    return asked


@pytest.fixture
def s3(http, spans):
    def make(policy=None, address=None, mode="standard", attempts=3, **config):
        retries = {"mode": mode, "total_max_attempts": attempts}
        plain = aws.client(address or http.address, retries=retries, **config)
        return intercept_client(plain, policy, tracer_provider=spans.provider)

    yield make
    assert spans.all_ended()


@pytest.fixture(scope="module")
def moto():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


def test_a_multipart_upload_completes_inside_its_callers_trace(s3, moto, spans):
    client, data = s3(address=moto), random.Random(0).randbytes(11 * MEGABYTE)
    client.create_bucket(Bucket="bucket")
    with spans.provider.get_tracer("test").start_as_current_span("job") as job, hedgerow.deadline(60):
        client.upload_fileobj(io.BytesIO(data), **OBJECT, Config=PARTS)
        assert client.get_object(**OBJECT)["Body"].read() == data
    parts = [span for span in spans.attempts if span.name == "s3/UploadPart"]
    assert [span.context.trace_id for span in parts] == [job.context.trace_id] * 3
    assert all(span.attributes["hedgerow.deadline.source"] == "block" for span in parts)
    with pytest.raises(client.exceptions.NoSuchKey):
        client.get_object(Bucket="bucket", Key="other")


def test_an_upload_that_runs_out_of_time_leaves_no_parts(s3, moto, http):
    client = s3(address=moto)
    client.create_bucket(Bucket="stalled")
    http.script(then=HANG)

    def stall(request, **event):
        request.url = http.address + "/part"

    client.meta.events.register("before-send.s3.UploadPart", stall)
    watch = Stopwatch()
    with pytest.raises(hedgerow.DeadlineExceeded), hedgerow.deadline(1.5):
        client.upload_fileobj(io.BytesIO(bytes(6 * MEGABYTE)), "stalled", "key", Config=PARTS)
    assert http.count and watch.seconds < 10
    assert "Uploads" not in client.list_multipart_uploads(Bucket="stalled")


@every_mode
@pytest.mark.parametrize(
    "step",
    [HANG, Step(raw=b"HTTP/1.1 200 OK\r\n" * 100, gap=0.05), Step(messages=1000, gap=0.05)],
    ids=["no answer", "headers trickle", "the body trickles"],
)
def test_a_deadline_ends_a_call(s3, http, mode, step):
    http.script(then=step)
    client, watch = s3(mode=mode), Stopwatch()
    with pytest.raises(botocore.exceptions.ReadTimeoutError) as raised, hedgerow.deadline(0.3):
        client.get_object(**OBJECT)["Body"].read()
    assert isinstance(raised.value, hedgerow.DeadlineExceeded) and watch.seconds < 5 and http.count == 1


@pytest.mark.parametrize("method", ["download_file", "download_fileobj"])
def test_a_deadline_ends_a_download_with_the_same_error(s3, moto, http, tmp_path, method):
    client = s3(address=moto)
    client.create_bucket(Bucket="downloads")
    client.put_object(Bucket="downloads", Key="key", Body=b"text")
    http.script(then=Step(messages=1000, gap=0.05))
    client.meta.events.register(
        "before-send.s3.GetObject", lambda request, **event: setattr(request, "url", http.address + "/key")
    )
    into = io.BytesIO() if method == "download_fileobj" else str(tmp_path / "file")
    with pytest.raises(botocore.exceptions.ReadTimeoutError) as raised, hedgerow.deadline(1):
        getattr(client, method)("downloads", "key", into)
    assert isinstance(raised.value, hedgerow.DeadlineExceeded) and not list(tmp_path.iterdir())


def test_a_deadline_ends_an_upload_that_nobody_reads(s3):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = s3(Policy(timeout=1.2), f"http://127.0.0.1:{listener.getsockname()[1]}")
        watch = Stopwatch()
        with pytest.raises(hedgerow.DeadlineExceeded):
            client.put_object(**OBJECT, Body=bytes(20 * MEGABYTE))
    assert watch.seconds < 10


def test_without_its_repair_it_still_has_retries_spans_and_a_deadline(s3, http, waits, spans, monkeypatch):
    monkeypatch.setattr("hedgerow._base.repairs.works", lambda repair: False)
    http.script(DOWN, OK, Step(503, delay=0.5))
    s3().put_object(**OBJECT)
    with pytest.raises(botocore.exceptions.ClientError):
        s3(Policy(timeout=0.2)).put_object(**OBJECT)
    assert (http.count, spans.reasons) == (3, ["ok", "deadline"])


def test_a_late_call_is_not_sent(s3, http):
    with pytest.raises(hedgerow.DeadlineExceeded), hedgerow.deadline(0):
        s3().put_object(**OBJECT)
    assert http.count == 0


def test_a_backoff_that_does_not_fit_is_not_slept(s3, http, waits, spans):
    http.script(then=DOWN)
    client = s3(Policy(timeout=5))
    client.meta.events.register_first("needs-retry.s3.GetObject", lambda **event: 20)
    with pytest.raises(botocore.exceptions.ClientError, match="503"):
        client.get_object(**OBJECT)
    assert (http.count, waits, spans.reasons) == (1, [], ["deadline"])


@every_mode
@pytest.mark.parametrize("step", [DOWN, Step(500), Step(raw=b"")], ids=["503", "500", "lost"])
def test_botocore_decides_how_often_to_try(s3, http, waits, spans, mode, step):
    http.script(then=step)
    with pytest.raises((botocore.exceptions.ClientError, botocore.exceptions.ConnectionClosedError)):
        s3(mode=mode, attempts=5).put_object(**OBJECT, Body=io.BytesIO(b"whole"))
    assert [arrival.body for arrival in http.arrivals] == [["whole"]] * 5 and len(waits) == 4
    assert [span.attributes["hedgerow.attempt.number"] for span in spans.attempts] == [1, 2, 3, 4, 5]
    assert spans.reasons[0] in ("attempts", "not_retryable")


@pytest.mark.parametrize(
    ("policy", "step", "sent"),
    [
        (None, Step(404), 1),
        (Policy(retry=None), DOWN, 1),
        (Policy(retry=Retry(attempts=2)), DOWN, 2),
        (Policy(retry=Retry(attempts=9)), DOWN, 3),
        ({"s3/PutObject": Policy(safety="write")}, DOWN, 1),
        ({"s3/GetObject": Policy(retry=None)}, DOWN, 3),
    ],
)
def test_a_policy_can_only_veto_a_retry(s3, http, waits, policy, step, sent):
    http.script(then=step)
    with pytest.raises(botocore.exceptions.ClientError):
        s3(policy).put_object(**OBJECT)
    assert http.count == sent


def test_an_attempt_that_hangs_is_cut_and_retried(s3, http, waits):
    http.script(HANG)
    assert s3(Policy(attempt_timeout=0.5)).put_object(**OBJECT)["ResponseMetadata"]["RetryAttempts"] == 1


def test_throttling_is_retried_at_botocores_pace(http, waits):
    http.script(Step(429), Step(429))
    client = intercept_client(aws.client(http.address, "lambda", retries={"mode": "legacy"}))
    client.list_functions()
    assert (http.count, len(waits)) == (3, 2)


def test_a_redirect_to_another_region_is_no_retry(s3, http):
    http.script(Step(301, headers=[("x-amz-bucket-region", "eu-west-1")]))
    s3(Policy(retry=None)).put_object(**OBJECT)
    assert "/eu-west-1/" in http.arrivals[1].headers["authorization"]


def test_every_attempt_is_signed_by_botocore(s3, http, waits):
    http.script(DOWN, DOWN)
    s3(Policy(timeout=30)).put_object(**OBJECT, Body=b"<text/>")
    signer = botocore.auth.S3SigV4Auth(botocore.credentials.Credentials("test", "secret"), "s3", "us-east-1")
    for arrival in http.arrivals:
        fields = dict(
            part.split("=") for part in arrival.headers["authorization"].split(" ", 1)[1].split(", ")
        )
        covered = {name: arrival.headers[name] for name in fields["SignedHeaders"].split(";")}
        request = botocore.awsrequest.AWSRequest("PUT", f"{http.address}/bucket/key", covered)
        request.context["timestamp"] = covered["x-amz-date"]
        text = signer.string_to_sign(request, signer.canonical_request(request))
        assert fields["Signature"] == signer.signature(text, request)
    assert [arrival.headers.get("x-previous-attempts") for arrival in http.arrivals] == [None, "1", "2"]


@every_mode
def test_a_long_outage_costs_little_more_than_its_calls(s3, http, waits, mode):
    def cost(client, calls):
        http.arrivals.clear()
        for _ in range(calls):
            with contextlib.suppress(botocore.exceptions.ClientError):
                client.get_object(**OBJECT)
        return http.count / calls

    http.script(then=DOWN)
    assert cost(aws.client(http.address, retries={"mode": mode, "total_max_attempts": 3}), 10) == 3
    assert cost(s3(mode=mode), 150) <= 1.1


def test_a_breaker_and_a_rate_hold_calls_back(s3, http, waits):
    dead = s3(Policy(breaker=Breaker(consecutive=1)), f"http://127.0.0.1:{free_port()}")
    with pytest.raises(botocore.exceptions.EndpointConnectionError):
        dead.list_buckets()
    with pytest.raises(hedgerow.CircuitOpen):
        dead.list_buckets()
    paced = s3(Policy(rate_limit=RateLimit(rate=10)))
    for _ in range(4):
        paced.put_object(**OBJECT)
    assert http.arrivals[-1].at - http.arrivals[0].at > 0.15


@pytest.mark.parametrize("intercepted", [False, True])
@pytest.mark.parametrize("step", [DOWN, Step(500)])
def test_protect_does_not_multiply_its_retries(s3, http, waits, intercepted, step):
    http.script(then=step)
    client = s3() if intercepted else aws.client(http.address, retries={"mode": "standard"})
    get = hedgerow.protect(on=botocore.exceptions.ClientError, safety="read")(client.get_object)
    with pytest.raises(botocore.exceptions.ClientError):
        get(**OBJECT)
    assert http.count == 3


def test_protect_logs_a_function_that_overruns(http, caplog):
    http.script(OK, Step(delay=0.6))
    put = aws.client(http.address).put_object
    for timeout, records in ((30, 0), (0.2, 1)):
        hedgerow.protect(Policy(timeout=timeout), on=OSError, safety="write")(put)(**OBJECT)
        assert len([each for each in caplog.records if "past its deadline" in each.message]) == records
    assert caplog.records[-1].levelno == logging.WARNING


async def test_a_callers_deadline_stops_a_read_and_not_a_write(s3, http):
    client, ended = s3(), []

    def handler():
        for call in (client.get_object, client.put_object):
            http.script(Step(delay=0.8))
            try:
                ended.append(call(**OBJECT)["ResponseMetadata"]["HTTPStatusCode"])
            except hedgerow.DeadlineExceeded:
                ended.append("deadline")

    async with serving("wsgi", handler) as ask:
        await ask([("x-request-timeout-ms", "400")])
        await eventually(lambda: len(ended) == 2)
    assert ended == ["deadline", 200]


def test_a_body_that_cannot_be_rewound_ends_the_call_as_botocore_says(s3, http, waits):
    class Once(io.BytesIO):
        def seek(self, *args):
            if http.count:
                raise OSError("not seekable")
            return super().seek(*args)

    http.script(DOWN)
    with pytest.raises(botocore.exceptions.UnseekableStreamError):
        s3().put_object(**OBJECT, Body=Once(b"text"))


def test_stubs_and_presigned_urls_work_as_before(s3, spans):
    client = s3()
    with botocore.stub.Stubber(client) as stubber:
        stubber.add_response("list_buckets", {"Buckets": []})
        assert client.list_buckets() == {"Buckets": []}
    assert "Signature" in client.generate_presigned_url("get_object", OBJECT) and not spans.started


def test_explain_and_mistakes(s3, caplog):
    client = s3({"s3/put_object": Policy(), "s3/*": Policy(timeout=7)})
    assert '"s3/*"' in hedgerow.explain(client, "s3/PutObject")
    with pytest.raises(hedgerow.ConfigError, match="named as 's3/"):
        hedgerow.explain(client, "put_object")
    with pytest.raises(hedgerow.ConfigError, match="already intercepted"):
        intercept_client(client)
    with pytest.raises(hedgerow.ConfigError, match="not str"):
        intercept_client("s3")
