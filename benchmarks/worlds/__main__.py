"""Plays generated worlds with no library, a retry loop and Hedgerow, and prints each that Hedgerow loses."""

import argparse
import logging
import statistics

from benchmarks.support import print_table
from benchmarks.worlds.judge import judge, serves_more
from benchmarks.worlds.world import draw


def report(verdicts):
    compared = [each for each in verdicts if each.loop_is_compared]
    rows = []
    for name, control, worlds, lost in (
        ("No library", "plain", verdicts, sum(each.lost_to_plain for each in verdicts)),
        ("A retry loop", "loop", compared, sum(each.lost_to_loop for each in compared)),
    ):
        pairs = [(each.ours, getattr(each, control)) for each in worlds]
        won = sum(serves_more(*pair) for pair in pairs)
        rows.append([name, len(worlds), won, lost, *map(_means, zip(*pairs, strict=True))])
    print_table(
        ["Beside", "Worlds", "Hedgerow serves more", "It loses", "Hedgerow's mean", "The other's"], rows
    )


def _means(scores):
    served = statistics.mean(score.served / score.calls for score in scores)
    return f"{served:.1%} at {statistics.mean(score.requests / score.calls for score in scores):.2f}x"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.worlds", description=__doc__)
    parser.add_argument("--first", type=int, default=1_000_000, help="the first seed")
    parser.add_argument(
        "--count", type=int, default=1000, help="how many seeds; 1 prints its world, lost or not"
    )
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    verdicts = []
    for seed in range(options.first, options.first + options.count):
        verdicts.append(verdict := judge(draw(seed)))
        if verdict.lost_to_plain or verdict.lost_to_loop:
            print(f"Lost to {'no library' if verdict.lost_to_plain else 'the loop'}, {verdict}\n", flush=True)
        elif options.count == 1:
            print(f"{verdict}\n")
    report(verdicts)


if __name__ == "__main__":
    main()
