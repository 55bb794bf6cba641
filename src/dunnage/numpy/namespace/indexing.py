"""Reading and writing through keys, and making the views that slices give."""

import operator
from typing import Any

import numpy as np

from ..forms import ORIGIN, address_of, form_of
from ..recording.arrays import (
    WHOLE,
    blank,
    ndarray,
    on_host,
    plain_view,
    with_form,
)
from ..recording.calls import SCALARS
from ..recording.settings import HOST, settings
from ..recording.statements import assign
from ..recording.transfers import adopted, element
from . import advanced
from .fallback import in_numpy
from .keys import BASIC

_PLAIN = np.ndarray


def getitem(self: ndarray, key: Any) -> Any:
    storage = self._storage
    x = storage.root
    if x is not None:
        if self._form is not storage.form:
            x = self._plain
        if x is not None:
            if type(key) is ndarray:
                if key._form is not None or key._storage.root is None:
                    return advanced.read(self, key)
                key = key._plain
            view = x[key]
            if type(view) is not _PLAIN:
                return view
            owner = view.base
            if owner is None or (owner is not x.base and owner is not x):
                return adopted(view, None if storage is WHOLE else HOST)
            if view.nbytes >= settings.split_bytes:
                return plain_view(self, view)
            result = blank(ndarray)
            result._plain, result._form, result._storage = view, None, storage
            result._base = self if self._base is None else self._base
            return result
    if not (BASIC.issuperset(map(type, key)) if type(key) is tuple else type(key) in BASIC):
        return advanced.read(self, key)
    if self._form is None:
        self = with_form(self)
    outline = self._form.outline[key]
    if type(outline) is _PLAIN:
        return _view(self, outline)
    if storage.tape is HOST:
        return on_host(self)[key]
    return element(sliced(self, key))


def _view(array: ndarray, outline: Any) -> ndarray:
    form, view = array._form, blank(ndarray)
    view._form = form = form_of(outline.shape, outline.strides, form.dtype, form.writeable)
    view._offset = array._offset + address_of(outline) - ORIGIN if form.size else 0
    view._plain, view._storage = None, array._storage
    view._base = array if array._base is None else array._base
    return view


def sliced(array: ndarray, key: Any) -> ndarray:
    """The view for a basic key. A key for a single element gives a 0-d view."""
    outline = array._form.outline[key]
    if type(outline) is not _PLAIN:
        outline = array._form.outline[(*key, ...) if type(key) is tuple else (key, ...)]
    return _view(array, outline)


def setitem(self: ndarray, key: Any, value: Any) -> None:
    storage = self._storage
    x = storage.root
    if x is not None:
        if self._form is not storage.form:
            x = self._plain
            if type(key) is ndarray and key._storage is WHOLE:
                key = key._plain
        elif type(key) is not int and not (type(key) is tuple and int in map(type, key)):
            x = None
        if x is not None:
            if type(value) is not ndarray:
                x[key] = value
                return
            if value._form is None and value._storage.root is not None:
                x[key] = value._plain
                return
    basic = BASIC.issuperset(map(type, key)) if type(key) is tuple else type(key) in BASIC
    if storage is not WHOLE:
        array = with_form(self)
        if not basic:
            done = advanced.write(array, key, value)
        elif type(outline := array._form.outline[key]) is _PLAIN:
            view = _view(array, outline)
            if not (done := assign(view, value)) and storage.tape is not HOST:
                self, key = view, ...
                if not view.size and type(value) is ndarray:
                    value = np.broadcast_to(np.zeros((), value.dtype), value.shape)
        else:
            done = type(value) in SCALARS and assign(sliced(array, key), value)
        if done:
            return
    if storage.tape is HOST and basic and type(value) in SCALARS:
        on_host(self, writing=True)[key] = value
    elif storage.tape is HOST and basic and type(value) is ndarray and value._storage.tape is HOST:
        on_host(self, writing=True)[key] = on_host(value)
    else:
        in_numpy(operator.setitem, (self, key, value), name="an assignment")
