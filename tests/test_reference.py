"""The API reference is current and complete, and the layout keeps its rules."""

import pytest

from docs import reference
from tests.test_docs import ROOT

ENTRY_POINTS = [
    pytest.param(name, value, id=f"{module}.{name}")
    for module in reference.MODULES
    if module != "hedgerow.adapter"
    for name, value in reference.public(module).items()
]


def test_the_page_is_current():
    assert reference.PAGE.read_text() == reference.render(), "run `make reference`"


@pytest.mark.parametrize(("name", "value"), ENTRY_POINTS)
def test_each_argument_is_spelled_out_and_explained(name, value):
    prose, explained = reference.documented(value)
    parameters = reference.parameters(value)
    assert prose and set(explained) == {parameter.name for parameter in parameters}
    assert name == "override" or all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters)


@pytest.mark.parametrize(
    ("name", "value"), [each for each in ENTRY_POINTS if reference.parameters(each.values[1])]
)
def test_a_misspelt_keyword_names_the_entry_point(name, value):
    with pytest.raises((TypeError, ValueError), match=rf"{name}\b.*timout"), value(timout=1):
        pass


def test_the_cores_top_level_stays_small():
    assert len([*(ROOT / "core" / "hedgerow").glob("*.py"), "adapter"]) <= 8
