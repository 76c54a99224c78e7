"""The calls that have no timeout, and the layers that retry with their faults."""

import ast
import functools
import math
import re
from collections.abc import Iterator

from hedgerow_audit.reading.project import External, Function, Scope, Value, argument, last_name, walk
from hedgerow_audit.report import HINT, WRITE, Layer, faults_of, multiplication

# The node to point at, the rule and a detail.
Fault = tuple[ast.expr | ast.ExceptHandler, str, str]
_NAMES = {"get", "post", "put", "patch", "delete", "head", "options", "request", "send", "urlopen", "open"}
# Each library's functions, and the position of their timeout.
_LIBRARIES = {
    "requests": (re.compile(rf"requests\.(api\.|.*[Ss]ession\(\)\.)?({'|'.join(_NAMES)})"), 8),
    "urllib": (re.compile(r"urllib\.request\.(urlopen|build_opener\(\)\.open)"), 2),
    "grpc": (re.compile(r".*_pb2_grpc\.\w+Stub\(\)\.\w+"), 1),
}
# A file that calls one of these gives a default timeout to these libraries.
_SETTERS = ("instrument", "setdefaulttimeout")
_DEFAULTS = {"hedgerow.instrument": ("requests", "grpc"), "socket.setdefaulttimeout": ("urllib",)}
_RETRYING = re.compile(r"(tenacity|backoff|stamina)\.(retry|retry_context|on_\w+|(Async)?Retrying)(\(\))*")
_SDK_CALL = re.compile(r"(openai|anthropic)\.\w*(OpenAI|Anthropic)\w*\(\)\.[\w.]+\.\w+")
_COUNTING = re.compile(r"[\w.+ -]+ [<>=]=? [\w.+ -]+")  # such as `attempt == limit - 1`
_MOST_FUNCTIONS = 50  # that are searched for the layers inside one
# A layer, the statements that it repeats, and the node to point at.
_Retry = tuple[Layer, list[ast.stmt], ast.expr | ast.ExceptHandler]


def faults_in(module: Scope) -> Iterator[Fault]:
    yield from (fault for scope in module.subtree() for fault in _retry_faults(scope))
    calls = [(scope, call) for scope in module.subtree() for call in scope.block.all(ast.Call)]
    setters = [scope.value(call.func) for scope, call in calls if last_name(call.func) in _SETTERS]
    covered = {library for setter in setters for library in _DEFAULTS.get(last_name(setter), ())}
    for scope, call in calls:
        original = last_name(module.block.names.get(name := last_name(call.func), [None])[0])
        # Following every call would parse most imports, for nothing. gRPC's methods start with a capital.
        if not ({name, original} & _NAMES or (name[:1].isupper() and hasattr(call.func, "attr"))):
            continue
        if isinstance(function := scope.value(call.func), External):
            for library, (pattern, position) in _LIBRARIES.items():
                known = library not in covered and pattern.fullmatch(function.name)
                if known and _lacks_timeout(scope, call, position) and _is_plain(scope, function, call):
                    yield call, "no-timeout", library


def _lacks_timeout(scope: Scope, call: ast.Call, position: int) -> bool:
    given, spread = argument(call, "timeout", position), [one.value for one in call.keywords if not one.arg]
    if given is None or (given in spread and all(_has_other_keys_only(scope, one) for one in spread)):
        return not any(isinstance(node, ast.Starred) for node in call.args)
    text = ast.unparse(given)
    if isinstance(scope.node, Function) and text in scope.block.parameters and text not in scope.block.names:
        return bool(re.search(rf"\b{text}(: [^=:]+)?= ?None\b", ast.unparse(scope.node.args)))  # its default
    return bool(re.fullmatch(r"None|\(.*, None\)", text))


def _has_other_keys_only(scope: Scope, options: object) -> bool:
    if isinstance(options, ast.Name) and options.id not in scope.block.parameters:
        # Any use of the variable besides its assignment and this call could add a timeout.
        uses = [node for node in scope.block.all(ast.Name) if node.id == options.id]
        options = scope.block.names.get(options.id, [None])[0] if len(uses) == 2 else None
    keys = options.keys if isinstance(options, ast.Dict) else [None]
    return all(isinstance(key, ast.Constant) and key.value != "timeout" for key in keys)


def _is_plain(scope: Scope, method: External, call: ast.Call) -> bool:
    """Whether its session or channel is free of all that could add a timeout."""
    if isinstance(channel := method.argument("channel", 0), External):
        return channel.name.endswith("secure_channel()") and not argument(channel.call, "interceptors")
    return all(getattr(one, "name", "").endswith(".HTTPAdapter()") for one in _adapters(scope, method, call))


def _adapters(user: Scope, session: External, call: ast.Call) -> Iterator[Value]:
    """What is mounted for the URL's scheme, where the session is made or used. None is any other change."""
    for made, adapter, prefix in [*_changes(user), *_changes(session.scope)] if session.scope else ():
        schemes = set(re.findall(r"'(https?)://", prefix + "".join(map(ast.unparse, call.args[:1]))))
        if getattr(made, "call", None) is session.call and len(schemes) < 2:
            yield adapter


@functools.lru_cache(16)
def _changes(module: Scope) -> list[tuple[Value, Value, str]]:
    if module.parent:
        return _changes(module.parent)
    found = []
    for scope in module.subtree():
        for node in scope.block.all(ast.Call, ast.Attribute):
            match node:
                case ast.Call(ast.Attribute(session, "mount"), [prefix, adapter]):
                    found.append((scope.value(session), scope.value(adapter), ast.unparse(prefix)))
                case ast.Attribute(session, "request" | "send" | "get" | "post", ast.Store()):
                    found.append((scope.value(session), None, ""))
                case ast.Call(function, [session, *_]) if isinstance(made := scope.value(session), External):
                    helper = scope.value(function)
                    inside = helper.block.all(ast.Attribute) if isinstance(helper, Scope) else [function]
                    if {"mount", "intercept_client"} & {*map(last_name, inside)}:
                        found.append((made, None, ""))
    return found


def _number(value: Value, plus: int = 0) -> int | None:
    return value + plus if isinstance(value, int) else None


def _library_layer(made: Value) -> Layer | None:
    if not isinstance(made, External):
        return None
    known, call = _RETRYING.fullmatch(made.name), made.call
    if made.name.endswith("task()") and (errors := argument(call, "autoretry_for")):
        retries = made.argument("max_retries", default=None if argument(call, "retry_kwargs") else 3)
        return Layer("celery", _number(retries, plus=1), faults_of(errors))
    if known is None:
        return None
    if made.name.endswith("()()") and made.scope and call:  # it has been applied to a function
        return _library_layer(made.scope.value(call.func))
    if known[1] == "stamina":
        return Layer("stamina", _number(made.argument("attempts", 1, 10)), faults_of(argument(call, "on", 0)))
    if known[1] == "backoff":
        errors = None if argument(call, "giveup") else argument(call, "exception", 1)
        return Layer("backoff", _number(made.argument("max_tries")), faults_of(errors))
    if not (call and call.keywords):
        return Layer("tenacity", math.inf, ["endless-retry", "broad-retry"])
    stop, retry = made.argument("stop"), made.argument("retry")
    faults = set() if argument(call, "retry") else {"broad-retry"}
    if isinstance(retry, External) and retry.name.endswith("retry_if_exception_type()"):
        faults = faults_of(argument(retry.call, "exception_types", 0))
    if isinstance(stop, External) and stop.name.endswith("stop_after_attempt()"):
        return Layer("tenacity", _number(stop.argument("max_attempt_number", 0)), faults)
    return Layer("tenacity", None if argument(call, "stop") else math.inf, faults)


def _client_layer(scope: Scope, method: External, call: ast.Call) -> Layer | None:
    if sdk := _SDK_CALL.fullmatch(method.name):
        return Layer(sdk[1], _number(method.argument("max_retries", default=2), plus=1))
    for adapter in _adapters(scope, method, call) if method.name.startswith("requests.") else ():
        if isinstance(adapter, External) and (retry := adapter.argument("max_retries")):
            total = retry.argument("total", 0) if isinstance(retry, External) else retry
            return Layer("urllib3", _number(total, plus=1))
    return None


def loops(scope: Scope) -> Iterator[_Retry]:
    for loop in scope.block.all(ast.For, ast.AsyncFor, ast.While):
        source = getattr(loop, "iter", None)
        if source and isinstance(loop.body[0], ast.With) and (layer := _library_layer(scope.value(source))):
            yield layer, loop.body, source
        bounds = source.args if isinstance(source, ast.Call) and last_name(source.func) == "range" else []
        for at, trial in enumerate(loop.body if bounds or source is None else ()):
            handlers = [one for one in getattr(trial, "handlers", ()) if _retries_all(one, bool(bounds))]
            # Unless success leaves it, it is a loop over pieces of work.
            if handlers and _leaves([*trial.body, *trial.orelse, *loop.body[at + 1 :]]):
                faults = faults_of(ast.Tuple([one.type or ast.Name("Exception") for one in handlers]))
                faults -= {HINT, "broad-retry"} if trial.handlers[1:] else {HINT}
                yield Layer("a loop", _turns(scope, loop, bounds), faults), trial.body, handlers[0]


def _turns(scope: Scope, loop: ast.For | ast.While, bounds: list[ast.expr]) -> float | None:
    if isinstance(loop, ast.While):  # any test could be its limit
        tests = [node.test for node in walk([loop]) if isinstance(node, ast.If | ast.While)]
        return math.inf if all(isinstance(test, ast.Constant) for test in tests) else None
    numbers = [value for value in map(scope.value, bounds) if isinstance(value, int)]
    return (len(numbers) == len(bounds) and len(range(*numbers))) or None


def _leaves(body: list[ast.stmt]) -> bool:
    inside = (_leaves(node.body) for node in body if isinstance(node, ast.With | ast.AsyncWith))
    return any(isinstance(node, ast.Return | ast.Break | ast.Raise) for node in body) or any(inside)


def _retries_all(handler: ast.ExceptHandler, counted: bool) -> bool:
    """Whether it retries all that it catches. A `while` that does not sleep is mostly a poll or a prompt."""
    nodes = list(walk(handler.body))
    tests = [ast.unparse(node.test) for node in nodes if isinstance(node, ast.If)]
    sorts = any(not _COUNTING.fullmatch(test) or handler.name in re.split(r"\W", test) for test in tests)
    return not sorts and not _leaves(handler.body) and (counted or "sleep" in map(last_name, nodes))


def _own_layer(decorator: Scope) -> Layer | None:
    """Its faults are left out, because they are reported where it is defined."""
    inside = decorator.subtree()
    if not isinstance(decorator.node, Function) or any(scope.block.yields for scope in inside):
        return None  # a wrapper that iterates can retry a generator
    found = [_library_layer(decorator.value(node.value)) for node in decorator.block.all(ast.Return)]
    for wrapper in inside[1:]:
        found += [_library_layer(decorator.value(node)) for node in wrapper.block.decorators]
        found += [layer for layer, _, _ in loops(wrapper)]
    return next((layer._replace(faults=()) for layer in found if layer), None)


def _decorators(function: Scope) -> Iterator[_Retry]:
    for node in function.block.decorators:
        value = function.parent and function.parent.value(node)
        layer = _own_layer(value) if isinstance(value, Scope) else _library_layer(value)
        if layer and function.block.yields and layer.library != "stamina":  # which does retry generators
            yield Layer(layer.library, 1, ["retry-never-fires"]), [], node
        elif layer and layer.attempts != 1:
            yield layer, function.node.body, node


def _retry_faults(scope: Scope) -> Iterator[Fault]:
    decorators = list(_decorators(scope))
    for at, (layer, body, node) in enumerate([*decorators, *loops(scope)]):
        yield from ((node, rule, layer.library) for rule in layer.faults if rule not in (WRITE, HINT))
        layers = [layer, *(one[0] for one in decorators[at + 1 :]), *_inside(scope, body, {scope.node})]
        if body and len(layers) > 1:
            yield node, "nested-retries", multiplication(layers)


def _inside(scope: Scope, body: list[ast.stmt], seen: set[ast.AST]) -> list[Layer]:
    """The longest chain of layers that these statements lead to."""
    nodes = set(walk(body))
    chains = [[layer, *_inside(scope, inner, seen)] for layer, inner, node in loops(scope) if node in nodes]
    for trial in (node for node in scope.block.all(ast.Try) if node in nodes):
        if not all(isinstance(handler.body[-1], ast.Raise) for handler in trial.handlers):
            nodes -= set(walk(trial.body))  # its errors may never reach the layer outside
    for call, called in ((one, scope.value(one.func)) for one in scope.block.all(ast.Call) if one in nodes):
        if isinstance(called, External) and (own := _client_layer(scope, called, call)) and own.attempts != 1:
            chains.append([own])
        elif isinstance(called, Scope) and called.node not in seen and len(seen) < _MOST_FUNCTIONS:
            seen.add(called.node)
            outer = [layer for layer, repeated, _ in _decorators(called) if repeated]
            chains.append([*outer, *_inside(called, called.node.body, seen)])
    return max(chains, key=len, default=[])
