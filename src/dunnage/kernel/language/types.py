"""The types of the kernel language."""

from typing import Any, NamedTuple

from llvmlite import ir


class Type(NamedTuple):
    """A scalar ("int", "uint", "float", "bfloat" or "bool"), or a vector of several."""

    kind: str
    bits: int
    lanes: int = 1

    @property
    def size(self) -> int:
        """The bytes that a value takes in memory."""
        return self.bits * self.lanes // 8

    @property
    def scalar(self) -> "Type":
        return Type(self.kind, self.bits)

    @property
    def is_half(self) -> bool:
        """Whether this is float16 or bfloat16, which compute in float32 and round the result."""
        return self.bits == 16 and self.kind in ("float", "bfloat")

    def vector(self, lanes: int) -> "Type":
        return Type(self.kind, self.bits, lanes)

    @property
    def llvm(self) -> Any:
        if self.kind == "float" and not self.is_half:
            scalar = ir.FloatType() if self.bits == 32 else ir.DoubleType()
        else:
            scalar = ir.IntType(self.bits)
        return scalar if self.lanes == 1 else ir.VectorType(scalar, self.lanes)

    @property
    def suffix(self) -> str:
        """How the name of an intrinsic spells this type."""
        scalar = f"{'f' if self.kind == 'float' else 'i'}{self.bits}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    def __repr__(self) -> str:
        return f"{self.kind}{self.bits}" + (f"x{self.lanes}" if self.lanes > 1 else "")


def unsigned(size: int) -> Type:
    """The unsigned integer of `size` bytes."""
    return Type("uint", 8 * size)


def signed(size: int) -> Type:
    """The signed integer of `size` bytes."""
    return Type("int", 8 * size)


boolean = Type("bool", 1)
u8, u16, u32, u64, u128 = (unsigned(size) for size in (1, 2, 4, 8, 16))
i32, i64 = signed(4), signed(8)
f16, bf16 = Type("float", 16), Type("bfloat", 16)
f32, f64 = Type("float", 32), Type("float", 64)
