"""Moving a graph's values between memory and registers."""

from collections.abc import Sequence

from ...expressions import component_type
from ...kernel import Pointer, Type, Value, boolean, u8, unsigned

Parts = tuple[Value, ...]


def stored_type(code: str) -> tuple[Type, int]:
    """The type of an element's parts in memory, and how many it has."""
    return u8 if code == "b1" else component_type(code), 1 + (code[0] == "c")


def as_computed(parts: Sequence[Value], code: str) -> Parts:
    return tuple(part.to(boolean) if code == "b1" else part for part in parts)


def as_stored(parts: Parts) -> Parts:
    return tuple(part.to(u8) if part.type.kind == "bool" else part for part in parts)


def constant(words: Pointer, code: str, lanes: int) -> Parts:
    type, count = stored_type(code)
    # Load whole words, since a GPU reads those straight from the kernel's arguments.
    places = (divmod(n * type.bits, 64) for n in range(count))
    parts = ((words[at] >> shift).to(unsigned(type.size)).bits_as(type) for at, shift in places)
    return tuple(part.repeated(lanes) for part in as_computed(list(parts), code))


def load_vector(pointer: Pointer, type: Type, count: int, lanes: int) -> Parts:
    """Load `lanes` consecutive elements, as one vector for each of their `count` parts."""
    if lanes == 1:
        return tuple((pointer + n * type.size).load(type) for n in range(count))
    whole = pointer.load(type.vector(count * lanes))
    if count == 1:
        return (whole,)
    return tuple(whole.shuffle(range(n, count * lanes, count)) for n in range(count))


def store_vector(pointer: Pointer, parts: Sequence[Value], *, streaming: bool = False) -> None:
    type = parts[0].type
    if type.lanes == 1:
        for n, part in enumerate(parts):
            (pointer + n * type.size).store(part)
        return
    mixed = [lane + half for lane in range(type.lanes) for half in (0, type.lanes)]
    whole = parts[0] if len(parts) == 1 else parts[0].shuffle(mixed, parts[1])
    pointer.store(whole, min(whole.type.size, 64) if streaming else 1, streaming=streaming)
