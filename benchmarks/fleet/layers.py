"""A fleet meets a 30 s outage, in virtual time, under four ways of retrying.

10,000 clients call an edge, which calls an API, which calls a service, which calls a database. Each of the
four calling layers makes up to three attempts. Hedgerow's calls and requests are its real ones, and every
process has its own budget. The other strategies use its engine with no budget, and pass nothing between
layers.

The database is no Hedgerow server. It refuses everything during the outage. Otherwise it serves in order, at
four times the normal load, and does not notice that a caller has left. Calls to it wait 1 s for an answer.
Recovery turns on whether its queue can be longer than that, so both cases are run. Nothing else has a limit
or a timeout.
"""

import collections
import contextvars
import random
import types

from matplotlib.figure import Figure

from benchmarks.fleet.simulation import Simulation
from benchmarks.support import IMAGES, print_table
from hedgerow import Policy, Retry
from hedgerow._base.outcome import OK, TIMEOUT
from hedgerow.adapter import Call, Client, Description, Operation, Outcome, Reply, Request, Sender, Server
from hedgerow.adapter._toolkit import wire
from tests.support.engines import engine_of

PROCESSES = (10_000, 4, 4, 4)  # clients, edge, API, service
RATE = 100  # requests a second, from all clients together
CAPACITY, DATABASE_TIMEOUT, ROUND_TRIP = 4 * RATE, 1.0, 0.002
QUEUES = (0.5, 2.0)  # the longest wait that the database accepts
DOWN, UP, END = 10, 40, 90
REFUSED = Outcome("status", 503)
# Each with its retry, whether its waits are jittered, and its colour. Full jitter halves a wait on
# average, so it starts from twice as much.
STRATEGIES = {
    "Fixed waits": (Retry(initial_backoff=0.5, multiplier=1), False, "#d55e00"),
    "Backoff alone": (Retry(initial_backoff=0.5), False, "#e69f00"),
    "Backoff with jitter": (Retry(initial_backoff=1.0), True, "#56b4e9"),
    "Hedgerow's defaults": (None, True, "#007a5a"),
}
CASES = [(strategy, queue) for queue in QUEUES for strategy in STRATEGIES]


class SimulatedSender(Sender):
    def classify(self, attempt, error):
        raise error  # every attempt ends in a reply


class Fleet(Simulation):
    def __init__(self, strategy, queue):
        retry, jittered, _ = STRATEGIES[strategy]
        super().__init__(jittered=jittered)
        self.queue = queue
        self.hedgerow = retry is None
        settings = {} if self.hedgerow else {"retry": retry, "budget": None}
        policies = [Policy(**settings)] * 3 + [Policy(attempt_timeout=DATABASE_TIMEOUT, **settings)]
        self.clients = [Client(policy, blocking=True) for policy in policies]
        operation = Operation("GET", "below", "http", "read")
        self.routes = [client.route(operation, "/", None) for client in self.clients]
        self.server, self.sender = Server("http"), SimulatedSender()
        self.chance, self.free_at = random.Random(3), 0.0
        # By the second: requests at the database, clients' requests, and those of them that were answered.
        self.load, self.asked, self.prompt, self.answered = (collections.Counter() for _ in range(4))

    def client(self):
        began = self.now
        self.asked[int(began)] += 1

        def done(outcome):
            self.answered[int(began)] += outcome is OK
            self.prompt[int(began)] += outcome is OK and self.now - began <= 2

        (self.call if self.hedgerow else self.plain_call)(0, done)

    def plain_call(self, layer, done):
        self.plain_attempt(layer, engine_of(self.routes[layer]), done)

    def plain_attempt(self, layer, engine, done):
        attempt = engine.advance(self.now).attempt

        def ended(outcome):
            engine.report(attempt, outcome, self.now)
            if engine.reason is None:
                self.at(engine.wake_at, self.plain_attempt, layer, engine, done)
            else:
                done(OK if outcome is OK else REFUSED)

        if layer == len(PROCESSES) - 1:
            self.database(attempt, ended)
        else:
            self.plain_call(layer + 1, ended)

    def call(self, layer, done):
        # What is learned belongs to a target, so each process has a name of its own for the layer below.
        target = f"{layer} {self.chance.randrange(PROCESSES[layer])}"
        description = Description(Operation("GET", target, "http", "read"), "/", default_timeout=None)
        self.attempt(layer, Call(self.clients[layer], description, self.sender), done)

    def attempt(self, layer, call, done):
        if (attempt := call.start_attempt()) is None:  # the budget could not pay after all
            call.result()
            done(REFUSED)
            return

        def ended(outcome):
            call.end_attempt(attempt, Reply(outcome, types.SimpleNamespace()))
            if call.stop_reason is None:
                self.at(call.engine.wake_at, self.attempt, layer, call, done)
                return
            call.result()  # leaves what the handler is to tell its own caller
            done(outcome)

        if layer == len(PROCESSES) - 1:
            self.database(attempt.state, ended)
        else:
            contextvars.Context().run(self.hedgerow_handler, layer + 1, attempt.headers(), ended)

    def hedgerow_handler(self, layer, headers, reply):
        request = Request(self.server, headers, method="GET", declared="read")

        def answer(outcome):
            status = 200 if outcome is OK else 503
            advice = dict(request.respond(status, ())[1])
            request.close()
            stop = wire.says(advice, wire.SHOULD_RETRY, "false")
            reply(OK if outcome is OK else Outcome("status", 503, stop=stop))

        request.keep_open = True
        with request:
            self.call(layer, answer)

    def database(self, attempt, reply):
        now = self.now
        self.load[int(now)] += 1
        if DOWN <= now < UP or self.free_at - now > self.queue:
            self.at(now + ROUND_TRIP, reply, REFUSED)
            return
        self.free_at = max(self.free_at, now) + 1 / CAPACITY
        arrives = self.free_at + ROUND_TRIP
        self.at(min(arrives, attempt.expires), reply, OK if arrives < attempt.expires else TIMEOUT)


def simulate(strategy, queue):
    """By the second: the database's load as a multiple of normal, and the share answered within 2 s."""
    fleet = Fleet(strategy, queue)
    fleet.run(fleet.client, RATE, END)
    load = [fleet.load[second] / RATE for second in range(END)]
    prompt = [fleet.prompt[second] / fleet.asked[second] for second in range(END)]
    outage = range(DOWN, UP)
    return load, prompt, sum(fleet.answered[s] for s in outage) / sum(fleet.asked[s] for s in outage)


def plot(results):
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplots(2, len(QUEUES), sharex=True, sharey="row", height_ratios=(3, 2))
    seconds = [second + 0.5 for second in range(END)]
    for queue, (above, below) in zip(QUEUES, panels.T, strict=True):
        for rank, (strategy, (_, _, colour)) in enumerate(STRATEGIES.items()):
            load, prompt, _ = results[strategy, queue]
            width = 3.9 - 0.8 * rank  # wider lines go underneath, so that those that coincide all show
            above.plot(seconds, load, color=colour, linewidth=width)
            below.plot(seconds, [100 * share for share in prompt], color=colour, linewidth=width)
        for axes in (above, below):
            axes.axvspan(DOWN, UP, color="0.92", zorder=0)
            axes.spines[["top", "right"]].set_visible(False)
        above.axhline(CAPACITY / RATE, color="0.4", linestyle=":")
        above.text(END, CAPACITY / RATE, "capacity", ha="right", va="bottom", color="0.3")
        above.text((DOWN + UP) / 2, 130, "database down", ha="center", va="top", color="0.3")
        above.set(yscale="log", ylim=(0.6, 140))
        above.set_yticks([1, 3, 10, 30, 100], ["1", "3", "10", "30", "100"])
        above.set_title(
            f"The database queues up to {queue:g} s; callers wait {DATABASE_TIMEOUT:g} s", size=11
        )
        below.set(xlim=(0, END), xlabel="Seconds")
    panels[0][0].set_ylabel("Load on the database (times normal)")
    panels[1][0].set_ylabel("Answered within 2 s (%)")
    figure.suptitle("10,000 clients, four layers that retry, a 30 s outage (simulated)")
    figure.legend(above.lines[:4], STRATEGIES, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(IMAGES / "fleet.png", dpi=100)


def report(results):
    rows = []
    for (strategy, queue), (load, prompt, answered) in results.items():
        recovered = max(second for second in range(END) if prompt[second] < 0.99) + 1
        recovery = f"{recovered - UP} s" if recovered < END else f"not in {END - UP} s"
        mean = sum(load[DOWN:UP]) / (UP - DOWN)
        rows.append(
            [f"{queue:g} s", strategy, f"{mean:.2f}x", f"{max(load):.1f}x", recovery, f"{answered:.0%}"]
        )
    header = ["Database queue", "Strategy", "Mean load in the outage", "Peak load"]
    print_table([*header, "Until 99% are answered within 2 s", "Outage's requests answered by the end"], rows)
    plot(results)
