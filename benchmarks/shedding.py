"""How `Shedding()` does on generated workloads, in virtual time.

tests/serving/shedding/workloads.py draws each workload from its kind and seed, so the figures do not depend
on the machine. The shedder was tuned on seeds below 2,000,000; keep tuning away from those run here.
The server is a model of a pool, whose reads end at their deadline, with the shedder and without it.
`--middleware` runs the shedder in the real middleware, which takes about ten times as long.
"""

import argparse
import functools
from concurrent.futures import ProcessPoolExecutor

from benchmarks.support import print_table
from tests.serving.shedding.simulated import serve_through_middleware, serve_with_workers
from tests.serving.shedding.workloads import HARMLESS, generate, mixed_deadlines, one_deadline

HELD_OUT = 2_000_000
LEAST_GOODPUT = {one_deadline: 0.8, mixed_deadlines: 0.5}
LATEST_REFUSAL = 2.5


def run_harmless(serve, kind, seed):
    workload = generate(kind, seed)
    ends = [visit.end for visit in workload.run(serve) if visit.healthy]
    return len(ends), ends.count("shed"), workload.about


def run_overload(serve, kind, seed):
    workload = generate(kind, seed)
    served = workload.run(serve)
    bare = workload.goodput(generate(kind, seed).run(serve_with_workers, shedding=None))
    return workload.goodput(served), bare, workload.first_refusal(served), workload.about


def on_every_core(run, serve, kind, seeds):
    with ProcessPoolExecutor() as pool:
        return list(zip(seeds, pool.map(functools.partial(run, serve, kind), seeds), strict=True))


def harmless(serve, kind, seeds, misses):
    requests = refused = worst = 0
    for seed, (healthy, shed, about) in on_every_core(run_harmless, serve, kind, seeds):
        requests, refused = requests + healthy, refused + shed
        if shed:
            worst = max(worst, shed / healthy)
            misses.append((kind.__name__, seed, f"{shed} refused", about))
    return kind.__name__, len(seeds), f"{requests:,}", refused, f"{worst:.1%}"


def overloads(serve, kind, seeds, misses):
    least, results = LEAST_GOODPUT[kind], []
    for seed, (goodput, bare, began, about) in on_every_core(run_overload, serve, kind, seeds):
        # The allowance is for rounding, where both keep every worker busy.
        faults = (goodput < least, goodput < bare - 1e-3, began > LATEST_REFUSAL)
        results.append((goodput, bare, *faults))
        if any(faults):
            figures = f"goodput {goodput:.1%}, bare {bare:.1%}, first refusal at {began:.2f}"
            misses.append((kind.__name__, seed, figures, about))
    goodput, bare, low, worse, late = (sum(column) / len(seeds) for column in zip(*results, strict=True))
    shares = (f"{goodput:.1%}", f"{bare:.1%}", f"{least:.0%} in {1 - low:.1%}")
    return kind.__name__, len(seeds), *shares, round(worse * len(seeds)), f"{1 - late:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=1000, help="of each kind (default 1000)")
    parser.add_argument("--first-seed", type=int, default=HELD_OUT)
    parser.add_argument("--middleware", action="store_true", help="go through the ASGI middleware; slower")
    arguments, misses = parser.parse_args(), []
    serve = serve_through_middleware if arguments.middleware else serve_with_workers
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.workloads)
    header = ("Kind", "Workloads", "Mean goodput", "Bare", "Goodput of at least", "Below bare")
    header += (f"Refusals within {LATEST_REFUSAL} deadlines",)
    print_table(header, [overloads(serve, kind, seeds, misses) for kind in LEAST_GOODPUT])
    header = ("Kind", "Workloads", "Healthy requests", "Refused", "In the worst workload")
    print_table(header, [harmless(serve, kind, seeds, misses) for kind in HARMLESS])
    print_table(("Kind", "Seed", "Miss", "Workload"), misses)


if __name__ == "__main__":
    main()
