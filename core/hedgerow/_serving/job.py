"""`job`: a request for work that no server runs."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar, cast

from opentelemetry import trace

from hedgerow._base import clock
from hedgerow._base.errors import ConfigError
from hedgerow._base.validation import check_count
from hedgerow._policy.patterns import is_async
from hedgerow._runtime.keys import JobKeys
from hedgerow._runtime.scope import Scope, current_scope, leave
from hedgerow._serving.deadlines import RequestDeadline
from hedgerow._serving.server import DEFAULT_GRACE, Server
from hedgerow._telemetry.metrics import SCOPE
from hedgerow._telemetry.providers import end_span, type_name

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _JobDeadline(RequestDeadline):
    def job(self) -> Self:
        return self

    def holds_a_request(self) -> bool:
        return False


class job:
    """Run a block or a function, sync or async, as a write whose server has this `timeout`.

    It is never cancelled. It inherits no request's deadline, only the limits of jobs and blocks around it.

    Args:
        name: What the work is. It names the span.
        id: Says that each delivery with this ID does the same work from its start. Keyed calls then get the
            same keys in each.
        timeout: The seconds after which `check()` raises. None means no limit.
        grace: How many seconds past `timeout` its calls and statements may run.
        attempt: How many deliveries came before. A later one is a repeat, as a caller's retry is.
    """

    def __init__(
        self,
        name: str,
        *,
        id: str | int | None = None,
        timeout: float | None = None,
        grace: float = DEFAULT_GRACE,
        attempt: int = 0,
    ) -> None:
        if not (isinstance(name, str) and name):
            raise ConfigError(f"a job needs a name, as in job('nightly'), not {name!r}")
        # The text of another kind of object may differ between deliveries.
        if id == "" or isinstance(id, bool) or not isinstance(id, str | int | None):
            raise ConfigError(f"id must be a string that is not empty, or a whole number, not {id!r}")
        check_count("attempt", attempt, least=0)
        self._server = Server("http", timeout=timeout, grace=grace)
        self._name, self._id, self._attempt = name, "" if id is None else str(id), attempt
        self._block: Any = None

    @contextlib.contextmanager
    def _run(self) -> Iterator[None]:
        outer, now, attempt = current_scope.get(), clock.now(), self._attempt
        hop = _JobDeadline(
            self._server, declared="write", configured=None, previous_attempts=attempt, now=now, stream=False
        )
        limit = outer.limit
        if outer.hop is not None:
            outer.hop.sent("write")
            if (enclosing := outer.hop.job()) is not None and not outer.detached:
                hop.keys = enclosing.keys
                hop.add("server", max(enclosing.limit().hard - now, 0.0), now)
                limit = min(limit, enclosing.limit_for("write", now).hard)
        if self._id:
            hop.keys = self._keys_within(hop.keys)
        hop.relays_streams, hop.has_time_to_wait = False, hop.limit().hard < clock.NEVER
        attributes = {"hedgerow.job.attempt": attempt} | ({"hedgerow.job.id": self._id} if self._id else {})
        span = trace.get_tracer(*SCOPE).start_span(self._name)
        token = current_scope.set(Scope(limit, hop, outer.changes))
        try:
            with trace.use_span(span, record_exception=False, set_status_on_exception=False):
                yield
        except BaseException as error:
            attributes["error.type"] = type_name(error)
            raise
        finally:
            hop.end(interrupted="error.type" in attributes and hop.time_is_up())
            end_span(span, attributes)
            leave(token)

    def _keys_within(self, outer: JobKeys | None) -> JobKeys:
        return JobKeys(*(outer.job if outer else ()), self._name, self._id)

    def __enter__(self) -> None:
        if self._block is not None:
            raise RuntimeError("this job is in use; call hedgerow.job() for each block")
        self._block = self._run()
        self._block.__enter__()

    def __exit__(self, *exc_info: object) -> None:
        block, self._block = self._block, None
        block.__exit__(*exc_info)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self.__exit__(*exc_info)

    def __call__(self, function: _Function) -> _Function:
        """Each call of the function is one delivery."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"job cannot wrap the generator {function!r}: its work would come too late")
        if not is_async(function):
            return self._run()(function)

        @functools.wraps(function)
        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            with self._run():
                return await function(*args, **kwargs)

        return cast(_Function, awaiting)
