"""What PyTorch's autograd and tracers must be told of memory that we use behind their backs."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from ..public_calls import current_call
from ..torch_internals import is_making_a_graph, outside_transforms, torch_parts


def refuse_tracing() -> None:
    """A tracer records only PyTorch's own operations, and would silently leave our call out."""
    parts = torch_parts()
    if parts.tracer() or (parts.modes() and is_making_a_graph()):
        raise RuntimeError(
            f"{current_call()} cannot be recorded by torch.jit.trace or make_fx, whose graph "
            "would leave it out; call it outside the traced function, or use torch.compile"
        )


def refuse_tracked(arrays: Sequence[Any]) -> None:
    """Raise if autograd tracks any of the arrays, since the result would lose their gradients."""
    torch = sys.modules.get("torch")
    for array in arrays if torch else ():
        if isinstance(array, torch.Tensor):  # type: ignore[union-attr]
            tracked = array.requires_grad and torch.is_grad_enabled()  # type: ignore[union-attr]
            if tracked or _has_tangent([array]):
                raise ValueError(
                    f"{current_call()} would lose the gradient of a tensor that autograd tracks; "
                    "use dunnage.torch, or pass tensor.detach()"
                )


def _has_tangent(tensors: Sequence[Any]) -> bool:
    parts = torch_parts()
    return parts.forward_mode._current_level >= 0 and any(
        parts.unpack_dual(tensor).tangent is not None for tensor in tensors
    )


def bases_of(tensors: Sequence[Any]) -> list[Any]:
    """Views of one tensor share its version counter, and its history."""
    bases = {}
    for tensor in tensors:
        base = tensor._base
        base = tensor if base is None else base
        bases[id(base)] = base
    return [*bases.values()]


def use_tensors(written: Sequence[Any]) -> None:
    """Apply `TorchLibrary`'s rules for a call that writes these host tensors, without views."""
    refuse_tracing()
    begin_tensor_write(written, bases_of(written))


def check_tensor_write(tensors: Sequence[Any], bases: Sequence[Any]) -> None:
    for base in bases:
        if base.requires_grad and base.is_leaf:
            raise ValueError(
                "cannot write into a leaf tensor that requires grad, or a view of one; "
                "pass tensor.detach() if autograd should not see the change"
            )
    if _has_tangent([*tensors, *bases]):
        raise ValueError(f"{current_call()} cannot write a dual tensor, whose tangent would stay")


def begin_tensor_write(tensors: Sequence[Any], bases: Sequence[Any]) -> None:
    """Bump autograd's version counters, and make a gradient through the written values raise."""
    parts = torch_parts()
    tracked = parts.forward_mode._current_level >= 0
    for base in bases:
        tracked |= base.requires_grad
    if tracked:
        check_tensor_write(tensors, bases)
    parts.increment_version(bases)
    if tracked:
        _block_gradients(tensors, bases)


def _block_gradients(tensors: Sequence[Any], bases: Sequence[Any]) -> None:
    torch = sys.modules["torch"]
    for base in bases:
        # Without grad mode the caller is responsible for the gradient, as in a Function's forward.
        if base.requires_grad and torch.is_grad_enabled():
            call = current_call()
            _block_hidden_aliases(base, call)
            # A loop of writes shares one node.
            if not hasattr(base.grad_fn, "dunnage_writes"):
                with outside_transforms():
                    _overwritten().apply(base)
            for tensor in tensors:
                if tensor is base or tensor._base is base:
                    base.grad_fn.dunnage_writes.setdefault(_region(tensor, base), call)


def _block_hidden_aliases(base: Any, call: str) -> None:
    """A compiled graph hands out the views from split or unbind with no link to their base."""
    partial = base.nbytes < base.untyped_storage().nbytes()
    if partial and base.grad_fn.name() == "CompiledFunctionBackward":

        def refuse(gradients: object) -> None:
            raise _refusal(call)

        base.grad_fn.register_prehook(refuse)


def _refusal(call: str) -> RuntimeError:
    return RuntimeError(
        f"cannot differentiate through {call}, which wrote into a tensor that autograd tracks. "
        "Make the call in a torch.autograd.Function that has a backward of its own, or write "
        "into tensor.detach() to hide it"
    )


def _region(tensor: Any, base: Any) -> tuple[Any, ...]:
    part = tensor if tensor.dtype == base.dtype else base
    return part.shape, part.stride(), part.storage_offset() - base.storage_offset()


@cache
def _overwritten() -> Any:
    torch = sys.modules["torch"]

    class WrittenByDunnage(torch.autograd.Function):  # type: ignore[name-defined,misc]
        @staticmethod
        def forward(context: Any, base: Any) -> Any:
            context.mark_dirty(base)
            context.dunnage_writes, context.strides = {}, base.stride()
            return base

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            for region, call in context.dunnage_writes.items():
                # A gradient that is zero wherever we wrote is right as it is.
                try:
                    dense = gradient.to_dense()
                    laid_out = dense.new_empty_strided(dense.shape, context.strides).copy_(dense)
                    harmless = not (gradient.requires_grad or laid_out.as_strided(*region).any())
                except RuntimeError:
                    harmless = False
                if not harmless:
                    raise _refusal(call)
            return gradient

    return WrittenByDunnage
