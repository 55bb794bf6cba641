"""The devices of this rank's parts."""

from fractions import Fraction
from functools import cache

from ...memory import parse_device
from ...sharded import device_tree, leaf_weights, leaves
from ..recording.settings import HOST
from ..recording.tapes import Tape, tape_for
from ..splitting import Parts


@cache
def weighted_devices(text: str) -> list[tuple[Tape, float]]:
    """The devices with a non-zero weight. A name such as "cuda:local" differs from rank to rank."""
    tree, found = device_tree(text), []
    for name, weight in zip(leaves(tree), leaf_weights(tree, Fraction(1)), strict=True):
        if parse_device(name).kind not in ("cpu", "device"):
            raise ValueError(f"arrays lie on 'cpu' or on a GPU such as 'cuda:0', not on {name!r}")
        found += [(tape_for(name), float(weight))] * bool(weight)
    if not found:
        raise ValueError(f"all weights in {text!r} are 0")
    return found


@cache
def tapes_of(parts: Parts, rank: int) -> dict[int, Tape]:
    tapes = (tape for tape, _ in weighted_devices(parts.devices))
    own = dict(zip(parts.of_rank(rank), tapes, strict=True))
    return own if rank else {**own, parts.script: HOST}
