"""Puts a shop and a nightly job through trouble, with hand-written retry loops and with Hedgerow."""

import asyncio
import functools
import logging
import os

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn
from rich.table import Table

from examples.demo.scenes import SCENES
from examples.demo.waterfall import waterfall
from examples.nightly.bad_night import bad_night
from examples.rig import processes
from examples.rig.chain import BY_HAND, HEDGEROW, running_chain
from examples.rig.faults import Faults

console = Console(highlight=False)
console.width = min(console.width, 110)


def heading(title, story):
    console.print()
    console.rule(f"[bold]{title}", align="left", style="dim")
    console.print(story)


async def play(chain, scene):
    columns = SpinnerColumn(), "{task.description}", BarColumn(), MofNCompleteColumn()
    counts = []
    with Progress(*columns, console=console, transient=True) as progress:
        for variant, label in scene.columns.items():
            advance = functools.partial(progress.advance, progress.add_task(label, total=len(scene.requests)))
            stock = await chain.stock(variant)
            run = await chain.run(scene.requests, variant, progress=advance, **scene.conditions)
            counts.append(scene.count(run, stock - await chain.stock(variant)))
    show(scene.columns, counts, scene.moral)


async def play_nightly_job():
    with console.status("Running both jobs"):
        counts = await asyncio.gather(*(asyncio.to_thread(bad_night, job) for job in ("careless", "careful")))
    moral = "A stalled call is sent again, and the second run sends the first one's idempotency keys."
    show({BY_HAND: "By hand", HEDGEROW: "Hedgerow"}, counts, moral)


def show(columns, counts, moral):
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column(min_width=25)
    for variant, label in columns.items():
        table.add_column(label, justify="right", min_width=12, style="" if variant == BY_HAND else "cyan")
    for row in counts[0]:
        table.add_row(row, *(str(count[row]) for count in counts))
    console.print(table)
    console.print(f"\n{moral}", style="italic")


async def main():
    logging.getLogger("hedgerow").setLevel(logging.ERROR)  # the tables count the give-ups
    console.print("[bold]Hedgerow demo:[/] a shop of three processes on loopback, starting now.")
    console.print("shopper (httpx) → edge (Starlette) → orders (grpc.aio) → inventory (gRPC, 3 replicas)")
    console.print('"By hand" is this shop with a usual retry loop in each caller, and no spans.')
    async with running_chain() as chain:
        # Taken first, since a replica that has died needs a while to be connected again.
        await chain.run(["GET /delivery/spade"], inventory=Faults("fail stall ok", seconds=1.0))
        spans = chain.spans()

        for number, scene in enumerate(SCENES, 1):
            heading(f"{number}/{len(SCENES) + 1}  {scene.title}", scene.story)
            await play(chain, scene)

    story = "It books 6 orders. Its vendor stalls once, and it is killed at the third order and run again."
    heading(f"{len(SCENES) + 1}/{len(SCENES) + 1}  A nightly job", story)
    await play_nightly_job()

    heading("One trace", "The inventory fails, then stalls on the retry. A hedge wins.\n")
    console.print(waterfall(spans))

    console.print()
    if os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT"):
        console.print(f"With OTLP export on, look for trace {spans[0].trace}.")
    else:
        console.print("To export the spans, set OTEL_EXPORTER_OTLP_ENDPOINT.")
    console.print("The services are in examples/shop/, and the job is in examples/nightly/.")


if __name__ == "__main__":
    processes.run(main())
