"""The kinds of trouble, what Hedgerow must reach in each, and their variations."""

import math
from dataclasses import dataclass, replace

# How much longer than its work a call may take, and still count as not delayed. Seconds.
NOISE = 0.1


@dataclass(frozen=True)
class Goal:
    success: float = 0.0
    load: float = math.inf
    seconds: float = math.inf  # for the whole batch
    p90: float = math.inf
    undelayed: bool = False  # 99% of calls end within `NOISE` of the work's own time

    def __str__(self):
        parts = [
            f"{100 * self.success:g}%" * bool(self.success),
            f"{self.load:g}x" * (self.load < math.inf),
        ]
        extras = [
            f"in {self.seconds:g} s" * (self.seconds < math.inf),
            f"p90 under {1000 * self.p90:g} ms" * (self.p90 < math.inf),
            "no delay" * self.undelayed,
        ]
        return ", ".join(filter(None, [" at ".join(filter(None, parts)), *extras]))


@dataclass(frozen=True)
class Scene:
    name: str
    title: str
    goal: Goal
    variation: str = ""

    # The callers. Calls are evenly spaced at `rate`, unless `workers` take them one after another.
    calls: int = 1200
    rate: float = 150
    workers: int = 0
    allowed: float = 2.0
    patient: bool = False  # Hedgerow has `Retry(attempts=None)`
    rate_limit: bool = False  # Hedgerow has `RateLimit()`

    # The servers.
    work: float = 0.005
    errors: float = 0.0  # the share of arrivals that get 503
    overload: float = 0.0  # the rate as a multiple of capacity
    quota: float = 0.0  # calls a second; the excess gets 429
    quota_refills: bool = False  # all the time, and not as each second begins
    blocked_tenant: bool = False  # every second call is its
    replicas: int = 1
    sick: int = 0  # how many of them have the `sickness`, for `sick_for` seconds
    sickness: str = ""  # "refusing", "dead" or "slow"
    sick_for: float = math.inf
    slow_work: float = 0.4

    @property
    def long(self):
        """Whether a user of any library would raise its limit on attempts."""
        return self.allowed > 2


_THREE = {"replicas": 3, "sick": 1}
_BATCH = {"calls": 600, "quota": 75, "allowed": 25}
_RESTART = {"calls": 300, "rate": 50, "allowed": 6, "patient": True, "sick": 1}
SCENES = [
    Scene("errors-10", "10% random 503s", Goal(0.995, 1.14), errors=0.1),
    Scene("errors-30", "30% random 503s", Goal(0.95, 1.45), errors=0.3),
    Scene("outage", "An outage", Goal(load=1.02, undelayed=True), errors=1),
    Scene("overload-2", "Twice its capacity", Goal(0.48, 1.16), overload=2),
    Scene("overload-1.2", "1.2 times its capacity", Goal(0.8, 1.35), overload=1.2),
    Scene("replica-dead", "One of three replicas is dead", Goal(0.998, 1.03), sickness="dead", **_THREE),
    Scene("replica-503", "One of three answers 503", Goal(0.998, 1.03), sickness="refusing", **_THREE),
    Scene("replica-slow", "One of three takes 400 ms", Goal(p90=0.1), sickness="slow", **_THREE),
    Scene("batch", "600 calls at once, a quota of 75/s", Goal(1, 2.2, 10), workers=600, **_BATCH),
    Scene("workers", "The same from 50 workers", Goal(1, 1.6), workers=50, **_BATCH),
    Scene("workers-limit", "The same with RateLimit()", Goal(1, 1.25), workers=50, rate_limit=True, **_BATCH),
    Scene("tenants", "One of two tenants always gets 429", Goal(1, 1.1, undelayed=True), blocked_tenant=True),
    Scene(
        "restart",
        "A 3 s restart, answering 503",
        Goal(0.995, 1.7),
        sickness="refusing",
        sick_for=3,
        **_RESTART,
    ),
    Scene(
        "restart-dead",
        "A 3 s restart, dead meanwhile",
        Goal(0.995, 1.7),
        sickness="dead",
        sick_for=3,
        **_RESTART,
    ),
    Scene("no-return", "It answers 503 and never returns", Goal(load=1.15), sickness="refusing", **_RESTART),
]
# One of each kind of trouble.
VARIED = (
    "errors-30",
    "outage",
    "overload-2",
    "replica-503",
    "replica-slow",
    "batch",
    "workers-limit",
    "tenants",
    "restart",
)


def variations(scene):
    """The scene with one of its numbers ten times smaller or larger. The goal stays, unless it is a time."""
    for factor, label in ((0.1, "/ 10"), (10, "x 10")):
        if scene.quota:
            scaled = {name: round(getattr(scene, name) * factor) for name in ("calls", "workers")}
            yield replace(scene, variation=f"quota and calls {label}", quota=scene.quota * factor, **scaled)
        else:
            # A slow rate needs longer to give a fair sample, and a fast one is cut short to spare the CPU.
            seconds = scene.calls / scene.rate * (1 if scene.patient else 4 if factor < 1 else 0.5)
            rate = scene.rate * factor
            yield replace(scene, variation=f"rate {label}", rate=rate, calls=round(rate * seconds))
        times = {"work": scene.work * factor, "slow_work": scene.slow_work * factor}
        goal = replace(scene.goal, p90=scene.goal.p90 * factor)
        yield replace(scene, variation=f"latency {label}", goal=goal, **times)
    if scene.quota:
        yield replace(scene, variation="a token bucket", quota_refills=True)
    if scene.replicas > 1:
        yield replace(scene, variation="1 of 2 replicas", replicas=2)
        yield replace(scene, variation="10 of 30 replicas", replicas=30, sick=10)
