"""Works out what an expression stands for, across a project's files. None means that it cannot be told."""

import ast
import dataclasses
import functools
import os
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
_LEAVES = (ast.Name, ast.Constant, ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
UNREADABLE = (SyntaxError, ValueError, OSError, RecursionError, MemoryError)
_MOST_STEPS = 100  # for one question, which also ends circular definitions
_LIBRARIES = {"requests", "urllib3", "grpc", "tenacity", "backoff", "stamina", "openai", "anthropic"}
_LIBRARIES |= {"hedgerow", "hedgerow_http", "hedgerow_grpc", *sys.stdlib_module_names}


class Import(NamedTuple):
    module: str
    name: str | None = None
    level: int = 0


def last_name(node: object) -> str:
    """Of a name, an attribute or an import."""
    return getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "name", None) or ""


def walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Like `ast.walk`, but it does not enter definitions, whose code runs at another time."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _LEAVES):
            pending += ast.iter_child_nodes(node)


class Block:
    """An index of one body. `names` has what each name or "self.name" is bound to, or None if unclear."""

    def __init__(self, owner: ast.Module | Definition) -> None:
        self.decorators: list[ast.expr] = getattr(owner, "decorator_list", [])
        self.is_property = any(last_name(node).endswith("property") for node in self.decorators)
        listed = ast.iter_child_nodes(owner.args) if isinstance(owner, Function) else ()
        self.parameters = [node.arg for node in listed if isinstance(node, ast.arg)]
        self.names: dict[str, list[ast.AST | Import | None]] = defaultdict(list)
        self.nodes: dict[type, list[Any]] = defaultdict(list)
        for node in walk(owner.body):
            self.nodes[type(node)].append(node)
        self.definitions: list[Definition] = self.all(ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
        self.yields = bool(self.all(ast.Yield, ast.YieldFrom))
        for node in self.definitions:
            self.names[node.name].append(node)
        for node in self.all(ast.Import):
            for alias in node.names:
                module = alias.name if alias.asname else alias.name.partition(".")[0]
                self.names[alias.asname or module].append(Import(module))
        for node in self.all(ast.ImportFrom):
            for one in node.names:
                self.names[one.asname or one.name].append(Import(node.module or "", one.name, node.level))
        values = {node.optional_vars: node.context_expr for node in self.all(ast.withitem)}
        for node in self.all(ast.Assign, ast.AnnAssign, ast.NamedExpr):
            # A bare annotation has a `value` of None, so `_agreed` passes over it.
            values |= dict.fromkeys(getattr(node, "targets", None) or [node.target], node.value or node)
        for node in self.all(ast.Name, ast.Attribute):
            if type(node.ctx) is ast.Store:
                name = node.id if type(node) is ast.Name else f"{getattr(node.value, 'id', '')}.{node.attr}"
                self.names[name].append(values.get(node))

    def all(self, *kinds: type) -> list[Any]:
        return [node for kind in kinds for node in self.nodes.get(kind, ())]


class External(NamedTuple):
    """Something from outside the project, such as "requests.Session().get", and the last call in its name."""

    name: str
    call: ast.Call | None = None
    scope: "Scope | None" = None

    def argument(self, name: str, position: int = sys.maxsize, default: "Value" = None) -> "Value":
        node = argument(self.call, name, position)
        return self.scope.value(node) if self.scope and node else default

    def member(self, name: str) -> "Value":
        return self._replace(name=f"{self.name}.{name}")


def argument(call: ast.Call | None, name: str, position: int = sys.maxsize) -> ast.expr | None:
    """A `**` stands for any argument, since it may hold it."""
    named = {keyword.arg: keyword.value for keyword in call.keywords} if call else {}
    return call.args[position] if call and position < len(call.args) else named.get(name, named.get(None))


@dataclasses.dataclass(eq=False)
class Scope:
    """A module, a class with its instances, or a function with the arguments of the call that led to it."""

    project: "Project"
    path: str
    node: ast.Module | Definition
    parent: "Scope | None" = None
    blocks: dict[ast.AST, Block] = dataclasses.field(default_factory=dict)  # shared by the whole file
    arguments: dict[str, tuple["Scope", ast.expr]] = dataclasses.field(default_factory=dict)
    observed: dict[str, Any] = dataclasses.field(default_factory=dict)  # its variables, in a running program

    @property
    def block(self) -> Block:
        return self.blocks.get(self.node) or self.blocks.setdefault(self.node, Block(self.node))

    def child(self, node: Definition) -> "Scope":
        return Scope(self.project, self.path, node, self, self.blocks)

    def subtree(self) -> list["Scope"]:
        return [self, *(scope for node in self.block.definitions for scope in self.child(node).subtree())]

    def value(self, node: ast.AST | None) -> "Value":
        if time.monotonic() > self.project.give_up_at:
            raise ValueError("it takes too long; if it is generated, exclude it")
        self.project.steps = 0
        return self._evaluate(node)

    def _evaluate(self, node: ast.AST | Import | None) -> "Value":
        self.project.steps += 1
        match node if self.project.steps < _MOST_STEPS else None:
            case ast.Name(name):
                return seen if type(seen := self.observed.get(name)) is int else self._look_up(name)
            case ast.Attribute(owner, name):
                value = self._evaluate(owner)
                return value.member(name) if isinstance(value, External | Scope) else None
            case ast.Call(function) as call:
                return self._call(self._evaluate(function), call)
            case ast.Await(inner) | ast.BoolOp(ast.Or(), [*_, inner]):
                return self._evaluate(inner)  # `given or default` is judged by its default
            case ast.Constant(int(number)):
                return number
            case ast.BinOp(left, ast.Add(), ast.Constant(int(more))):
                return start + more if isinstance(start := self._evaluate(left), int) else None
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() as definition:
                return self.child(definition)
            case Import(module, member, level):
                found = self.project.find(os.path.dirname(self.path), module, level)
                return found if member is None else found.member(member)
        return None

    def _look_up(self, name: str) -> "Value":
        bound = [(self, node) for node in self.block.names.get(name, ())]
        if name in self.block.parameters:
            if name in ("self", "cls") and self.parent and isinstance(self.parent.node, ast.ClassDef):
                return self.parent
            return _agreed([*bound, self.arguments.get(name, (self, None))])
        if bound or (outer := self.parent) is None:
            return _agreed(bound) if bound else External(name)
        while isinstance(outer.node, ast.ClassDef) and outer.parent:  # methods do not see their class's names
            outer = outer.parent
        return outer._look_up(name)

    def member(self, name: str) -> "Value":
        # In a package's own __init__.py, `from . import name` means the submodule.
        found = [(self, node) for node in self.block.names.get(name, ()) if node != Import("", name, 1)]
        if self.parent is None:
            folder, file = os.path.split(self.path)
            return _agreed(found) if found or file != "__init__.py" else self.project.find(folder, name, 1)
        for method in map(self.child, self.block.definitions):
            found += [(method, node) for node in method.block.names.get(f"self.{name}", ())]
        if not found:
            bases = map(self.parent._evaluate, getattr(self.node, "bases", ()))
            return next(filter(None, (base.member(name) for base in bases if isinstance(base, Scope))), None)
        value = _agreed(found)
        return value._result() if isinstance(value, Scope) and value.block.is_property else value

    def _call(self, function: "Value", call: ast.Call) -> "Value":
        if isinstance(function, External):
            return External(f"{function.name}()", call, self)
        if not isinstance(function, Scope) or not isinstance(function.node, Function):
            return function
        names = [name for name in function.block.parameters if name not in ("self", "cls")]
        given = {name: (self, node) for at, name in enumerate(names) if (node := argument(call, name, at))}
        return dataclasses.replace(function, arguments=given)._result()

    def _result(self) -> "Value":
        return _agreed((self, node.value) for node in self.block.all(ast.Return) if node.value)


Value = External | Scope | int | None


def _agreed(bindings: Iterable[tuple[Scope, Any]]) -> Value:
    """The value of all the bindings, if they agree. A `None` only holds the place of a later value."""
    values = [scope._evaluate(node) for scope, node in bindings if getattr(node, "value", 0) is not None]
    kinds = {value.name if isinstance(value, External) else getattr(value, "node", value) for value in values}
    return values[0] if len(kinds) == 1 else None


class Project:
    """Files are parsed when an import leads to them, so one file can be audited alone."""

    def __init__(self) -> None:
        self.steps, self.give_up_at = 0, float("inf")
        self.parse = functools.lru_cache(256)(self._parse)
        self._locate = functools.lru_cache(100_000)(_locate)

    def _parse(self, path: str) -> Scope:
        if os.path.getsize(path) > 2_000_000:
            raise ValueError("it is larger than 2 MB; if it is generated, exclude it")
        warnings.filterwarnings("ignore", module="<source>")  # `catch_warnings` is not safe among threads
        return Scope(self, path, ast.parse(Path(path).read_bytes(), "<source>"))

    def find(self, folder: str, module: str, level: int) -> External | Scope:
        outside = module.endswith(("_pb2", "_pb2_grpc")) or (not level and module.split(".")[0] in _LIBRARIES)
        path = None if outside else self._locate(folder, module, level)
        return self.parse_or_empty(path) if path else External(module)

    def parse_or_empty(self, path: str) -> Scope:
        try:
            return self.parse(path)
        except UNREADABLE:  # or it is a package with no __init__.py, whose modules can still be found
            return Scope(self, path, ast.Module([], []))


def _locate(folder: str, module: str, level: int) -> str | None:
    folders = [Path(folder), *Path(folder).parents]
    # Absolute imports start above the outermost package, and up to two namespace packages higher.
    above = [root for root in folders if not (root / "__init__.py").exists()][:3]
    roots = folders[level - 1 : level] if level else [*above, Path.cwd(), Path.cwd() / "src", folders[0]]
    places = [root.joinpath(*module.split(".")) for root in roots]
    files = (file for place in places for file in (f"{place}/__init__.py", f"{place}.py"))
    namespaces = (f"{place}/__init__.py" for place in places if place.is_dir())
    return next(filter(os.path.isfile, files), None) or next(namespaces, None)
