"""Finding the columns of a table from a row of names above it."""

import re
from collections.abc import Sequence

from .spelling import NAMES, are_names, bare_names, meanings, mentions, spelled_out
from .text import Text

_OF_UNITS = re.compile(r"\W*(?:\w+ )?units?\b", re.IGNORECASE)
# As in "2 atoms", or "0.0 10.0 box".
_SETTING = re.compile(r"\s*[-+]?\.?[0-9][-+0-9.eE]*\s+\S")


def _words(text: Text, line: str) -> list[str]:
    """The names in a line, which may have another delimiter than the data."""
    line = bare_names(line)
    ways = [text.dialect.cells(line)[text.front :]]
    ways += (
        [w for w in re.split(between, line) if w.strip()] for between in ("[,;\t]", r"[\s,;]+")
    )
    words = max(ways, key=lambda words: len(set(meanings(words)) - {None}))
    while words and not words[-1].strip():
        words.pop()
    return words


def given_columns(columns: str | Sequence[str]) -> tuple[list[int], int]:
    """As `named_columns`, from the user's own list."""
    words = (
        columns.replace(",", " ").split() if isinstance(columns, str) else list(map(str, columns))
    )
    names = meanings(words)
    for word, name in zip(words, names, strict=True):
        if name is None and word != "_":
            raise ValueError(
                f"columns takes m, x, y, z, vx, vy, vz, and _ to skip one, not {word!r:.60}"
            )
    for name in NAMES:
        if names.count(name) != 1:
            raise ValueError(f"columns must name {name} once, not {names.count(name)} times")
    return [names.index(name) for name in NAMES], len(names)


def named_columns(text: Text, format: str | None) -> tuple[list[int], int] | None:
    """The columns of mass, x, y, z, vx, vy and vz, and how many there are, if a row names them."""
    width = int(text.counts.max(initial=0))
    for number, line, is_comment in reversed(text.preamble):
        if is_comment and format == "nbabel":
            continue
        names = meanings(_words(text, line))
        found = [name for name in names if name]
        if is_comment and width and len(names) > width and not any(names[:-width]):
            names = names[-width:]  # As in "# columns are id m x y z vx vy vz".
        if text.has_row_names and len(names) == width - 1:
            names.insert(0, None)
        if set(found) == set(NAMES):
            if (
                names[:7] == list(NAMES)
                and width <= len(names)
                and (not is_comment or width != 8 or len(names) == 8)
            ):
                return list(range(7)), len(names)
            if len(found) > 7:
                text.refuse(number, f"two columns are named for {max(NAMES, key=found.count)}")
            if width == 7 and (is_comment or len(names) == 7):
                return [found.index(name) for name in NAMES], 7
            if is_comment and width != len(names) and found == list(NAMES):
                return None
            return [names.index(name) for name in NAMES], len(names)
        if not format and len(set(found)) >= 3 and len(names) == width:
            missing = ", ".join(name for name in NAMES if name not in found)
            text.refuse(
                number,
                f"no column is named {missing}; name them {', '.join(NAMES)}, or give format "
                "'table' if they come in that order, or else columns",
            )
    if not format and (spoken := _described_columns(text, width)) is not None:
        return spoken
    if not format:
        _check_understood(text, width)
    return None


def _check_understood(text: Text, width: int) -> None:
    """Refuse if the lines above the data may give the columns another order than the default."""
    for number, line, is_comment in text.preamble:
        words, is_last = _words(text, line), number == text.preamble[-1][0]
        if len(words) == width >= 7 and ((is_last and not is_comment) or are_names(words)):
            text.refuse(
                number,
                f"this may name the columns, but not as {', '.join(NAMES)}; rename them, or give "
                "format 'table' if they come in that order, or 'nbabel' if an id comes first, "
                "or columns",
            )
    settings = [
        n for n, line, is_comment in text.preamble if not is_comment and _SETTING.match(line)
    ]
    if len(settings) > 2:
        text.refuse(
            settings[0],
            "this and later lines above the rows look like another program's header, which may "
            "give the columns other meanings; name them in a row, or give columns or the format",
        )


def _described_columns(text: Text, width: int) -> tuple[list[int], int] | None:
    """The columns, if a line lists them with words such as "position".

    Prose never decides the order. If it suggests an unusual one, the file is refused.
    """
    lines = [line for _, line, _ in text.preamble if not _OF_UNITS.match(line)]
    for line in reversed(lines):
        for spelling in (line, re.sub(r"[][()/:]", " ", line)):
            names = spelled_out(spelling)
            if sorted(filter(None, names)) == sorted(NAMES):
                in_order = list(filter(None, names)) == list(NAMES)
                if len(names) == width and not (in_order and names[-7:] != list(NAMES)):
                    return [names.index(name) for name in NAMES], width
                if in_order:
                    return None
    order = mentions(" ".join(lines))
    if len(order) == 3 and order[0] != "mass" and width >= 7:
        masses = text.values[(text.starts + text.counts - 7 + 3 * order.index("mass")).clip(0)]
        if (masses >= 0).all() and masses.any():
            text.refuse(
                text.preamble[-1][0],
                f"the text above the data speaks of {', '.join(order)}, in that order; name each "
                f"column in a row, or give columns, or format 'table' if they are "
                f"{', '.join(NAMES)}",
            )
    return None
