"""GPU kernels. One launch runs many moves, and each block looks up the one that it is part of."""

from ..kernel import Int, Kernel, Pointer, Value, Words, i64, u8, u32, u64, unsigned
from ..layout import Item, Run
from .conversions import load_values
from .gpu_table import Pattern, Record
from .items import alignment, move_item

THREADS = 256


def copy_words(
    k: Kernel,
    table: Pointer,
    owners: Pointer,
    shift: Int,
    slots: Words,
    *,
    pattern: Pattern,
    word: Run,
    aligns: tuple[int, int],
    unroll: int,
) -> None:
    """Neighbouring threads move neighbouring words, and each has `unroll` loads in flight."""
    record = Record(k, table, owners, shift, slots, pattern)
    numbers = [(record.block * unroll + n) * k.threads + k.thread for n in range(unroll)]
    # Threads past the end read the last word again, which keeps branches from between the loads.
    ends = [record.locate(record.turns(n.minimum(record.count - 1))) for n in numbers]
    values = [load_values(word, src, word.length, aligns[0]) for src, _ in ends]
    for number, (_, dst), value in zip(numbers, ends, values, strict=True):
        with k.when(number < record.count):
            dst.store(value, aligns[1])


def copy_records(
    k: Kernel,
    table: Pointer,
    owners: Pointer,
    shift: Int,
    slots: Words,
    *,
    pattern: Pattern,
    item: Item,
    aligns: tuple[int, int],
    dense: tuple[bool, bool],
    unroll: int,
) -> None:
    """Each thread moves whole items.

    A `dense` side is one run of items. It goes through shared memory, so that it is moved in
    wide words however the items' fields are aligned.
    """
    record = Record(k, table, owners, shift, slots, pattern)
    per_block = unroll * k.threads
    first = record.block * per_block
    count = (record.count - first).minimum(per_block)
    sizes = (sum(run.src_size for run in item), sum(run.dst_size for run in item))
    tiles = [
        k.shared(u8, per_block * size) if d else None for size, d in zip(sizes, dense, strict=True)
    ]
    if tiles[0] is not None:
        source = record.src + first.to(i64) * sizes[0]
        _copy_together(k, source, tiles[0], count * sizes[0], aligns[0])
        k.barrier()
    for n in k.range(k.thread, count, k.threads):
        ends, end_aligns = list(record.locate(record.turns(first + n))), list(aligns)
        for side, tile in enumerate(tiles):
            if tile is not None:
                ends[side], end_aligns[side] = tile + n * sizes[side], alignment(sizes[side])
        move_item(k, item, ends[0], ends[1], (end_aligns[0], end_aligns[1]))
    if tiles[1] is not None:
        k.barrier()
        target = record.dst + first.to(i64) * sizes[1]
        _copy_together(k, tiles[1], target, count * sizes[1], aligns[1])


def _copy_together(k: Kernel, src: Pointer, dst: Pointer, size: Value, align: int) -> None:
    word = u64.vector(2) if align == 16 else unsigned(align)
    for n in k.range(k.thread, size // align, k.threads):
        dst.of(word)[n] = src.of(word)[n]
    for n in k.range((size & -align) + k.thread, size, k.threads):
        dst[n] = src[n]


def transpose_tiles(
    k: Kernel,
    table: Pointer,
    owners: Pointer,
    shift: Int,
    slots: Words,
    *,
    pattern: Pattern,
    word: Run,
    shape: tuple[int, int],
) -> None:
    """Each block reads a tile along the source's rows, and writes it along the destination's.

    The two innermost levels count tiles: across, where the destination is close, and along.
    """
    record = Record(k, table, owners, shift, slots, pattern)
    turns = record.turns(record.block)
    src, dst = record.locate(turns)
    all_across, all_along, src_across, src_along, dst_across, dst_along = record.extras()
    across, along = shape
    width = (all_across - turns[0].to(i64) * across).minimum(across).to(u32)
    height = (all_along - turns[1].to(i64) * along).minimum(along).to(u32)
    size = word.src_size
    numbers = [k.thread + n for n in range(0, across * along, k.threads)]

    places = [((n // along).minimum(width - 1), (n % along).minimum(height - 1)) for n in numbers]
    sources = [src + (a.to(i64) * src_across + b.to(i64) * src_along) for a, b in places]
    values = [load_values(word, source, word.length, size) for source in sources]

    # An odd pitch puts the tile's rows in different shared-memory banks.
    pitch = min(shape) | 1
    tile = k.shared(values[0].type, max(shape) * pitch)

    def cell(a: Value, b: Value) -> Value:
        return a * pitch + b if along <= across else b * pitch + a

    for n, value in zip(numbers, values, strict=True):
        tile[cell(n // along, n % along)] = value
    k.barrier()
    for n in numbers:
        a, b = n % across, n // across
        with k.when((a < width) & (b < height)):
            (dst + (a.to(i64) * dst_across + b.to(i64) * dst_along)).store(tile[cell(a, b)], size)
