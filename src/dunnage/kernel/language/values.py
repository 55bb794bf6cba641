"""Values inside a kernel. Their operators emit instructions, and compute nothing."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NoReturn, TypeAlias

from llvmlite import ir

from . import half_floats
from .types import Type, boolean, f32, f64, i32

Operand: TypeAlias = "Value | int | float"

# For each operator, the builder's method for signed, unsigned and floating-point values.
_ARITHMETIC = {
    "+": ("add", "add", "fadd"),
    "-": ("sub", "sub", "fsub"),
    "*": ("mul", "mul", "fmul"),
    "/": (None, None, "fdiv"),
    "//": ("sdiv", "udiv", None),
    "%": ("srem", "urem", None),
    "<<": ("shl", "shl", None),
    ">>": ("ashr", "lshr", None),
    "&": ("and_", "and_", None),
    "|": ("or_", "or_", None),
    "^": ("xor", "xor", None),
}
_COLUMN = {"int": 0, "uint": 1, "bool": 1, "float": 2}


class TraceError(TypeError):
    """A kernel asked for something that the language does not have."""


def _operator(symbol: str, reflected: bool = False) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", operand: Operand) -> "Value":
        if self.type.is_half:
            return apply(self.to(f32), self.like(operand).to(f32)).to(self.type.scalar)
        method = _ARITHMETIC[symbol][_COLUMN[self.type.kind]]
        if method is None:
            raise TraceError(f"{self.type} has no operator {symbol}")
        left, right = self, self.like(operand)
        if reflected:
            left, right = right, left
        return self._same(getattr(self.builder, method)(left.llvm, right.llvm))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", operand: Operand) -> "Value":
        if self.type.is_half:
            return apply(self.to(f32), self.like(operand).to(f32))
        builder, kind = self.builder, self.type.kind
        if kind == "float":
            compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        else:
            compare = builder.icmp_signed if kind == "int" else builder.icmp_unsigned
        result = compare(symbol, self.llvm, self.like(operand).llvm)
        return Value(builder, result, boolean.vector(self.type.lanes))

    return apply


class Value:
    """A scalar or a vector. Integers wrap, and divide towards zero, as in C."""

    __slots__ = ("builder", "llvm", "type")

    def __init__(self, builder: Any, llvm: Any, type: Type) -> None:
        self.builder = builder
        self.llvm = llvm
        self.type = type

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __lshift__, __rlshift__ = _operator("<<"), _operator("<<", True)
    __rshift__ = _operator(">>")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        if self.type.is_half:
            return self._same(self.builder.xor(self.llvm, self.like(-0.0).llvm))
        return self._same(self.builder.fneg(self.llvm)) if self.type.kind == "float" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> NoReturn:
        raise TraceError("a kernel's value is unknown while it is traced; use k.when or select")

    def _same(self, llvm: Any) -> "Value":
        return Value(self.builder, llvm, self.type)

    def like(self, operand: Operand) -> "Value":
        """Give a Python number this value's type, or broadcast a scalar to this value's lanes."""
        return coerce(self.builder, operand, self.type)

    def to(self, scalar: Type) -> "Value":
        """The same number, lane by lane, in another type."""
        old, new = self.type, scalar.vector(self.type.lanes)
        if new.kind == "bool":
            return self != 0
        if old == new:
            return self
        if old.is_half or new.is_half:
            result: Value = (
                half_floats.widened(self).to(scalar)
                if old.is_half
                else half_floats.rounded(self, scalar)
            )
            return result
        if old.kind == "float" and new.kind != "float":
            method = "fptosi" if new.kind == "int" else "fptoui"
        elif new.kind == "float" and old.kind != "float":
            method = "sitofp" if old.kind == "int" else "uitofp"
        elif new.bits == old.bits:
            return Value(self.builder, self.llvm, new)
        elif new.kind == "float":
            method = "fpext" if new.bits > old.bits else "fptrunc"
        else:
            method = "trunc" if new.bits < old.bits else "sext" if old.kind == "int" else "zext"
        return Value(self.builder, getattr(self.builder, method)(self.llvm, new.llvm), new)

    def saturated(self, scalar: Type) -> "Value":
        """Truncate a float to an integer, clamped to the type's range. NaN gives 0."""
        value = self.to(f32) if self.type.is_half else self
        signed = scalar.kind == "int"
        low, above = -signed << (scalar.bits - 1), 1 << (scalar.bits - signed)
        if scalar.bits < 32:
            inside = (value == value).select(value, 0.0).maximum(low).minimum(above - 1)
            return inside.to(i32).to(scalar)
        inside = ((value > low) & (value < above)).select(value, 0.0).to(scalar)
        return (value >= above).select(above - 1, (value <= low).select(low, inside))

    def bits_as(self, type: Type) -> "Value":
        """The same bits as another type."""
        if type.bits * type.lanes != self.type.bits * self.type.lanes:
            raise TraceError(f"{self.type} and {type} differ in size")
        return Value(self.builder, self.builder.bitcast(self.llvm, type.llvm), type)

    def lane(self, lane: int) -> "Value":
        if self.type.lanes == 1:
            return self
        element = self.builder.extract_element(self.llvm, i32.llvm(lane))
        return Value(self.builder, element, self.type.scalar)

    def repeated(self, lanes: int) -> "Value":
        return coerce(self.builder, self, self.type.vector(lanes))

    def with_lane(self, lane: int, value: "Value") -> "Value":
        return self._same(self.builder.insert_element(self.llvm, value.llvm, i32.llvm(lane)))

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """A vector of the given lanes. Those of `other` are numbered after this one's."""
        mask = _mask(tuple(lanes))
        second = self if other is None else self.like(other)
        result = self.builder.shuffle_vector(self.llvm, second.llvm, mask)
        return Value(self.builder, result, self.type.vector(len(lanes)))

    def swap_bytes(self, width: int) -> "Value":
        """The value with each group of `width` bytes reversed."""
        if width == 1:
            return self
        size = self.type.size
        if width == 16:
            halves = self.swap_bytes(8).bits_as(Type("uint", 64, size // 8))
            return halves.shuffle([lane ^ 1 for lane in range(size // 8)]).bits_as(self.type)
        groups = self.bits_as(Type("uint", 8 * width, size // width))
        return groups._intrinsic("bswap").bits_as(self.type)

    def select(self, if_true: Operand, if_false: Operand) -> "Value":
        """`if_true` where this condition holds, else `if_false`. Two plain numbers give an i64."""
        typed = [v.type for v in (if_true, if_false) if isinstance(v, Value)]
        type = max(typed, key=lambda t: t.lanes, default=Type("int", 64))
        type = type.vector(max(type.lanes, self.type.lanes))
        choices = (coerce(self.builder, v, type).llvm for v in (if_true, if_false))
        return Value(self.builder, self.builder.select(self.llvm, *choices), type)

    def any(self) -> "Value":
        """Whether any lane of this condition holds."""
        return self if self.type.lanes == 1 else self.bits_as(Type("uint", self.type.lanes)) != 0

    def minimum(self, other: Operand) -> "Value":
        return (self < other).select(self, other)

    def maximum(self, other: Operand) -> "Value":
        return (self > other).select(self, other)

    def leading_zeros(self) -> "Value":
        return self._intrinsic("ctlz", boolean.llvm(0))

    def count_ones(self) -> "Value":
        return self._intrinsic("ctpop")

    def __abs__(self) -> "Value":
        return self._intrinsic("fabs", floats=True)

    def sign_bit(self) -> "Value":
        return self.bits_as(Type("int", self.type.bits, self.type.lanes)) < 0

    def with_sign_of(self, other: "Value") -> "Value":
        if self.type.is_half:
            return self.to(f32).with_sign_of(other.to(f32)).to(self.type.scalar)
        return self._intrinsic("copysign", other.llvm, floats=True)

    def floor(self) -> "Value":
        return self._intrinsic("floor", floats=True)

    def rint(self) -> "Value":
        return self._intrinsic("rint", floats=True)

    def sum_lanes(self) -> "Value":
        value = self
        while (half := value.type.lanes // 2) > 1:
            value = value.shuffle(range(half)) + value.shuffle(range(half, 2 * half))
        return value.lane(0) + value.lane(1) if half else value

    def sqrt(self) -> "Value":
        return self._intrinsic("sqrt", floats=True)

    def multiply_add(self, factor: Operand, term: Operand) -> "Value":
        """self * factor + term, fused where the hardware can."""
        if self.type.is_half:
            wide = (self.like(operand).to(f32) for operand in (factor, term))
            return self.to(f32).multiply_add(next(wide), next(wide)).to(self.type.scalar)
        return self._intrinsic("fmuladd", self.like(factor).llvm, self.like(term).llvm, floats=True)

    def _intrinsic(self, name: str, *more: Any, floats: bool = False) -> "Value":
        if floats and self.type.is_half:
            return self.to(f32)._intrinsic(name, floats=True).to(self.type.scalar)
        # LLVM ends the process on an operation that it cannot compile, so we check first.
        if floats != (self.type.kind == "float"):
            raise TraceError(f"{self.type} has no operation {name}")
        name = f"llvm.{name}.{self.type.suffix}"
        return self._same(call_named(self.builder, name, self.type.llvm, self.llvm, *more))


@lru_cache(maxsize=256)
def _mask(lanes: tuple[int, ...]) -> Any:
    return ir.Constant(i32.vector(len(lanes)).llvm, list(lanes))


def coerce(builder: Any, operand: Operand, type: Type) -> Value:
    if not isinstance(operand, Value) and type.is_half:
        return coerce(builder, operand, f64.vector(type.lanes)).to(type.scalar)
    if not isinstance(operand, Value):
        if not isinstance(operand, (int, float) if type.kind == "float" else int):
            raise TraceError(f"{operand!r} is not a number of type {type}")
        number = float(operand) if type.kind == "float" else int(operand) % (1 << type.bits)
        constant = number if type.lanes == 1 else [number] * type.lanes
        return Value(builder, ir.Constant(type.llvm, constant), type)
    if operand.type == type:
        return operand
    if operand.type != type.scalar:
        raise TraceError(f"{operand.type} is used where {type} is needed; convert it with to()")
    first = builder.insert_element(ir.Constant(type.llvm, None), operand.llvm, i32.llvm(0))
    return Value(builder, first, type).shuffle([0] * type.lanes)


def call_named(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an intrinsic or a C function, declaring it first if need be."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)
