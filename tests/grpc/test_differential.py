"""The same random use of a bare and an intercepted channel gives the same results and types of error.

Set HEDGEROW_SEEDS to run more seeds than the suite does.
"""

import asyncio
import dataclasses
import inspect
import os
import queue
import random

import grpc
import pytest

from hedgerow import Hedge, Policy
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub
from tests.support import eventually
from tests.support.adapters import grpc_channel
from tests.support.witness import Step

SEEDS = int(os.environ.get("HEDGEROW_SEEDS", 25))
STATUS = ["done", "cancelled", "details", "trailing_metadata"]


@dataclasses.dataclass
class Plan:
    method: str
    step: Step
    iterate: bool  # asyncio: `async for`, in place of `read`
    actions: list


def make_plan(chance, hears_of_close):
    """Leaves out an action that would block for good, and settles each race before an action can see it."""
    method = chance.choice(["Read", "Download", "Upload", "Chat"])
    uploads, downloads = method in ("Upload", "Chat"), method in ("Download", "Chat")
    step = Step(initial=chance.choice([None, (("x-hello", "1"),)]))
    if method != "Chat":
        step.answer, step.delay = chance.choice(["ok", "ok", "not_found"]), chance.choice([0, 0, 0, 30])
        step.headers, step.messages = (("x-bye", "1"),), chance.randrange(4) if downloads else None
    actions, unread, sending, stopped = [], 0 if step.delay else step.messages or 0, uploads, False
    for _ in range(chance.randint(2, 9)):
        answered = not (sending or step.delay or stopped)
        ends = stopped or (answered and not unread)
        choices = ["pause", "cancel", "call again"]
        choices += ["close"] * (hears_of_close or not (answered and unread))
        choices += ["write", "write", "write", "done_writing", "done_writing"] * uploads
        choices += ["read"] * 4 * (downloads and bool(unread or ends))
        choices += ["status", "result"][: 2 - downloads] * 2 * ends
        # grpcio's asyncio calls can lose the headers of a call that ends as soon as it has sent them.
        choices += ["initial_metadata"] * bool(step.initial and downloads and not stopped and not answered)
        choices += ["done"] * (not ends)
        action = chance.choice(choices)
        if ends and action not in ("read", "result", "pause"):
            actions.append("code")
        actions += STATUS[: 2 if stopped else 4] if action == "status" else [action]
        if action in ("cancel", "close"):
            actions.append("code")
            stopped = True
        unread += (action == "write" and sending and downloads) - (action == "read" and unread > 0)
        sending &= action != "done_writing"
    return Plan(method, step, chance.random() < 0.5, actions)


def described(value):
    if isinstance(value, grpc.RpcError):
        aio = isinstance(value, grpc.aio.AioRpcError)
        if value.code() is grpc.StatusCode.CANCELLED:  # the rest depends on how far the call had got
            return "RpcError", aio, value.code()
        return "RpcError", aio, value.code(), value.details(), described(value.trailing_metadata())
    if isinstance(value, BaseException):
        return type(value)
    if isinstance(value, tuple | grpc.aio.Metadata):
        return isinstance(value, tuple), [tuple(pair) for pair in value]
    return value.text if isinstance(value, Note) else value


class Blocking:
    def __init__(self, channel, plan):
        self.close, self.stub, self.requests = channel.close, WitnessStub(channel), queue.SimpleQueue()
        method = getattr(self.stub, plan.method)
        request = iter(self.requests.get, None) if plan.method in ("Upload", "Chat") else Note(text="a")
        self.call = getattr(method, "future", method)(request)

    def __getattr__(self, name):
        return getattr(self.call, name)

    def write(self):
        self.requests.put(Note(text="w"))

    def done_writing(self):
        self.requests.put(None)

    def read(self):
        return next(self.call, "the end")

    def call_again(self):
        self.stub.Put.future(Note()).cancel()
        self.stub.Download(Note()).cancel()


class Awaiting:
    def __init__(self, channel, plan):
        self.close, self.stub, self.note = channel.close, WitnessStub(channel), Note()
        self.call = getattr(self.stub, plan.method)(*[Note(text="a")][plan.method in ("Upload", "Chat") :])
        self.iterate, self.over = plan.iterate, False

    def __getattr__(self, name):
        return getattr(self.call, name)

    async def write(self):
        self.note.text += "w"  # one object for every message, as grpcio allows
        await self.call.write(self.note)

    async def read(self):
        if self.over:  # what an iterator does after its error is Python's affair
            return None
        self.over = True
        message = await (anext(aiter(self.call), "the end") if self.iterate else self.call.read())
        self.over = False
        return message

    async def result(self):
        return await self.call

    async def call_again(self):
        await self.stub.Put(Note()).wait_for_connection()


async def play(channel, plan, witness):
    aio, seen = isinstance(channel, grpc.aio.Channel), []
    witness.script(then=lambda: plan.step if witness.arrivals[-1].method == plan.method else Step())
    user = (Awaiting if aio else Blocking)(channel, plan)

    async def act(action):
        try:
            if action == "pause":
                return await asyncio.sleep(0.01)
            function = getattr(user, action.replace(" ", "_"))
            result = function() if aio else await asyncio.to_thread(function)
            return await result if inspect.isawaitable(result) else result
        except (Exception, asyncio.CancelledError) as error:
            return error

    try:
        for action in plan.actions:
            done, _ = await asyncio.wait([asyncio.create_task(act(action))], timeout=10)
            assert done, f"{action} hangs after {seen} in {plan}"
            seen.append((action, described(done.pop().result())))
    finally:
        await act("close")
        await act("done_writing") if not aio else None
    return seen


class Passing(grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor):
    def intercept_unary_unary(self, continuation, details, request):
        return continuation(details, request)

    intercept_unary_stream = intercept_unary_unary


@pytest.mark.parametrize("adapter", ["grpc-plain", "grpc-interceptor", "grpc-aio", "grpc-aio-interceptors"])
async def test_an_intercepted_channel_does_as_a_bare_one(adapter, witness, spans):
    differences = []
    for seed in range(SEEDS):
        chance = random.Random(seed)
        plan = make_plan(chance, hears_of_close=adapter != "grpc-interceptor")
        bare = (grpc.aio if "aio" in adapter else grpc).insecure_channel(witness.address)
        policy = Policy(hedge=Hedge(delay=20) if adapter != "grpc-interceptor" and seed % 2 else None)
        if adapter == "grpc-interceptor":  # grpcio wraps what any interceptor raises
            WitnessStub(bare)  # else grpcio crashes on a method's first use after `close`
            bare = grpc.intercept_channel(bare, Passing())
        expected = await play(bare, plan, witness)
        ours = grpc_channel(adapter, [witness.address], policy, tracer_provider=spans.provider)
        if (seen := await play(ours, plan, witness)) != expected:
            first = next(n for n, pair in enumerate(seen) if pair != expected[n])
            differences.append(
                f"seed {seed}, {plan.method}, {plan.step.answer}, {plan.actions[: first + 1]}: "
                f"{seen[first][1]} for {expected[first][1]}"
            )
    assert not differences, "\n".join(differences)
    await eventually(spans.all_ended)
