"""Finding ranks whose weights, inputs or random states differ."""

import operator
import zlib
from collections.abc import Mapping
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ..internals import backward_pass
from .exchanges import registered
from .meshes import RankMesh, meshes
from .sums import from_rank_0

_CHUNK = 1 << 22
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest(x: Tensor) -> tuple[object, ...]:
    """A tensor's shape, type and checksum. The checksum is computed on the tensor's device."""
    flat = x.detach().resolve_conj().resolve_neg()
    flat = flat[tuple(slice(None if stride else 1) for stride in flat.stride())]
    flat = (torch.view_as_real(flat) if flat.is_complex() else flat).reshape(-1).contiguous()
    if flat.device.type == "cpu":
        return (
            tuple(x.shape),
            str(x.dtype),
            zlib.crc32(flat.view(torch.uint8).numpy()) if flat.numel() else 0,
        )
    # With odd factors, a change of one word always shows, and a swap of two almost always.
    factors = (torch.arange(min(flat.numel(), _CHUNK), device=flat.device) * 0x9E3779B1 >> 7) | 1
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    for part in flat.view(_WORDS[flat.element_size()]).split(_CHUNK):
        total = total * 31 + (part * factors[: len(part)]).sum()
    return tuple(x.shape), str(x.dtype), total.item()


def random_state(device: torch.device) -> object:
    gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [digest(state) for state in (torch.get_rng_state(), *gpu)]


def check_equal(mesh: RankMesh, things: Mapping[str, object]) -> None:
    """Raise on all ranks, unless all have the same things."""
    own = {repr(list(things.values())): (mesh.rank, dict(things))}
    with mesh.group:
        cases = sorted(
            mesh.group.reduce(own, _merge_by_lowest_rank).values(), key=operator.itemgetter(0)
        )
    for rank, theirs in cases[1:2]:
        name = next(
            (name for name in theirs if theirs[name] != cases[0][1].get(name)), "the operation"
        )
        raise ValueError(
            f"{name} differs between rank 0 and rank {rank}. Beside a split tensor, all ranks need "
            "the same weights, inputs and random state: call dt.replicate(model) after making the "
            "model, and give every rank the same data"
        )


def _merge_by_lowest_rank(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return {
        text: min(own[text] for own in (first, second) if text in own) for text in first | second
    }


def _write_count(model: Any) -> int:
    return sum(x._version for x in (*model.parameters(), *model.buffers()) if not x.is_inference())


def watch_model(mesh: RankMesh, model: Any) -> None:
    known = mesh.kept.get(watch_model, {}).items()
    models = mesh.kept[watch_model] = {n: each for n, each in known if each[0]() is not model}
    mesh.kept[_write_count] = number = mesh.kept.get(_write_count, 0) + 1
    models[number] = ref(model), _write_count(model)


def check_models(mesh: RankMesh) -> None:
    """Compare the replicated models, if some ranks have written them more often than others."""
    watched = mesh.kept.get(watch_model, {})
    models = {number: model for number, (own, _) in watched.items() if (model := own()) is not None}
    watched = mesh.kept[watch_model] = {number: watched[number] for number in models}
    with mesh.group:
        counts = mesh.group.gather(
            {n: _write_count(each) - watched[n][1] for n, each in models.items()}
        )
    for number, model in models.items():
        if None not in (own := {each.get(number) for each in counts}) and len(own) > 1:
            tensors = (*model.named_parameters(), *model.named_buffers())
            check_equal(mesh, {f"the model's {name}": digest(x) for name, x in tensors})
            watched[number] = ref(model), _write_count(model)


def _check_once(x: Tensor, mesh: int) -> None:
    seen = vars(x.untyped_storage()).setdefault("_dunnage_checked", set())
    place = mesh, x.storage_offset()
    if place not in seen and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        check_equal(meshes[mesh], {f"a weight of shape {tuple(x.shape)}": digest(x)})
        seen.add(place)


_checked = registered("checked", "(Tensor x, int mesh) -> ()", _check_once, lambda x, mesh: None)


def check_weight(mesh: RankMesh, x: Tensor) -> None:
    """Compare a weight across ranks at its first use. `x` may be a view, or autocast's copy."""
    x = x if x._base is None else x._base
    if x.grad_fn is not None and x.grad_fn.name() == "ToCopyBackward0":
        x = getattr(x.grad_fn.next_functions[0][0], "variable", x)
    if isinstance(x, torch.nn.Parameter) or (x.requires_grad and x.grad_fn is None):
        _checked(x, mesh.number)


def _check_input(x: Tensor, mesh: int, use: int) -> None:
    """Compare an input across ranks, once for each use and shape after each `split`.

    All ranks know those alike, so they agree on when to compare.
    """
    seen = meshes[mesh].inputs_checked
    if (use, x.shape) in seen or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    own, name = meshes[mesh], f"a plain tensor of shape {tuple(x.shape)}, such as a target,"
    try:
        check_equal(own, {name: digest(x)})
    except ValueError:
        if not (x.is_floating_point() or x.is_complex()):
            raise
        # Each rank may have computed it with kernels that vary in the last bits.
        x = x.detach()
        first, wide = from_rank_0(own, x), torch.promote_types(x.dtype, torch.float64)
        gap, size = (each.nan_to_num(0, 0, 0).to(wide).norm() for each in (x - first, first))
        close = gap <= size * torch.finfo(x.dtype).eps ** 0.5
        check_equal(own, {name: bool(close) and torch.equal(x.isfinite(), first.isfinite())})
    seen.add((use, x.shape))


_input_checked = registered(
    "input_checked", "(Tensor x, int mesh, int use) -> ()", _check_input, lambda *_: None
)


def check_inputs(mesh: RankMesh) -> None:
    """Compare the running operation's plain inputs, as each rank slices its own copy of them."""
    (inputs, name), mesh.unchecked = mesh.unchecked, ((), 0)
    for number, x in enumerate(inputs) if backward_pass() < 0 else ():
        if not x.requires_grad and x.numel() > 1:
            _input_checked(x, mesh.number, name + number)
