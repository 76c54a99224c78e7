"""Fleets in trouble, simulated in virtual time with the real engine."""

import argparse
from concurrent.futures import ProcessPoolExecutor

from benchmarks.fleet import layers, processes

SCENES = {"layers": layers, "processes": processes}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    parser.add_argument("--only", choices=list(SCENES))
    only = parser.parse_args().only
    scenes = [SCENES[only]] if only else SCENES.values()
    with ProcessPoolExecutor(2) as pool:
        runs = [{case: pool.submit(scene.simulate, *case) for case in scene.CASES} for scene in scenes]
        for scene, futures in zip(scenes, runs, strict=True):
            scene.report({case: future.result() for case, future in futures.items()})


if __name__ == "__main__":
    main()
