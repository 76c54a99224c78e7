"""Writes reference.md from the public names' signatures and docstrings: `make reference`."""

import importlib
import inspect
import pathlib
import re
import textwrap
import typing

PAGE = pathlib.Path(__file__).with_suffix(".md")
MODULES = (
    *("hedgerow", "hedgerow_grpc", "hedgerow_grpc.aio", "hedgerow_http"),
    *("hedgerow.sqlalchemy", "hedgerow.testing", "hedgerow.adapter"),
)
# `hedgerow.adapter` is shown in parts, since an adapter needs only one of them.
_ADAPTER_PARTS = {"client": "clients", "server": "servers", "keys": "idempotency keys"}
# What only Hedgerow's own drivers call.
_INTERNAL = {f"Call.{name}" for name in ("end_attempt", "pause", "abandon", "result", "refresh")}
_SHOWN_BASES = {"HandlerTime"}
_ARGUMENT = re.compile(r"^    \**(\w+): ", re.MULTILINE)


def public(module_name):
    module = importlib.import_module(module_name)
    names = getattr(module, "__all__", None) or [name for name in vars(module) if name[0] != "_"]
    found = {name: getattr(module, name) for name in sorted(names, key=str.lower)}
    return {name: each for name, each in found.items() if _is_ours(each)}


def _is_ours(value):
    return (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__.startswith("hedgerow")


def parameters(value):
    """Without `self`. Errors and abstract classes have none that a user gives."""
    if inspect.isclass(value) and (issubclass(value, Exception) or typing.Protocol in value.__bases__):
        return []
    return [each for each in inspect.signature(value).parameters.values() if each.name not in ("self", "cls")]


def documented(value):
    """The docstring's prose, and what it says of each argument."""
    prose, _, rest = inspect.cleandoc(value.__doc__ or "").partition("\nArgs:\n")
    rest, _, raises = rest.partition("\nRaises:\n")
    errors = _ARGUMENT.sub(r"\nRaises `\1`: ", raises)
    parts = _ARGUMENT.split(rest)
    return f"{prose}{errors}".strip(), {
        name: " ".join(text.split()) for name, text in zip(parts[1::2], parts[2::2], strict=True)
    }


def _signature(name, value):
    shown = [each.replace(annotation=each.empty) for each in parameters(value)]
    text = re.sub(r"\b(Retry|Budget)\([^()]*\)", r"\1()", str(inspect.Signature(shown)))
    return f"{'async ' * inspect.iscoroutinefunction(value)}{name}{text}"


def _members(kind):
    """With those of its bases that have no entry of their own."""
    hidden = [base for base in kind.__mro__[1:] if base.__name__ in _SHOWN_BASES]
    for name, member in (item for each in (kind, *hidden) for item in vars(each).items()):
        function = member.fget if isinstance(member, property) else member
        if name[0] != "_" and inspect.isfunction(function) and function.__doc__:
            if function.__qualname__ in _INTERNAL:
                continue
            required = " (required)" * getattr(function, "__isabstractmethod__", False)
            shown = name if isinstance(member, property) else _signature(name, member)
            yield f"- `{shown}`{required}: {' '.join(documented(function)[0].split())}"


def _is_known(base):
    if base.__module__ == "builtins":
        return issubclass(base, Exception)
    return any(base in public(module).values() for module in MODULES)


def _entry(name, value):
    prose, arguments = documented(value)
    signature = "\n    ".join(textwrap.wrap(_signature(name, value), 106, break_on_hyphens=False))
    called = parameters(value) or inspect.isfunction(value)
    blocks = [f"### {name}", f"```text\n{signature}\n```" if called else "", prose]
    if base := next(filter(_is_known, getattr(value, "__mro__", ())[1:]), None):
        blocks.append(f"A subclass of `{base.__name__}`.")
    if arguments:
        rows = (f"| `{argument}` | {text.replace('|', '&#124;')} |" for argument, text in arguments.items())
        blocks.append("\n".join(["| Argument | Meaning |", "|---|---|", *rows]))
    blocks.append("\n".join(_members(value)) if inspect.isclass(value) else "")
    return "\n\n".join(filter(None, blocks))


def render():
    blocks = [
        "# API reference",
        "Every public name, from its docstring. Times are seconds. `make reference` writes this page.",
    ]
    for module in MODULES:
        blocks.append(f"## {module}")
        if module != "hedgerow.adapter":
            blocks += [_entry(name, value) for name, value in public(module).items()]
    for part, subject in _ADAPTER_PARTS.items():
        entries = (_entry(name, value) for name, value in public(f"hedgerow.adapter.{part}").items())
        blocks += [f"### For {subject}", *(f"#{entry}" for entry in entries)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
