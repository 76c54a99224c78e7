"""All three kinds of stream, through every way of registering."""

import asyncio
import gc
import inspect
import threading
import time

import grpc
import pytest
from opentelemetry import context

import hedgerow
from hedgerow import Policy, Retry
from protos.witness_pb2 import Note
from tests.support import Stopwatch, eventually
from tests.support.witness import DOWN, HANG, Step

OK = grpc.StatusCode.OK
UNAVAILABLE = grpc.StatusCode.UNAVAILABLE
BLOCKING = ["grpc-plain", "grpc-interceptor"]
ASYNC = ["grpc-aio", "grpc-aio-interceptors"]


@pytest.fixture(params=BLOCKING + ASYNC)
def adapter(request):
    return request.param


async def ask(function, *args):
    """Call a method of either API."""
    return await (
        function(*args) if inspect.iscoroutinefunction(function) else asyncio.to_thread(function, *args)
    )


async def take(call):
    """The next message's text, or None at the end."""
    note = await (call.read() if hasattr(call, "read") else asyncio.to_thread(next, call, None))
    return note.text if note else None


async def drain(call):
    texts = []
    try:
        while (text := await take(call)) is not None:
            texts.append(text)
    except grpc.RpcError as error:
        texts.append(error.code())
    return texts


async def upload(method, notes):
    try:
        return (await (asyncio.to_thread(method, notes) if hasattr(method, "future") else method(notes))).text
    except grpc.RpcError as error:
        return error.code()


def notes(count, size=0):
    """Reuses one message object, as grpcio allows."""
    note = Note(padding=b"x" * size)
    for number in range(count):
        note.text = str(number)
        yield note


def paced(adapter, count, gap):
    def blocking():
        for note in notes(count):
            yield note
            time.sleep(gap)

    async def awaiting():
        for note in notes(count):
            yield note
            await asyncio.sleep(gap)

    return awaiting() if adapter in ASYNC else blocking()


def numbers(count):
    return [str(number) for number in range(count)]


async def test_a_download_is_retried_until_its_first_message(connect, witness, spans):
    witness.script(DOWN, DOWN, Step(messages=3, headers=[("x-end", "yes")]))
    call = connect().stub.Download(Note())
    assert await drain(call) == ["1", "2", "3"]
    assert await ask(call.code) is OK and ("x-end", "yes") in list(await ask(call.trailing_metadata))
    assert (witness.count, spans.reasons, len(spans.attempts)) == (3, ["ok"], 3)


async def test_an_empty_stream_is_a_success(connect, witness):
    witness.script(Step(messages=0))
    assert await drain(connect().stub.Download(Note())) == []


async def test_a_stream_that_has_begun_is_not_retried(connect, witness, spans):
    witness.script(Step("unavailable", messages=2))
    call = connect().stub.Download(Note())
    assert await drain(call) == ["1", "2", UNAVAILABLE]
    assert (await ask(call.code), witness.count, spans.reasons) == (UNAVAILABLE, 1, ["committed"])


async def test_headers_commit_a_stream(connect, witness):
    witness.script(*[Step("unavailable", initial=[("x-hello", "1")], delay=0.05)] * 2)
    stub = connect().stub
    call = stub.Download(Note())
    assert ("x-hello", "1") in list(await ask(call.initial_metadata))
    assert await drain(call) == [UNAVAILABLE]
    assert (await upload(stub.Upload, notes(2)), witness.count) == (UNAVAILABLE, 2)


async def test_an_upload_answers_after_early_headers(connect, witness):
    witness.script(Step(initial=[("x-hello", "1")], delay=0.05))
    assert await upload(connect().stub.Upload, notes(2)) == "0+1"


async def test_empty_headers_reach_a_caller_who_waits_for_them(connect, witness):
    witness.script(Step(initial=(), delay=30))
    call = connect().stub.Download(Note())
    assert not await asyncio.wait_for(ask(call.initial_metadata), 5)
    call.cancel()


async def test_a_cancelled_stream_keeps_the_whole_interface(connect, witness, spans):
    witness.script(Step(messages=1000, gap=0.01))
    call, done = connect().stub.Download(Note()), []
    call.add_done_callback(done.append)
    assert [await take(call), await take(call)] == ["1", "2"]
    assert not call.done() and call.cancel() and call.cancelled() and call.done() and not call.cancel()
    assert await ask(call.code) is grpc.StatusCode.CANCELLED
    assert "cancelled" in await ask(call.details) and not await ask(call.trailing_metadata)
    with pytest.raises((grpc.RpcError, asyncio.CancelledError)):
        await take(call)
    await eventually(lambda: witness.arrivals[0].cancelled and done and spans.calls)
    assert len(done) == 1 and spans.reasons == ["cancelled"] and len(spans.ended) == 2


@pytest.mark.parametrize("step", [HANG, Step(messages=1000, gap=0.01)], ids=["waiting", "streaming"])
@pytest.mark.parametrize("adapter", [*BLOCKING, "grpc-aio"])
async def test_a_dropped_stream_is_cancelled(connect, witness, spans, step):
    witness.script(step)
    call = connect().stub.Download(Note())
    await asyncio.sleep(0.2)
    del call
    gc.collect()
    await eventually(lambda: witness.arrivals[0].cancelled and spans.all_ended())


@pytest.mark.parametrize("adapter", BLOCKING)
async def test_a_stream_closed_from_another_thread_leaks_no_context(connect, witness, spans):
    witness.script(Step(messages=1000, gap=0.01))
    call = connect().stub.Download(Note())
    next(call)
    assert not context.get_current()
    await asyncio.to_thread(call.cancel)
    assert spans.all_ended() and not context.get_current()


async def test_a_healthy_stream_outlasts_the_attempt_timeout(adapter, connect, witness):
    witness.script(HANG, Step(messages=10, gap=0.1))
    stub = connect(Policy(timeout=0.3, attempt_timeout=0.4)).stub
    assert len(await drain(stub.Download(Note()))) == 10
    assert await upload(stub.Upload, paced(adapter, 2, 0.6)) == "0+1"
    assert await drain(stub.Chat(paced(adapter, 2, 0.6))) == numbers(2)
    assert witness.count == 4 and witness.arrivals[0].cancelled
    assert not any("x-request-timeout-ms" in arrival.headers for arrival in witness.arrivals)


async def test_an_unread_stream_does_not_time_out(connect, witness):
    witness.script(Step(messages=2))
    call = connect(Policy(attempt_timeout=0.3)).stub.Download(Note())
    await asyncio.sleep(0.6)
    assert (await drain(call), witness.count) == (["1", "2"], 1)


async def test_an_upload_that_gets_no_answer_is_sent_again(connect, witness):
    witness.script(Step(delay=2))
    assert await upload(connect(Policy(attempt_timeout=0.3)).stub.Upload, notes(3)) == "0+1+2"
    assert witness.count == 2


async def test_a_stream_has_the_ambient_deadline_and_a_timeout_that_names_it(connect, witness, spans):
    witness.script(then=Step(messages=1000, gap=0.02))
    with hedgerow.deadline(0.3):
        calls = [connect().stub.Download(Note())]
    calls.append(connect({"witness.Witness/Download": Policy(timeout=0.3)}).stub.Download(Note()))
    for call in calls:
        with pytest.raises(hedgerow.DeadlineExceeded):
            while await take(call):
                pass
    assert all(arrival.timeout <= 0.3 for arrival in witness.arrivals) and spans.reasons == ["deadline"] * 2


@pytest.mark.parametrize("reads", [0, 1, 20, None])
async def test_every_attempt_gets_the_whole_request_stream(connect, witness, reads):
    failure = Step("unavailable", reads=reads)
    stub = connect(Policy(budget=None, retry=Retry(initial_backoff=0.001))).stub
    for _ in range(10):
        witness.script(failure, failure, Step(), failure, failure)
        assert await upload(stub.Upload, notes(50)) == "+".join(numbers(50))
        assert await drain(stub.Chat(notes(50))) == numbers(50)
    assert witness.count == 60
    assert all(arrival.body == numbers(50) for arrival in witness.arrivals if arrival.whole)


async def test_a_retry_starts_while_the_caller_has_nothing_to_send(adapter, connect, witness):
    witness.script(Step("unavailable", reads=1))
    call = connect().stub.Chat(paced(adapter, 1, 2))
    watch = Stopwatch()
    assert await take(call) == "0" and watch.seconds < 1.9
    call.cancel()


async def test_past_the_buffer_the_call_goes_on_once(connect, witness, spans):
    witness.script(Step(), DOWN, DOWN)
    stub = connect().stub
    assert await upload(stub.Upload, notes(30, 10_000)) == "+".join(numbers(30))
    assert await upload(stub.Upload, notes(30, 10_000)) is UNAVAILABLE
    assert (witness.count, spans.reasons) == (2, ["ok", "committed"])
    assert await upload(connect(replay_limit=400_000).stub.Upload, notes(30, 10_000)) == "+".join(numbers(30))


async def test_a_write_stream_runs_once(connect, witness):
    witness.script(DOWN)
    assert (await upload(connect().stub.Append, notes(2)), witness.count) == (UNAVAILABLE, 1)


async def test_flow_control_survives(adapter, connect, witness):
    witness.script(Step(reads=1, delay=30))
    taken = []
    method = connect().stub.Upload
    call = getattr(method, "future", method)(taken.append(1) or note for note in notes(2000, 100_000))
    await asyncio.sleep(0.7)
    assert 0 < len(taken) < 500
    call.cancel()
    await eventually(lambda: witness.arrivals[0].cancelled)


async def test_a_failing_request_iterator_never_looks_like_a_whole_upload(connect, witness, caplog):
    def failing():
        yield Note(text="0")
        time.sleep(0.1)
        raise KeyError

    try:
        result = await upload(connect().stub.Upload, failing())
    except asyncio.CancelledError:
        result = grpc.StatusCode.UNKNOWN
    assert result is grpc.StatusCode.UNKNOWN and witness.count <= 1
    assert "iterat" in caplog.text
    caplog.clear()


@pytest.mark.parametrize("adapter", ASYNC)
async def test_read_and_write_style(connect, witness):
    witness.script(Step("unavailable", reads=1), Step(), Step("unavailable", reads=2))
    stub = connect().stub
    chat = stub.Chat()
    await chat.wait_for_connection()
    for note in notes(3):
        await chat.write(note)
        assert (await chat.read()).text == note.text
    await chat.done_writing()
    assert await chat.read() is grpc.aio.EOF and await chat.code() is OK
    with pytest.raises(asyncio.InvalidStateError):
        await chat.write(Note())

    call = stub.Upload()
    for text in numbers(5):
        await call.write(Note(text=text))
    await call.done_writing()
    assert ((await call).text, witness.count) == ("0+1+2+3+4", 4)


@pytest.mark.parametrize("adapter", ASYNC)
async def test_a_write_to_a_failed_call_does_not_hang(connect, witness):
    witness.script(Step("not_found", reads=0))
    call = connect().stub.Upload()
    with pytest.raises((grpc.RpcError, asyncio.InvalidStateError)):
        for note in notes(10_000):
            await call.write(note)
    assert await call.code() is grpc.StatusCode.NOT_FOUND


async def test_bad_metadata_is_an_error_and_no_hang(connect, witness, spans):
    stub, bad = connect().stub, [("Bad Key", "1")]
    for call in (stub.Download(Note(), metadata=bad), stub.Chat(notes(1), metadata=bad)):
        assert await asyncio.wait_for(ask(call.code), 5) is not OK
    assert witness.count == 0 and spans.all_ended()


async def test_streams_leave_no_thread_or_task(connect, witness):
    witness.script(*[Step("unavailable", reads=1), Step()] * 3, HANG)
    stub, tasks = connect().stub, asyncio.all_tasks()
    for _ in range(3):
        await drain(stub.Chat(notes(5)))
    call = stub.Chat(notes(5))
    await eventually(lambda: witness.count == 7)
    call.cancel()

    def ours():
        names = [thread.name for thread in threading.enumerate()]
        return [
            name
            for name in names
            if name == "hedgerow-attempt" or "ForkManagedThread" in name or "consume" in name
        ]

    await eventually(lambda: not ours() and asyncio.all_tasks() == tasks)
