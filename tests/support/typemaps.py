"""Random datatypes, and a plain model of them: the standard's type map, entry by entry."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import dunnage as dn

# The size of a part in memory and in external32, the parts, and how a value converts.
SCALARS = {
    "BYTE": (1, 1, 1, "swap"),
    "SHORT": (2, 2, 1, "swap"),
    "INT": (4, 4, 1, "swap"),
    "DOUBLE": (8, 8, 1, "swap"),
    "C_FLOAT_COMPLEX": (4, 4, 2, "swap"),
    "REAL16": (16, 16, 1, "swap"),
    "LONG": (8, 4, 1, "signed"),
    "WCHAR": (4, 2, 1, "unsigned"),
    "LOGICAL": (4, 4, 1, "truth"),
}


CONSTRUCTORS = ["struct", "hindexed", "vector", "resized", "indexed", "hvector", "contiguous"]
CONSTRUCTORS += ["indexed_block", "hindexed_block", "subarray", "darray"]


class Model(NamedTuple):
    entries: list  # (displacement, name)
    lower: list
    upper: list

    def size_of(self, name):
        return SCALARS[name][0] * SCALARS[name][2]

    @property
    def size(self):
        return sum(self.size_of(name) for _, name in self.entries)

    @property
    def true_bounds(self):
        low = min((place for place, _ in self.entries), default=0)
        high = max((place + self.size_of(name) for place, name in self.entries), default=0)
        return low, high - low

    @property
    def bounds(self):
        if self.lower:
            return min(self.lower), max(self.upper) - min(self.lower)
        low, span = self.true_bounds
        alignment = max((SCALARS[name][0] for _, name in self.entries), default=1)
        return low, math.ceil(span / alignment) * alignment

    @property
    def extent(self):
        return self.bounds[1]

    def bytes_named(self):
        return [place + n for place, name in self.entries for n in range(self.size_of(name))]

    def parts(self):
        for place, name in self.entries:
            size, portable, parts, kind = SCALARS[name]
            for part in range(parts):
                yield slice(place + part * size, place + (part + 1) * size), size, portable, kind

    def external32(self, memory):
        """The portable message, or None if a value does not fit."""
        message = b""
        for where, _, portable, kind in self.parts():
            value = int.from_bytes(memory[where], "little", signed=kind == "signed")
            try:
                value = bool(value) if kind == "truth" else value
                message += value.to_bytes(portable, "big", signed=kind == "signed")
            except OverflowError:
                return None
        return message

    def store_external32(self, memory, message):
        for where, size, portable, kind in self.parts():
            value = int.from_bytes(message[:portable], "big", signed=kind == "signed")
            value, message = bool(value) if kind == "truth" else value, message[portable:]
            memory[where] = list(value.to_bytes(size, "little", signed=kind == "signed"))


def placed(copies):
    """The type map of (displacement, model) pairs."""
    result = Model([], [], [])
    for offset, model in copies:
        result.entries.extend((offset + place, name) for place, name in model.entries)
        result.lower.extend(offset + place for place in model.lower)
        result.upper.extend(offset + place for place in model.upper)
    return result


def blocks(lengths, offsets, models):
    return placed(
        (offset + n * extent, model)
        for length, offset, model in zip(lengths, offsets, models, strict=False)
        for extent in [model.extent]
        for n in range(length)
    )


def chosen_cells(shape, chosen, order, old):
    """The cells of an array whose index is in `chosen` on every axis."""
    axes = slice(None, None, 1 if order == "C" else -1)
    cells = [np.ravel_multi_index(cell, shape[axes]) for cell in itertools.product(*chosen[axes])]
    extent = old.extent
    model = placed((int(cell) * extent, old) for cell in cells)
    return Model(model.entries, [0], [math.prod(shape) * extent])


def model_of(description):
    name, *arguments = description
    if name in SCALARS:
        return Model([(0, name)], [], [])
    if name == "struct":
        return blocks(*arguments[:2], [model_of(member) for member in arguments[2]])
    if name == "resized":
        return Model(model_of(arguments[0]).entries, [arguments[1]], [sum(arguments[1:])])
    if name == "subarray":
        sizes, subsizes, starts, old, order = arguments
        chosen = [range(s, s + n) for s, n in zip(starts, subsizes, strict=True)]
        return chosen_cells(sizes, chosen, order, model_of(old))
    if name == "darray":
        _, rank, gsizes, ways, dargs, psizes, old, order = arguments
        chosen = []
        for size, way, darg, ranks, place in zip(
            gsizes, ways, dargs, psizes, np.unravel_index(rank, psizes), strict=True
        ):
            block = {"none": size, "cyclic": darg or 1, "block": darg or math.ceil(size / ranks)}[
                way
            ]
            chosen.append([n for n in range(size) if n // block % ranks == place])
        return chosen_cells(gsizes, chosen, order, model_of(old))
    old = model_of(arguments[-1])
    unit = 1 if name.startswith("h") else old.extent
    if name == "contiguous":
        lengths, offsets = [arguments[0]], [0]
    elif name.endswith("vector"):
        lengths, offsets = (
            [arguments[1]] * arguments[0],
            [n * arguments[2] for n in range(arguments[0])],
        )
    else:
        lengths, offsets = arguments[:2]
        lengths = [lengths] * len(offsets) if name.endswith("block") else lengths
    return blocks(lengths, [offset * unit for offset in offsets], itertools.repeat(old))


def build(description):
    """Dunnage's type for a description, which is a constructor's name and its arguments."""
    if isinstance(description, list):
        return [build(entry) for entry in description]
    if not isinstance(description, tuple):
        return description
    name, *arguments = description
    return getattr(dn.types, name)(*map(build, arguments)) if arguments else getattr(dn.types, name)


@st.composite
def descriptions(draw, depth=3, names=tuple(SCALARS), least=0):
    """`least` is the smallest count or length."""
    if not depth or not draw(st.integers(0, 7)):
        return (draw(st.sampled_from(names)),)
    older = descriptions(depth - 1, names, least)
    small = st.one_of(st.integers(1, 3), st.integers(least, 3))
    name = draw(st.sampled_from(CONSTRUCTORS))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    # Lists this long take another path. They are kept to the leaves, so that the model is quick.
    count = draw(st.one_of(small, st.integers(17, 24)) if depth == 1 else small)
    longest = draw(st.sampled_from([1, 3, 40])) if depth == 1 and count > 3 else 3
    lengths = rng.integers(least, longest + 1, count).tolist()
    gap = draw(st.sampled_from([1, longest, 4 * longest]))
    gap *= draw(st.sampled_from([7, 16, 200])) if name[0] in "hs" else 1
    offsets = ((rng.permutation(count + 2)[:count] - 2) * gap).tolist()
    if name == "struct":
        pool = draw(st.lists(older, min_size=1, max_size=3))
        return name, lengths, offsets, [pool[n] for n in rng.integers(0, len(pool), count)]
    old = draw(older)
    if name == "contiguous":
        return name, draw(small), old
    if name == "resized":
        return name, old, draw(st.integers(-16, 16)), draw(st.integers(-20, 300))
    if name.endswith("vector"):
        return name, draw(small), draw(small), draw(st.integers(-3, 3)) * gap, old
    if name.endswith("block"):
        return name, draw(small), offsets, old
    if name.endswith("indexed"):
        return name, lengths, offsets, old
    sizes = draw(st.lists(st.integers(1, 7 if depth == 1 else 3), min_size=1, max_size=2))
    order = draw(st.sampled_from("CF"))
    if name == "subarray":
        subsizes = [draw(st.integers(1, size)) for size in sizes]
        starts = [draw(st.integers(0, a - b)) for a, b in zip(sizes, subsizes, strict=True)]
        return name, sizes, subsizes, starts, old, order
    ways = [draw(st.sampled_from(["cyclic", "block", "none"])) for _ in sizes]
    ranks = [1 if way == "none" else draw(st.integers(1, 3)) for way in ways]
    dargs = [
        draw(st.sampled_from([None, 2 if way == "cyclic" else math.ceil(size / p) + 1]))
        for size, way, p in zip(sizes, ways, ranks, strict=True)
    ]
    total = math.prod(ranks)
    return name, total, draw(st.integers(0, total - 1)), sizes, ways, dargs, ranks, old, order


def in_a_buffer(model, count):
    """`count` elements, moved to lie in a buffer: their model, the origin and the buffer's size."""
    elements = blocks([count], [0], [model])
    low, span = elements.true_bounds
    origin = -low + low % 16
    return placed([(origin, elements)]), origin, origin + low + span + 3
