"""What the benchmarks share: servers in other processes, paired rounds, tables and plots."""

import contextlib
import multiprocessing
import pathlib
import random
import statistics

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

IMAGES = pathlib.Path(__file__).parent.parent / "docs" / "images"


@contextlib.contextmanager
def in_process(function, *args):
    """Runs `function(pipe, *args)` in another process, and gives this end of the pipe."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=function, args=(theirs, *args), daemon=True)
    process.start()
    theirs.close()  # so that reading fails if the process dies
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def _report_through(pipe, serve, *args):
    serve(pipe.send, *args)


@contextlib.contextmanager
def serving(serve, *args):
    """Runs `serve(report, *args)` in another process. It calls `report(port)` once it listens."""
    with in_process(_report_through, serve, *args) as pipe:
        if not pipe.poll(60):
            raise TimeoutError(f"{serve.__name__} did not start")
        yield f"127.0.0.1:{pipe.recv()}"


class _Discard(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


def sdk(share=None):
    """Samples a `share` of traces, or all, then batches and drops them: export costs every peer the same."""
    sampler = None if share is None else ParentBasedTraceIdRatio(share)
    provider = TracerProvider(sampler, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_Discard()))
    return provider


async def paired_rounds(variants, rounds):
    """Each variant is an async function that gives a cost. Every round runs them all, in a new order."""
    costs = {name: [] for name in variants}
    order, chance = list(variants), random.Random(0)
    for _ in range(rounds + 1):
        chance.shuffle(order)
        for name in order:
            costs[name].append(await variants[name]())
    return {name: values[1:] for name, values in costs.items()}  # the first round warms up


def added(costs, name, base="bare"):
    """The median of what a variant cost over the `base` one in the same round."""
    return statistics.median(cost - bare for cost, bare in zip(costs[name], costs[base], strict=True))


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def pyplot():
    import matplotlib.pyplot

    matplotlib.pyplot.switch_backend("agg")
    matplotlib.pyplot.rcParams.update(
        {"axes.spines.top": False, "axes.spines.right": False, "savefig.dpi": 90}
    )
    IMAGES.mkdir(exist_ok=True)
    return matplotlib.pyplot
