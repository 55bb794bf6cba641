"""The CPU target."""

import ctypes
import os
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any

from llvmlite import binding as llvm, ir

from ..compiler import Machine, once, translate
from ..language.definition import Definition, KernelFunction
from ..language.kernels import POINTER, Kernel, Pointer
from ..language.types import Type, i64, u32
from ..language.values import Operand, TraceError, Value, call_named

# The x86-64 levels that DUNNAGE_CPU can name, with a feature that each needs, and their vectors.
_LEVELS = {"x86-64-v2": ("sse4.2", 16), "x86-64-v3": ("avx2", 32), "x86-64-v4": ("avx512bw", 64)}
_named: dict[str, Any] = {}


@cache
def _host() -> tuple[Machine, int]:
    features = llvm.get_host_cpu_features()
    widths = {name: width for name, (needs, width) in _LEVELS.items() if features.get(needs)}
    level = os.environ.get("DUNNAGE_CPU")
    if not level:
        machine = Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten())
        return machine, max(widths.values(), default=16)
    if level not in widths:
        raise ValueError(f"DUNNAGE_CPU is {level!r}, but this processor runs only {list(widths)}")
    return Machine(llvm.get_process_triple(), level), widths[level]


def host_machine() -> Machine:
    return _host()[0]


def vector_bytes() -> int:
    """The width of this processor's widest vectors."""
    return _host()[1]


class HostKernel(Kernel):
    def __init__(self, function: Any) -> None:
        machine = host_machine()
        self.converts_float16 = "+f16c" in machine.features or machine.cpu in list(_LEVELS)[1:]
        super().__init__(function)
        self.vector_bytes = vector_bytes()
        self.thread = self.constant(0, u32)

    def parallel(self, count: Operand) -> Iterator[Value]:
        # Consecutive turns stay together, for the sake of the cache.
        count, block, blocks = self.constant(count), self.block.to(i64), self.blocks.to(i64)
        return self.range(count * block // blocks, count * (block + 1) // blocks)

    def rsqrt_estimate(self, x: Value) -> tuple[Value, int]:
        type, arguments = x.type, [x.llvm]
        if type.size == self.vector_bytes == 64:
            name, bits = f"avx512.rsqrt14.p{'s' if type.bits == 32 else 'd'}.512", 13
            arguments += [x.llvm, ir.IntType(type.lanes)(-1)]
        elif type.size == self.vector_bytes == 32 and type.bits == 32:
            name, bits = "avx.rsqrt.ps.256", 11
        else:
            return super().rsqrt_estimate(x)
        estimate = call_named(self.builder, f"llvm.x86.{name}", type.llvm, *arguments)
        return Value(self.builder, estimate, type), bits

    def call(self, function: Value | str, *arguments: Pointer | Value, result: Type = i64) -> Value:
        values = [a.address.llvm if isinstance(a, Pointer) else a.llvm for a in arguments]
        if isinstance(function, str):
            function = self._address_of(function)
        signature = ir.FunctionType(result.llvm, [value.type for value in values])
        callee = self.builder.inttoptr(function.llvm, signature.as_pointer())
        return Value(self.builder, self.builder.call(callee, values), result)

    def _address_of(self, name: str) -> Value:
        expose(name)
        module = self.builder.module
        symbol = module.globals.get(name) or ir.GlobalVariable(module, i64.llvm, name)
        return Value(self.builder, self.builder.ptrtoint(symbol, i64.llvm), i64)


def name_function(name: str, function: Any) -> str:
    """Let compiled code call a ctypes function by this name. Returns the name."""
    _named[name] = function
    return name


def expose(name: str) -> None:
    """Let compiled code link to a named function, or to one of the C or Python library."""
    try:
        address = ctypes.cast(
            _named.get(name) or getattr(ctypes.pythonapi, name), ctypes.c_void_p
        ).value
    except AttributeError:
        raise TraceError(f"there is no C function {name}") from None
    llvm.add_symbol(name, address)


@cache
def _engine() -> Any:
    # Where the system forbids running compiled code, raise now instead of crashing later.
    llvm.check_jit_execution()
    # The engine takes ownership of its target machine, so it cannot use the cached one.
    machine = host_machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(str(machine.module())), machine.llvm())


def load(module: Any, entry: Any) -> int:
    """The address of `entry`, compiled and linked into this process."""
    name, code = translate(module, entry, host_machine())

    def link() -> int:
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return int(engine.get_function_address(name))

    return once(name, link)


def host_function(function: KernelFunction, /, **structure: Hashable) -> int:
    """The address of a C function that takes, and returns, 64-bit integers."""
    definition = Definition(function, tuple(structure.items()))

    def build() -> int:
        module = host_machine().module()
        signature = ir.FunctionType(i64.llvm, [i64.llvm] * len(definition.fixed))
        entry = ir.Function(module, signature, definition.name)
        k = HostKernel(entry)
        # A function that leaves early returns 0.
        result = k.variable(0)
        returned = definition.trace(k, [Value(k.builder, word, i64) for word in entry.args])
        if returned is not None:
            result.value = returned
        k.finish()
        k.builder.ret(result.value.llvm)
        return load(module, entry)

    return once(("function", definition), build)


@cache
def host_callable(function: KernelFunction, *, brief: bool = False) -> Callable[..., int]:
    """`host_function`, for Python to call. Only a `brief` one keeps the GIL as it runs."""
    prototype = ctypes.PYFUNCTYPE if brief else ctypes.CFUNCTYPE
    words = [ctypes.c_int64] * (1 + len(Definition(function, ()).fixed))
    return prototype(*words)(host_function(function))


def host_blocks(definition: Definition) -> int:
    """The address of a C function (arguments, block, blocks) that runs one block of a kernel."""

    def build() -> int:
        module = host_machine().module()
        signature = ir.FunctionType(i64.llvm, [POINTER, i64.llvm, i64.llvm])
        entry = ir.Function(module, signature, definition.name)
        k = HostKernel(entry)
        k.block, k.blocks = (Value(k.builder, word, i64).to(u32) for word in entry.args[1:])
        definition.trace_packed(k, entry.args[0])
        k.builder.ret(i64.llvm(0))
        return load(module, entry)

    return once(("blocks", definition), build)
