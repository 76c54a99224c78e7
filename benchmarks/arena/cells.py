"""Runs cells, each in two processes of its own, and as many side by side as the CPU allows."""

import contextlib
import multiprocessing
import sys
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import NamedTuple

from benchmarks.arena import callers, servers
from benchmarks.arena.contenders import HEDGEROW
from benchmarks.arena.scenes import Scene

_MOST_AT_ONCE = 40
_LONGEST_CELL = 180
# About how many seconds of CPU one attempt costs its two processes. It only decides what runs together.
_ATTEMPT_COST = {"http": 0.0013, "grpc": 0.001}

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["benchmarks.arena.callers"])


class Cell(NamedTuple):
    scene: Scene
    protocol: str
    contender: str

    @property
    def cores(self):
        """A guess at the CPU that it needs while it runs."""
        scene, load = self.scene, 1.3
        troubled = scene.errors == 1 or scene.overload or scene.patient
        if troubled and self.contender not in (HEDGEROW, "grpcio"):
            load = 9 if self.contender == "httpx-retries" else 3.5
        rate = 1.5 * scene.quota + scene.workers / 2 if scene.workers else scene.rate * load
        return rate * _ATTEMPT_COST[self.protocol] * (0.5 if self.contender == "urllib3" else 1)


@contextlib.contextmanager
def _process(function, *arguments):
    ours, theirs = _processes.Pipe()
    process = _processes.Process(target=function, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()


def _receive(pipe, cell):
    if not pipe.poll(_LONGEST_CELL):
        raise TimeoutError(f"no result in {_LONGEST_CELL} s from {cell}")
    return pipe.recv()


def run(cell):
    with _process(servers.serve, cell.scene, cell.protocol) as server:
        with _process(callers.call, *cell, _receive(server, cell)) as caller:
            result = _receive(caller, cell)
        server.send("count")
        arrivals, served, stalled, cpu = _receive(server, cell)
    result["stalled"] = max(result["stalled"], stalled) / result["seconds"]
    result["cpu"] += cpu
    return result | {"load": arrivals / cell.scene.calls, "served": served}


def run_all(cells, cores):
    """The result of each cell. One that needs more than `cores` runs with light ones only."""
    results, running = {}, {}
    # Those that last long go first, and the rest from the heaviest, so that light ones fill the gaps.
    waiting = sorted(
        cells,
        key=lambda cell: (cell.scene.calls / cell.scene.rate < 30 or cell.scene.workers > 0, -cell.cores),
    )
    with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
        while waiting or running:
            for cell in list(waiting):
                used = sum(min(each.cores, 0.85 * cores) for each in (*running.values(), cell))
                if used <= cores and len(running) < _MOST_AT_ONCE:
                    waiting.remove(cell)
                    running[threads.submit(run, cell)] = cell
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                results[running.pop(future)] = future.result()
            if sys.stderr.isatty():
                print(f"{len(results)} of {len(cells)} cells", end="\r", file=sys.stderr)
    return results
