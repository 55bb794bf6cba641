"""Noticing that an array has been moved or reshaped in place, in a few nanoseconds."""

import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...kernel import Int, Kernel, Pointer, State, Value, builtin, i64
from ...layout import lazy
from ...memory import View, libraries_of, numpy_words, word_at


def words_differ(k: Kernel, words: Pointer) -> Value:
    """`words` has a count, that many addresses, and then the values that were at them."""
    at, count = k.variable(0), words[0]
    with k.loop() as loop:
        loop.leave_if(at.value == count)
        # A word may lie in memory that is valid only if the words before it are unchanged.
        loop.leave_if(k.pointer(words[1 + at.value], i64)[0] != words[1 + count + at.value])
        at.value += 1
    return at.value != count


def compare_words(k: Kernel, bound: Int, unused: Int) -> Value:
    words = k.pointer(k.call("PyLong_AsVoidPtr", bound), i64)
    return k.call("PyBool_FromLong", words_differ(k, words).to(i64))


class Watch:
    """Tells whether the arrays under some views have changed since it was made."""

    def __init__(self, views: Sequence[View]) -> None:
        addresses: list[int] = []
        # Checks in Python for changes that the words do not show. Each returns true for a change.
        self.questions: list[Callable[[], object]] = []
        dtypes = []
        for view in views:
            if isinstance(each := view.array, np.ndarray):
                addresses += (words := numpy_words(each)) or ()
                dtypes.append(each.dtype)
                if words is None:
                    self.questions.append(partial(_differs, each, _geometry(each)))
        for library in libraries_of(views):
            words, question = library.watch()
            addresses += words
            self.questions += [question] if question else []
        # Views of one tensor share the words of their storage.
        addresses = list(dict.fromkeys(addresses)) if len(views) > 1 else addresses
        table = array.array("q", [len(addresses), *addresses, *map(word_at, addresses)])
        self.words = State(table.buffer_info()[0])
        # While a type lives, no other can have its address.
        self.words.keep = (table, dtypes, views)

    @lazy
    def _differ(self) -> Callable[[None], object]:
        return builtin(compare_words, self.words)

    def changed(self) -> object:
        """Whether any array might now give another view."""
        for question in self.questions:
            if question():
                return True
        return self._differ(None)


def _geometry(each: Any) -> object:
    return each.__array_interface__["data"], each.shape, each.strides, each.dtype


def _differs(each: Any, geometry: object) -> bool:
    return _geometry(each) != geometry
