"""What a rule is given, and the table of rules.

A rule sees only layouts. It runs once for each operation and set of layouts, and returns the
function that does the work.
"""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..internals import CANNOT_FAKE, FakeMode, without_modes
from .checks import check_inputs
from .cuts import Cuts, NoRuleError, recut
from .exchanges import Local, mover
from .gradients import total_of
from .layouts import TensorLayout, plain_layout, taker
from .meshes import RankMesh
from .tensors import SplitTensor, block_of, wrap

Run = Callable[..., Any]
F = TypeVar("F", bound=Callable[..., Any])

aten = torch.ops.aten
# Keyed by an overload, or by a packet for all its overloads.
RULES: dict[Any, Callable[["Call"], Run]] = {}
_FAKE = FakeMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
_FAKE_LOG = logging.getLogger(FakeMode.__module__)


class Call:
    """An operation's call, with layouts in place of tensors. `call[name]` gives an argument."""

    def __init__(self, operation: Any, mesh: RankMesh, args: Any, kwargs: dict[str, Any]) -> None:
        self.operation, self.mesh, self.args, self.kwargs = operation, mesh, args, kwargs
        parameters = operation._schema.arguments
        self.names = [each.name for each in parameters]
        self._named = {each.name: each.default_value for each in parameters}
        self._named |= dict(zip(self.names, args, strict=False)) | kwargs

    def __getitem__(self, name: str) -> Any:
        return self._named[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self._named.get(name, default)

    def tensors(self) -> dict[str, Any]:
        """The arguments that are tensors, or lists with some."""
        return {
            n: x
            for n, x in self._named.items()
            if any(type(each) is TensorLayout for each in tree_leaves(x))
        }

    @cached_property
    def results(self) -> list[Any]:
        """The layouts of the results in a single process. Raises the errors that it would."""

        def fake(layout: TensorLayout) -> Tensor:
            return torch.empty_strided(
                layout.shape, layout.strides, dtype=layout.dtype, device=layout.device
            )

        quiet, _FAKE_LOG.disabled = _FAKE_LOG.disabled, True
        try:
            with without_modes(), _FAKE:
                args, kwargs = tree_map_only(TensorLayout, fake, (self.args, self.kwargs))
                results = self.operation(*args, **kwargs)
        except CANNOT_FAKE:
            raise NoRuleError from None
        finally:
            _FAKE_LOG.disabled = quiet
        listed = results if isinstance(results, (tuple, list)) else [results]
        return [plain_layout(x) if isinstance(x, Tensor) else x for x in listed]

    def taker(self, layout: TensorLayout, cuts: Cuts, fill: Any = None) -> Local:
        """A function from an argument of this layout to the block that `cuts` give this rank."""
        take, mesh = taker(layout, self.mesh, cuts, fill), self.mesh
        if layout.cuts or mesh.size == 1 or all(cut.dim is None for cut in cuts):
            return lambda x: take(x._block if type(x) is SplitTensor else x)

        def block(x: Tensor) -> Tensor:
            check_inputs(mesh)
            return take(block_of(x))

        return block

    def maker(self, number: int, cuts: Cuts) -> Local:
        return maker(self.results[number], self.mesh, cuts)


def maker(whole: TensorLayout, mesh: RankMesh, cuts: Cuts) -> Local:
    """A function from this rank's new block to the result.

    Along a cut with no dimension, the blocks are partial sums, and are added up.
    """
    if all(cut.dim is None for cut in cuts):
        plain = whole.dense(())
        return lambda term: total_of(mesh, plain.conformed(term))
    if all(cut.dim is not None for cut in cuts):
        layout = whole.dense(cuts, mesh)
        return lambda block: wrap(layout.conformed(block), layout)
    if whole.size == 1:
        raise NoRuleError
    layout = whole.dense(recut(whole.shape, range(whole.ndim), mesh.size, cuts), mesh)
    add_up = mover(mesh, whole.shape, layout.order, layout.cuts, cuts, back=True)
    return lambda term: wrap(add_up(term.to(layout.dtype)), layout)


def rule(*operations: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


def composed(*operations: Any) -> Callable[[F], F]:
    """For a rule that is written with other operations on split tensors."""

    def register(function: F) -> F:
        rule(*operations)(lambda call: call.results and function)
        return function

    return register


def named(*names: str) -> list[Any]:
    """Those of ATen's operations that this PyTorch has."""
    found = []
    for name in " ".join(names).split():
        packet, _, overload = name.partition(".")
        own = getattr(aten, packet, None)
        found.append(getattr(own, overload, None) if overload else own)
    return list(filter(None, found))
