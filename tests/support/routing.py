"""Random routes over all ranks, and what NumPy says they must do."""

import math
from typing import NamedTuple

import numpy as np
from grids import UFUNCS

import dunnage as dn

KINDS = ["from_ids", "to_ranks", "from_boxes"]


class Model(NamedTuple):
    kind: str
    arguments: list
    source_shapes: list
    # For each rank, where each point of its target lies among all ranks' sources, laid end to end.
    origins: list

    @property
    def target_shapes(self):
        return [origin.shape for origin in self.origins]

    @property
    def repeats(self):
        wanted = np.concatenate([origin.ravel() for origin in self.origins])
        return len(set(wanted)) < len(wanted)

    def route(self, rank, comm, **options):
        return getattr(dn.Route, self.kind)(**self.arguments[rank], comm=comm, **options)

    def _joined(self, arrays, shapes, axis):
        flat = [
            a.reshape(*a.shape[:axis], math.prod(shape), *a.shape[axis + len(shape) :])
            for a, shape in zip(arrays, shapes, strict=True)
        ]
        return np.concatenate(flat, axis)

    def forward(self, sources, axis=0):
        whole = self._joined(sources, self.source_shapes, axis)
        return [whole[(*[slice(None)] * axis, origin)] for origin in self.origins]

    def reverse(self, targets, sources, op, axis=0):
        whole = self._joined(sources, self.source_shapes, axis)
        for origin, target in zip(self.origins, targets, strict=True):
            UFUNCS[op].at(whole, (*[slice(None)] * axis, origin), target)
        ends = np.cumsum([math.prod(shape) for shape in self.source_shapes])
        parts = np.split(whole, ends[:-1], axis)
        return [part.reshape(source.shape) for part, source in zip(parts, sources, strict=True)]


def random_model(kind, rng, size):
    return globals()[f"_{kind}"](rng, size)


def _lengths(rng, size):
    return rng.choice([0, 1, 7, 40, 300], size, p=[0.2, 0.1, 0.2, 0.3, 0.2])


def _from_ids(rng, size):
    lengths, repeat = _lengths(rng, size), rng.random() < 0.7
    ids = (rng.permutation(total := lengths.sum()) - 9) * rng.choice([1, 3, 1 << 40])
    origins = np.array_split(rng.permutation(total)[: total * 3 // 4], size)
    if repeat and total:
        origins = [rng.integers(0, total, n) for n in _lengths(rng, size)]
    haves = np.split(ids, np.cumsum(lengths)[:-1])
    arguments = [{"have": h, "want": ids[o]} for h, o in zip(haves, origins, strict=True)]
    return Model("from_ids", arguments, [(int(n),) for n in lengths], origins)


def _to_ranks(rng, size):
    lengths, indexed = _lengths(rng, size).tolist(), rng.random() < 0.5
    arguments, everyones, places = [], [], []
    for rank, length in enumerate(lengths):
        index = rng.integers(0, length or 1, 2 * length) if indexed else np.arange(length)
        ranks = rng.integers(-1, size, len(index))
        arguments.append({"ranks": ranks} | ({"index": index, "size": length} if indexed else {}))
        everyones.append(ranks)
        places.append(sum(lengths[:rank]) + index)
    origins = [np.concatenate(places)[np.concatenate(everyones) == rank] for rank in range(size)]
    return Model("to_ranks", arguments, [(n,) for n in lengths], origins)


def _from_boxes(rng, size):
    shape = rng.integers(1, 14, rng.integers(1, 4)).tolist()

    def partition():
        boxes = [tuple(slice(0, n) for n in shape)]
        while len(boxes) < size:
            box, axis = boxes.pop(rng.integers(len(boxes))), rng.integers(len(shape))
            cut = int(rng.integers(box[axis].start, box[axis].stop + 1))
            for part in (slice(box[axis].start, cut), slice(cut, box[axis].stop)):
                boxes.append((*box[:axis], part, *box[axis + 1 :]))
        return boxes

    haves, wants, numbers, count = partition(), partition(), np.zeros(shape, int), 0
    if rng.random() < 0.6:
        wants = [tuple(slice(*sorted(rng.integers(0, n + 1, 2))) for n in shape) for _ in wants]
    for box in haves:
        numbers[box] = count + np.arange(numbers[box].size).reshape(numbers[box].shape)
        count += numbers[box].size
    nothing = (slice(0, 0),) * len(shape)
    haves, wants = ([b if numbers[b].size else None for b in boxes] for boxes in (haves, wants))
    arguments = [{"have": have, "want": want} for have, want in zip(haves, wants, strict=True)]
    shapes = [numbers[box or nothing].shape for box in haves]
    return Model("from_boxes", arguments, shapes, [numbers[box or nothing] for box in wants])
