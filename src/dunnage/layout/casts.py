"""The layouts of values that are cast to another type as they move."""

from .layouts import Layout
from .moves import Run
from .scalars import BIG_ENDIAN_IS_SWAPPED, NUMBERS, Datarep, Scalar


def cast_scalar(name: str, swapped: bool = False) -> Scalar:
    """The scalar of a type that can be cast, by NumPy's name for it."""
    kind = "boolean" if name == "bool" else name
    if kind not in NUMBERS:
        raise TypeError(
            f"{name} cannot be cast; bool, the integers, float16, bfloat16, float32, float64, "
            "complex64 and complex128 can"
        )
    return Scalar(kind, NUMBERS[kind], swapped and NUMBERS[kind] > 1)


def cast_layout(layout: Layout, stored: Scalar, name: str, datarep: Datarep) -> Layout:
    """Turn the native layout of `stored` values into one whose message has the type `name`."""
    seen = cast_scalar(name, datarep == "external32" and BIG_ENDIAN_IS_SWAPPED)

    def scaled(size: int) -> int:
        return size // stored.size * seen.size

    moves = []
    for move in layout.moves:
        (run,) = move.item
        levels = tuple(
            level._replace(dst=level.dst._replace(stride=scaled(level.dst.stride)))
            for level in move.levels
        )
        item = (Run(run.src_offset, 0, run.src_size // stored.size, stored, seen),)
        moves.append(move._replace(levels=levels, item=item))
    return Layout(moves, scaled(layout.nbytes))


def drops_imaginary(run: Run) -> bool:
    """Whether the run goes from complex numbers to real ones."""
    kinds = [kind for kind in (run.src.kind, run.src.via, run.dst.via, run.dst.kind) if kind]
    complexes = [kind.startswith("complex") for kind in kinds]
    return complexes != sorted(complexes)


def paired_cast(read: Run, write: Run) -> Run:
    """The direct run between two that map to the same message values. At least one casts."""
    seen = read.dst if read.casts else write.dst
    src, dst = (
        run.src if run.casts else seen._replace(swapped=run.src.swapped) for run in (read, write)
    )
    if read.casts and write.casts:
        src = src._replace(via=seen.kind)
    return Run(read.src_offset, write.src_offset, read.dst_size // seen.size, src, dst)
