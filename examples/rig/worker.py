"""The process of one service. It serves twice: with Hedgerow, and with hand-written loops.

It obeys one line of JSON at a time from its standard input, and ends when that closes. So it cannot outlive
its parent, however the parent ends.
"""

import asyncio
import functools
import json
import logging
import os
import socket
import sys
import tempfile

import uvicorn
from opentelemetry import metrics, trace
from starlette.middleware import Middleware

import hedgerow.testing
from examples.rig import by_hand
from examples.rig.faults import Faults, Witness
from examples.rig.injectors import AioInjector, AsgiInjector, BlockingInjector
from examples.rig.spans import RecentSpans
from examples.shop import edge, inventory, orders
from examples.shop.metrics import serve_metrics
from examples.shop.tracing import tracer_provider

REPLICAS = 3


class Replica:
    """One server of the inventory, which can die and return at the same address."""

    def __init__(self, create_server, witness, number):
        self._create_server = functools.partial(create_server, [BlockingInjector(witness, number)])
        self._number = number
        self._server = None
        self.address = "127.0.0.1:0"
        self.obey(Faults())

    def obey(self, faults):
        dead = faults.script == "dead" and faults.reach(self._number)
        if dead and self._server is not None:
            self._server.stop(0).wait()
            self._server = None
        elif not dead and self._server is None:
            self._server = self._create_server()
            self.address = f"127.0.0.1:{self._server.add_insecure_port(self.address)}"
            self._server.start()


class Worker:
    """Its public methods are the commands. Starting a service gives the addresses of each variant."""

    def __init__(self, key_store, spans, attempts):
        self._key_store = key_store
        self._spans = spans
        self._attempts = attempts
        self._replicas = []
        self._witness = Witness()
        self._servers = []
        self._tasks = []

    async def start_inventory(self):
        variants = (
            functools.partial(inventory.create_server, inventory.Inventory(), self._key_store),
            functools.partial(by_hand.create_inventory, inventory.Inventory()),
        )
        replicas = [
            [Replica(create, self._witness, number) for number in range(REPLICAS)] for create in variants
        ]
        self._replicas = [replica for variant in replicas for replica in variant]
        return [[replica.address for replica in variant] for variant in replicas]

    async def start_orders(self, below, below_by_hand):
        injectors = [AioInjector(self._witness)]
        self._servers = [
            orders.create_server(below, injectors),
            by_hand.create_orders(below_by_hand, injectors),
        ]
        addresses = [f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}" for server in self._servers]
        for server in self._servers:
            await server.start()
        return addresses

    async def start_edge(self, below, below_by_hand):
        injectors = [Middleware(AsgiInjector, self._witness, self._hang_up)]
        apps = (
            edge.create_app(below, self._key_store, injectors),
            by_hand.create_edge(below_by_hand, injectors),
        )
        return [self._serve_http(app) for app in apps]

    async def reset(self, faults):
        hedgerow.testing.reset()
        self._witness.reset(Faults(**faults))
        self._spans.take()
        self._attempts.clear()
        by_hand.failed_attempts.clear()
        for replica in self._replicas:
            replica.obey(self._witness.faults)

    async def arrivals(self):
        return self._witness.arrivals()

    async def spans(self):
        return self._spans.take()

    async def failed_attempts(self):
        return by_hand.failed_attempts.total() + sum(each.outcome == "failed" for each in self._attempts)

    async def start_metrics(self, service):
        provider, server = serve_metrics(service, 0)
        metrics.set_meter_provider(provider)
        return f"127.0.0.1:{server.server_port}"

    def _serve_http(self, app):
        # asyncio turns off Nagle's delay only on sockets that name their protocol.
        listener = socket.socket(proto=socket.IPPROTO_TCP)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        self._servers.append(server)
        self._tasks.append(asyncio.create_task(server.serve([listener])))
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    def _hang_up(self, client):
        for server in self._servers:
            for connection in server.server_state.connections:
                if connection.client == client:
                    connection.transport.abort()


async def main(service):
    logging.getLogger("hedgerow").setLevel(logging.ERROR)  # the tables count the give-ups
    for server_log in ("uvicorn.error", "grpc"):  # each would print a traceback for every one
        logging.getLogger(server_log).setLevel(logging.CRITICAL)
    provider, spans = tracer_provider(service), RecentSpans()
    provider.add_span_processor(spans)
    trace.set_tracer_provider(provider)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="hedgerow-shop-") as folder,
            hedgerow.testing.record_attempts() as attempts,
        ):
            worker = Worker(f"sqlite:///{folder}/keys.db", spans, attempts)
            while line := await asyncio.to_thread(sys.stdin.readline):
                command, *arguments = json.loads(line)
                print(json.dumps(await getattr(worker, command)(*arguments), default=vars), flush=True)
    except BrokenPipeError:
        pass  # the parent left before the answer
    provider.shutdown()
    os._exit(0)  # nobody waits for the requests that are still running


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
