"""How to see each library's calls and retry settings, for which none has a public way.

No function of the program's is called, since that could change what it does.
"""

import math
import re
import socket
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from hedgerow_audit.report import HINT, WRITE, Layer, faults_of
from hedgerow_audit.running.judge import Call

_SDK_LOOPS = ("request", "_request", "_request_with_retries")
_OUR_DATABASE_MODULES = {"hedgerow.sqlalchemy", "hedgerow.psycopg", "hedgerow.django"}
_SETS_TIMEOUT = re.compile(r"statement[_-]timeout\W+(?:to\W+)?(\d*)\s*(s|min|h|)", re.IGNORECASE)
_session_timeouts: weakref.WeakKeyDictionary[Any, re.Match[str]] = weakref.WeakKeyDictionary()


def _waits(attempts: Any, first: float, factor: float, most: float, least: Any = 0, jitter: Any = 0) -> Any:
    if attempts is None or attempts > 100:
        return math.inf if attempts == math.inf else None
    return sum(max(least, min(first * factor**retry + jitter, most)) for retry in range(int(attempts) - 1))


def _tenacity(retrying: Any) -> Layer:
    stops, wait = getattr(retrying.stop, "stops", [retrying.stop]), retrying.wait
    attempts: Any = min(getattr(stop, "max_attempt_number", math.inf) for stop in stops)
    if attempts == math.inf and not all(type(stop).__name__.endswith(("_never", "_delay")) for stop in stops):
        attempts = None
    library, first = "tenacity", getattr(wait, "wait_fixed", getattr(wait, "wait_random_max", None))
    factor, most, least, jitter = 1, math.inf, getattr(wait, "min", 0), getattr(wait, "jitter", 0)
    if hasattr(wait, "exp_base"):
        first, factor, most = vars(wait).get("initial") or wait.multiplier, wait.exp_base, wait.max
    elif hasattr(stamina := getattr(wait, "__self__", wait), "_wait_exp_base"):
        library, first, factor = "stamina", stamina._wait_initial, stamina._wait_exp_base
        most, jitter = stamina._wait_max, stamina._wait_jitter
    hooks = (retrying.before, retrying.after, retrying.before_sleep)
    silent = all(hook is None or getattr(hook, "__name__", "").endswith("_nothing") for hook in hooks)
    tests = retrying.retry.retries if type(retrying.retry).__name__ == "retry_any" else [retrying.retry]
    errors = [one.exception_types if type(one).__name__ == "retry_if_exception_type" else () for one in tests]
    faults = {fault for kinds in errors for fault in faults_of(kinds, silent)}
    stops_after = min(getattr(stop, "max_delay", math.inf) for stop in stops)
    if first is None:  # a function of the user's, which may read the hint
        return Layer(library, attempts, faults, [HINT], None, stops_after)
    if any(type(stop).__name__ == "stop_after_delay" for stop in stops):
        # It looks at the clock before it waits, so the wait that follows comes on top.
        stops_after += max(least, min(first + (factor - 1) * stops_after + jitter, most))
    waits = _waits(attempts, first, factor, most, least, jitter)
    return Layer(library, attempts, faults, (), waits, stops_after)


def open_attempts(frame: dict[str, Any]) -> list[Layer]:
    """`for attempt in Retrying()`, on which stamina is built, leaves no frame of tenacity's on the stack."""
    kinds = {f"{type(value).__module__}.{type(value).__name__}": value for value in list(frame.values())}
    wrapped = getattr(kinds.get("stamina._core.Attempt"), "_t_attempt", None)
    state = getattr(kinds.get("tenacity.AttemptManager", wrapped), "retry_state", None)
    return [_tenacity(state.retry_object)] if state and state.outcome is None else []


def _backoff(frame: dict[str, Any]) -> Layer:
    attempts, given = frame["max_tries_value"] or math.inf, frame["wait_gen_kwargs"]
    kind, waits = frame["wait_gen"].__name__, None
    if kind in ("expo", "constant") and all(isinstance(value, int | float) for value in given.values()):
        first, most = given.get("interval", given.get("factor", 1)), given.get("max_value", math.inf)
        waits = _waits(attempts, first, given.get("base", 2) if kind == "expo" else 1, most)
    by_type = getattr(frame.get("giveup"), "__module__", "").startswith("backoff")
    faults = faults_of(frame["exception"] if by_type else (), silent=not frame["on_backoff"])
    excuses = [HINT] if kind == "runtime" else []
    return Layer("backoff", attempts, faults, excuses, waits, frame["max_time_value"] or math.inf)


def _urllib3_retry(retry: Any, method: str) -> Layer:
    limits = [count for count in (retry.connect, retry.read, retry.status) if count is not None]
    attempts = 1 + (retry.total if retry.total is not None else sum(limits) if limits else math.inf)
    faults = [WRITE, HINT] if retry.status_forcelist else [WRITE] if retry.read != 0 else []
    allowed = not retry.allowed_methods or method in retry.allowed_methods
    excuses = [HINT] if retry.respect_retry_after_header and allowed else []
    waits = _waits(attempts - 1, 2 * retry.backoff_factor, 2, getattr(retry, "backoff_max", 120))
    return Layer("urllib3", attempts, faults * allowed, excuses, waits, raises_statuses=HINT in faults)


def _botocore(frame: dict[str, Any]) -> Layer:
    """Many of an SDK's POSTs are reads, so none is taken for a write."""
    retries = frame["self"].meta.config.retries
    attempts = retries.get("total_max_attempts", 5 if retries.get("mode", "legacy") == "legacy" else 3)
    limit = getattr(_hedgerow(frame.get("request_context", {}).get("hedgerow_call")), "limit", math.inf)
    return Layer("botocore", attempts, (), [WRITE, HINT], _waits(attempts, 1, 2, 20), limit=limit)


def _sdk(frame: dict[str, Any]) -> Layer | None:
    if "retries_taken" not in frame:
        return None
    library, attempts = type(frame["input_options"]).__module__.split(".")[0], frame["max_retries"] + 1
    return Layer(library, attempts, (), [WRITE, HINT], _waits(attempts, 0.5, 2, 8), raises_statuses=True)


def _celery(frame: dict[str, Any]) -> Layer:
    retries = frame["retry_kwargs"].get("max_retries", frame["task"].max_retries)
    errors = () if frame["dont_autoretry_for"] else frame["autoretry_for"]
    return Layer("celery", math.inf if retries is None else retries + 1, faults_of(errors))


def _hedgerow(call: Any) -> Layer | None:
    if not hasattr(call, "time_left"):
        return None
    retry = call.may_repeat and call.route.safety != "write" and call.policy.retry
    attempts = (retry.attempts or math.inf) if retry else 1
    excuses = [HINT, WRITE] if call.route.safety in ("read", "idempotent") else [HINT]
    return Layer("hedgerow", attempts, (), excuses, limit=round(call.time_left(), 1))


# By package and function. Given the variables of its frame, each gives the layer that it runs.
READERS: dict[str, Callable[[dict[str, Any]], Layer | None]] = {
    "tenacity:__call__": lambda frame: _tenacity(frame["self"]) if "fn" in frame else None,
    "backoff:retry": _backoff,
    "botocore:_make_api_call": _botocore,
    **{f"{sdk}:{name}": _sdk for sdk in ("openai", "anthropic") for name in _SDK_LOOPS},
    "celery:run": lambda frame: _celery(frame) if "autoretry_for" in frame else None,
    **dict.fromkeys(("hedgerow:run", "hedgerow:run_async"), lambda frame: _hedgerow(frame.get("call"))),
    "sqlalchemy:_checkout": lambda _: Layer("set-up", 0),  # which sends statements that are not the user's
}


def _http(library: str, method: str, host: str, headers: Any, timeout: Any, *layers: Layer) -> Call:
    if not isinstance(timeout, int | float | None):  # the library's marker for "not given"
        timeout = socket.getdefaulttimeout()
    unkeyed = method in ("POST", "PATCH") and not any("idempoten" in str(name).lower() for name in headers)
    return Call(library, method, host, timeout, [HINT, WRITE] if unkeyed else [HINT], layers)


def _urllib3(self: Any, method: str, headers: Any, retries: Any, timeout: Any, **_: Any) -> Call | None:
    retry, timeout = self.retries if retries is None else retries, self._get_timeout(timeout)
    layer = _urllib3_retry(retry, method) if hasattr(retry, "total") else Layer("urllib3", 1 + (retry or 0))
    host, seconds = f"{self.host}:{self.port}", timeout.total or timeout._read
    call = _http("urllib3", method, host, headers or (), seconds, layer)
    return None if getattr(retry, "history", None) else call  # it calls itself for each retry


def _urlopen(req: Any, **_: Any) -> Call:
    layer = Layer("urllib", 1, raises_statuses=True)
    return _http("urllib", req.get_method(), req.host.rpartition("@")[2], req.headers, req.timeout, layer)


def _httpx(request: Any, **_: Any) -> Call:
    timeout = request.extensions.get("timeout", {}).get("read")
    return _http("httpx", request.method, request.url.netloc.decode(), request.headers, timeout)


def _aiohttp(req: Any, timeout: Any, **_: Any) -> Call:
    return _http("aiohttp", req.method, req.headers["host"], req.headers, timeout.total or timeout.sock_read)


def _grpc(self: Any, timeout: float | None, **_: Any) -> Call:
    return Call("grpc", self._method.decode(), self._target.decode(), timeout)


def _grpc_aio(method: bytes, deadline: float | None, **_: Any) -> Call:
    return Call("grpc", method.decode(), "unknown", deadline and round(deadline - time.time(), 1))


def _statement(library: str, host: str, sql: Any, timeout: float | None) -> Call:
    inserts = re.match(r"\s*INSERT\s+INTO", sql := str(sql).upper())
    unkeyed = inserts and not re.search(r"ON\s+(CONFLICT|DUPLICATE)", sql)
    return Call(library, "INSERT" if inserts else "SQL", host, timeout, [WRITE] if unkeyed else [])


def _postgresql(session: Any, host: str, sql: Any, options: str, timeout: float | None = None) -> Call | None:
    """The server is not asked for its setting, since that would add a statement."""
    if setting := _SETS_TIMEOUT.search(f"{sql} "):
        _session_timeouts[session] = setting
        return None
    if setting := _session_timeouts.get(session) or _SETS_TIMEOUT.search(options):
        unit = {"s": 1, "min": 60, "h": 3600}.get(setting[2], 0.001)
        timeout = (int(setting[1]) * unit or timeout) if setting[1] else 0
    if timeout is None and sys.modules.keys() & _OUR_DATABASE_MODULES:
        timeout = sys.modules["hedgerow"].remaining()
    return _statement("postgresql", host, sql, timeout)


def _psycopg(self: Any, query: Any, **_: Any) -> Call | None:
    return _postgresql(self.connection, self.connection.info.host, query, self.connection.info.options)


def _asyncpg(self: Any, query: str, timeout: float | None, **_: Any) -> Call | None:
    timeout = timeout or self._config.command_timeout
    return _postgresql(self, str(self._addr), query, str(self._params.server_settings), timeout)


def _sqlalchemy(self: Any, cursor: Any, statement: str, **_: Any) -> Call | None:
    """For the drivers that are not watched directly."""
    if self.driver == "psycopg2":
        return _psycopg(cursor, statement)
    return None if self.name == "postgresql" else _statement("sqlalchemy", self.name, statement, 0)


_CHECKOUT = Call("pool", "checkout", "database", None)
_HTTPX = {"HTTPTransport.handle_request": _httpx, "AsyncHTTPTransport.handle_async_request": _httpx}
# By module and method. Each takes the method's arguments by name, and gives the call that it makes.
PROBES: dict[str, Any] = {
    "urllib3.connectionpool": {"HTTPConnectionPool.urlopen": _urllib3},
    "urllib.request": {"AbstractHTTPHandler.do_open": _urlopen},
    **dict.fromkeys(("httpx", "httpx2"), _HTTPX),
    "aiohttp": {"BaseConnector.connect": _aiohttp},
    "grpc._channel": {"_UnaryUnaryMultiCallable._prepare": _grpc},
    "grpc.aio._call": {"UnaryUnaryCall.__init__": _grpc_aio},
    "psycopg": {f"{kind}Cursor.execute{many}": _psycopg for kind in ("", "Async") for many in ("", "many")},
    "asyncpg": {f"Connection.{name}": _asyncpg for name in ("execute", "_execute", "prepare")},
    "sqlalchemy.engine.default": {f"DefaultDialect.do_execute{many}": _sqlalchemy for many in ("", "many")},
    "sqlalchemy.pool": {"QueuePool.connect": lambda self: _CHECKOUT if self.timeout() is None else None},
}
