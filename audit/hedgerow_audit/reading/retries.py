"""The layers that retry, and their faults."""

import ast
import math
import re
from collections.abc import Iterator

from hedgerow_audit.reading.project import External, Function, Scope, Value, argument, last_name, walk
from hedgerow_audit.reading.timeouts import Fault, adapters
from hedgerow_audit.report import Layer, multiplication

_RETRYING = re.compile(r"(tenacity|backoff|stamina)\.(retry|retry_context|on_\w+|(Async)?Retrying)(\(\))*")
_SDK_CALL = re.compile(r"(openai|anthropic)\.\w*(OpenAI|Anthropic)\w*\(\)\.[\w.]+\.\w+")
_COUNTING = re.compile(r"[\w.+ -]+ [<>=]=? [\w.+ -]+")  # such as `attempt == limit - 1`
_MOST_FUNCTIONS = 50  # that are searched for the layers inside one
# A layer, the statements that it repeats, and the node to point at.
_Retry = tuple[Layer, list[ast.stmt], ast.expr | ast.ExceptHandler]


def _number(value: Value, plus: int = 0) -> int | None:
    return value + plus if isinstance(value, int) else None


def _breadth(errors: ast.expr | None) -> list[str]:
    names = set(map(last_name, getattr(errors, "elts", [errors])))
    return ["broad-retry"] if names & {"Exception", "BaseException"} else []


def _library_layer(made: Value) -> Layer | None:
    if not isinstance(made, External):
        return None
    known, call = _RETRYING.fullmatch(made.name), made.call
    if made.name.endswith("task()") and (errors := argument(call, "autoretry_for")):
        retries = made.argument("max_retries", default=None if argument(call, "retry_kwargs") else 3)
        return Layer("celery", _number(retries, plus=1), _breadth(errors))
    if known is None:
        return None
    if made.name.endswith("()()") and made.scope and call:  # it has been applied to a function
        return _library_layer(made.scope.value(call.func))
    if known[1] == "stamina":
        return Layer("stamina", _number(made.argument("attempts", 1, 10)), _breadth(argument(call, "on", 0)))
    if known[1] == "backoff":
        errors = None if argument(call, "giveup") else argument(call, "exception", 1)
        return Layer("backoff", _number(made.argument("max_tries")), _breadth(errors))
    if not (call and call.keywords):
        return Layer("tenacity", math.inf, ["endless-retry", "broad-retry"])
    stop, retry = made.argument("stop"), made.argument("retry")
    faults = [] if argument(call, "retry") else ["broad-retry"]
    if isinstance(retry, External) and retry.name.endswith("retry_if_exception_type()"):
        faults = _breadth(argument(retry.call, "exception_types", 0))
    if isinstance(stop, External) and stop.name.endswith("stop_after_attempt()"):
        return Layer("tenacity", _number(stop.argument("max_attempt_number", 0)), faults)
    return Layer("tenacity", None if argument(call, "stop") else math.inf, faults)


def _client_layer(scope: Scope, method: External) -> Layer | None:
    if sdk := _SDK_CALL.fullmatch(method.name):
        return Layer(sdk[1], _number(method.argument("max_retries", default=2), plus=1))
    for adapter in adapters(scope, method) if method.name.startswith("requests.") else ():
        if isinstance(adapter, External) and (retry := adapter.argument("max_retries")):
            total = retry.argument("total", 0) if isinstance(retry, External) else retry
            return Layer("urllib3", _number(total, plus=1))
    return None


def _loops(scope: Scope) -> Iterator[_Retry]:
    for loop in scope.block.all(ast.For, ast.AsyncFor, ast.While):
        source = getattr(loop, "iter", None)
        if source and isinstance(loop.body[0], ast.With) and (layer := _library_layer(scope.value(source))):
            yield layer, loop.body, source
        bounds = source.args if isinstance(source, ast.Call) and last_name(source.func) == "range" else []
        for at, trial in enumerate(loop.body if bounds or source is None else ()):
            # Unless success leaves it, it is a loop over pieces of work.
            if isinstance(trial, ast.Try) and _leaves([*trial.body, *trial.orelse, *loop.body[at + 1 :]]):
                for handler in (one for one in trial.handlers if _retries_all(one, counted=bool(bounds))):
                    *first, end = [scope.value(bound) for bound in bounds] or [None]
                    attempts = _number(end, plus=-1 if first == [1] else 0)
                    faults = _breadth(handler.type or ast.Name("BaseException"))
                    yield Layer("a loop", attempts, [] if trial.handlers[1:] else faults), trial.body, handler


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
        found += [layer for layer, _, _ in _loops(wrapper)]
    return next((layer._replace(faults=()) for layer in found if layer), None)


def _decorators(function: Scope) -> Iterator[_Retry]:
    for node in function.block.decorators:
        value = function.parent and function.parent.value(node)
        layer = _own_layer(value) if isinstance(value, Scope) else _library_layer(value)
        if layer and function.block.yields and layer.library != "stamina":  # which does retry generators
            yield Layer(layer.library, 1, ["retry-never-fires"]), [], node
        elif layer and layer.attempts != 1:
            yield layer, function.node.body, node


def retry_faults(scope: Scope) -> Iterator[Fault]:
    for definition in scope.block.definitions:
        yield from retry_faults(scope.child(definition))
    decorators = list(_decorators(scope))
    for at, (layer, body, node) in enumerate([*decorators, *_loops(scope)]):
        yield from ((node, rule, layer.library, "") for rule in layer.faults)
        layers = [layer, *(one[0] for one in decorators[at + 1 :]), *_inside(scope, body, {scope.node})]
        if body and len(layers) > 1:
            yield node, "nested-retries", layers[-1].library, multiplication(layers)


def _inside(scope: Scope, body: list[ast.stmt], seen: set[ast.AST]) -> list[Layer]:
    """The longest chain of layers that these statements lead to."""
    nodes = set(walk(body))
    chains = [[layer, *_inside(scope, inner, seen)] for layer, inner, node in _loops(scope) if node in nodes]
    for trial in (node for node in scope.block.all(ast.Try) if node in nodes):
        if not all(isinstance(handler.body[-1], ast.Raise) for handler in trial.handlers):
            nodes -= set(walk(trial.body))  # its errors may never reach the layer outside
    for called in (scope.value(call.func) for call in scope.block.all(ast.Call) if call in nodes):
        if isinstance(called, External) and (own := _client_layer(scope, called)) and own.attempts != 1:
            chains.append([own])
        elif isinstance(called, Scope) and called.node not in seen and len(seen) < _MOST_FUNCTIONS:
            seen.add(called.node)
            outer = [layer for layer, repeated, _ in _decorators(called) if repeated]
            chains.append([*outer, *_inside(called, called.node.body, seen)])
    return max(chains, key=len, default=[])
