"""Programs that a deadline or a departure could damage, each beside the same program without Hedgerow."""

import asyncio
import contextlib
import threading
import time

import grpc
import httpx
import pytest

import hedgerow
import hedgerow_grpc
import hedgerow_http
from hedgerow._base import wire
from tests.support import eventually
from tests.support.servers import ALL_KINDS, ASYNC_KINDS, GRPC_KINDS, grpc_serving, serving
from tests.support.witness import DOWN, HANG, HttpWitness, Step

LIMIT = 0.25
PAST_IT = LIMIT + 0.1

every_kind = pytest.mark.parametrize("kind", ALL_KINDS)
async_kinds = pytest.mark.parametrize("kind", ASYNC_KINDS)


@pytest.fixture(params=[False, True], ids=["hedgerow", "control"])
def bare(request):
    return request.param


@pytest.fixture
def bank():
    with contextlib.closing(HttpWitness()) as witness:
        yield witness


@pytest.fixture
def blocking(bank, bare):
    with httpx.Client(base_url=bank.address, verify=False) as client:
        yield client if bare else hedgerow_http.intercept_client(client)


@pytest.fixture
async def awaiting(bank, bare):
    async with httpx.AsyncClient(base_url=bank.address, verify=False) as client:
        yield client if bare else hedgerow_http.intercept_client(client)


def steps(bank):
    return [arrival.method.partition("/")[2] for arrival in bank.arrivals if not arrival.cancelled]


def impatiently(kind, ask, method):
    """As a stock client of the protocol states its limit."""
    if kind in GRPC_KINDS:
        return ask(method=method, timeout=LIMIT)
    return ask([(wire.TIMEOUT, str(int(LIMIT * 1000)))], method)


@every_kind
async def test_a_charge_that_outlasts_the_deadline_is_recorded(kind, bare, bank, blocking):
    bank.script(Step(delay=PAST_IT))

    def pay():
        try:
            blocking.post("/charge")
            blocking.post("/record")
        except httpx.HTTPError:
            blocking.post("/refund")
            raise

    async with serving(kind, pay, bare=bare) as ask:
        await impatiently(kind, ask, "POST")
        await eventually(lambda: bank.count == 2)
    assert steps(bank) == ["charge", "record"]


@pytest.mark.parametrize(
    ("kind", "shielded", "bare"),
    [*((kind, False, False) for kind in ASYNC_KINDS), ("grpc-aio", True, False), ("grpc-aio", True, True)],
)
async def test_so_is_an_async_one(kind, shielded, bare, bank, awaiting):
    bank.script(Step(delay=PAST_IT))
    done = []

    async def pay():
        async with hedgerow.deadline(30):
            await awaiting.post("/charge")
        await awaiting.get("/rate")
        done.append(await awaiting.post("/record"))

    async def shield():
        await asyncio.shield(pay())

    async with serving(kind, shield if shielded else pay, bare=bare) as ask:
        await impatiently(kind, ask, "POST")
        await eventually(lambda: done)
    assert steps(bank) == ["charge", "rate", "record"]


@every_kind
async def test_a_read_frees_its_lock_after_the_deadline(kind, bare, bank, blocking):
    def report():
        blocking.post("/lock")
        try:
            time.sleep(PAST_IT)
        finally:
            blocking.post("/unlock")

    async with serving(kind, report, bare=bare) as ask:
        await impatiently(kind, ask, "GET")
        await eventually(lambda: bank.count == 2)
    assert steps(bank) == ["lock", "unlock"]


@async_kinds
@pytest.mark.parametrize("bare", [False])
@pytest.mark.parametrize("stopped_by", ["cancelling", "its call"])
async def test_a_stopped_reads_clean_up_runs_to_its_end(kind, stopped_by, bank, awaiting):
    slow_unlock, done = Step(delay=0.1), []
    bank.script(*([HANG] if stopped_by == "its call" else []), then=slow_unlock)

    async def report():
        try:
            await (awaiting.get("/slow") if stopped_by == "its call" else asyncio.sleep(30))
        finally:
            await asyncio.sleep(0.05)  # clean-up that Hedgerow cannot see
            done.append((await awaiting.post("/unlock")).status_code)

    async with serving(kind, report, timeout=LIMIT) as ask:
        assert (await ask()).answer == "deadline"
        await eventually(lambda: done)
    assert done == [200]


@async_kinds
@pytest.mark.parametrize("stated", [False, True])
async def test_a_worker_outlives_the_read_that_started_it(kind, stated, bare, bank, awaiting):
    workers, ended = [], asyncio.Event()

    async def worker():
        await ended.wait()
        await awaiting.post("/event")
        await asyncio.sleep(0.25)
        return await awaiting.get("/config")

    async def page():
        workers.append(asyncio.create_task(worker()))
        try:
            await asyncio.sleep(PAST_IT)
        finally:
            ended.set()

    async with serving(kind, page, bare=bare, grace=0.1) as ask:
        asking = asyncio.create_task(ask([(wire.TIMEOUT, "60000")] if stated else []))
        await eventually(lambda: workers)
        asking.cancel()
        await workers[0]
    assert steps(bank) == ["event", "config"]


@async_kinds
async def test_a_post_that_a_handler_leaves_running_finishes(kind, bare, bank, awaiting):
    bank.script(Step(delay=PAST_IT))
    tasks = []

    async def page():
        tasks.append(asyncio.create_task(awaiting.post("/audit")))
        await eventually(lambda: bank.count)

    async with serving(kind, page, bare=bare, grace=0) as ask:
        assert (await impatiently(kind, ask, "GET")).answer == "ok"
        assert (await tasks[0]).status_code == 200


@pytest.mark.parametrize("kind", ["asgi-inside", "aiohttp"])
@pytest.mark.parametrize(
    ("bare", "headers", "options", "saved"),
    [
        (True, [], {}, True),
        (False, [], {}, True),
        (False, [("x-envoy-expected-rq-timeout-ms", "15000")], {}, True),
        (False, [(wire.TIMEOUT, "15000")], {}, True),
        (False, [], {"cancel_on_disconnect": True}, False),
    ],
)
async def test_a_client_that_leaves_cancels_nothing(kind, bare, headers, options, saved, bank, awaiting):
    bank.script(Step(delay=0.5))
    ended = []

    async def callback():
        try:
            await awaiting.get("/spend")
            await awaiting.post("/save")
        finally:
            ended.append(True)

    async with serving(kind, callback, bare=bare, **options) as ask:
        asking = asyncio.create_task(ask(headers))
        await eventually(lambda: bank.count)
        asking.cancel()
        await eventually(lambda: ended)
    assert ("save" in steps(bank)) == saved


# Without this, a handler whose caller's time is up is not cancelled at all.
CANCELLING = {"safety": {"GET /work/*": "read"}}


async def directly(work):
    await work


async def through_wait(work):
    await asyncio.wait([asyncio.create_task(asyncio.wait_for(work, 5))])


async def in_a_group(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work)


async def beside_other_work(work):
    async def member(group, done):
        await work
        done.set()

    async with asyncio.TaskGroup() as group:
        group.create_task(member(group, done := asyncio.Event()))
        await done.wait()


@pytest.mark.parametrize(
    ("kind", "wait"),
    [
        *(("aiohttp", wait) for wait in (directly, in_a_group)),
        *(("asgi-inside", wait) for wait in (directly, asyncio.gather, through_wait, beside_other_work)),
    ],
)
async def test_nothing_is_closed_under_a_running_thread(kind, bare, wait):
    events, answered = [], threading.Event()

    def query():
        answered.wait(PAST_IT if bare else 5)
        time.sleep(0.05)
        events.append("used")

    async def report():
        try:
            await wait(asyncio.to_thread(query))
        finally:
            events.append("closed")

    async with serving(kind, report, bare=bare, **CANCELLING) as ask:
        await impatiently(kind, ask, "GET")
        answered.set()
        await eventually(lambda: len(events) == 2)
    assert events == ["used", "closed"]


@pytest.mark.parametrize("kind", ["asgi-inside", "aiohttp"])
async def test_a_read_that_times_out_does_not_cancel_a_task_that_others_share(kind, bare):
    connected = asyncio.Event()
    connecting = asyncio.create_task(connected.wait())

    async def page():
        await connecting

    async with serving(kind, page, bare=bare, **CANCELLING) as ask:
        asyncio.get_running_loop().call_later(PAST_IT + 0.1, connected.set)
        await impatiently(kind, ask, "GET")
        assert (await ask()).answer == "ok"


async def test_a_read_that_times_out_does_not_cancel_a_future_that_another_awaits(bare):
    token = asyncio.get_running_loop().create_future()

    async def page():
        await token

    async with serving("asgi-inside", page, bare=bare, **CANCELLING) as ask:
        patient = asyncio.create_task(page())
        asyncio.get_running_loop().call_later(PAST_IT + 0.1, token.set_result, None)
        await impatiently("asgi-inside", ask, "GET")
        await asyncio.wait([patient])
    assert not patient.cancelled()


@pytest.mark.parametrize("kind", ["asgi-inside", "aiohttp"])
async def test_a_browser_that_leaves_does_not_cancel_a_task_that_others_share(kind, bare):
    token, waiting = asyncio.get_running_loop().create_future(), []

    async def page():
        waiting.append(True)
        await token

    async with serving(kind, page, bare=bare) as ask:
        leaving, staying = asyncio.create_task(ask()), asyncio.create_task(ask())
        await eventually(lambda: len(waiting) == 2)
        leaving.cancel()
        await asyncio.sleep(0.2)  # a departure is noticed well within this
        token.set_result(None)
        assert (await staying).answer == "ok"


@pytest.mark.parametrize("kind", GRPC_KINDS)
async def test_grpcios_own_retries_charge_once(kind, bare, bank, blocking, caplog):
    bank.script(Step(), then=DOWN)
    config = """{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 3, "backoffMultiplier": 1,
        "initialBackoff": "0.01s", "maxBackoff": "0.01s", "retryableStatusCodes": ["UNAVAILABLE"]}}]}"""

    def pay():
        blocking.post("/charge")
        blocking.post("/record").raise_for_status()

    async with (
        serving(kind, pay, bare=bare) as ask,
        grpc.aio.insecure_channel(ask.address, [("grpc.service_config", config)]) as channel,
    ):
        assert await channel.unary_unary("/test.Test/Change")(b"").code() is grpc.StatusCode.UNKNOWN
    assert steps(bank) == ["charge", "record"]
    assert any(record.levelname in ("WARNING", "ERROR") for record in caplog.records)


@pytest.mark.parametrize("kind", ["asgi-inside", "flask", "aiohttp"])
async def test_a_write_that_relays_a_vendors_429_runs_once(kind, bare, bank, blocking):
    bank.script(then=Step("rate_limited", wait=0.01))
    orders = []

    def order():
        orders.append(blocking.post("/vendor"))
        return "rate_limited", {"retry-after-ms": "10"}

    async with serving(kind, order, bare=bare) as ask, httpx.AsyncClient(verify=False) as caller:
        caller = caller if bare else hedgerow_http.intercept_client(caller)
        assert (await caller.post(f"{ask.address}/work/1")).status_code == 429
    assert len(orders) == 1


@pytest.mark.parametrize("kind", GRPC_KINDS)
async def test_a_leafs_oversized_answer_is_a_final_error(kind, bare):
    runs = []
    leaf = {
        "Big": grpc.unary_unary_rpc_method_handler(lambda request, context: runs.append(1) or bytes(2000))
    }
    policy = {"test.Test/*": hedgerow.Policy(safety="read")}

    def dial(address):
        channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", 1000)])
        return channel if bare else hedgerow_grpc.intercept_channel(channel, policy)

    async with grpc_serving("grpc", leaf, bare=True) as plain:
        with dial(plain.address) as below:
            async with serving(kind, lambda: below.unary_unary("/test.Test/Big")(b""), bare=bare) as ask:
                with dial(ask.address) as above, pytest.raises(grpc.RpcError) as caught:
                    await asyncio.to_thread(above.unary_unary("/test.Test/Work"), b"")
    assert (caught.value.code(), len(runs)) == (grpc.StatusCode.UNKNOWN, 1)


@contextlib.asynccontextmanager
async def chain(kind, work):
    """Three servers. Each runs `work(call_next)`, where that is a plain write to the next, or None."""
    async with contextlib.AsyncExitStack() as stack:
        call_next = None
        for _ in range(3):
            ask = await stack.enter_async_context(serving(kind, lambda call=call_next: work(call)))
            if kind in GRPC_KINDS:
                channel = hedgerow_grpc.intercept_channel(grpc.insecure_channel(ask.address))
                method = stack.enter_context(channel).unary_unary("/test.Test/Change")
                call_next = lambda method=method: method(b"")  # noqa: E731
            else:
                client = stack.enter_context(hedgerow_http.intercept_client(httpx.Client(verify=False)))
                call_next = lambda client=client, ask=ask: client.post(f"{ask.address}/work/1")  # noqa: E731
        yield ask


@every_kind
async def test_along_a_chain_of_plain_writes_the_time_told_shrinks(kind):
    told = []

    def work(call_next):
        told.append(hedgerow.remaining())
        if call_next:
            call_next()

    async with chain(kind, work) as ask:
        assert (await ask([(wire.TIMEOUT, "5000")], "POST")).answer == "ok"
    assert 5 > told[0] > told[1] > told[2] > 3


@every_kind
@pytest.mark.parametrize("bare", [False])
async def test_a_read_still_stops_at_the_deadline(kind, bank, blocking):
    bank.script(then=HANG)
    errors = []

    def search():
        for _ in range(2):
            try:
                blocking.get("/index")
            except hedgerow.DeadlineExceeded as error:
                errors.append(error)
        raise errors[-1]

    async with serving(kind, search) as ask:
        assert (await impatiently(kind, ask, "GET")).answer == "deadline"
        await eventually(lambda: len(errors) == 2)
    assert bank.count == 1


@async_kinds
async def test_a_read_whose_time_ran_out_behind_a_busy_handler_does_not_start(kind):
    left = []

    async def work():
        left.append(hedgerow.remaining())
        time.sleep(0.25)

    async with serving(kind, work) as ask:
        await asyncio.gather(*(ask([("x-request-timeout-ms", "200")]) for _ in range(5)))
    assert left and min(left) > 0
