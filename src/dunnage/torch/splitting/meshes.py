"""A communicator's ranks as split tensors use them, and the exchanges that they have set up."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...comm import Comm, Group, Meeting, native, open_group
from ...layout import Distribution
from ...routes import Operator, Redistribution, Runner, world

# Each operator keeps its buffers, so their number is bounded. All ranks drop the same ones.
_MOST_OPERATORS = 512
WRAP = "wrap"


class BlockTransfer(NamedTuple):
    """A move from the blocks that the ranks `have` to those that they `want`.

    Both are lists of (axis, spans). `fill` is WRAP if spans wrap around the tensor's ends, and else
    empty.
    """

    shape: list[int]
    have: list[Any]
    want: list[Any]
    fill: str

    def distributions(self, ranks: int) -> list[Distribution]:
        return [
            Distribution(
                tuple(self.shape),
                tuple(axis for axis, _ in side),
                tuple(tuple(range(*span) for span in spans) for _, spans in side),
                range(ranks),
            )
            for side in (self.have, self.want)
        ]


def mismatch(peer: int, description: str) -> ValueError:
    return ValueError(
        f"rank {peer} is in another operation on split tensors than this one, or in one on other "
        "tensors. All ranks must make the same operations: to log a value on one rank, reduce it "
        "or call full_tensor() on all of them first"
    )


class RankMesh:
    """A communicator's ranks. Making one is collective. Compiled graphs refer to its `number`."""

    def __init__(self, comm: Any, number: int) -> None:
        self.comm, self.number = comm, number
        self.group: Group = open_group(comm, "split tensors")
        self.rank, self.size = self.group.rank, self.group.size
        self._operators: dict[str, Operator] = {}
        # A cache for whatever other modules keep for these ranks.
        self.kept: dict[Any, Any] = {}
        # The history of the running operation, which its exchanges carry. See histories.py.
        self.history: int | None = None
        self.stamps: tuple[Any, ...] = ()
        # The running operation's plain operands, to be compared if it takes a block of any, and a
        # hash of that operation.
        self.unchecked: tuple[Sequence[Any], int] = ((), 0)
        # Whether any of its tensors has entered or left a compiled graph.
        self.compiled = False
        self.inputs_checked: set[Any] = set()
        self.sources = itertools.count(1)

    def operator(self, text: str) -> Operator:
        """The operator for a BlockTransfer given as JSON. The first call for each is collective."""
        if (known := self._operators.get(text)) is None:
            if len(self._operators) >= _MOST_OPERATORS:
                self._operators.pop(next(iter(self._operators))).runner.close()
            known = self._operators[text] = self.new_operator(BlockTransfer(*json.loads(text)))
        return known

    def new_operator(self, transfer: BlockTransfer) -> Operator:
        ends, axes = transfer.distributions(self.size), len(transfer.shape)
        with Meeting(self.group, "an operation on split tensors") as meeting:
            meeting.agreed["the operation on split tensors"] = hash(
                tuple(each.blocks for each in ends)
            )
        pattern = Redistribution(self.rank, ends[0], ends[1], [transfer.fill == WRAP] * axes)
        runner = Runner("split tensor", meeting.open(self.group), pattern.neighbours, mismatch)
        shapes = tuple(tuple(map(len, each.box(self.rank))) for each in ends)
        return Operator(runner, pattern, False, shapes, ((0,) * axes,) * 2)


meshes: list[RankMesh] = []


def mesh_of(comm: Comm) -> RankMesh:
    """None stands for `dunnage.world()`."""
    own = native(world() if comm is None else comm)
    for mesh in reversed(meshes):
        if mesh.comm is own and mesh.group.is_sound():
            return mesh
    meshes.append(RankMesh(own, len(meshes)))
    return meshes[-1]
