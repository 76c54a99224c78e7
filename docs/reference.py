"""Writes reference.md from the public names' signatures and docstrings: `make reference`."""

import functools
import pathlib

import griffe

PAGE = pathlib.Path(__file__).resolve().with_suffix(".md")
_PACKAGES = {"hedgerow": "core", "hedgerow_grpc": "interceptors", "hedgerow_http": "middleware"}
ADAPTER = "hedgerow.adapter"
# What only Hedgerow's own drivers call.
_INTERNAL = {f"Call.{name}" for name in ("end_attempt", "pause", "abandon", "result", "refresh")}
_WIDTH = 100
_INTRODUCTION = """# API reference

Every public name, with its types and defaults. Times are in seconds. `make reference` writes this page."""


@functools.cache
def _loader():
    folders = [PAGE.parent.parent / folder for folder in _PACKAGES.values()]
    loader = griffe.GriffeLoader(search_paths=folders, docstring_parser="google", allow_inspection=False)
    for package in _PACKAGES:
        loader.load(package)
    loader.resolve_aliases(external=False)
    return loader


def _find(path):
    """The object of ours at this path, or None."""
    try:
        found = _loader().modules_collection[path]
        return found.final_target if found.is_alias else found
    except (KeyError, griffe.AliasResolutionError):
        return None


def modules():
    """The public modules. `hedgerow.adapter` comes last, since few users need it."""
    found = []
    for package in map(_find, _PACKAGES):
        inner = (each for each in package.members.values() if not each.is_alias and each.is_module)
        found += [package.path, *sorted(each.path for each in inner if not each.name.startswith("_"))]
    return sorted(found, key=lambda path: path == ADAPTER)


def public(path):
    """A module's exported objects by name, without the modules that have a section of their own."""
    module = _find(path)
    exported = (name for name, each in module.members.items() if each.is_exported or not module.exports)
    found = {name: _find(f"{path}.{name}") for name in sorted(exported, key=str.lower)}
    return {
        name: each
        for name, each in found.items()
        if each and not name.startswith("_") and not (each.is_module and each.parent is module)
    }


def _declared(value):
    if value.is_class and "NamedTuple" in map(str, value.bases):
        fields = (each for each in value.attributes.values() if "property" not in each.labels)
        return [
            griffe.Parameter(each.name, annotation=each.annotation, default=each.value) for each in fields
        ]
    if value.is_class:
        value = value.all_members.get("__init__")
    parameters = value.parameters if value and value.is_function else ()
    return [each for each in parameters if each.name not in ("self", "cls")]


def _options(parameter):
    """The TypedDict that a parameter unpacks, or None."""
    annotation = parameter.annotation
    if isinstance(annotation, griffe.ExprSubscript) and annotation.canonical_path == "typing.Unpack":
        return _find(annotation.slice.canonical_path)
    return None


def parameters(value):
    """Without `self`, and with a keyword for each key of `**options: Unpack[...]`."""
    found = []
    for parameter in _declared(value):
        if (options := _options(parameter)) is None:
            found.append(parameter)
            continue
        # A TypedDict has no defaults. The class beside it, which the options are passed on to, has them.
        beside = (each for each in options.parent.members.values() if not each.is_alias and each.is_class)
        defaults = {each.name: each.default for kind in beside for each in _declared(kind)}
        keys = {name: key for each in [*options.mro()[::-1], options] for name, key in each.members.items()}
        keyword = griffe.ParameterKind.keyword_only
        found += [
            griffe.Parameter(name, annotation=key.annotation, kind=keyword, default=defaults[name])
            for name, key in keys.items()
        ]
    return found


def documented(value):
    """The docstring's prose, and what is said of each argument."""
    prose, arguments = [], {}
    for section in value.docstring.parse(warnings=False) if value.docstring else ():
        if section.kind is griffe.DocstringSectionKind.parameters:
            arguments |= {each.name.lstrip("*"): _one_line(each.description) for each in section.value}
        elif section.kind is griffe.DocstringSectionKind.raises:
            prose += [f"Raises `{each.annotation}`: {each.description}" for each in section.value]
        else:
            prose.append(section.value)
    for parameter in _declared(value):
        if options := _options(parameter):
            arguments = documented(options)[1] | arguments
            arguments = {each.name: arguments[each.name] for each in parameters(value)}
    return "\n\n".join(prose), arguments


def _one_line(text):
    return " ".join(text.split())


def _default(expression):
    """A constant is shown by its value."""
    named = _find(expression.canonical_path) if isinstance(expression, griffe.ExprName) else None
    return named.value if named and named.is_attribute else expression


def _type(annotation):
    """An alias of ours is shown by what it stands for, if that is short."""
    if not isinstance(annotation, griffe.Expr):
        return str(annotation)
    named = isinstance(annotation, griffe.ExprName | griffe.ExprAttribute)
    if not named:
        return "".join(map(_type, annotation.iterate(flat=False)))
    alias = _find(annotation.canonical_path)
    if alias and alias.is_attribute and not isinstance(alias.value, griffe.ExprCall):
        meaning = _type(alias.value)
        if len(meaning) < _WIDTH:
            return meaning
    return str(annotation)


def _signature(name, value, width):
    stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    shown = []
    for each in parameters(value):
        if each.kind is griffe.ParameterKind.keyword_only and not any(text[0] == "*" for text in shown):
            shown.append("*")
        annotation = f": {_type(each.annotation)}" if each.annotation else ""
        default = f" = {_default(each.default)}" if each.default and each.kind not in stars else ""
        shown.append(f"{stars.get(each.kind, '')}{each.name}{annotation}{default}")
    start = f"{'async ' * ('async' in value.labels)}{name}("
    end = f") -> {_returned(value)}" if value.is_function and value.returns else ")"
    line = start + ", ".join(shown) + end
    return (
        line
        if width is None or len(line) <= width
        else "\n    ".join([start, ",\n    ".join(shown)]) + f",\n{end}"
    )


def _returned(function):
    """A generator under `contextmanager` is, to its caller, a context manager."""
    if any(each.callable_path == "contextlib.contextmanager" for each in function.decorators):
        return _type(function.returns).replace("Iterator", "ContextManager", 1)
    return _type(function.returns)


def _members(kind):
    for name, member in kind.members.items():
        hidden = name.startswith("_") or f"{kind.name}.{name}" in _INTERNAL
        if hidden or member.is_alias or not member.docstring:
            continue
        if member.is_function:
            shown = _signature(name, member, None)
        else:
            shown = f"{name}: {_type(member.annotation)}" if member.annotation else name
        required = " (required)" * ("abstractmethod" in member.labels)
        yield f"- `{shown}`{required}: {_one_line(documented(member)[0])}"


def _entry(name, value):
    prose, arguments = documented(value)
    blocks = [f"### {name}"]
    if value.is_attribute:
        blocks.append(f"```text\n{name} = {value.value}\n```")
    elif value.is_function or parameters(value):
        blocks.append(f"```text\n{_signature(name, value, _WIDTH)}\n```")
    blocks.append(prose)
    if value.is_class:
        known = {*public(ADAPTER), "Exception", "TimeoutError", "ValueError"}
        blocks += [f"A subclass of `{base}`." for base in value.bases if str(base) in known]
    if arguments:
        rows = (f"| `{argument}` | {text.replace('|', '&#124;')} |" for argument, text in arguments.items())
        blocks.append("\n".join(["| Argument | Meaning |", "|---|---|", *rows]))
    if value.is_class or value.is_module:
        blocks.append("\n".join(_members(value)))
    return "\n\n".join(filter(None, blocks))


def render():
    blocks = [_INTRODUCTION]
    for path in modules():
        blocks += [f"## {path}", documented(_find(path))[0]]
        blocks += [_entry(name, value) for name, value in public(path).items()]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
