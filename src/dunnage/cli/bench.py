"""The command `bench`: a few seconds of packing, beside NumPy."""

import contextlib
import statistics
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from typer import Option

from ..kernel import get_num_threads, host_machine
from ..layout import value_type
from ..memory import DeviceError, empty, parse_device, real_gpus
from ..packing import Plan, asarray, take

# A name, an array, the view or the index list to take of it, and the data representation.
Case = tuple[str, NDArray[Any], Callable[[Any], Any] | NDArray[Any], str]


def _cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    cube = rng.random((132, 132, 132))
    yield "thin face", cube, lambda a: a[:128, :128, :2], "native"
    yield "wide face", cube, lambda a: a[:128, :2, :128], "native"
    yield "interior", cube, lambda a: a[2:-2, 2:-2, 2:-2], "native"
    yield "transpose", rng.random((2048, 2048)), lambda a: a.T, "native"
    yield "AoS to SoA", rng.random((100_000, 3)), lambda a: a.T, "native"
    yield (
        "gather rows",
        rng.random((200_000, 3)),
        np.sort(rng.permutation(200_000)[:20_000]),
        "native",
    )
    record = np.dtype([("id", "i4"), ("x", "f8", 3), ("flag", "u1")], align=True)
    yield "records", rng.random(50_000 * 5).view(record), lambda a: a, "native"
    yield "external32 face", cube, lambda a: a[:128, :128, :2], "external32"


def _microseconds(function: Callable[[], object]) -> float:
    once = min(timeit.repeat(function, number=1, repeat=2))
    number = max(1, int(0.005 / once))
    return 1e6 * statistics.median(timeit.repeat(function, number=number, repeat=7)) / number


def bench(
    device: Annotated[
        str | None, Option(help="One device; by default the CPU and each GPU.")
    ] = None,
) -> None:
    """Measure packing on this machine, beside NumPy."""
    devices = [parse_device(device or "cpu")]
    if devices[0].gpu is not None and devices[0].gpu.simulated:
        raise ValueError("a simulated GPU has no speed to measure")
    if device is None:
        with contextlib.suppress(DeviceError):
            devices += [parse_device(gpu.name) for gpu in real_gpus()]
    print(f"cpu: {host_machine().cpu}, {get_num_threads()} thread(s)")
    for name, _, gpu in devices:
        if gpu is not None:
            print(f"{name}: {gpu.describe()}")
    print("Microseconds to pack, and how many times faster than NumPy that is.\n")
    print(f"{'case':16}{'bytes':>12}{'NumPy':>10}" + "".join(f"{d.name:>18}" for d in devices))
    for case, array, part, datarep in _cases():
        chosen = part(array) if callable(part) else array[part]
        dtype = value_type(array.dtype).newbyteorder("=" if datarep == "native" else ">")
        wanted = np.empty(chosen.shape, dtype)
        if callable(part):
            baseline = _microseconds(partial(np.copyto, wanted, chosen))
        else:
            baseline = _microseconds(partial(array.take, part, 0, wanted, "clip"))
        line = f"{case:16}{wanted.nbytes:12,}{baseline:10,.1f}"
        for name, _, _ in devices:
            there = asarray(array, name)
            plan = Plan(part(there) if callable(part) else take(there, part), datarep=datarep)
            message = plan.pack(empty(plan.nbytes, np.uint8, name))
            if asarray(message, "cpu").tobytes() != wanted.tobytes():
                raise DeviceError(f"{name} packed {case!r} differently from NumPy")
            time = _microseconds(partial(plan.pack, message))
            line += f"{time:10,.1f}{baseline / time:7.1f}x"
        print(line, flush=True)
