"""Noticing that an array has been moved or reshaped in place, in a few nanoseconds."""

import array
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...kernel import Int, Kernel, Pointer, State, Value, builtin, i64
from ...memory import View, libraries_of, numpy_words, word_at


def words_differ(k: Kernel, words: Pointer) -> Value:
    """`words` has its own length, and then pairs of an address and the value that was there."""
    at = k.variable(1)
    with k.loop() as loop:
        loop.leave_if(at.value == words[0])
        # A word may lie in memory that is valid only if the words before it are unchanged.
        loop.leave_if(k.pointer(words[at.value], i64)[0] != words[at.value + 1])
        at.value += 2
    return at.value != words[0]


def compare_words(k: Kernel, bound: Int, unused: Int) -> Value:
    words = k.pointer(k.call("PyLong_AsVoidPtr", bound), i64)
    return k.call("PyBool_FromLong", words_differ(k, words).to(i64))


class Watch:
    """Some views, as they are now. It keeps no NumPy array alive, so the caller must."""

    def __init__(self, views: Sequence[View]) -> None:
        addresses: list[int] = []
        # Each says whether something has changed that the words do not show.
        self.questions: list[Callable[[], object]] = []
        arrays = {id(v.array): v.array for v in views if isinstance(v.array, np.ndarray)}.values()
        for each in arrays:
            addresses += (words := numpy_words(each)) or ()
            if words is None:
                self.questions.append(partial(_differs, weakref.ref(each), _geometry(each)))
        for library in libraries_of(views):
            words, question = library.watch()
            addresses += words
            self.questions += [question] if question else []
        pairs = [n for at in dict.fromkeys(addresses) for n in (at, word_at(at))]
        table = array.array("q", [1 + len(pairs), *pairs])
        self.words = State(table.buffer_info()[0])
        # While a type lives, no other can have its address.
        self.words.keep = (table, [each.dtype for each in arrays])
        self._differ = builtin(compare_words, self.words)

    def changed(self) -> object:
        """Whether any array might now give another view."""
        for question in self.questions:
            if question():
                return True
        return self._differ(None)


def _geometry(each: Any) -> object:
    return each.__array_interface__["data"], each.shape, each.strides, each.dtype


def _differs(reference: Callable[[], Any], geometry: object) -> bool:
    return _geometry(reference()) != geometry
