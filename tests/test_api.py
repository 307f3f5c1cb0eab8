"""The API reference is generated from the docstrings."""

import inspect
from types import FunctionType

import pytest

import jaxjm as jm

PUBLIC = [getattr(module, name) for module in (jm, jm.plots) for name in module.__all__]


def members(owner):
    """Its public methods and properties, whichever of the package's classes defines them."""
    own = (x for x in inspect.getmro(owner) if x.__module__.startswith("jaxjm."))
    for name, member in (item for x in own for item in vars(x).items()):
        if isinstance(member, property | staticmethod | FunctionType) and name[0] != "_":
            yield name


@pytest.mark.parametrize("public", PUBLIC, ids=lambda x: x.__name__)
def test_everything_public_has_a_docstring(public):
    assert public.__doc__
    # The integration rules and Scores have methods for the kernels' use alone.
    if inspect.isclass(public) and not public.__module__.startswith(
        ("jaxjm.kernels", "jaxjm.scoring")
    ):
        assert not [name for name in members(public) if not inspect.getdoc(getattr(public, name))]
