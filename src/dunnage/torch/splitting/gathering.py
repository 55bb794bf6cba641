"""Any operation that has no rule: it runs on whole tensors, on every rank."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .layouts import plain_layout
from .tensors import SplitTensor, gathered, recut_as, wrap
from .versions import lent_block, writes_to

aten = torch.ops.aten
# These depend on the tensor's storage, and would see that of a gathered copy instead.
_ON_MEMORY = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter, aten.is_set_to)


def written_names(operation: Any) -> list[str]:
    return [p.name for p in operation._schema.arguments if p.alias_info and p.alias_info.is_write]


def written_by(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    given = dict(zip((p.name for p in operation._schema.arguments), args, strict=False)) | kwargs
    return [
        x
        for name in written_names(operation)
        for x in tree_leaves(given.get(name))
        if x is not None
    ]


def as_copied_view(view: SplitTensor, base: SplitTensor) -> SplitTensor:
    view._copied = base._copied or (lent_block(base), writes_to(base._block))
    return view


def on_whole_tensors(operation: Any, *args: Any, **kwargs: Any) -> Any:
    if operation.overloadpacket in _ON_MEMORY or torch.Tag.inplace_view in operation.tags:
        raise NotImplementedError(
            f"{operation} works on a tensor's memory, of which a split tensor has only a part; "
            "call it on full_tensor()"
        )
    wholes: dict[int, tuple[SplitTensor, Tensor]] = {}

    def whole(x: SplitTensor) -> Tensor:
        if id(x) not in wholes:
            wholes[id(x)] = x, gathered(x, str(operation))
        return wholes[id(x)][1]

    plain_args, plain_kwargs = tree_map_only(SplitTensor, whole, (args, kwargs))
    results = operation(*plain_args, **plain_kwargs)
    for x in written_by(operation, args, kwargs):
        if type(x) is SplitTensor and x._layout.cuts:
            if (values := whole(x)).shape != x.shape:
                raise RuntimeError(f"{operation} would resize a split tensor")
            x._block.copy_(recut_as(values, x._layout)._block)
    first = next(iter(wholes.values()))[0]
    largest = max((x._layout for x, _ in wholes.values()), key=lambda layout: layout.size)

    def result(x: Tensor) -> Tensor:
        for original, values in wholes.values():
            if x is values and written_names(operation):
                return original
        if operation.is_view:
            return as_copied_view(wrap(x, plain_layout(x).cut((), first._layout.mesh)), first)
        fits = x.dim() == largest.ndim and x.numel() and x.layout is torch.strided
        alike = fits and all(x.shape[cut.dim] == largest.shape[cut.dim] for cut in largest.cuts)
        if written_names(operation) or not (alike and largest.cuts) or x.is_conj():
            return x
        # A copy, so that the whole can be freed.
        return recut_as(x, largest).clone()

    return tree_map_only(Tensor, result, results)
