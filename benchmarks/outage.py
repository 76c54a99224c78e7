"""Load on a failing leaf, and calls that succeed, beside grpcio's own retries and throttle."""

import asyncio
import json
import logging

import grpc

import hedgerow_grpc
from benchmarks import servers
from benchmarks.support import print_table, serving
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub

CALLERS, CALLS_EACH = 20, 500


def grpcio(address, throttling):
    """Hedgerow's default attempts and backoff."""
    policy = {"maxAttempts": 3, "initialBackoff": "0.05s", "maxBackoff": "2s", "backoffMultiplier": 2}
    policy["retryableStatusCodes"] = ["UNAVAILABLE"]
    config = {"methodConfig": [{"name": [{}], "retryPolicy": policy}], "retryThrottling": throttling}
    return grpc.aio.insecure_channel(address, [("grpc.service_config", json.dumps(config))])


CLIENTS = {
    "grpcio, 10 tokens": lambda address: grpcio(address, {"maxTokens": 10, "tokenRatio": 0.1}),
    "grpcio, 100 tokens": lambda address: grpcio(address, {"maxTokens": 100, "tokenRatio": 0.1}),
    "Hedgerow": lambda address: hedgerow_grpc.aio.intercept_channel(grpc.aio.insecure_channel(address)),
}


async def successes(read):
    return sum([await read(Note(), timeout=10).code() is grpc.StatusCode.OK for _ in range(CALLS_EACH)])


async def main():
    rows, calls = [], CALLERS * CALLS_EACH
    for name, connect in CLIENTS.items():
        rows.append([name])
        for error_rate in (1, 0.1, 0.3):
            # A new server for each run, so that every client meets the same seeded errors with a full budget.
            with serving(servers.grpc_leaf, 0, 0, error_rate) as address:
                async with connect(address) as channel:
                    read = WitnessStub(channel).Read
                    succeeded = sum(await asyncio.gather(*(successes(read) for _ in range(CALLERS))))
                load = f"{servers.arrivals(address) / calls:.3f}x"
            rows[-1].append(load if error_rate == 1 else f"{succeeded / calls:.1%} at {load}")
    print_table(["Client", "Load in an outage", "Succeed at 10% errors", "Succeed at 30% errors"], rows)


if __name__ == "__main__":
    logging.getLogger("hedgerow").setLevel(logging.ERROR)
    asyncio.run(main())
