"""What a compiled graph depends on that PyTorch misses: its inputs' aliases, and our rules."""

import zlib
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from ..internals import (
    PLAIN_TYPES,
    add_guard,
    captured_tensors,
    graph_inputs,
    graph_notes,
    storage_id,
    when_captured,
)
from .histories import History


def _is_split(x: Tensor) -> bool:
    return type(getattr(x, "_history", None)) is History


def _memory(x: Any) -> int:
    return storage_id(x._block if _is_split(x) else x)  # type: ignore[no-any-return]


def _addresses(x: Tensor) -> range:
    """Those of its storage. NumPy and DLPack give the same memory another storage."""
    if type(x) not in PLAIN_TYPES:
        return range(0)
    storage = x.untyped_storage()
    return range(start := storage.data_ptr(), start + storage.nbytes())


def _is_apart(written: list[int], split: list[bool], *inputs: Any) -> bool:
    """Whether the written inputs share no values with others, where either one is split."""
    blocks = [x._block if own else x for x, own in zip(inputs, split, strict=True)]
    spans = [_addresses(block) for block in blocks]

    def are_aliases(n: int, m: int) -> bool:
        return (
            storage_id(blocks[n]) == storage_id(blocks[m])
            or max(spans[n].start, spans[m].start) < min(spans[n].stop, spans[m].stop)
            # A view that had to be a copy has only its history in common with its base.
            or (split[n] and split[m] and inputs[n]._history is inputs[m]._history)
        )

    every = range(len(inputs))
    splits = [n for n in every if split[n]]
    return not any(
        are_aliases(n, m) for n in written for m in (every if split[n] else splits) if m != n
    )


def _guard_aliases(graph: Any) -> None:
    # A write may go through any view, or through `data`, which has a version of its own. An alias
    # that is no view starts at version 1, and so counts as written, which is safe.
    changed = {_memory(x) for x in captured_tensors(graph) if x.is_inference() or x._version}
    inputs = [(each, _memory(each.fake) in changed) for each in graph_inputs()]
    if not any(is_written and _is_split(each.real) for each, is_written in inputs):
        inputs = [(each, own) for each, own in inputs if own or _is_split(each.real)]
    if written := [n for n, (_, is_written) in enumerate(inputs) if is_written]:
        check = partial(_is_apart, written, [_is_split(each.real) for each, _ in inputs])
        reason = "the inputs that the graph writes share their memory in another way"
        graph_notes()["apart"] = add_guard(check, [each for each, _ in inputs], reason)


def watch_aliases() -> None:
    """The compiler takes split inputs to be apart from all others, and has no guard for that."""
    when_captured(_guard_aliases)


def writes_an_alias() -> bool:
    return not graph_notes().get("apart", True)


@cache
def _rules_version() -> int:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))


def key_on_disk(x: Any) -> str:
    """PyTorch keeps compiled graphs on disk, under such a key for each split input."""
    layout = x._layout
    place = (layout.mesh.number, layout.mesh.rank, layout.cuts, layout.device, _rules_version())
    form = (layout.shape, layout.strides, layout.dtype, x.requires_grad)
    return repr((*form, *place, writes_an_alias()))
