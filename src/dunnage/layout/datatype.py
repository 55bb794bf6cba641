"""An MPI datatype: how it was built, its bounds, and the type map that it stands for."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .index import Step
from .integers import within_63_bits
from .layouts import Layout, repeat
from .lazy import lazy
from .scalars import Datarep, check_datarep
from .signatures import Signature

MOST_NESTING = 64

_LISTED_ENTRIES = 1000
_LONGEST_REPR = 100_000
_MOST_LAYOUTS = 16

Span = tuple[int, int]


class Facts(NamedTuple):
    """A type map's size and bounds, by the MPI standard's rules.

    `data` has the true bounds, or None for an empty type. `markers` has any explicit lb and ub.
    """

    size: int = 0
    portable_size: int = 0
    data: Span | None = None
    markers: Span | None = None
    alignment: int = 1
    nesting: int = 0


class TypeMap(ABC):
    """The entries of a type, stored as compactly as its constructor described them."""

    @abstractmethod
    def facts(self) -> Facts: ...

    @abstractmethod
    def lower(self, datarep: Datarep) -> Layout: ...

    @abstractmethod
    def signature(self) -> Signature: ...


class Recipe(NamedTuple):
    """The call that builds a type again. A named type's is its name, with no arguments."""

    constructor: Callable[..., "Datatype"] | str
    arguments: tuple[Any, ...] = ()


class Datatype:
    """An immutable description of where values lie in a buffer. See `dunnage.types`."""

    _recipe: Recipe
    _map: TypeMap
    _facts: Facts
    _layouts: dict[object, Layout]

    def __init__(self) -> None:
        raise TypeError("a Datatype comes from the constructors in dunnage.types")

    @property
    def size(self) -> int:
        """The bytes of data in one element."""
        return self._facts.size

    @property
    def true_lb(self) -> int:
        """The displacement of the first byte of data."""
        return (self._facts.data or (0, 0))[0]

    @property
    def true_extent(self) -> int:
        """The distance from the first byte of data to just past the last."""
        low, high = self._facts.data or (0, 0)
        return high - low

    @property
    def lb(self) -> int:
        """The lower bound."""
        markers = self._facts.markers
        return self.true_lb if markers is None else markers[0]

    @property
    def extent(self) -> int:
        """The distance from one element to the next."""
        markers, alignment = self._facts.markers, self._facts.alignment
        if markers is not None:
            return markers[1] - markers[0]
        return -(-self.true_extent // alignment) * alignment

    def packed_size(self, datarep: str = "native") -> int:
        """The bytes that one element takes in a message."""
        return self.size if check_datarep(datarep) == "native" else self._facts.portable_size

    @lazy
    def _signature(self) -> Signature:
        return self._map.signature()

    @lazy
    def _digest(self) -> bytes:
        constructor, arguments = self._recipe
        digest = hashlib.sha256(getattr(constructor, "__name__", str(constructor)).encode())
        for argument in arguments:
            entries = argument if isinstance(argument, tuple) else (argument,)
            digest.update(b"(%d" % len(entries))
            for entry in entries:
                if isinstance(entry, np.ndarray):
                    digest.update(b"[%d:" % len(entry))
                    digest.update(entry.data)
                else:
                    digest.update(
                        entry._digest if isinstance(entry, Datatype) else f",{entry}".encode()
                    )
        return digest.digest()

    @lazy
    def _text(self) -> str:
        constructor, arguments = self._recipe
        if isinstance(constructor, str):
            return constructor
        return f"{constructor.__name__}({', '.join(map(_spell, arguments))})"

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Datatype) and self._digest == other._digest)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __reduce__(self) -> Any:
        constructor, arguments = self._recipe
        return constructor if isinstance(constructor, str) else (constructor, arguments)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Datatype is immutable; resized() gives one with other bounds")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Datatype is immutable")


def _spell(argument: Any) -> str:
    if isinstance(argument, (tuple, np.ndarray)):
        if len(argument) > _LISTED_ENTRIES:
            return f"[{_spell(argument[:3])[1:-1]}, ..., {_spell(argument[-3:])[1:-1]}]"
        argument = argument.tolist() if isinstance(argument, np.ndarray) else argument
        text = f"[{', '.join(map(_spell, argument))}]"
    else:
        text = repr(argument)
    return text if len(text) <= _LONGEST_REPR else "..."


def define(recipe: Recipe, type_map: TypeMap, markers: Span | None = None) -> Datatype:
    """A new type. `markers` take the place of any in its type map."""
    facts = type_map.facts()
    if facts.nesting > MOST_NESTING:
        raise ValueError(f"a type may be nested {MOST_NESTING} deep, and this one is deeper")
    datatype = object.__new__(Datatype)
    facts = facts._replace(markers=markers or facts.markers)
    vars(datatype).update(_recipe=recipe, _map=type_map, _facts=facts, _layouts={})
    within_63_bits(max(facts.size, facts.portable_size), "the type's size")
    within_63_bits(max(abs(datatype.extent), datatype.true_extent), "the type's extent")
    for bound in (*(facts.data or ()), *(facts.markers or ())):
        within_63_bits(bound, "a bound of the type")
    return datatype


def check_type(value: object, name: str) -> Datatype:
    if not isinstance(value, Datatype):
        raise TypeError(
            f"{name} must be a type from dunnage.types, not {value!r}; from_numpy and from_mpi "
            "convert NumPy's and mpi4py's"
        )
    return value


def recipe_of(datatype: Datatype) -> Recipe:
    return datatype._recipe


def signature_of(datatype: Datatype, count: int) -> Signature:
    """The sequence of scalars in `count` elements."""
    return datatype._signature.times(count)


def type_layout(datatype: Datatype, datarep: Datarep, count: int = 1, origin: int = 0) -> Layout:
    """The values of `count` elements, the first with its displacement 0 at `origin`."""
    known, key = datatype._layouts, (datarep, count, origin)
    layout = known.get(key)
    if layout is None:
        if (count, origin) == (1, 0):
            layout = datatype._map.lower(datarep)
        else:
            one = type_layout(datatype, datarep)
            layout = repeat(one, count, Step(datatype.extent)).shifted(origin)
        # The first two stay: they are usually one element's layouts, from which the rest are made.
        for old in list(known)[2:] if len(known) >= _MOST_LAYOUTS else ():
            known.pop(old, None)
        known[key] = layout
    return layout


def data_span(datatype: Datatype, count: int, origin: int) -> Span | None:
    """The first byte that `count` elements touch, and one past the last."""
    if not count or not datatype.size:
        return None
    low, reach = origin + datatype.true_lb, (count - 1) * datatype.extent
    return low + min(reach, 0), low + datatype.true_extent + max(reach, 0)
