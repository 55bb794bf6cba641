"""The kernel language, its targets, and the compile cache."""

from .cache import cache_folder
from .compiler import counts
from .counting import (
    BYTES_SENT,
    COMPILATIONS,
    COUNTERS_ADDRESS,
    EXCHANGES,
    GATHERS,
    KERNELS,
    WAITED_NANOSECONDS,
    count,
    counters,
)
from .language import elementary, transcendental
from .language.bundles import Arrays, Bundle
from .language.definition import Float, Int, KernelFunction, words_of
from .language.kernels import Kernel, Pointer, Variable, Words
from .language.powers import power
from .language.types import (
    Type,
    bf16,
    boolean,
    f16,
    f32,
    f64,
    i32,
    i64,
    signed,
    u8,
    u16,
    u32,
    u64,
    u128,
    unsigned,
)
from .language.values import Operand, TraceError, Value
from .launching.builtin import State, builtin
from .launching.cores import cache_bytes, get_num_threads, set_num_threads, thread_count
from .launching.grids import GpuLaunchable, Grid, bind_grids, gpu_kernel
from .launching.processors import Processor, Task
from .launching.submit import MOST_WORDS
from .launching.threads import HostSteps, host_kernel
from .targets.cuda import ptx
from .targets.host import host_callable, host_function, host_machine, name_function, vector_bytes

__all__ = [
    "BYTES_SENT",
    "COMPILATIONS",
    "COUNTERS_ADDRESS",
    "EXCHANGES",
    "GATHERS",
    "KERNELS",
    "MOST_WORDS",
    "WAITED_NANOSECONDS",
    "Arrays",
    "Bundle",
    "Float",
    "GpuLaunchable",
    "Grid",
    "HostSteps",
    "Int",
    "Kernel",
    "KernelFunction",
    "Operand",
    "Pointer",
    "Processor",
    "State",
    "Task",
    "TraceError",
    "Type",
    "Value",
    "Variable",
    "Words",
    "bf16",
    "bind_grids",
    "boolean",
    "builtin",
    "cache_bytes",
    "cache_folder",
    "count",
    "counters",
    "counts",
    "elementary",
    "f16",
    "f32",
    "f64",
    "get_num_threads",
    "gpu_kernel",
    "host_callable",
    "host_function",
    "host_kernel",
    "host_machine",
    "i32",
    "i64",
    "name_function",
    "power",
    "ptx",
    "set_num_threads",
    "signed",
    "thread_count",
    "transcendental",
    "u8",
    "u16",
    "u32",
    "u64",
    "u128",
    "unsigned",
    "vector_bytes",
    "words_of",
]
