"""The `pairwise` decorator, and the kernels that it makes."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import update_wrapper
from typing import Any, TypeAlias

from ..kernel import Processor
from ..memory import Array, Dtype, StreamLike, begin_write, empty, libraries_of, public, view_of
from ..routes import Domain, KeptGhosts, Route
from .cells.neighbours import Neighbours
from .rows import WAITING, new_rows
from .sets import BodySet, SetArrays, SetShapes, precision
from .tiles.summing import sum_all_pairs
from .tracing.reach import Reach
from .tracing.traces import Trace, trace

# A constant is passed to the function unchanged, so it need not be a number.
Constant: TypeAlias = Hashable | Array | Sequence[Any] | Mapping[Any, Any]

_numbers = itertools.count(1)
# A framework's graph cannot hold Python objects, so it refers to a kernel by number.
kernels_numbered: weakref.WeakValueDictionary[int, PairFunction | NearFunction] = (
    weakref.WeakValueDictionary()
)


@public
class PairFunction:
    """A sum over pairs, from `pairwise`. Call it with targets, any sources, and the constants."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"pairwise decorates a function, not {function!r:.60}")
        update_wrapper(self, function)
        self._function, self._number = function, next(_numbers)
        kernels_numbered[self._number] = self

    def __call__(
        self,
        targets: BodySet,
        sources: BodySet | None = None,
        *,
        stream: StreamLike = None,
        **constants: Constant,
    ) -> Any:
        """Each target's sums, of shape (n,) or (n, c), held as the function holds its results.

        They are computed on the first GPU that holds a field in use, as DeviceArrays, or else on
        the CPU, as NumPy arrays. They are float32 only if all those fields fit it.

        Args:
            targets: a mapping of (n,) and (n, c) arrays, an array of records, or Bodies.
            sources: the same. Without them, each target sums over the other targets.
            stream: orders the work on a GPU. The call waits for it.
            constants: the function's keywords. New numbers compile nothing.

        Raises:
            TypeError: for a field that is not real, or naming the line that cannot be traced.
            ValueError: if a set's fields differ in length.
            OverflowError: for an integer past 2**53, or a constant that float32 sums cannot hold.

        >>> gaps = dn.nbody.pairwise(lambda target, source: {"gap": abs(source.x - target.x)})
        >>> gaps({"x": np.array([0.0, 5])}, sources={"x": np.array([1.0, 2])})
        {'gap': array([3., 7.])}
        """
        sets = [
            SetArrays(targets, "targets"),
            *([] if sources is None else [SetArrays(sources, "sources")]),
        ]
        traced, dtype = self._trace(sets, constants)
        processor, results = _prepared(sets, traced, dtype, stream)
        rows = [
            s.move_into(processor, new_rows(processor, s.fields.rows, s.count, dtype)) for s in sets
        ]
        sum_all_pairs(
            processor, traced.program, traced.constants, rows, list(map(view_of, results))
        )
        processor.wait()
        return traced.packaged(results)

    def _trace(
        self, sets: Sequence[SetShapes], constants: Mapping[str, Any]
    ) -> tuple[Trace, Dtype]:
        """Trace at every call, since the function may read globals or branch on its constants."""
        traced = trace(
            self._function, sets[0].fields, sets[1].fields if sets[1:] else None, constants
        )
        return traced, _precision(sets, traced)

    def within(
        self,
        cutoff: float,
        box: float | Sequence[float | None] | Domain | None = None,
        skin: float = 0.0,
    ) -> NearFunction:
        """The same sum over the pairs closer than `cutoff` alone, in time proportional to N.

        Args:
            cutoff: a distance between the bodies' fields `position`, of 1 to 3 components.
            box: a periodic length for each axis, or None for an open one; or one for all. The
                function sees the source's nearest image, and positions may lie outside the box.
                With a Domain, the sums are over the bodies of all its ranks.
            skin: if above 0, neighbours up to this much farther are kept from call to call, until
                a body has moved half of it.

        Raises:
            TypeError, ValueError: for a cutoff that is not positive, or over half of a length.

        >>> count = dn.nbody.pairwise(lambda target, source: 1).within(1.5, box=[10])
        >>> count({"position": np.array([[0.0], [1], [5], [9]])}).tolist()
        [2.0, 1.0, 0.0, 1.0]
        """
        if isinstance(box, Domain):
            lengths = [axis.length if axis.periodic else None for axis in box._parts.cuts]
            return _DomainFunction(self._function, Reach.checked(cutoff, lengths, skin), box)
        return NearFunction(self._function, Reach.checked(cutoff, box, skin))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._function,)


@public
class NearFunction:
    """A sum within a cutoff, from `within`. Call it with bodies, any ghosts, and the constants."""

    def __init__(self, function: Callable[..., Any], reach: Reach) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._reach, self._number = function, reach, next(_numbers)
        self._neighbours, kernels_numbered[self._number] = Neighbours(reach), self

    def __call__(
        self,
        bodies: BodySet,
        ghosts: BodySet | None = None,
        *,
        out: Array | Sequence[Array] | Mapping[Any, Array] | None = None,
        stream: StreamLike = None,
        **constants: Constant,
    ) -> Any:
        """Each body's sums over its neighbours, held and placed as a PairFunction's are.

        Args:
            bodies: a mapping of arrays, an array of records, or Bodies, with the field `position`.
            ghosts: further sources, which get no sums. They need only a source's fields.
            out: contiguous arrays to fill, held as the results are.
            stream: the call waits for the check of the neighbours, and only queues the sum.
            constants: the function's keywords. New numbers compile nothing.

        Raises:
            TypeError, OverflowError: as for a PairFunction.
            ValueError: for a position that is missing or not finite, or if the fields, the box
                and `out` do not fit one another.

        >>> count = dn.nbody.pairwise(lambda target, source: 1).within(1.5)
        >>> count({"position": np.array([0.0, 1, 5])}, ghosts={"position": np.array([2.0])})
        array([1., 2., 0.])
        """
        sets = [
            SetArrays(bodies, "bodies"),
            *([] if ghosts is None else [SetArrays(ghosts, "ghosts")]),
        ]
        traced, dtype = self._trace(sets, constants)
        return traced.packaged(self._sum(sets, traced, dtype, stream, out))

    def migrate(self, position: Array, *fields: Array, stream: StreamLike = None) -> Any:
        """Move the bodies to the ranks that own them, if one has gone half the skin. Collective.

        Call it at each step, after the positions have changed. The sums are right without it, but
        slower. If `within` was given no Domain, nothing ever moves.

        Args:
            position: (n, d) float32 or float64, of any library and device.
            fields: all other arrays that have a row for each body.
            stream: the GPU stream that wrote them. The call returns when it is done.

        Returns:
            The same arrays, or new ones with this rank's bodies and the positions wrapped into
            the box. For several, a tuple.

        Raises:
            TypeError, ValueError: on every rank, if a position is NaN or the lengths differ.

        >>> near = dn.nbody.pairwise(lambda a, b: 1).within(1.5, dn.Domain([10], periodic=True))
        >>> near.migrate(np.array([[10.5]]), np.array([7]))
        (array([[0.5]]), array([7]))
        """
        moved = self._migrated((position, *fields), stream)
        return tuple(moved) if fields else moved[0]

    def _migrated(self, fields: Sequence[Any], stream: StreamLike) -> Sequence[Any]:
        return fields

    def _sum(
        self, sets: Sequence[SetArrays], traced: Trace, dtype: Dtype, stream: StreamLike, out: Any
    ) -> list[Any]:
        processor, results = _prepared(sets, traced, dtype, stream, out)
        rows, start = new_rows(processor, sets[0].fields.rows, sum(s.count for s in sets), dtype), 0
        for each in sets:
            each.move_into(processor, rows.cut(start, start := start + each.count))
        begin_write(libraries_of(outs := list(map(view_of, results))))
        self._neighbours.sum(processor, traced.program, traced.constants, rows, outs)
        if stream is None:
            processor.wait()
        return results

    def _trace(
        self, sets: Sequence[SetShapes], constants: Mapping[str, Any]
    ) -> tuple[Trace, Dtype]:
        fields = sets[0].fields
        if "position" not in fields.names:
            raise ValueError(
                f"within needs the field 'position', but there are only {list(fields.names)}"
            )
        box = self._reach.lengths(fields.place("position")[1] or 1)
        traced = trace(self._function, fields, fields, constants, (self._reach.cutoff, box))
        for ghosts in sets[1:]:
            ghosts.follow(sets[0])
        return traced, _precision(sets, traced)

    def __reduce__(self) -> tuple[Any, ...]:
        """The neighbour lists are not copied."""
        return PairFunction.within, (PairFunction(self._function), *self._reach)


class _DomainFunction(NearFunction):
    """A sum over a Domain. Ghosts arrive unshifted, and the kernel takes their nearest images."""

    def __init__(self, function: Callable[..., Any], reach: Reach, domain: Domain) -> None:
        super().__init__(function, reach)
        self._domain, self._ghosts = domain, KeptGhosts(domain, reach.cutoff, reach.skin)

    def __call__(
        self,
        bodies: BodySet,
        ghosts: BodySet | None = None,
        *,
        out: Array | Sequence[Array] | Mapping[Any, Array] | None = None,
        stream: StreamLike = None,
        **constants: Constant,
    ) -> Any:
        with self._ghosts.meeting("a sum") as meeting:
            if ghosts is not None:
                raise TypeError("a sum within a Domain brings its own ghosts")
            own = SetArrays(bodies, "bodies")
            traced, dtype = self._trace([own], constants)
            # Check `out` and wait for the stream here, so that the routes below need no stream.
            processor, results = _prepared([own], traced, dtype, stream, out)
            processor.wait()
            own.check_integers(processor)
            used = {key: own.arrays[key] for key in own.fields.used}
            meeting.agreed["the fields in use"] = [
                (k, x.dtype.name, x.shape[1:]) for k, x in used.items()
            ]
            meeting.agreed["the reach"] = tuple(self._reach)
            self._ghosts.check(meeting, used["position"], None)
        home, route, *_ = self._ghosts.routes(used["position"])
        if home is not None:
            own = own.like(used := _moved(home, used), "bodies")
        sources = {k: x for k, x in used.items() if k == "position" or k in own.fields.of_sources}
        sets = [own, own.like(_moved(route, sources), "ghosts")]
        if home is None:
            self._sum(sets, traced, dtype, stream, traced.packaged(results))
        else:
            home.reverse(*self._sum(sets, traced, dtype, None, None), op="copy", out=results)
        return traced.packaged(results)

    def _migrated(self, fields: Sequence[Any], stream: StreamLike) -> Sequence[Any]:
        return self._ghosts.migrate(fields, stream)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._domain.__reduce__()


def _moved(route: Route, fields: Mapping[str, Any]) -> dict[str, Any]:
    moved = route.forward(*fields.values())
    return dict(zip(fields, moved if len(fields) > 1 else [moved], strict=True))


def _precision(sets: Sequence[SetShapes], traced: Trace) -> Dtype:
    return precision([dtype for each in sets for dtype in each.used_types()], traced.constants)


def _prepared(
    sets: Sequence[SetArrays], traced: Trace, dtype: Dtype, stream: StreamLike, out: Any = None
) -> tuple[Processor, list[Any]]:
    """The processor, and the arrays for the results."""
    used = [array for each in sets for array in each.used()]
    views = [view_of(array) for array in used or sets[0].arrays.values()]
    gpu = next((view.gpu for view in views if view.gpu), None)
    shapes = [(sets[0].count, width) if width else (sets[0].count,) for _, width in traced.results]
    device = gpu.name if gpu else "cpu"
    results = (
        [empty(shape, dtype, device) for shape in shapes] if out is None else traced.unpackaged(out)
    )
    for view, shape in zip(map(view_of, results) if out is not None else (), shapes, strict=False):
        fits = (view.shape, view.dtype, view.gpu) == (shape, dtype, gpu)
        if (
            not fits
            or view.readonly
            or view.contiguous_bytes() is None
            or view.address % dtype.itemsize
        ):
            raise ValueError(
                f"out must have a writable, contiguous {dtype} array of shape {shape} on {device}"
            )
    processor = Processor(gpu, [*views, *map(view_of, results)], stream)
    processor.refuse_capture(WAITING)
    return processor, results


def pairwise(function: Callable[..., Any]) -> PairFunction:
    """Make `function(target, source, **constants)` into a kernel that sums it over the sources.

    Args:
        function: it reads a body's fields as attributes or items: one of shape (n,) is a scalar,
            and one of (n, c) a vector. It returns those, or a dict or a tuple of them. It may use
            arithmetic, comparisons and `dunnage.nbody.math`.

    Raises:
        TypeError: if `function` cannot be called. For what it may not use, such as `if` on a
            field, a call of the kernel raises it.

    >>> pull = dn.nbody.pairwise(lambda target, source, *, k: k * (source.x - target.x))
    >>> pull({"x": np.array([0.0, 1, 3])}, k=2).tolist()
    [8.0, 2.0, -10.0]
    """
    return PairFunction(function)
