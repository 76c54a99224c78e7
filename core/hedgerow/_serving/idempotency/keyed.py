"""What every kind of server does with a keyed request. Adapters only translate."""

import asyncio
import contextlib
import dataclasses
import inspect
import time
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic

from hedgerow._base import clock, wire
from hedgerow._base.outcome import RATE_LIMITED, RETRIED_BY_DEFAULT, SERVER_FAULTS, STILL_RUNNING, Status
from hedgerow._runtime.hop import Hop
from hedgerow._runtime.scope import Scope, current_scope, leave
from hedgerow._serving.answers import UNPROCESSED_HEADERS
from hedgerow._serving.idempotency import answers
from hedgerow._serving.idempotency.answers import Answer, Pairs, Problem
from hedgerow._serving.idempotency.claim import Claim, Verdict
from hedgerow._serving.idempotency.identity import Identity, fingerprint, parse_key, record_name
from hedgerow._serving.idempotency.service import KeyedService, Source
from hedgerow._serving.release import releasing
from hedgerow._serving.request import current_request

# How long an answer is held back for the store. It is then delivered, and stored when that becomes possible.
_WRITE_TIMEOUT = 1.0
_MOST_REDIRECTS = 5
_INVITES_A_RETRY = RETRIED_BY_DEFAULT | SERVER_FAULTS | RATE_LIMITED | STILL_RUNNING | {"DEADLINE_EXCEEDED"}
_REFUSES_CREDENTIALS = {401, 403, "UNAUTHENTICATED", "PERMISSION_DENIED"}
# A handler may have copied these from an answer further down. They say nothing of what it has done itself.
_NOT_RELAYED = UNPROCESSED_HEADERS | {wire.REPLAYED}


def idempotency_keys(headers: Iterable[tuple[str, str | bytes]]) -> list[str]:
    """Each value of the key's header. A request with none is to pass untouched."""
    return [str(value) for name, value in headers if name.lower() == wire.IDEMPOTENCY_KEY]


class KeyedRequest(Generic[Source]):
    """One keyed request: `identify` it, `admit` it, run its handler inside `running`, and `finish` it.

    `identify` and `admit` may give what to answer instead. Once both have given None, the key is claimed, and
    every path must reach `finish` or `end`.
    """

    blocks = False  # its handler runs on a thread, so its steps block and never suspend

    def __init__(self, service: KeyedService[Source], keys: Sequence[str], method: str, path: str) -> None:
        """`keys` are from `idempotency_keys`. gRPC's `method` is POST. `path` is decoded, with no query."""
        self.service = service
        self._key = parse_key(keys) or ""
        self._method = method
        self._path = path
        self._released = False
        self._request = current_request()
        # With no server layer outside, a hop with no deadline counts the handler's writes.
        self._hop = self._request.deadline if self._request else Hop(0, clock.now())
        self._earlier_writes = 0
        self._deadline = time.monotonic() + current_scope.get().visible_limit().hard - clock.now()

    async def identify(self, source: Source, loop: asyncio.AbstractEventLoop | None = None) -> Problem | None:
        """Check the key, and give `source` to `caller`. From another thread, an async one runs on `loop`."""
        if not self._key:
            return answers.BAD_KEY
        caller = self.service.caller(source)
        if inspect.isawaitable(caller) and not self.blocks:
            caller = await caller
        elif inspect.isawaitable(caller) and loop is not None:
            caller = asyncio.run_coroutine_threadsafe(_awaited(caller), loop).result()
        # Frameworks give every anonymous user the empty identity. Zero may be an account's ID.
        if caller is None or (isinstance(caller, str | bytes) and not caller):
            return answers.NO_CALLER
        self._name = record_name(caller, self._key)
        return None

    async def admit(self, bodies: Sequence[bytes], query: bytes = b"") -> Verdict:
        """Claim the key, or give the answer to send. A repeat must match any one of the forms in `bodies`."""
        for _ in range(1 + _MOST_REDIRECTS):
            if not self._ask(bodies, query):
                return answers.TOO_LATE
            try:
                await self._wait(self._claim.decided, self._claim.timeout)
            except BaseException:
                self.service.worker.end(self._claim, None)
                raise
            if (verdict := self._verdict()) is not answers.REDIRECTED:
                break
        return self._with_headers(verdict)

    def _ask(self, bodies: Sequence[bytes], query: bytes) -> bool:
        """False if the caller's time has already run out, as it may during an upload."""
        service = self.service
        target = ("grpc", self._path) if service.protocol == "grpc" else (self._method, self._path, query)
        digests, now = fingerprint(self._key, target, bodies), time.monotonic()
        if (left := self._deadline - now) <= 0:
            return False
        self._claim = Claim(self._name, digests, service.lease, service.ttl, left, now)
        if self._request is not None:
            self._request.deadline.begin_keyed()
        service.worker.ask(self._claim)
        return True

    def _verdict(self) -> Verdict:
        verdict = self._claim.decided.result() if self._claim.decided.done() else answers.NO_STORE
        if verdict is None and time.monotonic() >= self._deadline:
            verdict = answers.NO_STORE
        if verdict is answers.NO_STORE:
            self.service.worker.end(self._claim, None)
        elif verdict is answers.REDIRECTED:
            # The redirect stays stored, since its handler may have written. What follows it has a new record.
            self._name = record_name(self._name, "")
        if self._request is not None:
            self._request.replayed = isinstance(verdict, Answer)
            self._request.answers.refused = verdict is answers.NO_STORE
        return verdict

    def _with_headers(self, verdict: Verdict) -> Verdict:
        if isinstance(verdict, Problem):
            headers = wire.advice(self.service.protocol, verdict.wait, verdict.stop)
            if verdict.unprocessed:
                headers.append((wire.UNPROCESSED, "true"))
                if self._request is None:  # else the server's layer adds it
                    headers.append((wire.REFUSED, wire.request_digest(self._method, self._path)))
            return verdict._replace(headers=headers)
        if verdict is None:
            return None
        if self.service.protocol == "grpc":
            return dataclasses.replace(verdict, trailers=[*verdict.trailers, (wire.REPLAYED, "true")])
        return dataclasses.replace(verdict, headers=[*verdict.headers, (wire.REPLAYED, "true")])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around the handler, so that `hedgerow.release_key` and the handler's calls reach this request."""
        # Authentication may have made calls of its own, which are not the handler's.
        self._earlier_writes = self._hop.possible_writes
        scope = current_scope.get()
        if self._request is None:
            scope = Scope(scope.visible_limit().hard, self._hop, scope.changes)
        token = current_scope.set(scope)
        try:
            with releasing(self.release):
                yield
        finally:
            leave(token)

    def release(self) -> None:
        """Give the key back. It takes effect at the end, so that the next attempt cannot run beside this."""
        self._released = True

    def answer_headers(self, status: Status, headers: Pairs) -> Pairs:
        """What to send and to store in place of the handler's headers, or on gRPC its trailers."""
        # A retry would only fetch the same stored failure.
        stop = wire.advice(self.service.protocol, None, status in _INVITES_A_RETRY and not self._released)
        unwanted = _NOT_RELAYED.union(name for name, _ in stop)
        return [*((name, value) for name, value in headers if name.lower() not in unwanted), *stop]

    def end(self, answer: Answer | None = None) -> bool:
        """Record the answer, or that the outcome is unknown. Only the first call counts, and gives True."""
        return self.service.worker.end(self._claim, self._to_store(answer))

    def _to_store(self, answer: Answer | None) -> bytes | None:
        if self._released:
            return None
        # Django turns a handler's error into a 500 before we can see it.
        if answer is None or (answer.status == 500 and self._request and self._request.error is not None):
            return answers.NO_ANSWER
        if len(answer.body) > self.service.max_answer:
            return answers.OVERSIZED
        if answer.status in _REFUSES_CREDENTIALS and self._hop.possible_writes == self._earlier_writes:
            return None
        return answers.encode(answer)

    async def finish(self, answer: Answer | None = None) -> None:
        """As `end`, and wait up to 1 s for the store, so that a caller who has the answer finds it there."""
        if self.end(answer):
            await self._wait(self._claim.first_write, _WRITE_TIMEOUT)

    async def _wait(self, future: "Future[Any]", seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            if self.blocks:
                future.result(seconds)
            else:
                async with asyncio.timeout(seconds):
                    await asyncio.wrap_future(future)


async def _awaited(identity: Awaitable[Identity | None]) -> Identity | None:
    return await identity
