"""Success against load in each kind of everyday trouble, beside the usual ways of retrying.

With no options it runs everything, and draws docs/images/arena.png.
"""

import argparse
import os

from benchmarks.arena import handlers, report
from benchmarks.arena.cells import Cell, run_all
from benchmarks.arena.contenders import CONTENDERS, HEDGEROW, SETTINGS
from benchmarks.arena.scenes import SCENES, VARIED, variations


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arena", description=__doc__)
    names = [scene.name for scene in (*SCENES, handlers.SCENE)]
    parser.add_argument("--rows", nargs="+", choices=names, metavar="ROW", help=", ".join(names))
    parser.add_argument("--contenders", nargs="+", choices=list(SETTINGS))
    parser.add_argument(
        "--protocol", choices=list(CONTENDERS), help="variations use grpc unless this is given"
    )
    parser.add_argument(
        "--vary",
        action=argparse.BooleanOptionalAction,
        help="also vary each row tenfold, for Hedgerow and the best peer; on if no other choice is made",
    )
    parser.add_argument(
        "--cores", type=float, default=0.7 * os.cpu_count(), help="the CPU to fill with cells side by side"
    )
    options = parser.parse_args()
    options.whole = not (options.rows or options.contenders or options.protocol)
    options.vary = options.whole if options.vary is None else options.vary
    if not plain_cells(options):
        parser.error("none of those contenders plays those rows over that protocol")
    return options


def plain_cells(options):
    return [
        Cell(scene, protocol, name)
        for scene in (*SCENES, handlers.SCENE)
        for protocol in ([options.protocol] if options.protocol else CONTENDERS)
        for name in (handlers.CONTENDERS if scene is handlers.SCENE else CONTENDERS[protocol])
        if scene.name in (options.rows or [scene.name]) and name in (options.contenders or [name])
        # For a peer, that scene is the one before it over again.
        if name == HEDGEROW or not scene.rate_limit
    ]


def varied_cells(options, results):
    # gRPC by default, because one httpx client cannot make 1,500 calls a second on a small machine.
    protocol = options.protocol or "grpc"
    return [
        Cell(variation, protocol, name)
        for scene in SCENES
        if scene.name in (options.rows or VARIED)
        for variation in variations(scene)
        for name in (HEDGEROW, report.best_peer(scene, protocol, results))
        if name is not None and name in (options.contenders or [name])
    ]


def main():
    options = parse()
    results = run_all(plain_cells(options), options.cores)
    report.print_settings(results)
    report.print_scenes(results)
    report.print_handlers(results)
    if options.whole:
        report.plot(results)
    if options.vary:
        cells = varied_cells(options, results)
        results |= run_all(cells, options.cores)
        report.print_variations(cells, results)
    report.print_notes(results)


if __name__ == "__main__":
    main()
