"""Products of arrays, wherever those lie."""

import math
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
    if usual and function is np.einsum and len(given) != 2:
        return _in_pairs(text[0], [moved_to(asarray(x), tape) for x in given], tape)
    if len(given) != 2 or not usual or function not in (np.matmul, np.dot, np.inner, np.einsum):
        return None
    if (labels := products.labels_of(function, given[0].ndim, given[1].ndim, *text)) is None:
        return None
    return products.product(function, *(moved_to(asarray(x), tape) for x in given), labels, *text)


def _kept(own: str, rest: list[Any], chosen: int, result: str) -> str:
    """The labels that are still needed after the product with one of the remaining operands."""
    later = "".join(labels for n, (labels, _) in enumerate(rest) if n != chosen)
    both = dict.fromkeys(own + rest[chosen][0])
    return "".join(c for c in both if c in result + later) if later else result


def _in_pairs(text: Any, arrays: list[Any], tape: Any) -> Any:
    """`einsum` of one operand, or of three or more. None if that needs a large temporary."""
    if type(text) is not str:
        return None
    inputs, arrow, result = text.replace(" ", "").partition("->")
    names, letters = inputs.split(","), inputs.replace(",", "")
    plain = letters.isalpha() and [len(set(own)) for own in names] == [x.ndim for x in arrays]
    if not plain or len(letters) != sum(x.ndim for x in arrays):
        return None
    result = result if arrow else "".join(sorted(c for c in letters if letters.count(c) == 1))
    sizes = list(zip(letters, (n for x in arrays for n in x.shape), strict=True))
    if len(lengths := dict(sizes)) < len(set(sizes)):
        return None
    # This also raises NumPy's errors.
    dtype = np.einsum(text, *(x._form.miniature() for x in arrays)).dtype
    most = max(*(x.size for x in arrays), math.prod(lengths[c] for c in result))
    (own, total), *rest = sorted(zip(names, arrays, strict=True), key=lambda each: -each[1].size)
    if not rest:
        summed = [n for n, c in enumerate(own) if c not in result]
        kept = "".join(c for c in own if c in result)
        total = total.sum(tuple(summed), dtype)
        return total.transpose([kept.index(c) for c in result]) if result else total
    while rest:
        choices = [_kept(own, rest, n, result) for n in range(len(rest))]
        kept = min(choices, key=lambda labels: math.prod(lengths[c] for c in labels))
        other, factor = rest.pop(choices.index(kept))
        if math.prod(lengths[c] for c in kept) > most or (rest and not kept):
            return None
        pair = (x.astype(dtype, copy=False) for x in (total, factor))
        own, total = kept, _split(np.einsum, (f"{own},{other}->{kept}", *pair), tape)
    return total
