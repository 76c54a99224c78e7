"""`protect`: a policy around any function."""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from contextvars import Token
from typing import Any, NamedTuple, ParamSpec, TypeVar, Unpack, cast

from hedgerow._base import clock
from hedgerow._base.errors import ConfigError, DeadlineExceeded
from hedgerow._base.outcome import LOCAL, OK, TIMEOUT, GiveUp, Outcome, give_up_behind
from hedgerow._base.validation import check_choice, check_keywords
from hedgerow._calling.async_driver import run_async
from hedgerow._calling.attempt import LiveAttempt
from hedgerow._calling.call import Call
from hedgerow._calling.client import Client, ClientOptions
from hedgerow._calling.route import Operation
from hedgerow._calling.sender import AsyncSender, Attempt, BlockingSender, Description, Failure, Reply, Sender
from hedgerow._calling.thread_driver import run
from hedgerow._policy.patterns import Policies, is_async, refuse_async_fallback
from hedgerow._policy.settings import Safety
from hedgerow._runtime.hop import NO_LIMIT, Effect, Hop, Limit, Source
from hedgerow._runtime.scope import Scope, current_scope, leave
from hedgerow._telemetry import log

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
WaitHint = Callable[[Any], float | None]
Errors = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool]

# The seconds past its deadline from which a function counts as having ignored it.
_OVERRUN = 0.1


class _Protected(NamedTuple):
    """One decorated function."""

    function: Callable[..., Any]
    description: Description
    passes: Callable[[Exception], bool]
    wait_hint: WaitHint | None


class _FunctionHop(Hop):
    """The function is a handler to the calls that it makes: they see its attempt's limit and count."""

    def __init__(self, attempt: LiveAttempt, scope: Scope) -> None:
        super().__init__(attempt.state.previous, attempt.state.started)
        limits = attempt.call.limits
        self._scope = scope
        self._outer = outer = scope.hop or Hop(0, attempt.state.started)
        self._effect, self._started = attempt.call.route.effect, attempt.state.started
        self._own = min(limits.own, attempt.state.limit)
        self._lapsed = False
        self.has_time_to_wait = limits.wait_allowance == math.inf
        self.detached_blocks, self.relays_streams = outer.detached_blocks, outer.relays_streams

    def limit(self) -> Limit:
        # No soft deadline shows here, as the function may hand `remaining()` to a driver as its timeout.
        return self.limit_for(self._effect, self._started)._replace(soft=math.inf)

    def limit_for(self, effect: Effect, started: float) -> Limit:
        return NO_LIMIT if self._lapsed else self._scope.limit_for(effect, started).until(self._own, "policy")

    def lapse(self) -> None:
        """The function has returned, and what it left running has no limit."""
        self._lapsed, self.repeat_until = True, -math.inf

    def sent(self, effect: Effect) -> None:
        self._outer.sent(effect)

    def timed_out(self, source: Source) -> None:
        self._outer.timed_out(source)

    def job(self) -> Hop | None:
        return self._outer.job()

    def holds_a_request(self) -> bool:
        return self._outer.holds_a_request()


class _FunctionSender(Sender):
    def __init__(self, protected: _Protected, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._protected = protected
        self._scope = current_scope.get()
        self._invoke = functools.partial(protected.function, *args, **kwargs)
        self._hops: dict[int, _FunctionHop] = {}

    def _enter(self, attempt: Attempt) -> Token[Scope]:
        assert isinstance(attempt, LiveAttempt)
        # A moment later, so that a call inside ends as a timeout and not as a cancellation.
        attempt.backstop = clock.kept_back(attempt.time_left()) / 2
        hop = self._hops[attempt.number] = _FunctionHop(attempt, self._scope)
        return current_scope.set(Scope(self._scope.limit, hop, self._scope.changes))

    def _succeeded(self, attempt: Attempt, value: object) -> Reply:
        self._hops[attempt.number].lapse()
        return Reply(OK, value)

    def pass_up(self, call: Call["_FunctionSender"]) -> None:
        """Tell the handler how the calls inside the function ended, since those have the server's hints."""
        last, outer = call.engine.last, self._scope.hop
        inner = self._hops.get(last.number) if last else None
        if outer is not None and inner is not None:
            outer.latest = inner.latest or (None if call.winner else outer.latest)
            outer.rate_limited |= inner.rate_limited

    def request_headers(self) -> Mapping[str, Any]:
        invoke = self._invoke
        try:
            return inspect.signature(invoke.func).bind_partial(*invoke.args, **invoke.keywords).arguments
        except (TypeError, ValueError):  # some built-in functions have no signature
            return invoke.keywords

    def describe(self, replica: str | None, number: int) -> dict[str, Any]:
        return {"code.function.name": self._protected.description.operation.name}

    def timed_out(self, attempt: Attempt, message: str) -> Failure:
        hop = self._hops.get(attempt.number)
        self._commit_in_a_write(attempt, hop.latest if hop else None)
        return super().timed_out(attempt, message)

    @staticmethod
    def _commit_in_a_write(attempt: Attempt, inner: GiveUp | None) -> None:
        if inner is not None and inner.write:
            attempt.commit()

    def classify(self, attempt: Attempt, error: Exception) -> Failure:
        try:
            return Failure(self._outcome(attempt, error), error)
        except Exception as hook_error:  # the user's `on` or `wait_hint`
            return Failure(LOCAL, hook_error)

    def _outcome(self, attempt: Attempt, error: Exception) -> Outcome:
        assert isinstance(attempt, LiveAttempt)
        protected, hop, members = self._protected, self._hops.get(attempt.number), _members(error)
        behind = give_up_behind(error)
        if behind and behind.at < attempt.state.started:  # the same error object was raised before
            behind = None
        # A vendor's SDK may wrap a failed response in an error of its own, with no cause.
        inner = behind or (hop.latest if hop else None)
        if all(isinstance(member, DeadlineExceeded) for member in members) and attempt.nearly_expired():
            self._commit_in_a_write(attempt, inner)
            return TIMEOUT
        if isinstance(error, (ConfigError, *_ends_a_task())) or not protected.passes(error):
            return LOCAL
        if inner and (inner.trouble or inner.stop):
            return LOCAL if hop and hop.rate_limited else Outcome("relayed")
        if behind:
            return LOCAL
        if _retried_by_botocore(error):
            return Outcome("relayed")
        hints = () if protected.wait_hint is None else map(protected.wait_hint, members)
        waits = (float(hint) for hint in hints if hint is not None)
        return Outcome("raised", wait=max((wait for wait in waits if 0 <= wait < math.inf), default=None))


def _ends_a_task() -> tuple[type[Exception], ...]:
    """Celery raises these to end a task, at its soft time limit or for its `retry()`."""
    errors = sys.modules.get("celery.exceptions")
    return () if errors is None else (errors.SoftTimeLimitExceeded, errors.TaskPredicate)


def _retried_by_botocore(error: Exception) -> bool:
    response = getattr(error, "response", None)
    metadata = response.get("ResponseMetadata") if isinstance(response, dict) else None
    return isinstance(metadata, dict) and bool(metadata.get("RetryAttempts"))


def _members(error: Exception) -> list[Exception]:
    """The errors in a group, as a task group raises them, or else the one error."""
    if not isinstance(error, ExceptionGroup):
        return [error]
    return [member for each in error.exceptions for member in _members(each)]


class _BlockingFunctionSender(_FunctionSender, BlockingSender):
    def send(self, attempt: Attempt) -> Reply:
        token = self._enter(attempt)
        try:
            value = self._invoke()
        finally:
            leave(token)
            assert isinstance(attempt, LiveAttempt)
            if not attempt.abandoned and (late := -attempt.time_left()) > _OVERRUN:
                log.overran(attempt.call.subject(), late)
        if inspect.iscoroutine(value):
            value.close()
            name = self._protected.description.operation.name
            raise ConfigError(f"{name} returned a coroutine; protect an `async def` that awaits it")
        return self._succeeded(attempt, value)


class _AsyncFunctionSender(_FunctionSender, AsyncSender):
    async def send(self, attempt: Attempt) -> Reply:
        token = self._enter(attempt)
        try:
            value = await self._invoke()
        finally:
            leave(token)
        return self._succeeded(attempt, value)


def _predicate(on: Errors) -> Callable[[Exception], bool]:
    if callable(on) and not isinstance(on, type) and not is_async(on):
        return lambda error: all(map(on, _members(error)))
    kinds: tuple[Any, ...] = on if isinstance(on, tuple) else (on,)
    if not kinds or not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise ConfigError(f"on must be an Exception class, a tuple of them or a plain function, not {on!r}")
    return lambda error: isinstance(error, kinds) or all(isinstance(each, kinds) for each in _members(error))


def protect(
    policy: Policies = None,
    *,
    on: Errors,
    safety: Safety,
    wait_hint: WaitHint | None = None,
    target: str | None = None,
    **options: Unpack[ClientOptions],
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Apply a policy to a sync or async function.

    Args:
        policy: A `Policy`, or a mapping whose pattern "*" is used.
        on: The errors that may pass if the function is called again: their classes, or a function that is
            given an error and says so. A group passes if all its members do.
        safety: Whether it may be called again: "read", "idempotent" or "write".
        wait_hint: A function of the error that gives the seconds that the dependency asked for, or None.
        target: The dependency's name. By default it is the function's qualified name.
        options: The keywords that every client takes, such as `tracer_provider`.
    """
    check_keywords("protect", options, ClientOptions)
    passes = _predicate(on)
    check_choice("safety", safety, Safety)
    if safety == "keyed":
        raise ConfigError(
            "safety='keyed' needs a request to put the key in; "
            "pass the function a key of your own and say safety='idempotent'"
        )
    if wait_hint is not None and (not callable(wait_hint) or is_async(wait_hint)):
        raise ConfigError(f"wait_hint must be a plain function of the error, not {wait_hint!r}")
    client = Client(policy, blocking=False, target=target, **options)
    if client.policies() and "*" not in client.policies():
        raise ConfigError("protect uses the pattern '*' of a mapping, and this one has none")

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        if not callable(function):
            raise ConfigError(f"protect needs a function, not {function!r}")
        for layer in (function, inspect.unwrap(function), type(function).__call__):
            if inspect.isgeneratorfunction(layer) or inspect.isasyncgenfunction(layer):
                raise ConfigError(f"protect cannot wrap the generator {function!r}: it cannot be run again")
        named: Any = getattr(function, "func", function)  # a partial has no name of its own
        if not hasattr(named, "__qualname__"):
            named = type(named)
        operation = Operation(
            named.__qualname__, f"{named.__module__}.{named.__qualname__}", declared=safety, overridable=False
        )
        description = Description(operation, default_timeout=None)
        protected = _Protected(function, description, passes, wait_hint)

        def explainable(wrapper: Any) -> Callable[Parameters, Result]:
            wrapper._hedgerow_describe = lambda text: (client, description)
            return cast(Callable[Parameters, Result], wrapper)

        if is_async(function):

            @functools.wraps(function)
            async def awaiting(*args: Any, **kwargs: Any) -> Any:
                call = Call(client, description, _AsyncFunctionSender(protected, args, kwargs))
                try:
                    return await run_async(call)
                finally:
                    call.sender.pass_up(call)

            return explainable(awaiting)

        refuse_async_fallback(client.route(operation, None, None).policy)

        @functools.wraps(function)
        def blocking(*args: Any, **kwargs: Any) -> Any:
            call = Call(client, description, _BlockingFunctionSender(protected, args, kwargs))
            try:
                return run(call)
            finally:
                call.sender.pass_up(call)

        return explainable(blocking)

    return decorate
