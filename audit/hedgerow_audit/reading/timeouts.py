"""Calls that have no timeout."""

import ast
import functools
import re
from collections.abc import Iterator

from hedgerow_audit.reading.project import External, Scope, Value, argument, last_name

# The node to point at, the rule, the library and a detail.
Fault = tuple[ast.expr | ast.ExceptHandler, str, str, str]
_FUNCTIONS = ("get", "post", "put", "patch", "delete", "head", "options", "request", "send", "urlopen")
# Each library's functions, and the position of their timeout.
_LIBRARIES = {
    "requests": (re.compile(rf"requests\.(api\.|.*[Ss]ession\(\)\.)?({'|'.join(_FUNCTIONS)})"), 8),
    "urllib": (re.compile(r"urllib\.request\.urlopen"), 2),
    "grpc": (re.compile(r".*_pb2_grpc\.\w+Stub\(\)\.\w+"), 1),
}
# A file that calls one of these gives a default timeout to these libraries.
_SETTERS = ("instrument", "setdefaulttimeout")
_DEFAULTS = {"hedgerow.instrument": ("requests", "grpc"), "socket.setdefaulttimeout": ("urllib",)}


def missing_timeouts(module: Scope) -> Iterator[Fault]:
    calls = [(scope, call) for scope in module.subtree() for call in scope.block.all(ast.Call)]
    setters = [scope.value(call.func) for scope, call in calls if last_name(call.func) in _SETTERS]
    covered = {library for setter in setters for library in _DEFAULTS.get(last_name(setter), ())}
    for scope, call in calls:
        original = last_name(module.block.names.get(name := last_name(call.func), [None])[0])
        # Following every call would parse most imports, for nothing. gRPC's methods start with a capital.
        if not ({name, original} & {*_FUNCTIONS} or (name[:1].isupper() and hasattr(call.func, "attr"))):
            continue
        if isinstance(function := scope.value(call.func), External):
            for library, (pattern, position) in _LIBRARIES.items():
                known = library not in covered and pattern.fullmatch(function.name)
                if known and _lacks_timeout(scope, call, position) and _is_plain(scope, function):
                    yield call, "no-timeout", library, ""


def _lacks_timeout(scope: Scope, call: ast.Call, position: int) -> bool:
    for keyword in call.keywords:
        if keyword.arg == "timeout":
            return bool(re.fullmatch(r"None|\(.*, None\)", ast.unparse(keyword.value)))
    hidden = len(call.args) > position or any(isinstance(node, ast.Starred) for node in call.args)
    return not hidden and all(_no_timeout_in(scope, one.value) for one in call.keywords if one.arg is None)


def _no_timeout_in(scope: Scope, options: object) -> bool:
    def is_other_key(key: object) -> bool:
        return isinstance(key, ast.Constant) and key.value != "timeout"

    if isinstance(options, ast.Name) and options.id not in scope.block.parameters:
        # Any use of the variable but `**options` and `options["other"]` could add a timeout.
        harmless = {node.value for node in scope.block.all(ast.keyword) if node.arg is None}
        harmless |= {node.value for node in scope.block.all(ast.Subscript) if is_other_key(node.slice)}
        uses = [node for node in scope.block.all(ast.Name) if node.id == options.id and node not in harmless]
        options = scope.block.names.get(options.id, [None])[0] if len(uses) == 1 else None
    return isinstance(options, ast.Dict) and all(map(is_other_key, options.keys))


def _is_plain(scope: Scope, method: External) -> bool:
    """Whether its session or channel is free of all that could add a timeout."""
    if isinstance(channel := method.argument("channel", 0), External):
        return channel.name.endswith("secure_channel()") and not argument(channel.call, "interceptors")
    return all(getattr(adapter, "name", "").endswith(".HTTPAdapter()") for adapter in adapters(scope, method))


def adapters(user: Scope, session: External) -> list[Value]:
    """What is mounted on it, in the files that make and use it. None stands for any other change."""
    changes = [*_changes(user), *_changes(session.scope)] if session.scope else []
    return [adapter for made, adapter in changes if made is session.call]


@functools.lru_cache(16)
def _changes(module: Scope) -> list[tuple[ast.Call | None, Value]]:
    if module.parent:
        return _changes(module.parent)
    found = []
    for scope in module.subtree():
        for node in scope.block.all(ast.Call, ast.Attribute):
            match node:
                case ast.Call(ast.Attribute(session, "mount"), [_, adapter]):
                    found.append((scope.value(session), scope.value(adapter)))
                case ast.Attribute(session, "request" | "send" | "get" | "post", ast.Store()):
                    found.append((scope.value(session), None))
                case ast.Call(function, [session, *_]) if isinstance(made := scope.value(session), External):
                    helper = scope.value(function)
                    inside = helper.block.all(ast.Attribute) if isinstance(helper, Scope) else [function]
                    if {"mount", "intercept_client"} & {*map(last_name, inside)}:
                        found.append((made, None))
    return [(session.call, change) for session, change in found if isinstance(session, External)]
