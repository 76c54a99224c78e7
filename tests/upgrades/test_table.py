"""The table of repairs holds every private name of another library that the source uses."""

import ast
import re

from hedgerow._base.repairs import MINIMUM, REPAIRS
from hedgerow_http._httpx.internals import pool
from tests.upgrades.renamed import ROOT

PRIVATE = re.compile(r"_[A-Za-z]\w*")
# The standard library documents these, in spite of their underscore.
DOCUMENTED = {"_replace", "_asdict", "_fields", "_field_defaults", "_make", "_getframe", "_exit", "_thread"}
# One line does not earn this adapter an `internals` module.
OUTSIDE = {"core/hedgerow/sqlalchemy.py": {"_handle_exception"}}
LINES = [line for _, *lines in REPAIRS.values() for line in lines]
LISTED = set(re.findall(r"\w+", " ".join([*LINES, *MINIMUM.values()])))


def is_own(node):
    """`self`, `super()`, or one of our private classes."""
    return ast.unparse(node) in ("self", "cls", "super()") or re.fullmatch(r"_[A-Z]\w*", ast.unparse(node))


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node.value):
            yield node.attr


def used(tree):
    """As an attribute of another object, in an import, or as text for `getattr` and its like."""
    fragments = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in set(ast.walk(tree)) - fragments:
        if isinstance(node, ast.Attribute) and not is_own(node.value):
            yield node.attr
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if not (path := f"{getattr(node, 'module', '')}.{alias.name}".strip(".")).startswith(
                    "hedgerow"
                ):
                    yield from path.split(".")
        elif isinstance(node, ast.Constant) and re.fullmatch(r"(?!hedgerow|_[A-Z])[\w.]+", str(node.value)):
            yield from str(node.value).split(".")


def unlisted(sources):
    """Outside `internals` a name may be one of ours. Inside, it must be in the table."""
    trees = {path: ast.parse(source) for path, source in sources.items()}
    ours = {name for tree in trees.values() for name in defined(tree)}
    return {
        f"{path}: {name}"
        for path, tree in trees.items()
        for name in set(used(tree))
        - DOCUMENTED
        - (LISTED if "internals" in path else ours | OUTSIDE.get(path, set()))
        if PRIVATE.fullmatch(name) and not name.startswith("_hedgerow")
    }


def test_every_private_name_is_in_the_table_and_used_only_in_internals():
    # The audit is left out: it runs without the core, and its report names what it could not read.
    paths = [
        path for folder in ("core", "interceptors", "middleware") for path in (ROOT / folder).rglob("*.py")
    ]
    sources = {str(path.relative_to(ROOT)): path.read_text() for path in paths if path.name != "repairs.py"}
    assert len(sources) > 100 and unlisted(sources) == set()


def test_every_trace_event_is_in_the_table():
    assert {word for event in pool._STEPS for word in event.split(".")} <= LISTED


def test_the_search_finds_each_kind_of_use():
    source = "from lib._a import _b\npool._c\ngetattr(pool, '_d')\npool._get_conn\nself._mine = 1"
    found = {name: {each.split()[1] for each in unlisted({name: source})} for name in ("internals", "other")}
    assert found == {"internals": {"_a", "_b", "_c", "_d"}, "other": {"_a", "_b", "_c", "_d", "_get_conn"}}
