"""Cutting a sum over pairs into tiles, layers and launches.

The cut depends on the sizes and on the kind of processor alone, and not on the number of threads.
"""

import math
from collections.abc import Sequence

import numpy as np

from ...kernel import Processor, Task, Type, vector_bytes, words_of
from ...memory import View
from ..marshalling import finishing
from ..rows import Rows, new_rows, real_type
from ..tracing.programs import Program
from . import kernels
from .kernels import CPU_TILE, WARP

# Tasks in a launch: enough to keep all cores, or all of a large GPU, evenly busy.
_CPU_TASKS, _GPU_TASKS = 128, 8192
_MOST_LAYERS, _CPU_PAIRS = 256, 1 << 29
# The bounds on the sources that a task sums before it adds to its layer. The upper one limits the
# rounding error in float32.
_LEAST_SPAN, _MOST_SPAN = 32, 2048
_MOST_INSTRUCTIONS = 1000


class Summing:
    """Builds the tasks that sum pairs into rows of float64 totals, and keeps their memory alive."""

    def __init__(self, processor: Processor, constants: Sequence[float]) -> None:
        self._processor, self._on_gpu = processor, processor.gpu is not None
        self._words = words_of(*constants)
        self._tasks = _GPU_TASKS if self._on_gpu else _CPU_TASKS
        self.steps: list[Task] = []
        self._kept: list[Rows] = []

    def _shape(self, program: Program, targets: Rows, mutual: bool) -> tuple[Type, int]:
        """The scalar or vector type that a thread computes in, and how many targets it holds."""
        real, numbers = real_type(targets.dtype), program.target_rows + len(program.forward)
        if self._on_gpu:
            room = 256 // (numbers * real.size)
        else:
            room = (32 if vector_bytes() == 64 else 16) // (numbers + 8 * mutual) + (not mutual)
            real = real.vector(vector_bytes() // real.size)
        held = max(1, min(room, 8, _MOST_INSTRUCTIONS // max(program.cost, 1)))
        return real, 1 << (held.bit_length() - 1)

    def _collect(self, totals: Rows, sums: Rows, type: Type, fresh: bool) -> None:
        layers, turns = sums.rows // totals.rows, totals.rows * totals.count
        arguments = (
            totals.address,
            totals.pitch,
            totals.count,
            sums.address,
            sums.pitch,
            layers,
            fresh,
        )
        self.steps.append(
            self._processor.loop(
                kernels.collect, turns, *arguments, work=layers, type=type, outputs=totals.rows
            )
        )
        self._kept += [totals, sums]

    def mutual(self, program: Program, bodies: Rows, totals: Rows) -> None:
        """Set the totals to the sums over all pairs within one set. Each pair is computed once."""
        (type, held), count = self._shape(program, bodies, True), bodies.count
        if not count:
            return
        tile = WARP * held if self._on_gpu else 128 if count < 4096 else CPU_TILE
        tiles = -(-count // tile)
        rounds = tiles // 2 + 1
        launches = -(-rounds // max(1, self._tasks // tiles))
        layers = -(-rounds // launches)
        sums = new_rows(self._processor, 2 * layers * totals.rows, tiles * tile, bodies.dtype)
        kernel = kernels.mutual_on_gpu if self._on_gpu else kernels.mutual_on_cpu
        fixed = (bodies.address, bodies.pitch, count, sums.address, sums.pitch, tiles, tile)
        for first in range(0, rounds, layers):
            tasks = tiles * min(layers, rounds - first)
            self.steps.append(
                self._processor.tasks(
                    kernel,
                    tasks,
                    WARP,
                    4 * count**2,
                    (*fixed, first),
                    self._words,
                    program=program,
                    type=type,
                    held=held,
                )
            )
        self._kept.append(bodies)
        self._collect(totals, sums, type, True)

    def one_way(
        self, program: Program, targets: Rows, sources: Rows, totals: Rows, *, fresh: bool
    ) -> None:
        """Add each target's sum over the sources to its totals. With `fresh`, overwrite them."""
        if not targets.count or not (sources.count or fresh):
            return
        (type, held), count = self._shape(program, targets, False), targets.count
        tile = WARP * held if self._on_gpu else 256
        tiles = -(-count // tile)
        layers = max(1, min(self._tasks // tiles, _MOST_LAYERS, sources.count // _LEAST_SPAN))
        # Ctrl-C is only noticed between launches, so keep the CPU's launches short.
        brief = _MOST_SPAN if self._on_gpu else max(_LEAST_SPAN, _CPU_PAIRS // (count * layers))
        launches = max(1, -(-sources.count // (layers * min(brief, _MOST_SPAN))))
        span = max(1, -(-sources.count // (layers * launches)))
        sums = new_rows(self._processor, layers * totals.rows, tiles * tile, targets.dtype)
        ends = (targets.address, targets.pitch, count, sources.address, sources.pitch)
        for launch in range(launches):
            arguments = (
                *ends,
                launch * layers * span,
                sources.count,
                span,
                sums.address,
                sums.pitch,
                tiles,
                tile,
            )
            self.steps.append(
                self._processor.tasks(
                    kernels.one_way,
                    tiles * layers,
                    WARP,
                    4 * count * sources.count,
                    arguments,
                    self._words,
                    program=program,
                    type=type,
                    held=held,
                )
            )
        self._kept += [targets, sources]
        self._collect(totals, sums, type, fresh)


def sum_all_pairs(
    processor: Processor,
    program: Program,
    constants: Sequence[float],
    sets: Sequence[Rows],
    outs: Sequence[View],
) -> None:
    """Queue the sums of `sets[0]` into `outs`, over `sets[1]` or else over each other."""
    summing, (unheeded, alarm), row = Summing(processor, constants), processor.mailbox(1), 0
    totals = new_rows(processor, len(program.forward), sets[0].count, np.float64)
    if len(sets) == 1:
        summing.mutual(program, sets[0], totals)
    else:
        summing.one_way(program, sets[0], sets[1], totals, fresh=True)
    for out in outs:
        width = math.prod(out.shape[1:])
        summing.steps.append(finishing(processor, totals.band(row, width), out, alarm))
        row += width
    processor.run(summing.steps, (summing, sets, outs, unheeded))
