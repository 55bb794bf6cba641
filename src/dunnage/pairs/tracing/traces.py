"""Running a pair function once on stand-ins, to find out what it computes."""

import traceback
from collections.abc import Callable, Container, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...expressions import Graph, Scalar, Signed, Vector, components
from ...kernel import TraceError
from ...memory import pass_interrupt
from .programs import Program

# A warp's bodies and sums must fit in shared memory, and the constants in a launch's arguments.
MOST_NUMBERS, MOST_CONSTANTS = 64, 256

_LIBRARIES = tuple(str(path) for path in (Path(__file__).parents[2], Path(np.__file__).parent))


class TensorConstant(NamedTuple):
    """A constant whose value is not known while tracing. It is passed as a field of the targets."""

    name: str
    width: int | None


class Fields:
    """The fields of a set of bodies. Each is assigned its rows when it is first used."""

    def __init__(
        self,
        names: tuple[str, ...],
        width_of: Callable[[str], int | None],
        flags: Container[str] = (),
    ) -> None:
        self.names, self._width_of, self.flags = names, width_of, flags
        # Each field's first row, and its width, which is None for a scalar.
        self.used: dict[Any, tuple[int, int | None]] = {}
        self.of_sources: set[str] = set()
        self.rows = 0

    def place(self, name: str | TensorConstant) -> tuple[int, int | None]:
        if name not in self.used:
            width = name.width if isinstance(name, TensorConstant) else self._width_of(name)
            self.used[name], self.rows = (self.rows, width), self.rows + (width or 1)
            if self.rows > MOST_NUMBERS:
                raise TraceError(
                    f"a pair function may use {MOST_NUMBERS} numbers of a body at most"
                )
        return self.used[name]


class _Body:
    """A target or a source. Its fields are its attributes, and its items."""

    def __init__(self, graph: Graph, side: str, fields: Fields, position: Any = None) -> None:
        self.__parts = (graph, side, fields, position)

    def __getitem__(self, name: str | TensorConstant) -> Any:
        graph, side, fields, position = self.__parts
        if name not in fields.names and not isinstance(name, TensorConstant):
            raise AttributeError(f"there is no field {name!r}, only {list(fields.names)}")
        if position is not None and name == "position":
            return position
        row, width = fields.place(name)
        if side == "source" and isinstance(name, str):
            fields.of_sources.add(name)
        parts = [graph.add(side, row + n) for n in range(width or 1)]
        if name in fields.flags:
            parts = [graph.compare("!=", part, 0) for part in parts]
        return parts[0] if width is None else Vector(parts)

    __getattr__ = __getitem__


class Trace(NamedTuple):
    program: Program
    constants: list[float]
    # The results' container (dict, tuple, or None for a single result), and each key and width.
    container: type | None
    results: list[tuple[Any, int | None]]

    def packaged(self, arrays: Sequence[Any]) -> Any:
        if self.container is dict:
            return {key: array for (key, _), array in zip(self.results, arrays, strict=True)}
        return tuple(arrays) if self.container else arrays[0]

    def unpackaged(self, out: Any) -> list[Any]:
        keys = [key for key, _ in self.results]
        if self.container is dict and isinstance(out, Mapping) and set(out) == set(keys):
            return [out[key] for key in keys]
        if self.container is tuple and isinstance(out, (tuple, list)) and len(out) == len(keys):
            return list(out)
        if self.container:
            raise ValueError(f"out must be a {self.container.__name__} with arrays for {keys}")
        return [out]


def trace(
    function: Callable[..., Any],
    targets: Fields,
    sources: Fields | None,
    constants: Mapping[str, Any],
    within: tuple[float, tuple[float | None, ...]] | None = None,
) -> Trace:
    """Trace a pair function. With no `sources`, both directions of a pair of targets are traced.

    `within` is the cutoff and the box's length along each axis. The position must then have the
    first rows.
    """
    graph, image, condition = Graph(), None, None
    if within is not None:
        start, nodes, condition = _nearest(*within)
        graph = start.copy()
        parts = [Scalar(graph, *node) for node in nodes]
        image = parts[0] if targets.place("position")[1] is None else Vector(parts)
    target = _Body(graph, "target", targets)
    source = _Body(graph, "source", sources or targets, image)

    def call(own: _Body, other: _Body) -> Any:
        given = {
            key: own[c] if isinstance(c, TensorConstant) else c for key, c in constants.items()
        }
        return _flattened(graph, function(own, other, **given))

    try:
        container, results, forward = call(target, source)
        backward: tuple[Signed, ...] = ()
        if sources is None:
            _, again, backward = call(source, target)
            if again != results:
                raise TraceError("it returns other results each time that it is called")
        if len(graph.constants) > MOST_CONSTANTS:
            raise TraceError(
                f"a pair function may use {MOST_CONSTANTS} different constants at most"
            )
    except Exception as error:
        pass_interrupt(error)
        raise TypeError(f"cannot trace {_describe_failure(function, error)}") from error
    rows, axes = (targets.rows, (sources or targets).rows), len(within[1]) if within else 0
    program = Program(tuple(graph.nodes), forward, backward, *rows, condition, axes)
    return Trace(program, graph.constants, container, results)


@lru_cache(maxsize=64)
def _nearest(cutoff: float, box: tuple[float | None, ...]) -> tuple[Graph, list[Signed], int]:
    """A graph with the source's nearest image, and with the node that says if it is near enough."""
    graph = Graph()
    here, there = ([graph.add(side, n) for n in range(len(box))] for side in ("target", "source"))
    image = [
        x if length is None else x - length * graph.images(x - own, 1 / length)
        for x, own, length in zip(there, here, box, strict=True)
    ]
    gaps = [x - own for x, own in zip(image, here, strict=True)]
    near = graph.compare("<", graph.dot(gaps, gaps), cutoff * cutoff)
    return graph, [x.signed for x in image], near.node


def _flattened(
    graph: Graph, returned: Any
) -> tuple[type | None, list[tuple[Any, int | None]], tuple[Signed, ...]]:
    container = (
        dict if isinstance(returned, Mapping) else tuple if isinstance(returned, tuple) else None
    )
    named = (
        returned.items() if container is dict else enumerate(returned if container else [returned])
    )
    results, terms = [], list[Signed]()
    for key, value in named:
        if value is None:
            raise TraceError("it must return numbers or vectors, or a dict of them, and not None")
        parts = components(value)
        results.append((key, None if parts is None else len(parts)))
        terms += (
            graph.number(part).signed
            for part in parts or [value[()] if isinstance(value, np.ndarray) else value]
        )
    if not 0 < len(terms) <= MOST_NUMBERS:
        raise TraceError(f"it must return from 1 to {MOST_NUMBERS} numbers, not {len(terms)}")
    return container, results, tuple(terms)


def _describe_failure(function: Callable[..., Any], error: Exception) -> str:
    """The function's name, the user's line that failed, and why."""
    name = getattr(function, "__name__", "the pair function")
    frames = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if not f.filename.startswith(_LIBRARIES)
    ]
    cause = str(error) if isinstance(error, (TypeError, AttributeError)) else repr(error)
    if frames:
        line = f"\n    {frames[-1].line}" if frames[-1].line else ""
        return f"{name}, at line {frames[-1].lineno} of {frames[-1].filename}: {cause}{line}"
    code = getattr(function, "__code__", None)
    return (
        f"{name}, at line {code.co_firstlineno} of {code.co_filename}: {cause}"
        if code
        else f"{name}: {cause}"
    )
