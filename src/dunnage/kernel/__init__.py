"""The kernel language, its targets, and the compile cache."""

from . import elementary
from .builtin import builtin
from .bundles import Arrays, Bundle
from .cache import cache_folder
from .compiler import counts
from .cores import cache_bytes, get_num_threads, set_num_threads, thread_count
from .cuda import ptx
from .definition import Definition, Float, Int, KernelFunction
from .grids import MOST_WORDS, GpuLaunchable, gpu_kernel
from .host import host_callable, host_function, host_machine, vector_bytes
from .language import Kernel, Pointer, Variable, Words
from .threads import host_kernel
from .types import Type, boolean, f32, f64, i32, i64, signed, u8, u16, u32, u64, u128, unsigned
from .values import Operand, TraceError, Value

__all__ = [
    "MOST_WORDS",
    "Arrays",
    "Bundle",
    "Definition",
    "Float",
    "GpuLaunchable",
    "Int",
    "Kernel",
    "KernelFunction",
    "Operand",
    "Pointer",
    "TraceError",
    "Type",
    "Value",
    "Variable",
    "Words",
    "boolean",
    "builtin",
    "cache_bytes",
    "cache_folder",
    "counts",
    "elementary",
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
    "ptx",
    "set_num_threads",
    "signed",
    "thread_count",
    "u8",
    "u16",
    "u32",
    "u64",
    "u128",
    "unsigned",
    "vector_bytes",
]
