"""The latency tail of two replicas that do 2 ms of work, where 2% of attempts stall for 200 ms."""

import asyncio
import itertools
import statistics
import time

import grpc
from hedge import HedgeConfig
from hedge.interceptor import HedgedUnaryInterceptor

import hedgerow_grpc
from benchmarks import servers
from benchmarks.support import IMAGES, paired_rounds, print_table, pyplot, serving
from hedgerow import Hedge, Policy
from protos.witness_pb2 import Note
from protos.witness_pb2_grpc import WitnessStub

CALLERS, CALLS_EACH, ROUNDS = 4, 250, 7
RATE = 600  # about what four callers reach; hedge-python sizes its budget from such an estimate


def variants(replicas):
    def balanced(**options):
        spread = [("grpc.lb_policy_name", "round_robin")]
        return grpc.aio.insecure_channel("ipv4:" + ",".join(replicas), spread, **options)

    def hedgerow(package, api, name):
        channels = [api.insecure_channel(address) for address in replicas]
        return package.intercept_channel(channels, Policy(hedge=Hedge()), target=name)

    return {
        "bare channel": balanced(),
        "hedge-python, defaults": balanced(interceptors=[HedgedUnaryInterceptor()]),
        "hedge-python, told the rate": balanced(
            interceptors=[HedgedUnaryInterceptor(HedgeConfig(estimated_rps=RATE))]
        ),
        "Hedgerow, aio": hedgerow(hedgerow_grpc.aio, grpc.aio, "aio"),
        "Hedgerow, sync": hedgerow(hedgerow_grpc, grpc, "sync"),
    }


def one_round(channel, replicas):
    read = WitnessStub(channel).Read

    def blocking_caller():
        instants = [time.perf_counter()]
        for _ in range(CALLS_EACH):
            read(Note(), timeout=5)
            instants.append(time.perf_counter())
        return instants

    async def caller():
        if isinstance(channel, grpc.Channel):
            return await asyncio.to_thread(blocking_caller)
        instants = [time.perf_counter()]
        for _ in range(CALLS_EACH):
            await read(Note(), timeout=5)
            instants.append(time.perf_counter())
        return instants

    async def run():
        callers = await asyncio.gather(*(caller() for _ in range(CALLERS)))
        latencies = [
            (end - start) * 1000 for instants in callers for start, end in itertools.pairwise(instants)
        ]
        return latencies, servers.arrivals(*replicas) / len(latencies)

    return run


def percentile(latencies, rank):
    return statistics.quantiles(latencies, n=100)[rank - 1]


async def main():
    with (
        serving(servers.grpc_leaf, 0.002, 0.02, 1) as one,
        serving(servers.grpc_leaf, 0.002, 0.02, 2) as two,
    ):
        runs = {name: one_round(channel, (one, two)) for name, channel in variants((one, two)).items()}
        results = await paired_rounds(runs, ROUNDS)

    figure, axes = pyplot().subplots(figsize=(8, 4), layout="constrained")
    rows, bare = [], [percentile(latencies, 99) for latencies, _ in results["bare channel"]]
    for name, rounds in results.items():
        p50, p99 = ([percentile(latencies, rank) for latencies, _ in rounds] for rank in (50, 99))
        lower = statistics.median(theirs / ours for theirs, ours in zip(bare, p99, strict=True))
        extra = statistics.mean(load for _, load in rounds) - 1
        rows.append(
            [name, *(f"{statistics.median(p):.1f}" for p in (p50, p99)), f"{lower:.1f}x", f"{extra:.1%}"]
        )
        axes.ecdf([each for latencies, _ in rounds for each in latencies], complementary=True, label=name)
    print_table(["Client", "p50 (ms)", "p99 (ms)", "p99 lower by", "Extra load"], rows)
    axes.set(
        xscale="log",
        yscale="log",
        ylim=(1e-3, 1.2),
        xlabel="latency (ms)",
        ylabel="share of calls that took longer",
    )
    axes.legend(frameon=False)
    figure.savefig(IMAGES / "tail.png")


if __name__ == "__main__":
    asyncio.run(main())
