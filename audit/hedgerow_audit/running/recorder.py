"""Runs inside the program, and writes each new kind of call to a file before it is sent, in case it hangs."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import json
import os
import sys
import sysconfig
import traceback
import weakref
from collections.abc import Callable, Iterator
from io import FileIO  # unlike `open`, the program's tests do not replace it
from types import FrameType, ModuleType
from typing import Any

from hedgerow._launch.imports import ImportWatch
from hedgerow_audit.reading.faults import loops
from hedgerow_audit.reading.project import Project, Scope, walk
from hedgerow_audit.report import Layer, most_attempts
from hedgerow_audit.running.internals import PROBES, READERS, open_attempts
from hedgerow_audit.running.judge import Call, faults, worst_case

_MOST_RECORDS = 20_000  # for one process
_DEFER = ("hedgerow", "openai", "anthropic")
_LOG, _ROOT = os.environ["HEDGEROW_AUDIT"], os.path.join(os.getcwd(), "")
_PYTHONS_OWN = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"))
_LOGGING = {"debug", "info", "warn", "warning", "error", "exception", "log", "print"}
_STATUSES, _LOOPS = {"raise_for_status", "status_code", "status"}, (ast.For, ast.While)
_project = Project()
_written: dict[str, float] = {}
# The user's innermost line and the layers around it, where each task or pooled function was started.
_Origin = tuple[tuple[str, int, int | None] | None, list[Layer]]
_origins: weakref.WeakKeyDictionary[Any, _Origin] = weakref.WeakKeyDictionary()


def start() -> None:
    FileIO(_LOG, "a").close()
    ImportWatch(list(_unwatched), _install).start()


def _install(module: ModuleType) -> None:
    for path, observe in _unwatched.pop(module.__name__, {}).items():
        with _contained(module.__name__):
            owner, name = getattr(module, path.split(".")[0]), path.split(".")[1]
            setattr(owner, name, _observed(getattr(owner, name), observe, module.__name__))


def _observed(method: Any, observe: Callable[..., Any], module: str) -> Any:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _contained(module):
            (bound := signature.bind(*args, **kwargs)).apply_defaults()
            if call := observe(**bound.arguments):
                _record(call)
        return method(*args, **kwargs)

    @functools.wraps(method)
    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(*args, **kwargs)

    return async_wrapper if inspect.iscoroutinefunction(method) else wrapper


@contextlib.contextmanager
def _contained(module: str) -> Any:
    try:
        yield
    except Exception as error:  # only its type is kept, since its text could hold a secret
        _write(f"calls through {module} could not all be watched: {type(error).__name__}")


def _write(kind: object, seconds: float = 0, times: object = None) -> None:
    """A kind is a call site or an error. It is written again only with a longer worst case."""
    if len(_written) >= _MOST_RECORDS:
        kind, seconds, times = "there were too many kinds of call to record them all", 0, None
    if seconds > _written.get(key := str(kind), -1):
        _written[key] = seconds
        with contextlib.suppress(OSError), FileIO(_LOG, "a") as log:
            log.write(f"{json.dumps([kind, seconds, times])}\n".encode())


def _record(call: Call) -> None:
    place, layers = _origin()
    if any(layer.attempts == 0 for layer in layers):
        return
    # Around Hedgerow, an SDK or another call of its own keeps to the deadline, and does not also retry.
    for at in (at for at, layer in enumerate(layers) if layer.library == "hedgerow"):
        left = round(sys.modules["hedgerow"].remaining() or float("inf"), 1)
        change: Any = {"limit": left} if layers[at].attempts == 1 else {"attempts": 1}
        layers[:at] = [one._replace(**change) if one.library in _DEFER else one for one in layers[:at]]
    call = call._replace(layers=[*layers, *call.layers])
    (path, line, last_line), (seconds, arithmetic) = place or ("unknown", 0, 0), worst_case(call)
    site = {"path": path, "line": line, "library": call.library, "method": call.method, "host": call.host}
    site["layers"] = [layer.library for layer in call.layers if layer.attempts != 1]
    site |= {"attempts": most_attempts(*call.layers), "faults": sorted(faults(call)), "last_line": last_line}
    _write(site, seconds, {"timeout": call.timeout, "arithmetic": arithmetic})


def _origin() -> _Origin:
    place, layers = None, list[Layer]()
    for frame, line in traceback.walk_stack(sys._getframe()):
        package, path = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_filename
        name = f"{package}:{frame.f_code.co_name}"
        work = frame.f_locals.get("self") if name == "concurrent:run" else None
        if name == "asyncio:_run" and (task := sys.modules["asyncio"].current_task()):
            work = task.get_coro()
        if work and (origin := _origins.get(work)):
            return place or origin[0], [*origin[1], *layers][-64:]  # tasks can start tasks for ever
        if name in READERS and (layer := READERS[name](frame.f_locals)):
            layers.insert(0, layer)
        installed = path.startswith(_PYTHONS_OWN) or "-packages" in path or package.startswith("hedgerow")
        if (is_users := not installed and (path[0] != "<" or package == "__main__")) and not place:
            place = path.removeprefix(_ROOT), line, [*frame.f_code.co_positions()][frame.f_lasti // 2][1]
        if is_users or package == "stamina":
            layers[:0] = _layers_in(frame, line)
    return place, layers


def _layers_in(frame: FrameType, line: int) -> Iterator[Layer]:
    """What one of the program's own functions does around the call."""
    known = open_attempts(frame.f_locals) if "tenacity" in sys.modules else []
    for scope in _scopes(frame.f_code.co_filename, frame.f_code.co_name, line):
        retries = loops(dataclasses.replace(scope, observed=frame.f_locals))
        known[:0] = [layer for layer, body, _ in retries if layer.library == "a loop" and _holds(body, line)]
        # Any `while`, and any `for` that can be left early, may be a retry.
        around = [walk([loop]) for loop in scope.block.all(*_LOOPS) if _holds(loop.body, line)]
        if sum(bool({ast.While, ast.Break, ast.Return} & {*map(type, loop)}) for loop in around) > len(known):
            yield Layer("unknown", None)
    yield from known
    names = set(frame.f_code.co_names)
    if names & (_LOGGING | _STATUSES):
        yield Layer("your code", 1, logs=bool(names & _LOGGING), raises_statuses=bool(names & _STATUSES))


def _holds(body: list[Any], line: int) -> bool:
    return any(node.lineno <= line <= node.end_lineno for node in body)


@functools.lru_cache(10_000)
def _scopes(path: str, name: str, line: int) -> list[Scope]:
    """The frame's scope, if the line is in one of its loops. Those around a lambda are another frame's."""
    scopes = [one for one in _project.parse_or_empty(path).subtree() if _holds(one.block.all(*_LOOPS), line)]
    return [scope for scope in scopes if getattr(scope.node, "name", "<module>") == name]


_unwatched: dict[str, Any] = PROBES | {
    "concurrent.futures.thread": {"_WorkItem.__init__": lambda self, **_: _origins.update({self: _origin()})},
    "asyncio": {"BaseEventLoop.create_task": lambda coro, **_: _origins.update({coro: _origin()})},
}
