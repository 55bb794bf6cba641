"""Lists, tuples and dicts of arrays, and new arrays for the collectives' results."""

import importlib
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...memory import (
    Dtype,
    StreamLike,
    array_module,
    empty,
    maker_like,
    new_host_array,
    refuse_tracked,
    view_of,
    wait_for,
)
from ...packing import copy, is_array

NUMBERS = (numbers.Complex, np.bool_)


def leaves_of(tree: Any) -> tuple[list[Any], object]:
    """A tree's leaves and its structure. Dicts are sorted by key, since their order may differ."""
    if not isinstance(tree, (list, tuple, Mapping)):
        return [tree], None
    keys = sorted(tree, key=repr) if isinstance(tree, Mapping) else range(len(tree))
    parts = [leaves_of(tree[key]) for key in keys]
    structure = [(key, inner) for key, (_, inner) in zip(keys, parts, strict=True)]
    return [leaf for leaves, _ in parts for leaf in leaves], structure


def rebuilt(tree: Any, leaves: Iterator[Any]) -> Any:
    """A tree like this one, of other leaves."""
    if isinstance(tree, Mapping):
        items = {key: rebuilt(tree[key], leaves) for key in sorted(tree, key=repr)}
        return {key: items[key] for key in tree}
    if isinstance(tree, (list, tuple)):
        return getattr(tree, "_make", type(tree))([rebuilt(each, leaves) for each in tree])
    return next(leaves)


def checked_array(x: Any) -> Any:
    """An array as it is, or a number as one with no axes."""
    if isinstance(x, NUMBERS):
        if (array := np.asarray(x)).dtype.hasobject:
            raise TypeError(f"{x!r:.60} fits none of NumPy's types")
        return array
    refuse_tracked((x,))
    if not is_array(x):
        raise TypeError(f"x must be a number or an array, not a {type(x).__name__}")
    if view_of(x).dtype.hasobject:
        raise TypeError("x must hold values, and not Python objects")
    return x


def host_array(like: Any, shape: tuple[int, ...], dtype: Dtype) -> NDArray[Any]:
    """A host buffer for values that come from `like` or go to it. For a GPU it is pinned."""
    if view_of(like).gpu:
        return empty(shape, dtype, "pinned")
    return new_host_array(shape, dtype)


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def result_like(x: Any, values: NDArray[Any], stream: StreamLike = None) -> Any:
    """The values in the library and on the device of `x`. The result may be `values` itself."""
    if type(x) is np.ndarray:
        return values
    if isinstance(x, NUMBERS):
        return values[()] if isinstance(x, np.generic) or values.ndim else values.item()
    new, finish = maker_like(x, view_of(x), values.shape)
    result = new()
    if stream is not None:
        # New memory may still be in use on its library's own stream.
        wait_for([view_of(result)], None)
    copy(result, values)
    return finish(result) if finish else result


class Kind(NamedTuple):
    """What another rank needs in order to make an array of the same library and sort of device."""

    library: str
    device: str
    dtype: Any

    @classmethod
    def of(cls, x: Any) -> "Kind":
        view, library = view_of(x), type(x).__module__.partition(".")[0]
        bases = [each.__module__.partition(".")[0] for each in type(x).__mro__]
        library = next((name for name in bases if name in _LIBRARIES), library)
        if isinstance(x, np.ndarray) and view.gpu:
            library = "cupy"
        device = "cpu" if not view.gpu else view.gpu.name if view.gpu.simulated else "cuda"
        return cls(library, device, x.dtype if library == "torch" else view.dtype)

    def example(self) -> Any:
        """An empty array of this kind. A GPU array is made on this rank's current GPU."""
        return _LIBRARIES.get(self.library, _plain_example)(self)


def _plain_example(kind: Kind) -> Any:
    return empty(0, kind.dtype, kind.device)


def _jax_example(kind: Kind) -> Any:
    jax = importlib.import_module("jax")
    host = jax.devices("cpu")[0] if kind.device == "cpu" else None
    return jax.numpy.empty(0, kind.dtype, device=host)


_LIBRARIES: dict[str, Callable[[Kind], Any]] = {
    "torch": lambda kind: importlib.import_module("torch").empty(
        0, dtype=kind.dtype, device=kind.device
    ),
    "cupy": lambda kind: array_module(kind.device).empty(0, kind.dtype),
    "jaxlib": _jax_example,
}
