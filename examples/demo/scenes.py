"""The demo's scenes: a load, a fault, and what to count."""

import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from examples.rig.chain import BY_HAND, HEDGEROW, IN_LINE, NO_KEYS
from examples.rig.faults import Faults


@dataclass
class Scene:
    title: str
    story: str
    requests: list[str]
    # The keywords of `Chain.run`.
    conditions: dict
    # Gives the rows of the table from a run, and from the stock that it took.
    count: Callable
    moral: str
    columns: dict = field(default_factory=lambda: {BY_HAND: "By hand", HEDGEROW: "Hedgerow"})


def _ms(seconds):
    return "no limit" if seconds is None else f"{seconds * 1000:,.0f} ms"


def _succeeded(run):
    return f"{run.successes} of {len(run.answers)}"


def _load(run):
    return f"{len(run.inventory):,} ({len(run.inventory) / len(run.answers):.2f}x)"


def _cut_short(run):
    return sum(arrival.cut_short for arrival in run.inventory)


def _percentile(run, percent):
    seconds = [answer.seconds for answer in run.answers]
    return _ms(statistics.quantiles(seconds, n=100, method="inclusive")[percent - 1])


def _count_outage(run, taken):
    return {
        "Arrived at the edge": len(run.edge),
        "Arrived at orders": len(run.orders),
        "Arrived at the inventory": _load(run),
        "Most for one request": max(Counter(arrival.sku for arrival in run.inventory).values()),
        "Median wait for the error": _percentile(run, 50),
    }


def _count_slow_tail(run, taken):
    return {
        "Median latency": _percentile(run, 50),
        "99th percentile": _percentile(run, 99),
        "Arrived at the inventory": _load(run),
        "Cancelled there": _cut_short(run),
    }


def _most_time_left(arrivals):
    known = (arrival.time_left for arrival in arrivals if arrival.time_left is not None)
    return "not told" if (most := max(known, default=None)) is None else _ms(most)


def _count_deadline(run, taken):
    return {
        "Shopper's time left, at the edge": _most_time_left(run.edge),
        "... at orders": _most_time_left(run.orders),
        "... at the inventory": _most_time_left(run.inventory),
        "Jobs stopped early": f"{_cut_short(run)} of {len(run.inventory)}",
        "Work that nobody got": f"{sum(arrival.seconds for arrival in run.inventory):.1f} s",
    }


def _count_batch(run, taken):
    return {
        "Succeeded": _succeeded(run),
        "Arrived at the edge": f"{len(run.edge):,} ({len(run.edge) / len(run.answers):.2f}x)",
        "Ended after": f"{max(each.ended for each in run.edge) - run.edge[0].started:.1f} s",
    }


def _count_dead_replica(run, taken):
    return {
        "Succeeded": _succeeded(run),
        "Attempts on the dead one": run.failed_at_inventory,
        "90th percentile": _percentile(run, 90),
    }


def _count_checkouts(run, taken):
    return {
        "Responses lost": sum(arrival.fault == "lose" for arrival in run.edge),
        "Shoppers told of success": _succeeded(run),
        "Taken from stock": taken,
        "Bought again by mistake": max(taken - len(run.answers), 0),
    }


SCENES = [
    Scene(
        "An outage",
        "The inventory is down. 100 requests meet three layers that each try 3 times.",
        [f"GET /products/item-{number}" for number in range(100)],
        {"at_once": 20, "inventory": Faults("fail")},
        _count_outage,
        "One layer retries, within a budget, and tells the layers above to stop.",
    ),
    Scene(
        "A slow tail",
        "200 reads. One in 25 stalls for 500 ms at the inventory.",
        ["GET /delivery/spade"] * 200,
        {"at_once": 2, "inventory": Faults("ok " * 24 + "stall", seconds=0.5)},
        _count_slow_tail,
        "After 50 ms a second attempt races the first, and the loser is cancelled.",
    ),
    Scene(
        "An expiring deadline",
        "10 shoppers leave after 300 ms. The inventory needs 2 s for each.",
        ["GET /products/spade"] * 10,
        {"at_once": 5, "deadline": 0.3, "inventory": Faults("stall", seconds=2.0)},
        _count_deadline,
        "The deadline travels with the request, and the work ends with it.",
    ),
    Scene(
        "A rate-limited batch",
        "200 reads from 40 workers. The edge takes 50 a second, and tells the rest to wait.",
        [f"GET /products/item-{number}" for number in range(200)],
        {"at_once": 40, "edge": Faults("limit", seconds=1.0, quota=50)},
        _count_batch,
        "Refused calls wait in line, and leave it at the pace that the server allows.",
        {BY_HAND: "By hand", HEDGEROW: "Hedgerow", IN_LINE: "With RateLimit()"},
    ),
    Scene(
        "Lost responses",
        "30 checkouts. One connection in 5 breaks after the order has been placed.",
        ["POST /checkout/spade"] * 30,
        {"edge": Faults("ok ok ok ok lose")},
        _count_checkouts,
        "With no key a write is not repeated. With one, the retry gets the first answer.",
        {BY_HAND: "By hand", NO_KEYS: "Hedgerow, no keys", HEDGEROW: "With keys"},
    ),
    Scene(
        "A dead replica",
        "90 reads. One of the inventory's three replicas has stopped.",
        ["GET /products/spade"] * 90,
        {"at_once": 2, "inventory": Faults("dead", replica=0)},
        _count_dead_replica,
        "Calls go to the replicas that are there, so almost none needs a retry.",
    ),
]
