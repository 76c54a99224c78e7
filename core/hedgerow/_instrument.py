"""`instrument`: replaces the constructors of client libraries with ones that intercept what they make."""

import functools
import logging
import os
import pkgutil
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from hedgerow._base.errors import ConfigError
from hedgerow._calling.automatic import Automatic, instrumentation
from hedgerow._launch.imports import ImportWatch
from hedgerow._policy.patterns import Policies, PolicySource, PolicyTable
from hedgerow._runtime.watch import load

_HTTP, _GRPC = "hedgerow_http:intercept_client", "hedgerow_grpc._in_place:intercept"
# By module: each function that makes a client, and the one of ours that changes that client in place.
_LIBRARIES = {
    "requests": {"Session.__init__": _HTTP},
    "httpx": {"Client.__init__": _HTTP, "AsyncClient.__init__": _HTTP},
    "httpx2": {"Client.__init__": _HTTP, "AsyncClient.__init__": _HTTP},
    "aiohttp": {"ClientSession.__init__": _HTTP},
    "botocore.session": {"Session.create_client": "hedgerow.botocore:intercept_client"},
    "grpc": {
        "insecure_channel": _GRPC,
        "secure_channel": _GRPC,
        "aio.insecure_channel": _GRPC,
        "aio.secure_channel": _GRPC,
        "intercept_channel": "hedgerow_grpc._in_place:yield_to_interceptor",
    },
}
# The clients that these packages make are left alone. A fetch of credentials that a deadline cut short could
# be remembered as "there are none", and retries would slow a search for them that is expected to fail.
_EXPORTERS = ("opentelemetry.exporter.", "opentelemetry.sdk.", "opentelemetry.resource.")
_CREDENTIALS = ("botocore.credentials", "botocore.tokens", "google.auth.", "google.oauth2.", "msal.")
# These make a client on behalf of their caller.
_GO_BETWEENS = ("botocore.", "httpx.", "httpx2.", "requests.", "opentelemetry.instrumentation.", "wrapt.")
_KEPT_KINDS = 100
_resolve = functools.cache(pkgutil.resolve_name)
_POLICIES = {own_retries: Automatic(own_retries=own_retries) for own_retries in (False, True)}

# What was replaced: its holder and name, the original, and ours.
_replaced: list[tuple[object, str, object, object]] = []


def instrument(policy: Policies = None) -> None:
    """Intercept each client of requests, httpx, httpx2, aiohttp, gRPC or botocore that is made from now on.

    A client that has retries of its own keeps them, and gets only the deadline and spans. One that cannot be
    intercepted is left alone, with a warning. Calling this again replaces the policy.

    Args:
        policy: One `Policy`, or a mapping from pattern to `Policy`. By default, the file that the variable
            `HEDGEROW_POLICY` names is loaded and watched.
    """
    if policy is None and (path := os.environ.get("HEDGEROW_POLICY")):
        policy = load(path, watch=True)
    source = policy if isinstance(policy, PolicySource) else PolicySource(PolicyTable(policy))
    before, instrumentation.source = instrumentation.source, source
    if before is None:
        _imports.start()


def at_startup() -> None:
    """For `hedgerow run`. It has checked the file, which may have broken since."""
    try:
        instrument()
    except (ConfigError, OSError) as error:
        logging.getLogger("hedgerow").error("%s; this process gets the default policy until it ends", error)
        instrument({})


def uninstrument() -> None:
    """Undo `instrument`. The clients that it intercepted no longer get deadlines, retries or spans."""
    instrumentation.source = None
    _imports.stop()
    while _replaced:
        holder, name, original, ours = _replaced.pop()
        # If another tool has wrapped ours since, ours stays in the chain and does nothing.
        if vars(holder).get(name) is ours:
            setattr(holder, name, original)
    instrumentation.covered.clear()
    instrumentation.left.clear()


def _cover(module: ModuleType) -> None:
    library = module.__name__.partition(".")[0]
    if library in instrumentation.covered:
        return
    try:
        for maker, adapter in _LIBRARIES[module.__name__].items():
            *path, name = maker.split(".")
            holder = functools.reduce(getattr, path, module)
            original = getattr(holder, name)
            setattr(holder, name, ours := _intercepting(original, name == "__init__", adapter))
            _replaced.append((holder, name, original, ours))
        instrumentation.covered.add(library)
    except Exception as error:
        _leave(library, str(error), logging.WARNING)


_imports = ImportWatch(tuple(_LIBRARIES), _cover)


def _intercepting(make: Callable[..., Any], initializes: bool, adapter: str) -> Callable[..., Any]:
    @functools.wraps(make)
    def intercepting(*args: Any, **kwargs: Any) -> Any:
        made = make(*args, **kwargs)
        client = args[0] if initializes else made
        try:
            if instrumentation.source is not None and _is_wanted(client, sys._getframe(1)):
                # A channel whose options hold a service config may retry, and nothing else tells of it.
                own_retries = adapter == _GRPC and "retryPolicy" in repr((args, kwargs))
                _intercept(client, _resolve(adapter), _POLICIES[own_retries])
        except Exception as error:
            reason = str(error) if isinstance(error, ConfigError | ImportError) else repr(error)
            _leave(f"{type(client).__module__}.{type(client).__name__}", reason, logging.WARNING)
        return made

    return intercepting


def _is_wanted(client: object, frame: FrameType | None) -> bool:
    """It depends on whose code made the client. The `__init__` of its own subclass did not."""
    while frame is not None:
        if not (frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is client):
            module = frame.f_globals.get("__name__", "")
            if module.startswith(_EXPORTERS + _CREDENTIALS):
                reason = "exports telemetry" if module.startswith(_EXPORTERS) else "fetches credentials"
                _leave(f"a client of {module}", f"it {reason}", logging.INFO)
                return False
            if not module.startswith(_GO_BETWEENS):
                break
        frame = frame.f_back
    return "_hedgerow_describe" not in vars(client)


def _intercept(client: object, intercept: Callable[[object, Policies], object], policy: Any) -> None:
    """Adapters change only a client's class and attributes, so comparing those tells how to undo it."""
    kind, before = type(client), dict(vars(client))
    try:
        intercept(client, policy)
    except BaseException:
        _undo(kind, before, dict(vars(client)), client)
        raise
    if "_hedgerow_describe" in vars(client):
        # An adapter calls this before it intercepts the client by hand.
        vars(client)["_hedgerow_undo"] = functools.partial(_undo, kind, before, dict(vars(client)))


def _undo(kind: type, before: dict[str, object], after: dict[str, object], client: object) -> None:
    client.__class__, attributes = kind, vars(client)
    attributes.pop("_hedgerow_undo", None)
    for name, ours in after.items():
        if attributes.get(name) is ours:  # otherwise the program has set it since
            del attributes[name]
            if name in before:
                attributes[name] = before[name]


def _leave(kind: str, reason: str, level: int) -> None:
    if kind not in instrumentation.left and len(instrumentation.left) < _KEPT_KINDS:
        instrumentation.left[kind] = reason
        logging.getLogger("hedgerow").log(level, "instrument() leaves %s alone: %s", kind, reason)
