"""The registered operations: their kernels, shapes, derivatives, batching and order.

A handle is a tensor, and shapes are arguments, so that one compiled graph serves many routes.
"""

import array
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..memory import torch_stream, view_of, word_at
from ..routes import Handle, OperatorRequest, linear_part, operator_numbered
from .internals import (
    PLAIN_TYPES,
    UNUSUAL_KEYS,
    SingleLevelFunction,
    below_autograd,
    check_value,
    dispatch_keys,
    has_dual_level,
    is_forward_mode_on,
    is_tracing,
    is_transforming,
    keep_in_order,
    mode_count,
    saving_hooks,
    set_forward_mode,
    single_level,
)

_TRANSPOSES = {"pad": "fold", "fold": "pad", "forward": "reverse", "reverse": "forward"}
_TRANSPOSED = ("fold", "reverse")
_SCHEMA = (
    "(Tensor x, Tensor handle, SymInt[] have, SymInt[] want, int axis, str settings, "
    "bool channels_last) -> Tensor"
)
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

Shape = Sequence[int]

library = torch.library.Library("dunnage", "FRAGMENT")
OPERATIONS: dict[str, Any] = {}


def _new_result(x: Tensor, want: Shape, axis: int, channels_last: bool) -> Tensor:
    shape = x.shape
    shape = (*shape[:axis], *want, *shape[axis + len(want) :])
    if channels_last and len(shape) in CHANNELS_LAST:
        layout = CHANNELS_LAST[len(shape)]
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    return x.new_empty(shape)


def _run(
    transposed: bool,
    x: Tensor,
    handle: Tensor,
    have: Shape,
    want: Shape,
    axis: int,
    settings: str,
    channels_last: bool,
) -> Tensor:
    operator = operator_numbered(word_at(handle.data_ptr()) if handle.is_cpu else int(handle))
    try:
        result = _new_result(x, want, axis, channels_last)
        source, target, ordinal = x.data_ptr(), result.data_ptr(), x.get_device()
    except RuntimeError as error:
        operator.runner.refuse(error)
        raise
    places = (ordinal, source & 15, target & 15) if ordinal >= 0 else None
    key = (transposed, x.shape, x.stride(), x.dtype, places, *want, axis, settings, channels_last)
    # The storage may have shrunk under its tensor, and that is checked only for a new key.
    key += (x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize,)
    operator.run(
        key,
        array.array("q", (source, target)).tobytes(),
        torch_stream(ordinal) if places else None,
        lambda: OperatorRequest(
            transposed, view_of(x).bare(), view_of(result).bare(), axis, settings
        ),
    )
    return result


def _fake(
    name: str,
    x: Tensor,
    handle: Tensor,
    have: Shape,
    want: Shape,
    axis: int,
    settings: str,
    channels_last: bool,
) -> Tensor:
    def mismatch() -> str:
        return (
            f"{name} needs the shape {tuple(have)} from axis {axis} on, but this tensor has the "
            f"shape {tuple(x.shape)}"
        )

    check_value(0 <= axis <= x.dim() - len(have), mismatch)
    for given, needed in zip(x.shape[axis:], have, strict=False):
        check_value(given == needed, mismatch)
    return _new_result(x, want, axis, channels_last)


class Linear(SingleLevelFunction):
    """The derivatives. Each level of torch.func calls this separately, as for a built-in."""

    @staticmethod
    def forward(
        context: Any, name: str, modes: Any, x: Tensor, handle: Tensor, rest: Any
    ) -> Tensor:
        # Saved-tensor hooks may copy or round a tensor, so the handle is also kept directly.
        context.call, context.handle = (name, *rest), handle
        # Saving it makes a checkpoint recompute this call on every rank, whatever else was saved.
        context.save_for_backward(handle)
        if modes is None:
            return _run(name in _TRANSPOSED, x, handle, *rest)
        # The outer transforms are still recording.
        with torch.set_grad_enabled(modes[1]), set_forward_mode(modes[2]):
            return _below_autograd(name, modes[0], x, handle, *rest)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        name, have, want, axis, settings, last = context.call
        rest = (want, have, axis, linear_part(settings), last)
        context.saved_tensors  # noqa: B018
        return None, None, call(_TRANSPOSES[name], gradient, context.handle, rest), None, None

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> Tensor:
        name, have, want, axis, settings, last = context.call
        rest = (have, want, axis, linear_part(settings), last)
        return OPERATIONS[name](tangents[2], context.handle, *rest)


def call(name: str, x: Tensor, handle: Tensor, rest: tuple[Any, ...]) -> Tensor:
    result = _dispatched(name, x, handle, rest)
    if not result.requires_grad and saving_hooks(False):
        # A checkpoint stops recomputing at its last saved tensor, which may differ between ranks.
        # Saving a dummy here makes every rank recompute this call.
        with torch.enable_grad():
            torch.empty(0, device="cpu", requires_grad=True).exp()
    return result


def _dispatched(name: str, x: Tensor, handle: Tensor, rest: tuple[Any, ...]) -> Tensor:
    """If only autograd is active, bypass the dispatcher, which halves the cost."""
    if mode_count():
        # A tracer must be told that this is a constant.
        handle = torch.ops.aten.lift_fresh.default(handle) if type(handle) is Tensor else handle
    elif (
        type(x) in PLAIN_TYPES
        and not dispatch_keys(x).raw_repr() & UNUSUAL_KEYS
        and not has_dual_level()
        and not (is_transforming() or is_tracing())
    ):
        if x.requires_grad and torch.is_grad_enabled():
            return Linear.apply(name, None, x, handle, rest)
        return _run(name in _TRANSPOSED, x, handle, *rest)
    return OPERATIONS[name](x, handle, *rest)


def _below_autograd(name: str, keys: Any, *arguments: Any) -> Tensor:
    tracer = get_proxy_mode() if mode_count() else None
    before = len(tracer.tracer.graph.nodes) if tracer else 0
    result = below_autograd(OPERATIONS[name], keys, *arguments)
    if tracer:
        # In a checkpoint, each rank's compiler would decide alone whether to recompute the call.
        nodes = tracer.tracer.graph.nodes
        for node in islice(reversed(nodes), len(nodes) - before):
            node.meta.pop("recompute", None)
    return result


def _autograd_kernel(name: str, keys: Any, x: Tensor, handle: Tensor, *rest: Any) -> Tensor:
    recording = torch.is_grad_enabled()
    if not (x.requires_grad and recording) and not has_dual_level():
        return _below_autograd(name, keys, x, handle, *rest)
    with single_level():
        modes = (keys, recording, is_forward_mode_on())
        return Linear.apply(name, modes, x, handle, rest)


def _batched(
    name: str, info: Any, axes: Any, x: Tensor, handle: Tensor, have: Shape, want: Shape, *rest: Any
) -> tuple[Tensor, int]:
    axis, settings, _ = rest
    return OPERATIONS[name](x.movedim(axes[0], 0), handle, have, want, axis + 1, settings, False), 0


def _handle_tensor(memory: bytearray) -> Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.int64)


def register_all() -> None:
    Handle.make_tensors_by(_handle_tensor)
    for name in _TRANSPOSES:
        # A graph that one rank replays while another records it would leave them out of step.
        library.define(
            name + _SCHEMA, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe)
        )
        OPERATIONS[name] = operation = getattr(torch.ops.dunnage, name).default
        library.impl(name, partial(_run, name in _TRANSPOSED), "CompositeExplicitAutograd")
        library.impl(name, partial(_autograd_kernel, name), "Autograd", with_keyset=True)
        torch.library.register_fake(operation, partial(_fake, name), lib=library)
        torch.library.register_vmap(operation, partial(_batched, name), lib=library)
        keep_in_order(operation)


register_all()
