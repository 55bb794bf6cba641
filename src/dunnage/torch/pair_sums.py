"""Sums over pairs as a registered operation on one matrix of bodies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from ..memory import torch_stream, view_of
from ..pairs import (
    GRADIENT,
    ONCE,
    TANGENT,
    VALUE,
    NearFunction,
    PairFunction,
    matrix_of,
    number_of,
    recipe_for,
    sets_of,
    solve,
    taken_apart,
)
from .functions import constant
from .internals import (
    SingleLevelFunction,
    below_autograd,
    is_forward_mode_on,
    set_forward_mode,
    single_level,
)
from .operations import library
from .retracing import compile_recipe, retraced

library.define(
    "pair_sums(Tensor x, Tensor? other, SymInt count, int width, str problem, int mode, "
    "Tensor? retraced=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
_operation = torch.ops.dunnage.pair_sums.default


def pairwise(kernel: PairFunction | NearFunction) -> Callable[..., Any]:
    """A pair kernel as a function of tensors, which can be differentiated once.

    The function takes the targets and any `sources`, or for a kernel from `within` the bodies and
    any `ghosts`, as mappings of tensors; and the constants, as keywords. Those that are
    tensors, of shape () or (c,), get gradients too. It has no `stream` and no `out`.

    Args:
        kernel: from `dunnage.nbody.pairwise`, or from its `within`.

    Raises:
        TypeError: if `kernel` is anything else.

    >>> import dunnage as dn, torch
    >>> energy = pairwise(dn.nbody.pairwise(lambda a, b, k: k * (a.x - b.x) ** 2 / 4))
    >>> x = torch.tensor([0.0, 3.0], requires_grad=True)
    >>> energy({"x": x}, k=2).sum().backward()
    >>> x.grad.tolist()
    [-6.0, 6.0]
    """
    number_of(kernel)

    def sums(targets: Any, others: Any = None, /, **constants: Any) -> Any:
        given, constants = sets_of(kernel, targets, others, constants)
        sets = [{key: _tensor(value) for key, value in each.items()} for each in given]
        variables = {key: value for key, value in constants.items() if isinstance(value, Tensor)}
        description = (
            number_of(kernel),
            tuple([_forms(each, 1) for each in sets]),
            _forms(variables, 0),
            tuple([(key, value) for key, value in constants.items() if key not in variables]),
        )
        compiled = is_dynamo_compiling()
        recipe, call = (
            compile_recipe(constant(description)) if compiled else (recipe_for(*description), None)
        )
        tensors = [tensor for each in sets for tensor in each.values()]
        device = ([tensor for tensor in tensors if not tensor.is_cpu] + tensors)[0].device
        dtype = getattr(torch, recipe[1])

        def columns(value: Tensor | None, shape: tuple[int, int]) -> Tensor:
            value = torch.zeros((), dtype=dtype, device=device) if value is None else value
            return value.to(device, dtype).expand(shape)

        x, count = matrix_of(recipe, sets, variables, columns, torch.cat)
        text = None if call is None or is_exporting() else retraced(x.detach(), call)
        return taken_apart(recipe, _operation(x, None, count, recipe[-1], recipe[0], VALUE, text))

    return sums


def _tensor(value: Any) -> Tensor:
    # as_tensor would move a tensor to the default device.
    return value if isinstance(value, Tensor) else torch.as_tensor(value)


def _forms(tensors: dict[str, Tensor], skipped: int) -> tuple[Any, ...]:
    return tuple([(key, tuple(t.shape[skipped:]), t.dtype) for key, t in tensors.items()])


def _new_result(
    x: Tensor, other: Any, count: int, width: int, problem: str, mode: int, text: Any = None
) -> Tensor:
    return x.new_empty(x.shape if mode == GRADIENT else (count, width))


def _run(
    x: Tensor,
    other: Tensor | None,
    count: int,
    width: int,
    problem: str,
    mode: int,
    text: Tensor | None = None,
) -> Tensor:
    problem = problem if text is None else text.numpy().tobytes().rstrip().decode()
    result = _new_result(x, other, count, width, problem, mode)
    views = [view_of(each).bare() for each in (x, other, result) if each is not None]
    solve(problem, mode, count, views, torch_stream(x.get_device()) if x.is_cuda else None)
    return result


class PairSums(SingleLevelFunction):
    @staticmethod
    def forward(context: Any, modes: Any, x: Tensor, other: Tensor | None, rest: Any) -> Tensor:
        context.rest = rest
        context.save_for_backward(x)
        context.save_for_forward(x)
        with torch.set_grad_enabled(modes[1]), set_forward_mode(modes[2]):
            return below_autograd(_operation, modes[0], x, other, *rest)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, _derivative(context, gradient, GRADIENT), None, None

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Tensor:
        return _derivative(context, tangents[1], TANGENT)


def _derivative(context: Any, other: Tensor, mode: int) -> Tensor:
    count, width, problem, before, *text = context.rest
    if before != VALUE:
        raise RuntimeError(ONCE)
    return _operation(*context.saved_tensors, other, count, width, problem, mode, *text)


def _autograd_kernel(keys: Any, x: Tensor, other: Tensor | None, *rest: Any) -> Tensor:
    modes = (keys, torch.is_grad_enabled(), is_forward_mode_on())
    with single_level():
        return PairSums.apply(modes, x, other, rest)


def _batched(info: Any, axes: Any, x: Tensor, other: Any, *rest: Any) -> tuple[Tensor, int]:
    def member(n: int) -> Tensor:
        pair = (t if a is None else t.select(a, n) for t, a in zip((x, other), axes, strict=False))
        return _operation(*pair, *rest)

    if not info.batch_size:
        # The batch is empty, but the result must still be linked to it for autograd.
        batch, axis = (other, axes[1]) if axes[0] is None else (x, axes[0])
        shape = _new_result(x if axes[0] is None else x.sum(axis), None, *rest).shape
        return batch.sum().expand(0, *shape), 0
    return torch.stack(list(map(member, range(info.batch_size)))), 0


library.impl("pair_sums", _run, "CompositeExplicitAutograd")
library.impl("pair_sums", _autograd_kernel, "Autograd", with_keyset=True)
torch.library.register_fake(_operation, _new_result, lib=library)
torch.library.register_vmap(_operation, _batched, lib=library)
