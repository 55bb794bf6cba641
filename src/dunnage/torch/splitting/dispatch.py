"""The dispatch loop: describe the arguments, look their rule up, and run it."""

import contextlib
import zlib
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ...packing import Cache
from ..internals import (
    PLAIN_TYPES,
    FunctionalTensor,
    backward_pass,
    has_kernel,
    is_being_traced,
    keep_aliases,
    mode_count,
)
from .calls import Call, Run, aten
from .checks import check_weight
from .cuts import NoRuleError
from .gathering import on_whole_tensors, written_by, written_names
from .gradients import Unsummed
from .graphs import ViewStep, trace_write
from .histories import Stamps, history_after, history_of, stamps_after
from .layouts import TensorLayout, layout_of, plain_layout
from .rules import rule_for
from .tensors import Gather, Recut, SplitTensor, dispatcher, outside_inference, set_history
from .versions import check_current, writes_to

known_calls = Cache(4096)
# Values of these types go into a key as they are. A bool goes with its type, since True == 1.
_SIMPLE = frozenset(
    (int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
)
_COPIES = (aten.detach, aten.alias, aten.clone, aten.copy_)
_COPY, _ADD = aten.copy_.default, aten.add.Tensor


class _PlannedCall(NamedTuple):
    run: Run
    mesh: Any
    writes: bool
    # A hash of the call that is equal on all ranks, or None for a copy.
    name: int | None
    # Whether the first argument is a plain tensor that is not compared across ranks, since it may
    # be uninitialised, as for `addmm` or `index_copy`.
    unread: bool
    # Whether it is only a sequence of other operations, each of which keeps the histories.
    composite: bool
    view: ViewStep | None
    # Whether any tensor is in a list, or given by name.
    nested: bool


def _described(x: Any, plain: list[Tensor], exact: bool) -> Any:
    kind = type(x)
    if kind is SplitTensor:
        if x._copied is not None:
            check_current(x)
        return x._layout
    if kind in _SIMPLE:
        return x
    if isinstance(x, Tensor):
        plain.append(x)
        return (
            layout_of(None, x.shape, x.stride(), x.dtype, x.device, ())
            if kind in PLAIN_TYPES and x.layout is torch.strided
            else _described_unusual(x)
        )
    if isinstance(x, (list, tuple)):
        return tuple([_described(each, plain, exact) for each in x])
    if kind is SymInt:
        return int(x)
    return (kind, x) if exact or kind is bool else kind


def _described_unusual(x: Tensor) -> Any:
    return plain_layout(x) if x.layout is torch.strided else NoRuleError


@cache
def _takes_any_number(operation: Any) -> bool:
    """Whether its rule ignores the values of floats, which may change at every step."""
    return torch.Tag.pointwise in operation.tags


def dispatch(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    plain: list[Tensor] = []
    exact = not _takes_any_number(operation)
    key = (
        operation,
        torch.get_default_dtype(),
        *[
            x._layout
            if type(x) is SplitTensor and x._copied is None
            else _described(x, plain, exact)
            for x in args
        ],
    )
    if kwargs:
        key += (*kwargs, *[_described(x, plain, exact) for x in kwargs.values()])
    if plain and Unsummed in map(type, plain):
        args, kwargs = tree_map_only(Unsummed, Unsummed.value, (args, kwargs))
        return dispatch(operation, args, kwargs)
    known: _PlannedCall = known_calls.recall(key) or known_calls.remember(
        key, _planned(operation, args, kwargs)
    )
    if plain and known.mesh.size > 1 and backward_pass() < 0:
        for x in plain:
            check_weight(known.mesh, x)
    written = _note_writes(operation, args, kwargs) if known.writes else ()
    leaves = tree_leaves((args, kwargs)) if known.nested else args
    if (mesh := known.mesh).history is not None or known.composite:
        result = known.run(*args, **kwargs)
    else:
        mesh.history, mesh.stamps = history, stamps = _history(operation, known.name, leaves)
        mesh.unchecked = plain[known.unread :], known.name or 0
        try:
            result = known.run(*args, **kwargs)
        finally:
            mesh.history, mesh.stamps, mesh.unchecked = None, (), ((), 0)
        changed = result if type(result) in (tuple, list) else (result,)
        if written:
            changed = {id(x): x for x in (*changed, *written)}.values()
        for n, x in enumerate(changed):
            if type(x) is not SplitTensor:
                continue
            if known.view is None:
                set_history(x, history + n, stamps)
            else:
                _note_view(x, args[0], known, n)
    inferring = known.view and torch.is_inference_mode_enabled() and not known.composite
    if inferring and operation.is_view and not args[0].is_inference():
        result = tree_map_only(SplitTensor, outside_inference, result)
    if torch.is_grad_enabled() and (plain or mesh.compiled or type(result) is not SplitTensor):
        _watch_gradients(plain, leaves, result)
    if (
        mode_count()
        and operation.is_view
        and all(type(x) is SplitTensor for x in tree_leaves(result))
    ):
        return keep_aliases(operation, args, kwargs, result)
    return result


dispatcher.append(dispatch)


def _without_values(operation: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A result on the meta device has nothing to split. Forward mode finds shapes in this way."""
    stand_in = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    return operation(stand_in, *args, **kwargs)


def _history(operation: Any, name: int | None, args: Any) -> tuple[int, Stamps]:
    operands = [x for x in args if type(x) is SplitTensor]
    if name is None:
        # A copy keeps its source's history, unless that fills only a part of a tensor.
        if operation is not _COPY or (len(operands) == 2 and not operands[0]._shift):
            return history_of(operands[-1]) if operands else (0, ())
        name = 1
    elif operation is _ADD and backward_pass() >= 0:
        # The order in which autograd adds gradients depends on where the graphs break.
        name = 0
    traced = operands and is_being_traced(operands[0]._block)
    return history_after(name, operands), stamps_after(name, operands) if traced else ()


def _note_view(view: SplitTensor, base: SplitTensor, known: _PlannedCall, n: int) -> None:
    """`view` is the call's nth result."""
    assert known.view is not None
    if (kind := type(base._block)) is FunctionalTensor:
        view._steps = (*base._steps, known.view._replace(result=n))
    elif kind not in PLAIN_TYPES:
        # Fake tensors may become a graph's inputs, each of which needs a stamp of its own.
        return
    view._history, view._shift = base._history, base._shift + (known.name or 0) + n


def _call_hash(operation: Any, leaves: list[Any]) -> int | None:
    # Autograd chooses between these by its own state, which may differ between ranks.
    if operation.overloadpacket in _COPIES:
        return None
    kinds = (int, bool, str) if _takes_any_number(operation) else (int, bool, str, float)
    return zlib.crc32(repr([operation.name(), *(x for x in leaves if type(x) in kinds)]).encode())


def _planned(operation: Any, args: Any, kwargs: dict[str, Any]) -> _PlannedCall:
    def layout(x: Any) -> Any:
        return int(x) if type(x) is SymInt else _described(x, [], True)

    args, kwargs = tree_map_only((Tensor, SymInt), layout, (args, kwargs))
    leaves = tree_leaves((args, kwargs))
    layouts = [x for x in leaves if type(x) is TensorLayout]
    mesh, *others = dict.fromkeys(x.mesh for x in layouts if x.mesh is not None)
    if others:
        raise ValueError(
            f"{operation} was given tensors that are split among different communicators"
        )
    run, rule = partial(on_whole_tensors, operation), rule_for(operation)
    usual = (
        any(x.cuts for x in layouts)
        and all(x.size for x in layouts if x.cuts)
        and not any(x is NoRuleError for x in leaves)
    )
    composite = rule is None and has_kernel(operation.name(), "CompositeImplicitAutograd")
    if kwargs.get("device") == torch.device("meta"):
        run = partial(_without_values, operation)
    elif composite:
        run = operation.decompose
    elif rule is not None and usual:
        with contextlib.suppress(NoRuleError):
            run = rule(Call(operation, mesh, args, kwargs))
    writes = bool(written_names(operation)) and torch.Tag.inplace_view not in operation.tags
    first = args[0] if args else None
    unread = type(first) is TensorLayout and first.mesh is None and not _takes_any_number(operation)
    name, view = _call_hash(operation, leaves), _view_step(operation, args, kwargs)
    nested = len(layouts) > sum(type(x) is TensorLayout for x in args)
    return _PlannedCall(run, mesh, writes, name, unread, composite, view, nested)


def _view_step(operation: Any, args: Any, kwargs: dict[str, Any]) -> ViewStep | None:
    in_place = torch.Tag.inplace_view in operation.tags
    if not (operation.is_view or in_place) or args[0].mesh is None:
        return None
    name, overload = operation.__name__.split(".")
    name = name.removesuffix("_")
    # `transpose_` is the one operation whose other form has another overload's name.
    return ViewStep(
        args[0].shape, args[0].dtype, name, "int" if name == "transpose" else overload, args[1:]
    )


def _note_writes(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    for x in (written := written_by(operation, args, kwargs)):
        if type(x) is SplitTensor:
            if x._copied is not None and x.numel():
                raise RuntimeError(
                    "this view of a split tensor had to be a copy, since its values lie on other "
                    "ranks, so a write to it would be lost; write to a slice of the tensor, or "
                    "clone the view first"
                )
            if type(x._block) not in PLAIN_TYPES:
                trace_write(x, args)
            writes_to(x._block, 1)
    return written


def _as_plain(gradient: Any) -> Any:
    return Gather.apply(gradient) if type(gradient) is SplitTensor else None


def _as_split(layout: TensorLayout, gradient: Any) -> Any:
    if gradient is None or type(gradient) is SplitTensor:
        return None
    return Recut.apply(gradient.value() if type(gradient) is Unsummed else gradient, layout)


def _watch_gradients(plain: list[Tensor], args: Any, result: Any) -> None:
    """Keep a plain tensor's gradient plain and a split one's split, whatever backward gives."""
    for x in plain:
        if x.requires_grad:
            _hook(x, _as_plain)
    # Elsewhere a split tensor may get a plain gradient, but not where a compiled graph expects one.
    ends = type(result[0] if type(result) is tuple else result) is not SplitTensor
    for x in args:
        if (
            type(x) is SplitTensor
            and x.requires_grad
            and (x._of_graph or (ends and x._layout.cuts))
        ):
            _hook(x, partial(_as_split, x._layout))


def _hook(x: Tensor, hook: Any) -> None:
    if not any(hasattr(each, "_dunnage") for each in (x._backward_hooks or {}).values()):
        vars(hook).update(_dunnage=True, __torch_unserializable__=True)
        x.register_hook(hook)
