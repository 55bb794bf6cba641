"""How fast a rank's shards have lately run the functions that were mapped over them."""

from collections.abc import Callable, Sequence
from statistics import median_high
from typing import Any, NamedTuple

_CALLS, _FUNCTIONS = 5, 16

# For each shard, the speeds of its last few calls, in points of the split axes per second.
History = tuple[tuple[float, ...], ...]


class Speeds(NamedTuple):
    """A history for each function, since their speeds are not comparable. The latest is last."""

    histories: tuple[tuple[object, History], ...] = ()

    def after(self, function: Callable[..., Any], speeds: Sequence[float | None]) -> "Speeds":
        """A copy with one more call recorded. A shard that was empty has no speed."""
        # A lambda, a closure or a partial is a new object at each call, but has the same code.
        function = getattr(function, "func", function)
        name = getattr(function, "__code__", type(function))
        others = dict(self.histories)
        before = others.pop(name, ((),) * len(speeds))
        history = tuple(
            own if speed is None else (*own, speed)[-_CALLS:]
            for own, speed in zip(before, speeds, strict=True)
        )
        return Speeds((*others.items(), (name, history))[-_FUNCTIONS:])

    def usual(self, shards: int) -> list[float | None]:
        """Each shard's median for the latest function that has run twice, or else the latest."""
        histories = [((),) * shards, *(history for _, history in self.histories)]
        history = ([h for h in histories if max(map(len, h)) > 1] or histories)[-1]
        # Noise only ever slows a call down, so take the higher median.
        return [median_high(own) if own else None for own in history]
