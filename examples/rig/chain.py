"""Starts the shop's three processes, and drives them as its shoppers."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass

import httpx

import hedgerow
import hedgerow.testing
from examples.rig import by_hand, processes
from examples.rig.faults import Arrival, Faults
from examples.rig.spans import RecentSpans, Span
from examples.shop import shopper
from examples.shop.metrics import serve_metrics
from examples.shop.tracing import tracer_provider

SERVICES = ("edge", "orders", "inventory")
HEDGEROW, BY_HAND, NO_KEYS, IN_LINE = "Hedgerow", "by hand", "Hedgerow, no keys", "Hedgerow, all in line"
POLICIES = {
    HEDGEROW: shopper.POLICY,
    NO_KEYS: hedgerow.Policy(),
    IN_LINE: hedgerow.Policy(rate_limit=hedgerow.RateLimit()),
}
SETTLE_SECONDS = 20


@dataclass
class Answer:
    """`response` is None if the shopper got an error in its place."""

    response: httpx.Response | None
    seconds: float

    @property
    def ok(self):
        return self.response is not None and self.response.is_success


@dataclass
class Run:
    """What the shoppers got, and what arrived at each service."""

    answers: list[Answer]
    edge: list[Arrival]
    orders: list[Arrival]
    inventory: list[Arrival]
    failed_at_inventory: int  # attempts, by the count of orders

    @property
    def successes(self):
        return sum(answer.ok for answer in self.answers)


class Chain:
    def __init__(self):
        self.addresses = {HEDGEROW: {}, BY_HAND: {}}
        self._children = {}
        self._spans = RecentSpans()
        self._provider = tracer_provider("shopper")
        self._provider.add_span_processor(self._spans)
        self._meters = self._metrics_server = None

    async def start(self):
        environment = os.environ | {"no_grpc_proxy": "127.0.0.1", "GRPC_VERBOSITY": "ERROR"}
        for service in SERVICES:
            command = [sys.executable, "-m", "examples.rig.worker", service]
            self._children[service] = processes.start(
                command, stdout=subprocess.PIPE, text=True, env=environment
            )
        below = []
        for service in reversed(SERVICES):
            below = self._ask(service, f"start_{service}", *below)
            self.addresses[HEDGEROW][service], self.addresses[BY_HAND][service] = below
        for variant in (HEDGEROW, BY_HAND):  # so that no run pays for connecting
            await self.run(["GET /products/spade"] * 12, variant, at_once=4)

    def start_metrics(self):
        """Turn metrics on in all four processes, and give the address to scrape for each."""
        self._meters, self._metrics_server = serve_metrics("shopper", 0)
        addresses = {service: self._ask(service, "start_metrics", service) for service in SERVICES}
        return addresses | {"shopper": f"127.0.0.1:{self._metrics_server.server_port}"}

    def stop(self):
        processes.stop(*self._children.values())
        self._provider.shutdown()
        if self._metrics_server is not None:
            self._meters.shutdown()
            self._metrics_server.shutdown()
            self._metrics_server.server_close()

    def reset(self, **faults):
        """Give the named services their faults and heal the others. Counts and budgets start afresh."""
        hedgerow.testing.reset()
        self._spans.take()
        for service in SERVICES:
            self._ask(service, "reset", vars(faults.get(service, Faults())))

    async def run(
        self, requests, variant=HEDGEROW, *, at_once=1, pause=0, deadline=None, progress=None, **faults
    ):
        """Send requests such as "GET /products/spade" under `faults`, which are named by service."""
        self.reset(**faults)
        waiting, answers = iter(requests), []

        async def shop(client):
            for request in waiting:
                answers.append(await _send(client, request, variant, deadline))
                if progress:
                    progress()
                await asyncio.sleep(pause)

        async with self._client(variant) as client, asyncio.TaskGroup() as shoppers:
            for _ in range(at_once):
                shoppers.create_task(shop(client))
        arrivals = await self.arrivals()
        return Run(answers, **arrivals, failed_at_inventory=self._ask("orders", "failed_attempts"))

    async def stock(self, variant=HEDGEROW):
        run = await self.run(["GET /products/spade"], variant)
        return run.answers[0].response.json()["in_stock"]

    async def arrivals(self):
        """By service, once all have finished their work, which may be after the shoppers left."""
        async with asyncio.timeout(SETTLE_SECONDS):
            while True:
                found = {each: [Arrival(**row) for row in self._ask(each, "arrivals")] for each in SERVICES}
                await asyncio.sleep(0.02)  # also lets the servers end their spans
                if all(arrival.ended for arrivals in found.values() for arrival in arrivals):
                    return found

    def spans(self):
        """The latest spans of the last run, from all four processes."""
        return self._spans.take() + [Span(**row) for each in SERVICES for row in self._ask(each, "spans")]

    def _client(self, variant):
        if variant == BY_HAND:
            return by_hand.create_client(self.addresses[BY_HAND]["edge"])
        return shopper.create_client(
            self.addresses[HEDGEROW]["edge"], POLICIES[variant], self._provider, self._meters
        )

    def _ask(self, service, *command):
        child = self._children[service]
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(command), file=child.stdin, flush=True)
        if not (line := child.stdout.readline()):
            raise ChildProcessError(f"The {service} service ended early.")
        return json.loads(line)


async def _send(client, request, variant, deadline):
    limit = asyncio.timeout if variant == BY_HAND or deadline is None else hedgerow.deadline
    started = time.monotonic()
    try:
        async with limit(deadline):
            response = await client.request(*request.split())
    except (httpx.HTTPError, TimeoutError):
        response = None
    return Answer(response, time.monotonic() - started)


@contextlib.asynccontextmanager
async def running_chain():
    chain = Chain()
    try:
        await chain.start()
        yield chain
    finally:
        chain.stop()
