"""The kernel language: memory, variables and control flow.

A kernel is a Python function that is run once, to trace it. Python's own loops and branches
shape the code, and `k.range` and `k.when` become the loops and branches of the compiled kernel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from .types import Type, boolean, f32, i32, i64, u8
from .values import Operand, TraceError, Value, call_named, coerce

POINTER = ir.PointerType()


class Pointer:
    """An address and the type stored there. Adding to it and indexing it count in that type."""

    __slots__ = ("k", "llvm", "type")

    def __init__(self, k: "Kernel", llvm: Any, type: Type = u8) -> None:
        self.k = k
        self.llvm = llvm
        self.type = type

    def of(self, type: Type) -> "Pointer":
        return Pointer(self.k, self.llvm, type)

    def __add__(self, count: Operand) -> "Pointer":
        if isinstance(count, int) and not count:
            return self
        count = count.to(i64) if isinstance(count, Value) else self.k.constant(count)
        moved = self.k.builder.gep(self.llvm, [count.llvm], source_etype=self.type.llvm)
        return Pointer(self.k, moved, self.type)

    @property
    def address(self) -> Value:
        return Value(self.k.builder, self.k.builder.ptrtoint(self.llvm, i64.llvm), i64)

    def __getitem__(self, index: Operand) -> Value:
        return (self + index).load(self.type, self.type.size)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        (self + index).store(self.k.constant(value, self.type), self.type.size)

    def load(self, type: Type, align: int = 1) -> Value:
        """The value here. The caller promises that the address is a multiple of `align`."""
        align = self.k.promised_alignment(self, align)
        return Value(
            self.k.builder, self.k.builder.load(self.llvm, align=align, typ=type.llvm), type
        )

    def store(self, value: Value, align: int = 1, *, streaming: bool = False) -> None:
        """Write here. A streaming store bypasses the cache, and needs `k.fence()` after it."""
        builder, value = self.k.builder, self.k.for_storing(value, align)
        if streaming and value.type.size >= 16:
            # LLVM has no streaming store of float16 vectors, and would see through a plain bitcast.
            floats = value.bits_as(f32.vector(value.type.size // 4))
            value = floats._intrinsic("arithmetic.fence", floats=True)
        store = builder.store(value.llvm, self.llvm, self.k.promised_alignment(self, align))
        if streaming:
            store.set_metadata("nontemporal", builder.module.add_metadata([i32.llvm(1)]))

    def prefetch(self) -> None:
        """Start bringing this address into the cache. Any address is harmless."""
        self.k.prefetch(self)

    # Atomic operations on the integer here give its old value, and order the accesses around them.

    def atomic_add(self, amount: Operand) -> Value:
        return self._atomic("add", amount)

    def atomic_swap(self, value: Operand) -> Value:
        return self._atomic("xchg", value)

    def atomic_load(self) -> Value:
        builder, type = self.k.builder, self.type
        return Value(
            builder, builder.load_atomic(self.llvm, "seq_cst", type.size, typ=type.llvm), type
        )

    def relaxed(self, operation: str, operand: Operand) -> Value:
        """An atomic "add", "min" or "max" with relaxed ordering, which is far quicker on a GPU."""
        return self._atomic(operation, operand, "monotonic")

    def _atomic(self, operation: str, operand: Operand, order: str = "seq_cst") -> Value:
        builder, value = self.k.builder, self.k.constant(operand, self.type).llvm
        return Value(builder, builder.atomic_rmw(operation, self.llvm, value, order), self.type)


class Words(Pointer):
    """As a kernel's last parameter: 64-bit integers that the launch passes by value."""


class Variable:
    """A value that loops and branches can change."""

    def __init__(self, k: "Kernel", initial: Value) -> None:
        self._k, self._type = k, initial.type
        self._slot = k.stack(initial.type, 1).llvm
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(
            self._k.builder, self._k.builder.load(self._slot, typ=self._type.llvm), self._type
        )

    @value.setter
    def value(self, value: Operand) -> None:
        self._k.builder.store(self._k.constant(value, self._type).llvm, self._slot)


class Loop(NamedTuple):
    """A loop that runs until it is left."""

    k: "Kernel"
    after: Any

    def leave_if(self, condition: Value) -> None:
        rest = self.k.builder.append_basic_block()
        self.k.builder.cbranch(self.k.constant(condition, boolean).llvm, self.after, rest)
        self.k.builder.position_at_end(rest)


class Kernel:
    """The kernel being traced.

    A launch runs `blocks` blocks of `threads` threads, and `block` and `thread` say which this
    is. On the CPU a block is one task for the thread pool, and has a single thread.
    """

    block: Value
    blocks: Value
    thread: Value
    threads = 1
    # The widest vector that one instruction moves.
    vector_bytes = 16
    address_space = 0
    # Whether an instruction converts between float16 and float32.
    converts_float16 = False
    # Whether `start_copy` works here. Unlike a load and a store, it takes no registers.
    copies_to_shared = False

    def __init__(self, function: Any) -> None:
        self._allocations = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._allocations.position_before(self._allocations.branch(self.builder.block))
        self.builder.converts_float16 = self.converts_float16
        self._end = function.append_basic_block()
        self._open = 0

    def finish(self) -> None:
        """Bring all paths to the kernel's end, where the target goes on."""
        if self._open:
            raise TraceError(
                "break and return cannot leave a traced loop; use k.loop or k.leave_if"
            )
        self.builder.branch(self._end)
        self.builder.position_at_end(self._end)

    def constant(self, number: Operand, type: Type = i64) -> Value:
        return coerce(self.builder, number, type)

    def variable(self, initial: Operand, type: Type = i64) -> Variable:
        return Variable(
            self, initial if isinstance(initial, Value) else self.constant(initial, type)
        )

    def pointer(self, address: Value, type: Type = u8) -> Pointer:
        """A pointer to the memory at an address."""
        llvm = self.builder.inttoptr(address.llvm, ir.PointerType(addrspace=self.address_space))
        return Pointer(self, llvm, type)

    def stack(self, type: Type, count: int) -> Pointer:
        """Room for `count` values that is private to this thread."""
        slot = self._allocations.alloca(type.llvm, count if count > 1 else None)
        slot.type = POINTER
        return Pointer(self, slot, type)

    def shared(self, type: Type, count: int) -> Pointer:
        """A tile of `count` values, aligned to 16 bytes, that the threads of a block share."""
        tile = self.stack(type, count)
        tile.llvm.align = 64
        return tile

    def start_copy(
        self, shared: Pointer, src: Pointer, size: int, whole_line: bool = False
    ) -> None:
        """Start to copy an aligned word of 4, 8 or 16 bytes into shared memory.

        The next barrier waits for it. With `whole_line`, the rest of its cache line is prefetched.
        """
        raise TraceError("this processor cannot copy straight to shared memory")

    def prefetch(self, pointer: Pointer) -> None:
        # The hints ask for a data read into L2, which can have the most misses outstanding.
        hints = (i32.llvm(hint) for hint in (0, 2, 1))
        call_named(self.builder, "llvm.prefetch.p0", ir.VoidType(), pointer.llvm, *hints)

    def limit_registers(self, count: int) -> None:
        """On a GPU, give each thread at most so many registers, so that more blocks run at once."""

    def barrier(self) -> None:
        """Wait until all threads of the block are here."""

    def fence(self) -> None:
        """Make this thread's earlier stores, streaming ones too, visible before later ones."""
        self.builder.fence("seq_cst")

    def rsqrt_estimate(self, x: Value) -> tuple[Value, int]:
        """The quickest 1 / sqrt(x) that this processor has, and how many of its bits are right."""
        return 1.0 / x.sqrt(), x.type.bits

    def lane_numbers(self, lanes: int) -> Value:
        """The vector 0, 1, 2 and so on."""
        type = i32.vector(lanes)
        return Value(self.builder, ir.Constant(type.llvm, list(range(lanes))), type)

    def promised_alignment(self, pointer: Pointer, align: int) -> int:
        return align

    def for_storing(self, value: Value, align: int) -> Value:
        """The value's bits, in a form that the target stores correctly at this alignment."""
        return value

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Run the body only if the condition holds."""
        with self.builder.if_then(self.constant(condition, boolean).llvm):
            yield

    def cases(self, condition: Value) -> Iterator[bool]:
        """An if-else. The body is traced twice: with True for one branch, then with False."""
        self._open += 1
        with self.builder.if_else(self.constant(condition, boolean).llvm) as branches:
            for holds, branch in zip((True, False), branches, strict=True):
                with branch:
                    yield holds
        self._open -= 1

    @contextmanager
    def loop(self) -> Iterator[Loop]:
        """Repeat the body until it leaves."""
        start, after = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.branch(start)
        self.builder.position_at_end(start)
        yield Loop(self, after)
        self.builder.branch(start)
        self.builder.position_at_end(after)

    def leave_if(self, condition: Value) -> None:
        """End this thread's work if the condition holds."""
        Loop(self, self._end).leave_if(condition)

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """A loop upwards from `start`, for as long as it is below `stop`."""
        typed = [bound.type for bound in (start, stop, step) if isinstance(bound, Value)]
        counter = self.variable(start, typed[0] if typed else i64)
        self._open += 1
        with self.loop() as loop:
            index = counter.value
            loop.leave_if(index >= stop)
            yield index
            counter.value = index + step
        self._open -= 1

    def parallel(self, count: Operand) -> Iterator[Value]:
        """A loop over [0, count) whose turns are shared among all blocks and threads."""
        first = self.block.to(i64) * self.threads + self.thread.to(i64)
        return self.range(first, count, self.blocks.to(i64) * self.threads)

    def call(
        self, function: Value | str, *arguments: "Pointer | Value", result: Type = i64
    ) -> Value:
        """Call compiled code by its address, or a function of the C or Python library by name."""
        raise TraceError("only kernels for the CPU can call functions")
