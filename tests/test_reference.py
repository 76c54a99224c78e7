"""The API reference is current and complete, and the layout keeps its rules."""

import importlib

import pytest

from docs import reference
from tests.test_docs import ROOT

ENTRY_POINTS = [
    pytest.param(module, name, value, id=f"{module}.{name}")
    for module in reference.modules()
    if module != reference.ADAPTER
    for name, value in reference.public(module).items()
]


def test_the_page_is_current():
    assert reference.PAGE.read_text() == reference.render(), "run `make reference`"


@pytest.mark.parametrize("module", reference.modules())
def test_each_exported_name_is_listed(module):
    exported = getattr(importlib.import_module(module), "__all__", ())
    assert set(exported) - {"aio"} <= set(reference.public(module))


@pytest.mark.parametrize(("module", "name", "value"), ENTRY_POINTS)
def test_each_argument_is_typed_and_explained(module, name, value):
    prose, explained = reference.documented(value)
    parameters = reference.parameters(value)
    assert prose or value.is_attribute
    if name != "ThreadPoolExecutor":  # its arguments are the standard library's
        assert set(explained) == {parameter.name for parameter in parameters}
    assert all(parameter.annotation for parameter in parameters)
    assert name == "override" or all(parameter.kind.name != "var_keyword" for parameter in parameters)


@pytest.mark.parametrize(
    ("module", "name", "value"), [each for each in ENTRY_POINTS if reference.parameters(each.values[2])]
)
def test_a_misspelt_keyword_names_the_entry_point(module, name, value):
    entry_point = getattr(importlib.import_module(module), name)
    required = {each.name: print for each in reference.parameters(value) if each.default is None}
    with (
        pytest.raises((TypeError, ValueError), match=rf"{name}\b.*timout"),
        entry_point(**required, timout=1),
    ):
        pass


def test_the_cores_private_code_stays_in_its_layers():
    assert len([*(ROOT / "core" / "hedgerow").glob("_*.py")]) <= 5


def test_the_adapter_interface_is_small_and_each_name_is_documented():
    names = reference.public(reference.ADAPTER)
    assert len(names) <= 30
    assert [name for name, value in names.items() if not reference.documented(value)[0]] == []
