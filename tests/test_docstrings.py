"""Shift-Tab is enough: each public function and class says what it does, and explains its arguments."""

import inspect
import re
from enum import Enum

import pytest

import seqlab as sl


def public():
    for package in (sl, sl.compat):
        for name in package.__all__:
            thing = getattr(package, name)
            if inspect.isfunction(thing) or inspect.isclass(thing):
                yield pytest.param(thing, id=name)


def unexplained(thing):
    """The parameters of `thing` that its docstring does not name."""
    if inspect.isclass(thing) and issubclass(thing, Exception | Enum):
        return []
    names = [name for name in inspect.signature(thing).parameters if name != "self" and name[0] != "_"]
    return [name for name in names if not re.search(rf"\b{name}\b", inspect.getdoc(thing))]


@pytest.mark.parametrize("thing", public())
def test_a_public_name_explains_its_arguments_and_its_result(thing):
    assert thing.__doc__ and unexplained(thing) == []
    if inspect.isfunction(thing) and inspect.signature(thing).return_annotation is not None:
        assert re.search("Returns|Yields", thing.__doc__)


@pytest.mark.parametrize("kind", [each for each in public() if inspect.isclass(each.values[0])])
def test_the_public_methods_of_a_class_explain_themselves(kind):
    methods = inspect.getmembers_static(kind, inspect.isfunction)
    own = {name: each for name, each in methods if name[0] != "_" and each.__module__.startswith("seqlab")}
    assert [name for name in own if not inspect.getdoc(getattr(kind, name))] == []
