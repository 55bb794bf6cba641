"""Assigning buffers to bases, and reusing them from one kernel to the next."""

from collections.abc import Iterator, Mapping, Sequence

from ...memory import buffer_size
from .loops import FusedLoop, copies_around
from .maps import Access, StorageView, item_size
from .statements import Base


class Buffers:
    """A buffer is identified by the number of the plan's word that holds its address.

    The words start at `first_word`: first the bases' existing buffers, then new ones of `sizes`
    bytes.
    """

    def __init__(self, bases: Sequence[Base], loops: Sequence[FusedLoop], first_word: int) -> None:
        given = [n for n, base in enumerate(bases) if base.capacity]
        self._bases, self._first_word = bases, first_word + len(given)
        self.sizes: list[int] = []
        self.words = {n: word for word, n in enumerate(given, first_word)}
        self._capacities = {word: bases[n].capacity for n, word in self.words.items()}
        self._last = {access.base: n for n, loop in enumerate(loops) for access in loop.accesses}
        self._free = [self.words.pop(n) for n in given if self._ends(n, -1)]

    def _ends(self, base: int, number: int) -> bool:
        """Whether the base's buffer becomes free after the loop with this number."""
        state = self._bases[base]
        return not (state.alive or state.pinned) and self._last.get(base, -1) == number

    def _fits(self, word: int, nbytes: int, lasting: bool) -> bool:
        # A long-lived array must not tie up a buffer that is much larger than it needs.
        capacity = self._capacities[word]
        return nbytes <= capacity and (
            not lasting or capacity <= buffer_size(nbytes + nbytes // 16)
        )

    def _take(self, nbytes: int, lasting: bool = False) -> int:
        fitting = [word for word in reversed(self._free) if self._fits(word, nbytes, lasting)]
        if fitting:
            self._free.remove(word := min(fitting, key=self._capacities.__getitem__))
            return word
        word = self._first_word + len(self.sizes)
        self.sizes.append(buffer_size(nbytes))
        self._capacities[word] = self.sizes[-1]
        return word

    def scratch(self, nbytes: int) -> int:
        """A temporary buffer, which is free again after the current loop."""
        self._after.append(word := self._take(nbytes))
        return word

    def placed(
        self, number: int, moved: Mapping[int, StorageView], loop: FusedLoop
    ) -> Iterator[FusedLoop]:
        """The copies for any `moved` bases, and then the loop with words in place of its bases."""
        loads, stores = loop.accesses[: loop.loads], loop.accesses[loop.loads :]
        self._after: list[int] = []
        for base in (access.base for access in loads):
            if base not in self.words:
                self.words[base] = self._take(self._bases[base].nbytes, self._bases[base].alive)
        before = [self.words[access.base] for access in loads]
        for base, view in moved.items():
            if base in self.words:
                nbytes, old = self._bases[base].nbytes, self.words[base]
                self.words[base] = self._take(nbytes, self._bases[base].alive)
                self._after.append(old)
                yield from copies_around(view, nbytes, old, self.words[base])
        for store in stores:
            if store.base not in self.words:
                state = self._bases[store.base]
                donor = self._donor(number, store, loads, stores)
                word = (
                    self._take(state.nbytes, state.alive)
                    if donor is None
                    else self.words.pop(donor)
                )
                self.words[store.base] = word
        words = before + [self.words[access.base] for access in stores]
        accesses = (a._replace(base=word) for a, word in zip(loop.accesses, words, strict=True))
        yield loop._replace(accesses=tuple(accesses))
        ended = dict.fromkeys(a.base for a in loop.accesses if self._ends(a.base, number))
        self._free += self._after + [self.words.pop(base) for base in ended if base in self.words]

    def _donor(
        self, number: int, store: Access, loads: Sequence[Access], stores: Sequence[Access]
    ) -> int | None:
        """A base whose buffer this store can take over.

        It must be read here for the last time, and only at the bytes that the same index writes.
        """

        def bytes_of(access: Access) -> object:
            return access.offset, access.strides, access.jumps, item_size(access.code)

        written, state = [access.base for access in stores], self._bases[store.base]
        if written.count(store.base) > 1 or not all(store.strides):
            return None
        for base in dict.fromkeys(access.base for access in loads):
            if base in self.words and base not in written and self._ends(base, number):
                in_step = all(bytes_of(a) == bytes_of(store) for a in loads if a.base == base)
                if in_step and self._fits(self.words[base], state.nbytes, state.alive):
                    return base
        return None
