"""Runs inside the program, and writes each new kind of call to a file before it is sent, in case it hangs."""

import contextlib
import functools
import inspect
import json
import os
import sys
import sysconfig
import traceback
import weakref
from collections.abc import Callable
from io import FileIO  # unlike `open`, the program's tests do not replace it
from typing import Any, cast

from hedgerow_audit.report import Layer, most_attempts
from hedgerow_audit.running.internals import PROBES, READERS, open_attempts
from hedgerow_audit.running.judge import Call, faults, worst_case

_MOST_RECORDS = 20_000  # for one process
_DEFER = ("hedgerow", "openai", "anthropic")
_LOG, _ROOT = os.environ["HEDGEROW_AUDIT"], os.path.join(os.getcwd(), "")
_PYTHONS_OWN = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"))
_written: dict[str, float] = {}
# The user's innermost line and the layers around it, where each task or pooled function was started.
_Origin = tuple[tuple[str, int] | None, list[Layer]]
_origins: weakref.WeakKeyDictionary[Any, _Origin] = weakref.WeakKeyDictionary()


def start() -> None:
    FileIO(_LOG, "a").close()
    sys.meta_path.insert(0, _ImportWatcher())
    for name in _unwatched.keys() & sys.modules.keys():
        _install(name)


class _ImportWatcher:
    """Importing the libraries ourselves would slow the program, and could change it, as under gevent."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        with _contained(name):
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if name in _unwatched else ():
                if spec := cast(Any, finder.find_spec(name, path, target)):
                    run = spec.loader.exec_module
                    spec.loader.exec_module = lambda module, run=run: run(module) or _install(module.__name__)
                    return spec


def _install(module: str) -> Any:
    for path, observe in _unwatched.pop(module, {}).items():
        with _contained(module):
            owner, name = getattr(sys.modules[module], path.split(".")[0]), path.split(".")[1]
            setattr(owner, name, _observed(getattr(owner, name), observe, module))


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
    (path, line), (seconds, arithmetic) = place or ("unknown", 0), worst_case(call)
    site = {"path": path, "line": line, "library": call.library, "method": call.method, "host": call.host}
    site["layers"] = [layer.library for layer in call.layers if layer.attempts != 1]
    site |= {"attempts": most_attempts(*call.layers), "faults": list(faults(call))}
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
            return place or origin[0], [*origin[1], *layers][-16:]  # tasks can start tasks for ever
        if name in READERS and (layer := READERS[name](frame.f_locals)):
            layers.insert(0, layer)
        installed = path.startswith(_PYTHONS_OWN) or "-packages" in path or package.startswith("hedgerow")
        if is_users := not installed and (path[0] != "<" or package == "__main__"):
            place = place or (path.removeprefix(_ROOT), line)
        if "tenacity" in sys.modules and (is_users or package == "stamina"):
            layers[:0] = open_attempts(frame.f_locals)
    return place, layers


_unwatched: dict[str, Any] = PROBES | {
    "concurrent.futures.thread": {"_WorkItem.__init__": lambda self, **_: _origins.update({self: _origin()})},
    "asyncio": {"BaseEventLoop.create_task": lambda coro, **_: _origins.update({coro: _origin()})},
}
