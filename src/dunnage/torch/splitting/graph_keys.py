"""What a compiled graph depends on that PyTorch misses: its inputs' aliases, and our rules."""

import zlib
from functools import cache
from pathlib import Path
from typing import Any

from ..internals import graph_inputs


def aliases(*inputs: Any) -> list[tuple[int, int]]:
    """Each input that lies in a split one's memory, or has its history, with the first such one."""
    split = [(n, x) for n, x in enumerate(inputs) if hasattr(x, "_block")]
    first: dict[object, int] = {}
    pairs = [
        (n, m)
        for n, x in split
        for key in (x._block.untyped_storage(), x._history)
        if (m := first.setdefault(key, n)) != n
    ]
    for n, x in enumerate(inputs):
        if not hasattr(x, "_block") and (m := first.get(x.untyped_storage(), n)) != n:
            pairs.append((n, m))
    return pairs


def has_block_of_input() -> bool:
    """Whether one of this graph's inputs is plain, and lies in a split one's memory."""
    inputs = graph_inputs()
    return any(not hasattr(inputs[n], "_block") for n, _ in aliases(*inputs))


def has_copy_of_input() -> bool:
    """Whether one of this graph's inputs is a view of another, which had to be a copy."""
    split = [x for x in graph_inputs() if hasattr(x, "_block")]
    return any(
        x._copied and not y._copied and x._history is y._history for x in split for y in split
    )


@cache
def _rules_version() -> int:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in sources))


def key_on_disk(x: Any) -> str:
    """PyTorch keeps compiled graphs on disk, under such a key for each split input."""
    layout = x._layout
    place = (layout.mesh.number, layout.mesh.rank, layout.cuts, layout.device, _rules_version())
    form = (layout.shape, layout.strides, layout.dtype, x.requires_grad)
    return repr((*form, *place, aliases(*graph_inputs()), has_copy_of_input()))
