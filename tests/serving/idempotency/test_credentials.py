"""Keyed requests that are refused for their credentials, and the `caller` that checks them."""

import asyncio
from typing import Annotated

import fastapi
import grpc
import httpx
import pytest
import sqlalchemy

import hedgerow.sqlalchemy
import hedgerow_http
from tests.serving.idempotency.servers import Failing, grpc_caller, http_caller, http_serving
from tests.support.witness import HttpWitness
from tests.test_sqlalchemy import postgres  # noqa: F401

pytestmark = pytest.mark.parametrize("store", ["sqlite"], indirect=True)
alone_or_not = pytest.mark.parametrize("outer", [(), None], ids=["behind-hedgerow", "alone"])


@pytest.fixture(scope="module")
def send():
    """Makes a call through an intercepted client."""
    witness = HttpWitness()
    with hedgerow_http.intercept_client(httpx.Client(base_url=witness.address)) as client:
        yield lambda method: client.request(method, "/other").raise_for_status()
    witness.close()


@alone_or_not
@pytest.mark.parametrize("refusal", ["unauthenticated", "forbidden"])
async def test_a_refusal_gives_the_key_back_if_the_handler_only_read(start, work, send, outer, refusal):
    one, other = await start(outer=outer), await start(outer=outer)
    succeed, work.then = work.then, lambda text: send("GET") and Failing(refusal)
    assert (await one.ask()).means(refusal)
    work.then = succeed
    assert [(await other.ask()).text for _ in range(2)] == ["tea #2", "tea #2"]


@alone_or_not
async def test_a_refusal_is_stored_if_the_handler_may_have_written(start, work, send, outer):
    server = await start(outer=outer)
    protected = hedgerow.protect(on=OSError, safety="read")(lambda: send("POST"))
    for key, write in {"call": lambda: send("POST"), "protected": protected}.items():
        work.then = lambda text, write=write: (write(), Failing("forbidden"))[1]
        first, again = await server.ask(key, key), await server.ask(key, key)
        assert first.means("forbidden") and again.means("forbidden") and again.replayed, key
    assert work.runs == ["call", "protected"]


@pytest.mark.parametrize("kind", ["asgi"])
async def test_a_refusal_is_stored_after_a_commit_but_not_after_a_rollback(start, work, postgres):  # noqa: F811
    """One test, so that PostgreSQL starts once."""
    engine = hedgerow.sqlalchemy.intercept_engine(
        sqlalchemy.create_engine(f"postgresql+psycopg://{postgres.address}")
    )

    def refuse(text):
        with engine.connect() as connection:
            connection.exec_driver_sql("INSERT INTO notes (n) VALUES (1)")
            connection.commit() if text == "commit" else connection.rollback()
        return Failing("forbidden")

    work.then = refuse
    for service, outer in {"behind-hedgerow": (), "alone": None}.items():
        server = await start(service=service, outer=outer)
        for text in ("commit", "roll back"):
            assert (await server.ask(text, text)).means("forbidden")
            assert (await server.ask(text, text)).replayed == (text == "commit")
    engine.dispose()
    assert postgres.ask("SELECT count(*) FROM notes") == 2


async def test_a_call_that_checks_the_token_is_not_the_handlers_write(start, work, send):
    server = await start(caller=lambda source: send("POST") and "ann")
    succeed, work.then = work.then, lambda text: Failing("forbidden")
    assert (await server.ask()).means("forbidden")
    work.then = succeed
    assert (await server.ask()).text == "tea #2"


@pytest.mark.parametrize("kind", ["asgi", "grpc-aio", "grpc-aio-def"])
async def test_the_caller_function_may_be_async(start, kind, work):
    loop = asyncio.get_running_loop()

    async def caller(source):
        await asyncio.sleep(0)
        assert asyncio.get_running_loop() is loop
        return (http_caller if kind == "asgi" else grpc_caller)(source)

    server = await start(caller=caller)
    assert [(await server.ask(user=user)).text for user in ("ann", "bob", "ann")] == [
        "tea #1",
        "tea #2",
        "tea #1",
    ]
    assert (await server.ask(user=None)).means("no_caller")


@pytest.mark.parametrize(
    ("kind", "is_async"),
    [("grpc", False), *((kind, each) for kind in ("grpc-aio", "grpc-aio-def") for each in (False, True))],
)
async def test_a_caller_function_that_aborts_refuses_the_request_and_no_other(start, work, is_async):
    def check(context):
        if grpc_caller(context) == "eve":
            return context.abort(grpc.StatusCode.UNAUTHENTICATED, "Expired.")

    def plain(context):
        check(context)
        return "ann"

    async def awaiting(context):
        if aborting := check(context):
            await aborting
        return "ann"

    server = await start(caller=awaiting if is_async else plain)
    got = await server.ask(user="eve")
    assert (got.answer, got.text, got.stop, work.runs) == ("UNAUTHENTICATED", "Expired.", False, [])
    assert (await server.ask()).text == "tea #1"


async def test_a_replay_fails_the_dependency_that_the_route_would_fail(stack, store):
    tokens, orders, app = {"old": "ann"}, [], fastapi.FastAPI()

    async def account(request: fastapi.Request):
        if (token := request.headers["authorization"]) not in tokens:
            raise fastapi.HTTPException(401, "Expired.", {"www-authenticate": "Bearer"})
        return tokens[token]

    @app.post("/write")
    async def place(name: Annotated[str, fastapi.Depends(account)]):
        orders.append(name)
        return len(orders)

    app.add_middleware(
        hedgerow_http.IdempotencyMiddleware,
        store=store.url,
        caller=lambda scope: account(fastapi.Request(scope)),
    )
    server = await stack.enter_async_context(http_serving(app))
    assert (await server.ask(headers=[("authorization", "old")])).text == "1"
    tokens["new"] = tokens.pop("old")
    for key in ("k", None):
        got = await server.ask(key, headers=[("authorization", "old")])
        assert (got.answer, got.headers["www-authenticate"]) == (401, "Bearer") and "Expired." in got.text
    assert (await server.ask(headers=[("authorization", "new")])).replayed and orders == ["ann"]
