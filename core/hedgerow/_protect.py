"""`protect`: a policy around any function."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, Unpack, cast

from hedgerow._base import clock
from hedgerow._base.clock import NEVER
from hedgerow._base.errors import CircuitOpen, ConfigError, DeadlineExceeded
from hedgerow._base.outcome import LOCAL, OK, TIMEOUT, Outcome, give_up_behind
from hedgerow._base.validation import check_choice
from hedgerow._calling import async_driver, thread_driver
from hedgerow._calling.call import Call
from hedgerow._calling.client import Client, ClientOptions
from hedgerow._calling.engine import Attempt
from hedgerow._calling.route import Route, resolve_safety
from hedgerow._policy.patterns import Policies, is_async, refuse_async_fallback
from hedgerow._policy.settings import Safety
from hedgerow._runtime.scope import Hop, Scope, current_scope, leave

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
WaitHint = Callable[[Any], float | None]
Errors = type[Exception] | tuple[type[Exception], ...]


class _Protected:
    """One decorated function."""

    def __init__(
        self,
        function: Callable[..., Any],
        client: Client,
        on: Errors,
        safety: Safety,
        wait_hint: WaitHint | None,
    ) -> None:
        named: Any = getattr(function, "func", function)  # a partial has no name of its own
        if not hasattr(named, "__qualname__"):
            named = type(named)
        self.name = named.__qualname__
        target = client.target or f"{named.__module__}.{self.name}"
        match = client.table.default
        self.route = Route(match.policy, resolve_safety(match, safety), target=target, name=self.name)
        self.function = function
        self.telemetry = client.telemetry
        self.on = on
        self.wait_hint = wait_hint


class _FunctionCall(Call):
    protocol = "function"

    def __init__(self, protected: _Protected, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._scope = scope = current_scope.get()
        deadline = min(scope.deadline(), clock.now() + (protected.route.policy.timeout or NEVER))
        super().__init__(protected.name, protected.route, protected.telemetry, scope, deadline)
        self._protected = protected
        self._invoke = functools.partial(protected.function, *args, **kwargs)
        self._hops: dict[int, Hop] = {}

    def _enter(self, attempt: Attempt) -> Any:
        """The function is a handler to the calls that it makes: they see its limit and its attempt count."""
        hop = self._hops[attempt.number] = Hop(attempt.expires, attempt.previous, attempt.started)
        if self._scope.hop is not None:
            hop.detached_blocks = self._scope.hop.detached_blocks
        return current_scope.set(Scope(self._scope.limit, hop, self._scope.changes))

    def _succeeded(self, attempt: Attempt) -> Outcome:
        self._hops[attempt.number].lapse()
        return OK

    def result(self) -> Any:
        last, outer = self.engine.last, self._scope.hop
        inner = self._hops.get(last.number) if last else None
        try:
            return super().result()
        finally:
            if outer is not None and inner is not None:
                outer.latest = outer.latest if last and last.error and not inner.latest else inner.latest
                outer.rate_limited |= inner.rate_limited

    def expiry(self, attempt: Attempt) -> float:
        """A moment later, so that a call inside ends as a timeout and not as a cancellation."""
        return attempt.expires + clock.kept_back(attempt.expires - attempt.started) / 2

    def timed_out(self, attempt: Attempt) -> Outcome:
        hop = self._hops.get(attempt.number)
        self.engine.replayable &= not (hop and hop.latest and hop.latest.write)
        return super().timed_out(attempt)

    def describe(self, attempt: Attempt | None) -> dict[str, Any]:
        return {"code.function.name": self.name}

    def own_error(self, kind: type[DeadlineExceeded] | type[CircuitOpen], message: str) -> Exception:
        return kind(message)

    def classify(self, attempt: Attempt, error: Exception) -> Outcome:
        protected, hop = self._protected, self._hops.get(attempt.number)
        behind = give_up_behind(error)
        if behind and behind.at < attempt.started:  # the same error object was raised before
            behind = None
        # A vendor's SDK may wrap a failed response in an error of its own, with no cause.
        inner = behind or (hop.latest if hop else None)
        if isinstance(error, DeadlineExceeded) and attempt.nearly_expired(clock.now()):
            self.engine.replayable &= not (inner and inner.write)
            return TIMEOUT
        if isinstance(error, ConfigError) or not isinstance(error, protected.on):
            return LOCAL
        if inner and (inner.trouble or inner.stop):
            return LOCAL if hop and hop.rate_limited else Outcome("relayed")
        if behind:
            return LOCAL
        if protected.wait_hint is None:
            return Outcome("raised")
        try:
            hint = protected.wait_hint(error)
            wait = None if hint is None else float(hint)
        except Exception as hook_error:
            attempt.error = hook_error
            return LOCAL
        return Outcome("raised", wait=wait if wait is not None and 0 <= wait < math.inf else None)


class _BlockingFunctionCall(_FunctionCall, thread_driver.BlockingCall):
    def send(self, attempt: Attempt) -> Outcome:
        token = self._enter(attempt)
        try:
            attempt.value = self._invoke()
        finally:
            leave(token)
        if inspect.iscoroutine(attempt.value):
            attempt.value.close()
            raise ConfigError(f"{self.name} returned a coroutine; protect an `async def` that awaits it")
        return self._succeeded(attempt)


class _AsyncFunctionCall(_FunctionCall, async_driver.AsyncCall):
    async def send(self, attempt: Attempt) -> Outcome:
        token = self._enter(attempt)
        try:
            attempt.value = await self._invoke()
        finally:
            leave(token)
        return self._succeeded(attempt)


def protect(
    policy: Policies = None,
    *,
    on: Errors,
    safety: Safety,
    wait_hint: WaitHint | None = None,
    **options: Unpack[ClientOptions],
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Apply a policy to a sync or async function.

    `on` names the errors that may pass if the function is called again, and `safety` says whether it may
    be. `wait_hint(error)` gives the seconds that the dependency asked for, or None.
    """
    kinds = on if isinstance(on, tuple) else (on,)
    if not kinds or not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise ConfigError(f"on must be an Exception class or a tuple of them, not {on!r}")
    check_choice("safety", safety, Safety)
    if safety == "keyed":
        raise ConfigError(
            "safety='keyed' needs a request to put the key in; "
            "pass the function a key of your own and say safety='idempotent'"
        )
    if wait_hint is not None and (not callable(wait_hint) or is_async(wait_hint)):
        raise ConfigError(f"wait_hint must be a plain function of the error, not {wait_hint!r}")
    client = Client(policy, blocking=False, **options)
    if client.table.matches and "*" not in client.table.matches:
        raise ConfigError("protect uses the pattern '*' of a mapping, and this one has none")

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        if not callable(function):
            raise ConfigError(f"protect needs a function, not {function!r}")
        for layer in (function, inspect.unwrap(function), type(function).__call__):
            if inspect.isgeneratorfunction(layer) or inspect.isasyncgenfunction(layer):
                raise ConfigError(f"protect cannot wrap the generator {function!r}: it cannot be run again")
        protected = _Protected(function, client, on, safety, wait_hint)

        if is_async(function):

            @functools.wraps(function)
            async def awaiting(*args: Any, **kwargs: Any) -> Any:
                return await async_driver.run(_AsyncFunctionCall(protected, args, kwargs))

            return cast(Callable[Parameters, Result], awaiting)

        refuse_async_fallback(protected.route.policy)

        @functools.wraps(function)
        def blocking(*args: Any, **kwargs: Any) -> Any:
            return thread_driver.run(_BlockingFunctionCall(protected, args, kwargs))

        return blocking

    return decorate
