"""The public API can be used from help() and a type checker alone."""

import ast
import builtins
import collections.abc
import importlib
import importlib.util
import inspect
import typing

import numpy.typing
import public
import pytest
from processes import output_of

import dunnage as dn

MODULES = public.MODULES + [
    importlib.import_module(f"dunnage.{name}")
    for name in public.FRAMEWORKS
    if importlib.util.find_spec(name)
]
FUNCTIONS = [pytest.param(function, id=name) for name, function in public.functions(MODULES)]
IMPORTABLE = {
    *(name for module in (*MODULES, dn.typing) for name in module.__all__),
    *(name for module in (builtins, typing, collections.abc, numpy.typing) for name in dir(module)),
    *("np", "os", "jax", "MPI", "Tensor", "Module", "EllipsisType", "T"),
}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_public_function_has_a_docstring_and_types_that_users_can_name(function):
    assert function.__doc__
    node = public.definition(function.__init__ if inspect.isclass(function) else function)
    if node is None:
        return
    arguments = [each for each in ast.walk(node.args) if isinstance(each, ast.arg)]
    given = [each.annotation for each in arguments if each.arg not in ("self", "cls")]
    assert not {"Any", "object"} & {part for a in given for part in ast.unparse(a).split(" | ")}
    texts = [ast.unparse(annotation).replace("'", "") for annotation in (*given, node.returns)]
    parts = [part for text in texts if "Literal" not in text for part in ast.walk(ast.parse(text))]
    assert {part.id for part in parts if isinstance(part, ast.Name)} <= IMPORTABLE


def test_each_alias_is_described():
    assert [name for name in dn.typing.__all__ if f"- `{name}`:" not in dn.typing.__doc__] == []


def test_the_types_of_upper_floors_load_when_they_are_asked_for():
    code = """
        import sys, dunnage as dn
        print("dunnage.pairs" in sys.modules, "BodySet" in dir(dn.typing), hasattr(dn.typing, "x"))
        from dunnage.typing import *
        print(bool(Address | BodySet | Json | Constant | None))
    """
    assert output_of(code).splitlines() == ["False True False", "True"]
