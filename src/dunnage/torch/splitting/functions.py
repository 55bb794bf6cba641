"""The public functions for split tensors."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...comm import Comm
from ...memory import never_compile, public
from .arguments import layout_for_whole
from .calls import RULES
from .checks import watch_model
from .dispatch import known_calls
from .gradients import Unsummed, is_replicated, note_accumulated
from .meshes import mesh_of
from .rules.labels import by_signature
from .sums import from_rank_0
from .tensors import Recut, SplitTensor, as_source


@public
def split(
    x: Tensor, dims: int | Sequence[int], comm: Comm = None, ranks: Sequence[int] | None = None
) -> SplitTensor:
    """A tensor of which each rank keeps a copy of one block. Collective and differentiable.

    Args:
        x: the whole tensor, the same on every rank. If no rank can hold that, see
            `SplitTensor.from_local`.
        dims: the dimensions to cut, as `torch.tensor_split` would.
        comm: the ranks. By default `dunnage.world()`.
        ranks: the number of blocks along each of `dims`. By default, that with the least surface.

    Raises:
        TypeError, ValueError: on every rank, if an argument is bad, or if the ranks' tensors or
            random states differ.

    >>> import torch
    >>> x = split(torch.ones(1, 3, 8, 8), dims=(2, 3))
    >>> torch.nn.Conv2d(3, 5, 3, padding=1)(x).shape
    torch.Size([1, 5, 8, 8])
    """
    layout = layout_for_whole(x, dims, comm, ranks)
    # A subclass such as MONAI's MetaTensor would turn the results into its own.
    return as_source(Recut.apply(x.as_subclass(Tensor), layout, True))


@public
def replicate(model: Module, comm: Comm = None) -> Module:
    """Give every rank rank 0's parameters, buffers and random state. Collective.

    From then on, the ranks also agree on the gradients of layers that get no split tensor, such as
    a classifier's head. So their copies stay equal, even with nondeterministic kernels.

    Args:
        model: changed in place, and returned. All ranks have made the same layers.
        comm: the ranks. By default `dunnage.world()`.

    Raises:
        TypeError, ValueError: on every rank, if the ranks' layers differ.

    >>> import torch
    >>> model = replicate(torch.nn.Linear(3, 5))
    """
    mesh = mesh_of(comm)
    with mesh.group.together() as agreed:
        if not isinstance(model, Module):
            raise TypeError(f"replicate takes a torch.nn.Module, not a {type(model).__name__}")
        tensors = dict(chain(model.named_parameters(), model.named_buffers()))
        for name, x in tensors.items():
            if torch.nn.parameter.is_lazy(x):
                raise ValueError(
                    f"{name} has no shape yet; run the model once before replicating it"
                )
            agreed[name] = (tuple(x.shape), x.dtype, x.device.type)
    if mesh.size == 1:
        return model
    with torch.no_grad():
        for x in tensors.values():
            if x.numel() and x.layout is torch.strided:
                x.copy_(from_rank_0(mesh, x))
    for parameter in model.parameters():
        if parameter.requires_grad and not is_replicated(parameter):
            parameter.register_post_accumulate_grad_hook(note_accumulated)
    watch_model(mesh, model)
    torch.set_rng_state(from_rank_0(mesh, torch.get_rng_state()))
    with mesh.group:
        seeded, state = mesh.group.gather(_gpu_state())[0]
    torch.cuda.manual_seed_all(seeded) if state is None else torch.cuda.set_rng_state(state)
    return model


def _gpu_state() -> tuple[int, Any]:
    """The seed, and the GPU's random state if CUDA has started. This does not start it.

    Until CUDA starts, `manual_seed` has given the host and the GPUs the same seed.
    """
    started = torch.cuda.is_initialized()
    return torch.initial_seed(), torch.cuda.get_rng_state() if started else None


@public
def register_rule(operation: Callable[..., object], rule: str | Callable[..., object]) -> None:
    """Say how an operation of your own runs on split tensors, which it would otherwise gather.

    Args:
        operation: from `torch.ops`, or what `torch.library.custom_op` gives. One for its gradient
            needs a rule too.
        rule: a signature as for `einsum`, with a letter for each dimension of each tensor. The
            operation then runs on each rank's blocks. "..." stands for leading dimensions. A
            capital letter is a dimension that it needs whole. A result that lacks a letter is
            summed over it. Or a function, which gets the operation's arguments, and may use any
            operations on split tensors, `to_local` and `from_local`.

    Raises:
        TypeError, ValueError: for another kind of operation, or a signature that is malformed.

    >>> import torch
    >>> @torch.library.custom_op("example::row_sorted", mutates_args=())
    ... def row_sorted(x: torch.Tensor) -> torch.Tensor:
    ...     return x.sort(-1).values
    >>> _ = row_sorted.register_fake(torch.empty_like)
    >>> register_rule(row_sorted, "...W->...W")
    >>> row_sorted(split(torch.tensor([[2, 1], [4, 3]]), dims=0)).tolist()
    [[1, 2], [3, 4]]
    """
    operation = getattr(operation, "_opoverload", operation)
    if not isinstance(operation, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        raise TypeError(f"a rule is for an operation from torch.ops, not for {operation!r}")
    if not (isinstance(rule, str) or callable(rule)):
        raise TypeError(f"a rule is a signature or a function, not {rule!r}")
    RULES[operation] = (
        by_signature(rule) if isinstance(rule, str) else lambda call: torch.no_grad()(rule)
    )
    known_calls.clear()


# PyTorch calls these from code that runs eagerly, where torch.compile would try to compile them.
for _entry in (SplitTensor.__torch_dispatch__, Unsummed.__torch_dispatch__, note_accumulated):
    never_compile(_entry.__code__)
