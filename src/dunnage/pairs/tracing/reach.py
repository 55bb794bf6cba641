"""How far a pair function reaches, and in what box."""

from typing import Any, NamedTuple

import numpy as np

from ...layout import real


class Reach(NamedTuple):
    """`box` is one length for all axes, or has one for each. None is an open axis."""

    cutoff: float
    box: tuple[float | None, ...] | float | None
    skin: float

    @classmethod
    def checked(cls, cutoff: Any, box: Any, skin: Any) -> "Reach":
        cutoff, skin, listed = real(cutoff, "cutoff", 0), real(skin, "skin", 0), np.iterable(box)
        if not 1e-150 < cutoff + skin < 1e150 or not cutoff:
            raise ValueError(
                f"cutoff must be positive, and with the skin within 1e-150 to 1e150, not {cutoff}"
            )
        given = list(box) if listed else [box]
        lengths = tuple(
            None if each is None else real(each, "a length of box", 0) for each in given
        )
        if not 1 <= len(lengths) <= 3:
            raise ValueError(f"box has a length or None for each of 1 to 3 axes, not {box!r:.60}")
        for length in lengths:
            if length is not None and cutoff > length / 2:
                raise ValueError(
                    f"the cutoff {cutoff} is over half of the box's length {length}, so a body "
                    "would meet several images of another"
                )
        return cls(cutoff, lengths if listed else lengths[0], skin)

    def lengths(self, axes: int) -> tuple[float | None, ...]:
        if not 1 <= axes <= 3:
            raise ValueError(f"within needs a position of 1 to 3 components, not {axes}")
        if not isinstance(self.box, tuple):
            return (self.box,) * axes
        if len(self.box) != axes:
            raise ValueError(f"box has {len(self.box)} lengths, but position has {axes} components")
        return self.box
