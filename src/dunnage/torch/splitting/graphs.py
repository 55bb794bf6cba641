"""What a split tensor takes into and out of a compiled graph: its history, and its aliases."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..internals import (
    PLAIN_TYPES,
    CannotTrace,
    FunctionalTensor,
    is_recording,
    may_break_graph,
    under_functional,
    without_modes,
)
from ..operations import library
from .exchanges import registered
from .graph_keys import watch_aliases, writes_an_alias
from .histories import PRIME, SCHEMA, History, as_arguments, evaluated


class ViewStep(NamedTuple):
    """One view operation, on a tensor of that shape and type. It gives its nth `result`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    name: str
    overload: str
    arguments: tuple[Any, ...]
    result: int = 0


@dataclass(frozen=True)
class Derivation:
    """How a graph's result comes from its base. All are equal, so that no guard depends on one."""

    shift: int = field(default=0, compare=False)
    steps: tuple[ViewStep, ...] = field(default=(), compare=False)


class ViewOffset(int):
    """The storage offset of a view that a graph has given.

    The compiler takes such a view again with `base.as_strided(..., view.storage_offset())`, which
    blocks cannot do. So the offset brings the steps that made the view.
    """

    steps: tuple[ViewStep, ...] = ()

    # Newer compilers add it to the base's offset, which is 0 too.
    def __radd__(self, other: int) -> int:
        return other or self

    def __add__(self, other: int) -> int:
        return other

    def view_of(self, x: Tensor) -> Tensor | None:
        """None if the steps began with another kind of tensor."""
        if x.is_complex() != (first := self.steps[0]).dtype.is_complex:
            # The compiler has already taken this one step.
            x = torch.view_as_real(x) if x.is_complex() else torch.view_as_complex(x)
        if (x.shape, x.dtype) != first[:2]:
            return None
        for step in self.steps:
            views = getattr(getattr(torch.ops.aten, step.name), step.overload)(x, *step.arguments)
            x = views if isinstance(views, Tensor) else views[step.result]
        return x


def _stamp(history: int, stamps: Sequence[Tensor], multiples: Sequence[int]) -> Tensor:
    return torch.tensor(evaluated(history, stamps, multiples), device="cpu")


library.define(f"stamp({SCHEMA}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
library.impl("stamp", _stamp, "CompositeExplicitAutograd")
torch.library.register_fake(
    "dunnage::stamp", lambda history, stamps, multiples: torch.empty_like(stamps[0]), lib=library
)


def _owner(stamp: Tensor) -> tuple[History, int]:
    """The history that a real stamp stands for, and the shift between the two."""
    known = vars(stamp.untyped_storage())
    if "_dunnage_history" not in known:
        known["_dunnage_history"] = (history := History()), 0
        history.value = int(stamp)
    return known["_dunnage_history"]  # type: ignore[no-any-return]


def _write_history(stamp: Tensor, value: int, stamps: Any, multiples: Any) -> None:
    history, shift = _owner(stamp)
    history.value = (evaluated(value, stamps, multiples) - shift) % PRIME


_written = registered("written", f"(Tensor stamp, {SCHEMA}) -> ()", _write_history, lambda *_: None)


def stamp_of(x: Any) -> Tensor:
    """A traced tensor's stamp leaves its shift to its `Derivation`. A real one's includes it."""
    history = x._history
    if type(x._block) not in PLAIN_TYPES:
        if history.stamp is None:
            trace_history(x)
        return history.stamp
    if x._stamped is None or x._stamped[1:] != (history, history.value, x._shift):
        # It is kept, and a later graph may save it for its backward pass.
        with without_modes(), torch.inference_mode(False):
            stamp = _stamp((history.value + x._shift) % PRIME, (), ())
        vars(stamp.untyped_storage())["_dunnage_history"] = history, x._shift
        x._stamped = stamp, history, history.value, x._shift
    return x._stamped[0]


def trace_history(x: Any) -> None:
    """Put a traced tensor's new history into the graph, as that cannot be done afterwards."""
    history, block = x._history, x._block
    arguments = as_arguments(history.value, history.stamps)
    if history.of_input:
        if type(block) is FunctionalTensor:
            _written(history.stamp, *arguments)
            _notes(history.stamp)["_dunnage_written"] = True
    elif history.stamps:
        history.stamp = torch.ops.dunnage.stamp.default(*arguments)
    else:
        history.stamp = block.new_full((), history.value, dtype=torch.int64, device="cpu")


def derivation_of(x: Any) -> Derivation:
    if type(x._block) in PLAIN_TYPES:
        return Derivation()
    # With a gradient, the compiler takes the view of autograd's base.
    base = x._base if x._steps and x.requires_grad else None
    return Derivation(x._shift, x._steps[0 if base is None else len(base._steps) :])


def restore(x: Any, stamp: Tensor, derivation: Derivation) -> None:
    """Give its history to a tensor that the compiler has put together."""
    history, block = x._history, x._block
    if type(stamp) in PLAIN_TYPES:
        x._history, shift = _owner(stamp)
        x._shift, x._steps = shift + derivation.shift, derivation.steps
        return
    history.stamp, history.stamps, history.of_input = stamp, ((stamp, 1),), True
    if type(block) is not FunctionalTensor:
        x._shift, x._steps = derivation.shift, derivation.steps
        vars(block.untyped_storage())["_dunnage_input"] = True
        watch_aliases()
    elif writes_an_alias():
        raise CannotTrace("a write to an input that shares a split tensor's memory with another")
    elif is_recording() and "_dunnage_written" in _notes(stamp):
        # This trace may write a clone of the input instead, but must have the first one's effects.
        trace_history(x)


def _notes(x: Tensor) -> Any:
    """What all traces of a graph know about an input's memory."""
    return vars(under_functional(x).untyped_storage())


def trace_write(x: Any, args: Sequence[Any]) -> None:
    """Check a write to a traced tensor, by an operation with those arguments."""
    if type(x._block) is not FunctionalTensor:
        # A graph that writes an input takes that one's gradient whole, so leave the write outside.
        is_input = "_dunnage_input" in vars(x._block.untyped_storage())
        tracked = torch.is_grad_enabled() and any(getattr(a, "requires_grad", 0) for a in args)
        if is_input and tracked and may_break_graph():
            raise CannotTrace("a write to an input that is a split tensor with a gradient")
        return
    # It must count as a write on all ranks, or their backward passes would differ.
    if not x._block.numel():
        x._block.zero_()
