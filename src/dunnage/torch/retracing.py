"""Pair functions under torch.compile, which cannot see the globals and attributes that they read.

So a compiled graph traces the function again at each run, as an eager call does. The problem
travels as a tensor of text, so that the backward pass gets that of its own forward pass.
"""

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import assume_constant_result

from ..pairs import SumRecipe, recipe_for
from .internals import break_graph_if_assigned
from .operations import library

library.define(
    "pair_problem(Tensor x, int call) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
retraced = torch.ops.dunnage.pair_problem.default

_LIBRARIES = ("dunnage.", "numpy", "json", "abc")
# Each compiled call's description, and its first recipe.
_calls: list[tuple[Any, SumRecipe]] = []


def compile_recipe(description: Any) -> tuple[Any, int]:
    """Return the recipe, and the call's number for `retraced`. torch.compile traces this."""
    recipe, call, names = _register(description)
    # A graph's own assignments are made only after it has run.
    break_graph_if_assigned(names)
    return recipe, call


@assume_constant_result
def _register(description: Any) -> tuple[tuple[Any, ...], int, tuple[str, ...]]:
    names, before = set[str](), sys.gettrace()

    def note(frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and not frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            names.update(frame.f_code.co_names, frame.f_code.co_freevars)

    sys.settrace(note)
    try:
        recipe = recipe_for(*description)
    finally:
        sys.settrace(before)
    _calls.append((description, recipe))
    return tuple(recipe), len(_calls) - 1, tuple(sorted(names))


def _text_capacity(call: int) -> int:
    return 4 * len(_calls[call][1].problem) + 4096


def _run(x: Tensor, call: int) -> Tensor:
    description, first = _calls[call]
    recipe = recipe_for(*description)
    if recipe[1:] != first[1:] or len(recipe.problem) > _text_capacity(call):
        raise RuntimeError(
            "this pair function now reads other fields, or returns other results, than when it was "
            "compiled; pass what it branches on as a constant, so that torch.compile sees it"
        )
    return torch.frombuffer(
        bytearray(recipe.problem.encode().ljust(_text_capacity(call))), dtype=torch.uint8
    )


def _fake(x: Tensor, call: int) -> Tensor:
    return torch.empty(_text_capacity(call), dtype=torch.uint8, device="cpu")


library.impl("pair_problem", _run, "CompositeExplicitAutograd")
torch.library.register_fake(retraced, _fake, lib=library)
torch.library.register_vmap(
    retraced, lambda info, axes, *given: (retraced(*given), None), lib=library
)
