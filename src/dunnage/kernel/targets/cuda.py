"""The CUDA target: PTX, which the driver assembles and loads."""

import math
from typing import Any

from llvmlite import ir

from ...memory import DeviceError
from ..compiler import Machine, translate
from ..language.definition import Definition
from ..language.kernels import Kernel, Pointer
from ..language.types import Type, i32, i64, u32, u64, unsigned
from ..language.values import TraceError, Value, call_named

SHARED_BYTES = 48 << 10

_GLOBAL, _SHARED = 1, 3

# The driver compiles PTX for any later GPU, and our kernels need nothing newer than these.
_CAPABILITIES = (90, 80, 70, 60, 50)


class GridKernel(Kernel):
    """What the real and the simulated GPU have in common."""

    shared_bytes = 0

    def reserve_shared(self, size: int) -> int:
        """The offset of `size` more bytes of shared memory."""
        offset = self.shared_bytes
        self.shared_bytes += -(-size // 16) * 16
        if self.shared_bytes > SHARED_BYTES:
            raise TraceError(
                f"a block has {SHARED_BYTES:,} shared bytes, not {self.shared_bytes:,}"
            )
        return offset


class CudaKernel(GridKernel):
    address_space = _GLOBAL
    converts_float16 = True

    def __init__(self, function: Any, threads: int, capability: int) -> None:
        super().__init__(function)
        self.threads, self.copies_to_shared, self._copying = threads, capability >= 80, False
        self.block, self.blocks, self.thread = map(self._register, ("ctaid", "nctaid", "tid"))

    def _register(self, name: str, axis: str = "x") -> Value:
        read = call_named(self.builder, f"llvm.nvvm.read.ptx.sreg.{name}.{axis}", u32.llvm)
        return Value(self.builder, read, u32)

    def for_storing(self, value: Value, align: int) -> Value:
        size = math.gcd(value.type.size, 8)
        if align >= size:
            return value
        # CUDA 13.0's assembler converts a float to an integer where its low bytes alone are stored.
        # An XOR with a value that is zero only at run time hides the float from it.
        zero = (0 - self._register("ctaid", "y").to(u64)).to(unsigned(size))
        return value.bits_as(unsigned(size).vector(value.type.size // size)) ^ zero

    def shared(self, type: Type, count: int) -> Pointer:
        name = f"tile{self.reserve_shared(type.size * count)}"
        tile = ir.GlobalVariable(self.builder.module, ir.ArrayType(type.llvm, count), name, _SHARED)
        tile.linkage, tile.align = "internal", 16
        tile.type = ir.PointerType(addrspace=_SHARED)
        return Pointer(self, tile, type)

    def rsqrt_estimate(self, x: Value) -> tuple[Value, int]:
        name = f"llvm.nvvm.rsqrt.approx.ftz.{'f' if x.type.bits == 32 else 'd'}"
        estimate = call_named(self.builder, name, x.type.llvm, x.llvm)
        return Value(self.builder, estimate, x.type), 22 if x.type.bits == 32 else 20

    def start_copy(
        self, shared: Pointer, src: Pointer, size: int, whole_line: bool = False
    ) -> None:
        # Only 16-byte copies can bypass L1.
        cache, hint = "cg" if size == 16 else "ca", ".L2::128B" * whole_line
        self._assemble(f"cp.async.{cache}.shared.global{hint} [$0], [$1], {size};", shared, src)
        self._copying = True

    def prefetch(self, pointer: Pointer) -> None:
        self._assemble("prefetch.global.L2 [$0];", pointer)

    def _assemble(self, text: str, *pointers: Pointer) -> None:
        """An instruction for which LLVM has no intrinsic, or none for all our GPUs."""
        signature = ir.FunctionType(ir.VoidType(), [i64.llvm] * len(pointers))
        addresses = [pointer.address.llvm for pointer in pointers]
        self.builder.asm(signature, text, ",".join("l" * len(pointers)), addresses, True)

    def limit_registers(self, count: int) -> None:
        set.add(self.builder.function.attributes, f'"nvvm.maxnreg"="{count}"')

    def barrier(self) -> None:
        if self._copying:
            call_named(self.builder, "llvm.nvvm.cp.async.wait.all", ir.VoidType())
        name = "llvm.nvvm.barrier.cta.sync.aligned.all"
        call_named(self.builder, name, ir.VoidType(), i32.llvm(0))


def ptx(definition: Definition, capability: int) -> tuple[str, bytes]:
    """A kernel's name and PTX, for a GPU of a compute capability such as 90."""
    chosen = next((known for known in _CAPABILITIES if known <= capability), None)
    if chosen is None:
        raise DeviceError(f"compute capability {capability / 10} is too old; 5.0 is the least")
    # The hint in `start_copy` needs a later PTX than LLVM would choose for capability 8.0.
    machine = Machine("nvptx64-nvidia-cuda", f"sm_{chosen}", "+ptx78")
    module = machine.module()
    arguments = ir.ArrayType(i64.llvm, max(1, len(definition.fixed) + definition.words))
    signature = ir.FunctionType(ir.VoidType(), [arguments.as_pointer()])
    entry = ir.Function(module, signature, definition.name)
    entry.calling_convention = "ptx_kernel"
    entry.args[0].add_attribute("byval")
    entry.args[0].attributes.align = 8
    # llvmlite's list of attributes lacks this one, which tells the assembler the block's size.
    set.add(entry.attributes, f'"nvvm.reqntid"="{definition.threads}"')
    k = CudaKernel(entry, definition.threads, chosen)
    definition.trace_packed(k, entry.args[0])
    k.builder.ret_void()
    return translate(module, entry, machine)
