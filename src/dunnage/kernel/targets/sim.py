"""The simulated GPU's target: the GPU's kernels, compiled for the host.

Each thread is a coroutine that a barrier suspends. A block resumes its threads in turn, in
another order after each barrier, so that a missing barrier gives wrong bytes.
"""

from typing import Any

from llvmlite import ir

from ..language.definition import Definition
from ..language.kernels import POINTER, Pointer
from ..language.types import Type, boolean, i32, i64, u8, u32, u64
from ..language.values import Value, call_named
from .cuda import GridKernel
from .host import HostKernel, expose, host_machine, load

_VOID = ir.VoidType()
_NULL = ir.Constant(POINTER, None)
_JUNK = 0xA5


class _TokenType(ir.Type):  # type: ignore[misc]
    null = "none"

    def _to_string(self) -> str:
        return "token"


_TOKEN = _TokenType()
_NO_TOKEN = ir.Constant(_TOKEN, None)


class SimKernel(GridKernel):
    """One thread: (arguments, shared memory, faults, block, blocks, thread)."""

    copies_to_shared = True

    def __init__(self, function: Any, threads: int) -> None:
        super().__init__(function)
        self.threads = threads
        self._function = function
        _, self._shared, self._faults, *place = function.args
        self.block, self.blocks, self.thread = (Value(self.builder, word, u32) for word in place)
        self._start = self.builder.block
        body = function.append_basic_block()
        self.builder.position_at_end(body)
        self._body = body
        self._exits: tuple[Any, Any] | None = None

    def promised_alignment(self, pointer: Pointer, align: int) -> int:
        if align > 1:
            # Noted and reported afterwards, since a real trap would end the process.
            faults = self.builder.load(self._faults, typ=i64.llvm)
            odd = pointer.address & (align - 1)
            self.builder.store(self.builder.or_(faults, odd.llvm), self._faults)
        return 1

    def shared(self, type: Type, count: int) -> Pointer:
        return (Pointer(self, self._shared) + self.reserve_shared(type.size * count)).of(type)

    def rsqrt_estimate(self, x: Value) -> tuple[Value, int]:
        if x.type.bits == 32:
            return super().rsqrt_estimate(x)
        # As coarse as the real one, which gives only a float64's upper half.
        return ((1.0 / x.sqrt()).bits_as(i64) & -(1 << 32)).bits_as(x.type), 20

    def start_copy(
        self, shared: Pointer, src: Pointer, size: int, whole_line: bool = False
    ) -> None:
        shared.store(src.load(u32.vector(size // 4), size), size)

    def barrier(self) -> None:
        self._suspend(final=False)

    def _suspend(self, *, final: bool) -> None:
        if self._exits is None:
            self._exits = (self._function.append_basic_block(), self._function.append_basic_block())
        suspended, destroyed = self._exits
        state = call_named(
            self.builder, "llvm.coro.suspend", u8.llvm, _NO_TOKEN, boolean.llvm(final)
        )
        resumed = self._function.append_basic_block()
        switch = self.builder.switch(state, suspended)
        switch.add_case(u8.llvm(0), resumed)
        switch.add_case(u8.llvm(1), destroyed)
        self.builder.position_at_end(resumed)

    def close(self) -> bool:
        """Finish the function, and say whether it is a coroutine."""
        builder = self.builder
        if self._exits is None:
            builder.ret(_NULL)
            builder.position_at_end(self._start)
            builder.branch(self._body)
            return False
        self._suspend(final=True)
        builder.unreachable()
        suspended, destroyed = self._exits
        set.add(self._function.attributes, "presplitcoroutine")
        for name in ("aligned_alloc", "free"):
            expose(name)

        builder.position_at_end(self._start)
        identity = call_named(builder, "llvm.coro.id", _TOKEN, i32.llvm(64), _NULL, _NULL, _NULL)
        size = Value(builder, call_named(builder, "llvm.coro.size.i64", i64.llvm), i64)
        frame = call_named(
            builder, "aligned_alloc", POINTER, i64.llvm(64), ((size + 63) & -64).llvm
        )
        handle = call_named(builder, "llvm.coro.begin", POINTER, identity, frame)
        builder.branch(self._body)

        builder.position_at_end(destroyed)
        frame = call_named(builder, "llvm.coro.free", POINTER, identity, handle)
        call_named(builder, "free", _VOID, frame)
        builder.branch(suspended)

        builder.position_at_end(suspended)
        call_named(builder, "llvm.coro.end", _VOID, handle, boolean.llvm(0), _NO_TOKEN)
        builder.ret(handle)
        return True


def grid_function(definition: Definition) -> int:
    """The address of a C function (arguments, blocks) that runs a whole grid.

    It returns 0, unless some access was not aligned as promised.
    """
    module = host_machine().module()
    signature = ir.FunctionType(POINTER, [POINTER] * 3 + [u32.llvm] * 3)
    one_thread = ir.Function(module, signature, "one_thread")
    one_thread.linkage = "internal"
    one_thread.attributes.add("noinline")
    traced = SimKernel(one_thread, definition.threads)
    definition.trace_packed(traced, one_thread.args[0])
    has_barriers = traced.close()

    entry = ir.Function(module, ir.FunctionType(i64.llvm, [POINTER, u32.llvm]), definition.name)
    k = HostKernel(entry)
    arguments, blocks = entry.args[0], Value(k.builder, entry.args[1], u32)
    shared = k.shared(u64, traced.shared_bytes // 8 + 2)
    handles, faults = k.stack(i64, definition.threads), k.stack(i64, 1)
    faults[0] = 0
    # Backwards, since no kernel may count on the order of its blocks.
    for turn in k.range(0, blocks):
        for word in k.range(0, traced.shared_bytes // 8):
            shared[word] = int.from_bytes([_JUNK] * 8)
        for thread in k.range(k.constant(0, u32), definition.threads):
            place = ((blocks - 1 - turn).llvm, blocks.llvm, thread.llvm)
            handle = k.builder.call(one_thread, [arguments, shared.llvm, faults.llvm, *place])
            handles[thread] = Pointer(k, handle).address
        if has_barriers:
            _resume_until_done(k, handles, definition.threads)
    k.finish()
    k.builder.ret(faults[0].llvm)
    return load(module, entry)


def _resume_until_done(k: HostKernel, handles: Pointer, threads: int) -> None:
    backwards = k.variable(1, boolean)
    with k.loop() as loop:
        resumed = k.variable(0, boolean)
        for turn in k.range(0, threads):
            handle = k.pointer(handles[backwards.value.select(threads - 1 - turn, turn)]).llvm
            done = call_named(k.builder, "llvm.coro.done", boolean.llvm, handle)
            with k.when(~Value(k.builder, done, boolean)):
                call_named(k.builder, "llvm.coro.resume", _VOID, handle)
                resumed.value = 1
        loop.leave_if(~resumed.value)
        backwards.value = ~backwards.value
    for thread in k.range(0, threads):
        call_named(k.builder, "llvm.coro.destroy", _VOID, k.pointer(handles[thread]).llvm)
