"""Large split arrays of random numbers. They equal NumPy's, but no rank holds the whole array."""

import copy
import math
from typing import Any

import numpy as np

from ...sharded import sliced_slabs
from ..forms import dense_form
from ..recording.arrays import is_supported, new_array
from ..recording.settings import settings
from ..recording.transfers import readable
from .creation import sizes_of
from .fallback import replaced
from .split.sources import made_by, uniform

# These methods draw one value after another, so drawing in slabs gives the same values. Each is
# listed with the parameters that come before `size`.
_PARAMETERS = {
    **dict.fromkeys(
        ("random", "random_sample", "standard_cauchy", "standard_exponential", "standard_normal"),
        "",
    ),
    **dict.fromkeys(("gumbel", "laplace", "logistic", "normal"), "loc scale"),
    **dict.fromkeys(("integers", "randint", "uniform"), "low high"),
    **dict.fromkeys(("binomial", "negative_binomial"), "n p"),
    **dict.fromkeys(("chisquare", "standard_t"), "df"),
    **dict.fromkeys(("choice", "pareto", "power", "weibull", "zipf"), "a"),
    **dict.fromkeys(("exponential", "rayleigh"), "scale"),
    "beta": "a b",
    "gamma": "shape scale",
    "geometric": "p",
    "lognormal": "mean sigma",
    "poisson": "lam",
    "standard_gamma": "shape",
    "triangular": "left mode right",
    "vonmises": "mu kappa",
}
_BY_SIZES = {"rand": "random_sample", "randn": "standard_normal"}
_SLAB_NUMBERS = 1 << 20
_SKIPPING = (np.random.PCG64, np.random.PCG64DXSM)


def drawn(method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Draw a split array. None if NumPy must draw the whole array instead."""
    generator, name = method.__self__, method.__name__
    if name in _BY_SIZES and not kwargs:
        return drawn(getattr(generator, _BY_SIZES[name]), [args], {}) if args else None
    names = [*_PARAMETERS.get(name, "").split(), "size"]
    if name not in _PARAMETERS or len(args) > len(names) or kwargs.keys() & names[: len(args)]:
        return None
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    arrays = {n: x for n, x in given.items() if n in names[:-1] and name != "choice" and np.ndim(x)}
    size, shapes = given.pop("size", None), list(map(np.shape, arrays.values()))
    try:
        shape = np.broadcast_shapes(*shapes) if size is None else sizes_of(size)
        fits = shape is not None and np.broadcast_shapes(shape, *shapes) == shape
    except ValueError:
        return None
    dtype = np.dtype(given.get("dtype", float))
    narrow = dtype.itemsize < 4
    usual = not (narrow and arrays) and "out" not in given and given.get("replace", True) is True
    if not (fits and usual and shape) or 8 * math.prod(shape) < max(settings.split_bytes, 1):
        return None
    given = {n: x if n in arrays else replaced(x, readable) for n, x in given.items()}
    if name == "choice" and not (
        np.ndim(given.get("a", 0)) < 2 and is_supported(np.asarray(given.get("a")))
    ):
        return None
    if narrow:
        return _narrow_integers(method, shape, dtype, given) if dtype.kind in "biu" else None
    bits = getattr(generator, "bit_generator", None)
    if name in ("random", "uniform") and type(bits) in _SKIPPING and not arrays and dtype == "f8":
        method(**given, size=0)
        bounds = (given.get("low", 0.0), given.get("high", 1.0)) if name == "uniform" else ()
        return _skipping(bits, shape, bounds)
    result, whole = None, {n: np.broadcast_to(x, shape) for n, x in arrays.items()}
    for key in sliced_slabs(None, shape, dtype):
        own = {n: replaced(x[key], readable) for n, x in whole.items()}
        values = method(**given | own, size=np.broadcast_to(0, shape)[key].shape)
        if result is None:
            result = new_array(dense_form(shape, values.dtype), settings.tape)
        result[key] = values
    return result


def _narrow_integers(method: Any, shape: tuple[int, ...], dtype: Any, given: Any) -> Any:
    """NumPy cuts each 32-bit word into several numbers, and drops the rest when a call ends.

    To get the same numbers in slabs, this draws whole words and cuts them up itself.
    """
    # This raises NumPy's errors, and leaves the state alone.
    copy.deepcopy(method)(**given, size=1)
    low, high = given["low"], given.get("high")
    low, high = (0, int(low)) if high is None else (int(low), int(high))
    count, width = high - low + bool(given.get("endpoint")), 8 * dtype.itemsize
    result = new_array(dense_form(shape, dtype), settings.tape)
    flat, done = result.reshape(-1), 0
    if count == 1:
        flat[...], done = low, flat.size
    while done < flat.size:
        wanted = min(flat.size - done, _SLAB_NUMBERS) * (1 if dtype.kind == "b" else width)
        words = method(1 << 32, size=-(-wanted // 32), dtype=np.uint32)
        values = words.view(f"u{dtype.itemsize}").astype(np.int64)
        if dtype.kind == "b":
            values = np.unpackbits(words.view(np.uint8), bitorder="little")
        elif method.__name__ == "randint":
            values &= (1 << (count - 1).bit_length()) - 1
            values = values[values < count]
        else:
            # Lemire's method.
            values *= count
            values = values[values % (1 << width) >= (1 << width) % count] >> width
        values = values[: flat.size - done]
        flat[done : done + len(values)] = (values + low).astype(dtype)
        done += len(values)
    return result


def _skipping(bits: Any, shape: tuple[int, ...], bounds: tuple[float, ...]) -> Any:
    with bits.lock:
        state = bits.state
        # `advance` drops the half word left over from 32-bit draws, so keep the old state's.
        bits.state = {**state, "state": bits.advance(math.prod(shape)).state["state"]}
    form = dense_form(shape, np.dtype(float))
    return made_by(uniform, settings.tape, form, shape, type(bits), state, bounds)
