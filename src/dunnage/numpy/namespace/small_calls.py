"""Calls whose arrays are all small, which go straight to NumPy."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..forms import CODES
from ..recording.arrays import WHOLE, ndarray, plain_view, small
from ..recording.settings import settings
from ..recording.tapes import MOST_HELD_BYTES
from ..recording.transfers import adopted
from .fallback import CONTAINERS, arrays_in, converted, in_numpy, may_hold_arrays, replaced

_PLAIN = np.ndarray


def quick(
    function: Callable[..., Any], general: Callable[..., Any], *, may_keep: bool = False
) -> Callable[..., Any]:
    """Wrap NumPy's `function`, which is called if all arguments are small. Otherwise `general` is.

    If it `may_keep` its arguments, or change lists among them, it is called directly only in the
    simplest cases.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        plain = []
        for x in args:
            kind = type(x)
            if kind is ndarray:
                storage = x._storage
                if (
                    x._form is not None
                    or storage.root is None
                    or (may_keep and storage is not WHOLE)
                ):
                    return general(*args, **kwargs)
                x = x._plain
            elif kind is _PLAIN:
                if x.nbytes >= settings.split_bytes:
                    return general(*args, **kwargs)
            elif kind in CONTAINERS and may_hold_arrays(x):
                return nested(args, kwargs)
            plain.append(x)
        for x in kwargs.values():
            kind = type(x)
            if kind is ndarray or kind is _PLAIN or (kind in CONTAINERS and may_hold_arrays(x)):
                return nested(args, kwargs)
        if settings.tape.adopted > MOST_HELD_BYTES:
            settings.tape.flush()
        result, probe = function(*plain, **kwargs), object()
        if type(result) is not _PLAIN:
            if not isinstance(result, (tuple, list)):
                return result
        elif (owner := result.base) is None:
            if sys.getrefcount(result) == sys.getrefcount(probe):
                usual = result.nbytes < settings.split_bytes and result.dtype in CODES
                return small(result) if usual else adopted(result)
        elif args and type(args[0]) is ndarray and result is not plain[0]:
            of_first = owner is plain[0] or owner is plain[0].base
            if of_first and result.dtype is plain[0].dtype and result.flags.aligned:
                return plain_view(args[0], result)
        box, owner = [result], None
        del result
        return converted(box, [x for x in args if type(x) is ndarray])

    def nested(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arrays = arrays_in(args, kwargs)
        large = any(type(x) is _PLAIN and x.nbytes >= settings.split_bytes for x in args)
        if large or any(x._form is not None for x in arrays):
            return general(*args, **kwargs)
        if (
            may_keep
            or type(kwargs.get("out")) is _PLAIN
            or any(x._storage.root is None for x in arrays)
        ):
            return in_numpy(function, args, kwargs)
        named = {name: replaced(x, _plain) for name, x in kwargs.items()}
        return converted([function(*replaced(args, _plain), **named)], arrays)

    return call


def _plain(array: ndarray) -> Any:
    return array._plain
