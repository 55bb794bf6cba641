"""Products of two arrays, wherever those lie."""

from typing import Any

import numpy as np

from ..recording.arrays import is_supported, ndarray
from ..recording.statements import must_report
from .conversions import asarray
from .delegated import delegate, into, remote_among
from .shapes import moved_to
from .split import products


def product(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`function` is `matmul`, `dot`, `inner`, `einsum` or another that a library has."""
    tape, out = remote_among(args), kwargs.get("out")
    options = {name: value for name, value in kwargs.items() if name not in ("out", "optimize")}
    split = tape and tape.split and not (options or must_report())
    result = into(out, _split(function, args, tape)) if split else None
    return delegate(function, args, kwargs) if result is None else result


def _split(function: Any, args: Any, tape: Any) -> Any:
    text = args[: function is np.einsum]
    given = [asarray(x) if type(x) in (list, tuple) else x for x in args[len(text) :]]
    usual = all((type(x) is ndarray or is_supported(x)) and x.size and x.ndim for x in given)
    if len(given) != 2 or not usual or function not in (np.matmul, np.dot, np.inner, np.einsum):
        return None
    if (labels := products.labels_of(function, given[0].ndim, given[1].ndim, *text)) is None:
        return None
    return products.product(function, *(moved_to(asarray(x), tape) for x in given), labels, *text)
