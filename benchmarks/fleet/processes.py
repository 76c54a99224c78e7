"""A thousand processes, each with its own budget, meet the same trouble at the same instant.

They call one server, with a 2 s deadline. It works in order, has a quarter more capacity than its normal
load, and refuses what would wait more than 0.1 s. A refusal costs it a tenth of a request. For 30 s it either
refuses everything, or has the capacity for half of its normal load.
"""

import collections
import random

from benchmarks.fleet.simulation import Simulation
from benchmarks.support import print_table
from hedgerow import Policy
from hedgerow._base.clock import NEVER
from hedgerow._base.outcome import OK, TIMEOUT, Outcome
from hedgerow._calling.engine import Send
from hedgerow._calling.route import Operation, Route
from hedgerow._policy.patterns import Match
from tests.support.engines import engine_of

PROCESSES, DEADLINE, ROUND_TRIP = 1000, 2.0, 0.005
HEADROOM, LONGEST_QUEUE, REFUSAL_COST = 1.25, 0.1, 0.1
DOWN, UP, END = 10, 40, 50
# The seconds of trouble after which the load should be steady.
SETTLING = 5
MOST_LOAD, MOST_REBOUND = 1.1, 0.1
REFUSED = Outcome("status", 503)
POLICIES = {"Hedgerow's defaults": Policy(), "No budget": Policy(budget=None)}
# With each process's calls a second. The reserve of a budget weighs more, the fewer calls there are.
CASES = [
    (trouble, policy, rate)
    for trouble in ("An outage", "Half the capacity needed")
    for policy, rate in (("Hedgerow's defaults", 20), ("Hedgerow's defaults", 2), ("No budget", 2))
]


class Fleet(Simulation):
    def __init__(self, trouble, policy, rate):
        super().__init__()
        self.outage, self.rate = trouble == "An outage", rate * PROCESSES
        self.routes = [
            Route(Operation("GET", "server", "http", "read"), Match("*", POLICIES[policy]), f"from {number}")
            for number in range(PROCESSES)
        ]
        self.chance, self.free_at = random.Random(3), 0.0
        # By the second: requests at the server, calls begun, and those of them that succeeded.
        self.load, self.asked, self.answered = (collections.Counter() for _ in range(3))

    def call(self):
        self.asked[int(self.now)] += 1
        self.attempt(engine_of(self.chance.choice(self.routes), self.now + DEADLINE))

    def attempt(self, engine):
        if isinstance(step := engine.advance(self.now), Send):
            attempt = step.attempt
            outcome, arrives = self.serve()
            self.at(
                min(arrives, attempt.expires),
                self.ended,
                engine,
                attempt,
                outcome if arrives < attempt.expires else TIMEOUT,
            )

    def ended(self, engine, attempt, outcome):
        engine.report(attempt, outcome, self.now)
        if engine.reason is None:
            assert engine.wake_at < NEVER
            self.at(engine.wake_at, self.attempt, engine)
        elif engine.reason == "ok":
            self.answered[int(engine.attempts[0].started)] += 1

    def serve(self):
        now = self.now
        self.load[int(now)] += 1
        troubled = DOWN <= now < UP
        capacity = self.rate * (0.5 if troubled and not self.outage else HEADROOM)
        refused = (troubled and self.outage) or self.free_at - now > LONGEST_QUEUE
        self.free_at = max(self.free_at, now) + (REFUSAL_COST if refused else 1) / capacity
        return (REFUSED, now + ROUND_TRIP) if refused else (OK, self.free_at + ROUND_TRIP)


def simulate(*case):
    """By the second: requests at the server for each call begun, and the share of calls that succeeded."""
    fleet = Fleet(*case)
    fleet.run(fleet.call, fleet.rate, END)
    return [
        [counts[second] / fleet.asked[second] for second in range(END)]
        for counts in (fleet.load, fleet.answered)
    ]


def report(results):
    rows = []
    for (trouble, policy, rate), (load, answered) in results.items():
        mean, settled = sum(load[DOWN:UP]) / (UP - DOWN), load[DOWN + SETTLING : UP]
        swing = max(settled) - min(settled)
        # A load that only falls swings too, but does not oscillate.
        rebound = max(
            load[second] - min(load[DOWN + 1 : second + 1]) for second in range(DOWN + SETTLING, UP)
        )
        recovery = max([UP - 1, *(second for second in range(UP, END) if answered[second] < 0.99)]) + 1 - UP
        missed = {
            "load": trouble == "An outage" and mean > MOST_LOAD,
            "rebound": rebound > MOST_REBOUND,
            "recovery": recovery,
        }
        verdict = ", ".join(name for name in missed if missed[name])
        rows.append(
            [
                *(trouble, policy, rate, f"{sum(answered[DOWN:UP]) / (UP - DOWN):.0%}"),
                *(f"{mean:.2f}x", f"{max(load):.2f}x", f"{swing:.2f}x", f"{rebound:.2f}x", f"{recovery} s"),
                "" if POLICIES[policy].budget is None else f"**missed** ({verdict})" if verdict else "✓",
            ]
        )
    header = [
        "1,000 processes",
        "Strategy",
        "Calls a second from each",
        "Succeed",
        "Mean load",
        "Peak load",
        "Swing",
        "Rebound",
    ]
    goal = f"{MOST_LOAD}x in an outage, a rebound of {MOST_REBOUND}x, 0 s"
    print_table([*header, "Until 99% succeed", goal], rows)
