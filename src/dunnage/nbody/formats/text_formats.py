"""The text formats of particle files, and telling them apart."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..bodies import Bodies
from .columns import named_columns
from .spelling import names_all_columns, number_in
from .text import Text

TEXT_FORMATS = ("stoa", "table", "nbabel", "aarseth", "phi-gpu")

_TIME = re.compile(r'[\s"]*#\s*time\s*=\s*([^\s,;"]+(?:,[0-9][^\s,;"]*)?)')
# McLuster's table, with stellar evolution.
_LONG_ROW = 21


def read_text(
    path: Path, format: str | None, columns: tuple[list[int], int] | None
) -> tuple[Bodies, list[str]]:
    text = Text(path, quickly=True)
    try:
        return _interpreted(text, format, columns)
    except ValueError:
        if text.has_lines:
            raise
    return _interpreted(Text(path, quickly=False), format, columns)


def _interpreted(
    text: Text, format: str | None, columns: tuple[list[int], int] | None
) -> tuple[Bodies, list[str]]:
    # Only a table starts with a full row, so only there can names above the data be columns.
    is_table = format in (None, "table", "nbabel") and (
        not len(text.counts)
        or text.written_counts[0] >= 4
        or any(names_all_columns(line) and not comment for _, line, comment in text.preamble)
    )
    named, notes = named_columns(text, format) if is_table and not columns else None, []
    if named is not None and (format or len(text.counts) < 2 or not _looks_like(text, "aarseth")):
        format, bodies = "table", _rows(text, 0, *named, ragged=True)
    elif text.has_header and not len(text.values):
        format, bodies = "table", _rows(text, 0, list(range(7)), 7)
    elif not len(text.values):
        raise ValueError(f"{text.path} holds no numbers")
    elif columns:
        width, places = int(text.counts.max()), [place - text.front for place in columns[0]]
        if text.written_counts.max() == columns[1] and 0 <= min(places) <= max(places) < width:
            columns = places, width  # It counts the empty columns at the edges.
        if width != columns[1]:
            cause = f"this row has {width} values, but columns names {columns[1]}"
            text.refuse(text.lines[text.counts.argmax()], f"{cause}; _ stands for one to skip")
        format, bodies = "table", _rows(text, 0, *columns, ragged=True)
    else:
        format, bodies = (format, _READERS[format](text, True)) if format else _recognised(text)
    for _, line, _ in text.preamble:
        if format in ("table", "nbabel") and (match := _TIME.match(line)):
            time = number_in(match[1].replace(",", "."))
            bodies.time = time if time is not None and math.isfinite(time) else 0.0
    if any(re.search("msun.*pc.*km/?s", line.lower()) for _, line, _ in text.preamble):
        notes.append("its units are Msun, pc and km/s, in which G is 0.00430092")
    if format == "aarseth" and text.values[4] >= 0:
        notes.append(f"its header asks for an eps of {text.values[4] ** 0.5:.6g}")
    return bodies, notes


def _count(text: Text, place: int) -> int:
    if place >= len(text.values):
        text.refuse(text.lines[-1], "the file is cut off in its header")
    value = float(text.check(np.array([place]))[0])
    if value < 0 or value % 1:
        text.refuse(
            text.line_of(place),
            f"the number of bodies must be whole and not negative, not {value:g}",
        )
    if value > 1e18:
        text.refuse(text.line_of(place), f"no file holds {value:g} bodies")
    return int(value)


def _header(text: Text, size: int) -> NDArray[Any]:
    if len(text.values) < size:
        text.refuse(text.lines[-1], "the file is cut off in its header")
    return text.check(np.arange(size))


def _wrong_count(text: Text, count: int, needed: int) -> None:
    """Refuse a file that does not have the numbers that its count of bodies takes."""
    text.check(np.arange(len(text.values)))
    if len(text.values) < needed:
        text.refuse(
            text.lines[-1],
            f"the file ends after {len(text.values):,} numbers, but the {count:,} bodies of its "
            f"header take {needed:,}; it is cut off, or the count is wrong",
        )
    text.refuse(
        text.line_of(needed),
        f"the {count:,} bodies of the header end here, but {len(text.values) - needed:,} more "
        "numbers follow; the count is wrong, or the file is cut off in a later part",
    )


def _bodies(text: Text, places: NDArray[Any], time: float = 0.0) -> Bodies:
    """Bodies from the indices in `text.values` of each one's mass, position and velocity."""
    values = text.check(places)
    mass = text.check(places[:, 0], are_masses=True)
    return Bodies(mass, values[:, 1:4].copy(), values[:, 4:].copy(), float(time))


def _rows(
    text: Text,
    first: int,
    columns: list[int],
    width: int,
    time: float = 0.0,
    *,
    ragged: bool = False,
) -> Bodies:
    """Rows of `width` values. Those that are `ragged` may leave out columns that we do not need."""
    counts = text.counts[first:]
    # Without a delimiter, nothing shows which column a short row lacks.
    least = max(columns) + 1 if ragged and text.dialect.delimiter else width
    if ragged and len(counts) and columns == list(range(7)) and counts.min() == counts.max() >= 7:
        least = 7
    written = text.written_counts[first:]
    short = written < written.max(initial=0) if least < width else False
    wrong = np.flatnonzero((counts < least) | (counts > width) | short)
    if len(wrong):
        row = first + int(wrong[0])
        if not ragged or width == len(columns):
            text.check(np.arange(text.starts[row] + text.counts[row]))
        cut = "; the file is cut off" if row == len(text.counts) - 1 and counts[-1] < width else ""
        text.refuse(
            text.lines[row], f"this row has {text.counts[row]} values, and should have {width}{cut}"
        )
    if len(counts) and counts.min() == counts.max():
        # The usual case needs no index of each value's place.
        table = text.values[text.starts[first] :].reshape(len(counts), -1)
        mass, *vectors = (table.take(at, 1) for at in (columns[0], columns[1:4], columns[4:]))
        if all(np.isfinite(each).all() for each in (mass, *vectors)) and mass.min() >= 0:
            return Bodies(mass, vectors[0], vectors[1], float(time))
    return _bodies(text, text.starts[first:, None] + np.array(columns), time)


def _usual_width(text: Text) -> int:
    return int(np.bincount(text.counts[:-1] if len(text.counts) > 1 else text.counts).argmax())


def _table(text: Text, named: bool) -> Bodies:
    return _rows(text, 0, list(range(7)), max(_usual_width(text), 7))


def _nbabel(text: Text, named: bool) -> Bodies:
    ids = text.values[text.starts]
    # Masses in physical units are whole numbers too.
    small = np.abs(ids) < 1 << 31
    if not named and not (
        (ids == -1).all()
        or (len(np.unique(ids)) == len(ids) and small.all() and not (ids % 1).any())
    ):
        text.check(text.starts)
        text.refuse(
            text.lines[0],
            "rows of 8 values have no names, and the first column is not clearly of ids; give "
            "format 'nbabel' if it is, or 'table' if it holds the masses",
        )
    return _rows(text, 0, list(range(1, 8)), 8)


def _aarseth(text: Text, named: bool) -> Bodies:
    count = _count(text, 0)
    if len(text.values) != len(_header(text, 5)) + 7 * count:
        if text.counts[0] == 5 and _usual_width(text) == 7:
            _rows(text, 1, list(range(7)), 7)
        _wrong_count(text, count, 5 + 7 * count)
    return _bodies(text, 5 + np.arange(7 * count).reshape(count, 7))


def _phi_gpu(text: Text, named: bool) -> Bodies:
    count, time = _count(text, 1), _header(text, 3)[2]
    bodies = _rows(text, int(np.searchsorted(text.starts, 3)), list(range(1, 8)), 8, time)
    if len(bodies) != count or len(text.values) != 3 + 8 * count:
        _wrong_count(text, count, 3 + 8 * count)
    return bodies


def _stoa(text: Text, named: bool) -> Bodies:
    """The first frame. The rest of the file must be further blocks and frames."""
    count, (_, dimensions, time), values = _count(text, 0), _header(text, 3), text.values
    if dimensions != 3:
        text.refuse(text.line_of(1), f"the dimension must be 3, not {dimensions:g}")
    # After the seven numbers of each body may come its potential, its acceleration, or both.
    frames, seen, more = [0], set(), False
    while frames and len(values) not in seen:
        start = frames.pop()
        for end in (start + 3 + int(values[start]) * each for each in (7, 8, 10, 11)):
            opens = (
                end + 3 <= len(values)
                and values[end + 1] == 3
                and values[end] >= 0
                and not values[end] % 1
            )
            frames += [end] * bool(opens and end not in seen)
            seen.add(end)
            more = more or (not start and end == 3 + 7 * count and bool(opens))
    if len(values) not in seen:
        _wrong_count(text, count, 3 + 7 * count)
    text.check(np.arange(len(values)))
    blocks = 3 + count * np.array([1, 4, 7])
    if not (named or more or len(values) == blocks[-1] or np.isin(blocks, text.starts).all()):
        text.refuse(
            text.line_of(blocks[-1]),
            f"more numbers follow the {count:,} bodies. Either the count is wrong, or they are "
            "potentials or accelerations; if so, give format 'stoa'",
        )
    triples = np.arange(3 * count).reshape(count, 3)
    return _bodies(
        text,
        np.column_stack([3 + np.arange(count), blocks[0] + triples, blocks[1] + triples]),
        time,
    )


# Each takes the text, and whether the caller has named the format.
_READERS: dict[str, Callable[[Text, bool], Bodies]] = {
    "phi-gpu": _phi_gpu,
    "aarseth": _aarseth,
    "table": _table,
    "nbabel": _nbabel,
    "stoa": _stoa,
}


def _looks_like(text: Text, format: str) -> bool:
    first, width = text.counts[:4].tolist(), _usual_width(text)
    whole = text.values[0] >= 0 and float(text.values[0]).is_integer()
    if format == "phi-gpu":
        return bool(first == [1, 1, 1, 8] or (first == [1, 1, 1] and text.values[1] == 0))
    if format == "aarseth":
        return bool(
            whole
            and first[0] == 5
            and (first[1:2] == [7] or len(text.values) == 5 + 7 * text.values[0])
        )
    if format == "stoa":
        return bool(whole and len(text.values) > 1 and text.values[1] == 3) or first[:3] == [
            1
        ] * len(first[:3])
    return first[0] > 5 and width in ((8,) if format == "nbabel" else (7, _LONG_ROW))


def _recognised(text: Text) -> tuple[str, Bodies]:
    fits, errors = {}, []
    for format, reader in _READERS.items():
        if _looks_like(text, format):
            try:
                fits[format] = reader(text, False)
            except ValueError as error:
                errors.append(ValueError(f"{error} (read as {format!r}; format names another)"))
    if len(fits) > 1:
        names = " and as ".join(map(repr, fits))
        raise ValueError(
            f"{text.path} is ambiguous: its numbers fit both as {names}; give the format"
        )
    if fits:
        return fits.popitem()
    if errors:
        raise errors[0]
    text.check(np.arange(len(text.values)))
    text.refuse(
        text.lines[0],
        f"no known format starts with a row of {text.counts[0]} values and goes on with "
        f"{_usual_width(text)}; name the columns mass, x, y, z, vx, vy, vz, "
        "or give columns or the format",
    )
