"""What every kind of server does with a keyed request. Adapters only translate."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypedDict

from hedgerow._base.clock import LONGEST, NEVER
from hedgerow._base.errors import ConfigError, needs_extra
from hedgerow._base.outcome import RATE_LIMITED, RETRIED_BY_DEFAULT, SERVER_FAULTS, STILL_RUNNING
from hedgerow._base.validation import check_count, check_number
from hedgerow._runtime.scope import remaining
from hedgerow._serving.idempotency import answers
from hedgerow._serving.idempotency.answers import Answer, Problem
from hedgerow._serving.idempotency.claim import Claim, Verdict
from hedgerow._serving.idempotency.identity import Identity, fingerprint, parse_key, record_name
from hedgerow._serving.idempotency.keeper import Keeper
from hedgerow._serving.idempotency.store import Store
from hedgerow._serving.request import current_request

Caller = Callable[[Any], Identity | None]

# How long an answer is held back for the store. It is then delivered, and stored when that becomes possible.
_WRITE_PATIENCE = 1.0
_MOST_REDIRECTS = 5
_LONGEST_TTL = 100 * LONGEST
_INVITES_A_RETRY = RETRIED_BY_DEFAULT | SERVER_FAULTS | RATE_LIMITED | STILL_RUNNING | {"DEADLINE_EXCEEDED"}


class GateOptions(TypedDict, total=False):
    ttl: float
    lease: float
    max_body: int
    max_answer: int


def open_store(url: object) -> Store:
    if isinstance(url, str) and url.startswith("sqlite:///"):
        from hedgerow._serving.idempotency.sqlite import SqliteStore

        return SqliteStore(url.removeprefix("sqlite:///"))
    if isinstance(url, str) and url.startswith(("redis://", "rediss://", "unix://")):
        with needs_extra("redis"):
            from hedgerow._serving.idempotency.redis import RedisStore
        return RedisStore(url)
    # The value is not shown, since it may hold a password.
    raise ConfigError("store must be a URL that starts with sqlite:///, redis://, rediss:// or unix://")


class Gate:
    """What one middleware or interceptor shares between its requests."""

    def __init__(
        self,
        store: str,
        caller: Caller,
        *,
        ttl: float = 86400,
        lease: float = 10.0,
        max_body: int = 10 * 2**20,
        max_answer: int = 10 * 2**20,
    ) -> None:
        if not callable(caller) or inspect.iscoroutinefunction(caller):
            raise ConfigError("caller must be a plain function that gives the identity of a request's caller")
        check_number("ttl", ttl, above=True, most=_LONGEST_TTL)
        check_number("lease", lease, above=True, most=LONGEST)
        check_count("max_body", max_body, least=0)
        check_count("max_answer", max_answer, least=0)
        self.ttl = ttl
        self.lease = lease
        self.max_body = max_body
        self.max_answer = max_answer
        self.body_too_large = Problem(
            413, "RESOURCE_EXHAUSTED", f"A request with an idempotency key may have at most {max_body} bytes."
        )
        self.keeper = Keeper(open_store(store))
        self._caller = caller

    def visit(self, keys: Sequence[str], source: object) -> "Visit | Problem":
        """`keys` are the values of the request's header. `source` is what `caller` is given."""
        if (key := parse_key(keys)) is None:
            return answers.BAD_KEY
        # Frameworks give every anonymous user the empty identity. Zero may be an account's ID.
        if (caller := self._caller(source)) is None or (isinstance(caller, str | bytes) and not caller):
            return answers.NO_CALLER
        return Visit(self, record_name(caller, key), key)


class Visit:
    """One keyed request. Once it is admitted with no verdict, its adapter must `end` it on every path."""

    def __init__(self, gate: Gate, name: bytes, key: str) -> None:
        self.gate = gate
        self.released = False
        self._name = name
        self._key = key
        self._request = current_request()
        left = remaining()
        self._deadline = NEVER if left is None else time.monotonic() + left

    def admit(self, target: Sequence[str | bytes], bodies: Iterable[bytes]) -> Verdict:
        """`bodies` are forms of the one body. A repeat has the same `target` and any one of them."""
        if not self._ask(target, bodies):
            return answers.TOO_LATE
        with contextlib.suppress(TimeoutError):
            self._claim.decided.result(self._claim.patience)
        return self._verdict()

    async def admit_async(self, target: Sequence[str | bytes], bodies: Iterable[bytes]) -> Verdict:
        for _ in range(1 + _MOST_REDIRECTS):
            if not self._ask(target, bodies):
                return answers.TOO_LATE
            try:
                await _wait(self._claim.decided, self._claim.patience)
            except BaseException:
                self.gate.keeper.end(self._claim, None)
                raise
            if (verdict := self._verdict()) is not answers.REDIRECTED:
                break
            # The redirect stays stored, since its handler may have done its write. The next hop has its own.
            self._name = record_name(self._name, "")
        return verdict

    def _ask(self, target: Sequence[str | bytes], bodies: Iterable[bytes]) -> bool:
        """False if the caller's time has already run out, as it may during an upload."""
        digests = fingerprint(self._key, target, bodies)
        gate, now = self.gate, time.monotonic()
        if (left := self._deadline - now) <= 0:
            return False
        self._claim = Claim(self._name, digests, gate.lease, gate.ttl, left, now)
        if self._request is not None:
            self._request.lift()
        gate.keeper.ask(self._claim)
        return True

    def _verdict(self) -> Verdict:
        verdict = self._claim.decided.result() if self._claim.decided.done() else answers.NO_STORE
        if verdict is None and time.monotonic() >= self._deadline:
            verdict = answers.NO_STORE
        if verdict is answers.NO_STORE:
            self.gate.keeper.end(self._claim, None)
        if self._request is not None:
            self._request.replayed = isinstance(verdict, Answer)
            self._request.refused = verdict is answers.NO_STORE
        return verdict

    def release(self) -> None:
        """It takes effect at the end, so that the next attempt cannot run beside this one."""
        self.released = True

    def says_stop(self, status: int | str) -> bool:
        """A retry would only fetch the same stored failure."""
        return status in _INVITES_A_RETRY and not self.released

    def end(self, outcome: Answer | bytes = answers.NO_ANSWER) -> bool:
        """Only the first ending counts. True if this was it, and the store has yet to hear of it."""
        if isinstance(outcome, Answer):
            fits = len(outcome.body) <= self.gate.max_answer
            outcome = answers.encode(outcome) if fits else answers.OVERSIZED
        return self.gate.keeper.end(self._claim, None if self.released else outcome)

    def settle(self, outcome: Answer | bytes = answers.NO_ANSWER) -> None:
        """End, and wait for the store, so that a caller who has the answer finds it there too."""
        if self.end(outcome):
            with contextlib.suppress(TimeoutError):
                self._claim.first_write.result(_WRITE_PATIENCE)

    async def settle_async(self, outcome: Answer | bytes = answers.NO_ANSWER) -> None:
        if self.end(outcome):
            await _wait(self._claim.first_write, _WRITE_PATIENCE)


async def _wait(future: "Future[Any]", seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await asyncio.wrap_future(future)
