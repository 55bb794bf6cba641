"""A kernel function with its structure, and how its arguments are passed."""

import inspect
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

from .kernels import Kernel, Pointer, Words
from .types import f64, i64
from .values import TraceError, Value

KernelFunction = Callable[..., Any]


class Int(Value):
    """As a parameter's annotation: a signed 64-bit integer."""


class Float(Value):
    """As a parameter's annotation: a float64."""


def words_of(*numbers: float) -> tuple[int, ...]:
    """The bits of some floats, to pass as Words. A kernel reads them with `bits_as(f64)`."""
    return struct.unpack(f"{len(numbers)}q", struct.pack(f"{len(numbers)}d", *numbers))


@cache
def _parameters(function: KernelFunction) -> tuple[type, ...]:
    _, *parameters = inspect.signature(function).parameters.values()
    kinds = tuple(p.annotation for p in parameters if p.kind is not p.KEYWORD_ONLY)
    if not set(kinds) <= {Pointer, Int, Float, Words} or Words in kinds[:-1]:
        raise TraceError(
            f"the parameters of {function.__name__} must be Pointer, Int or Float, then at most "
            "one Words, and then its structure as keywords"
        )
    return kinds


class Definition(NamedTuple):
    """What is compiled. Every argument is one 8-byte word, and `words` more follow for Words."""

    function: KernelFunction
    structure: tuple[tuple[str, Hashable], ...]
    threads: int = 1
    words: int = 0

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def fixed(self) -> tuple[type, ...]:
        """The kinds of the parameters before the Words."""
        return tuple(kind for kind in _parameters(self.function) if kind is not Words)

    def format(self) -> struct.Struct:
        codes = "".join("d" if kind is Float else "q" for kind in self.fixed)
        return struct.Struct(f"={codes}{self.words}q")

    def trace(self, k: Kernel, words: Sequence[Value], rest: Pointer | None = None) -> Any:
        """Run the function on the words that hold its arguments."""
        arguments: list[object] = [
            k.pointer(word) if kind is Pointer else word.bits_as(f64 if kind is Float else i64)
            for kind, word in zip(self.fixed, words, strict=True)
        ]
        if Words in _parameters(self.function):
            arguments.append(rest)
        return self.function(k, *arguments, **dict(self.structure))

    def trace_packed(self, k: Kernel, packed: Any) -> None:
        """Run the function on arguments that lie one after another in memory."""
        words = Pointer(k, packed, i64)
        count = len(self.fixed)
        self.trace(k, [words[at] for at in range(count)], words + count)
        k.finish()
