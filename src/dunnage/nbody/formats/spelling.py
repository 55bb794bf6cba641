"""How text files spell numbers, comments, cells and the names of columns."""

import csv
import re
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

NAMES = ("mass", "x", "y", "z", "vx", "vy", "vz")
NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.IGNORECASE)
BLANKS = ' \t\f\xa0",;|'

# Fortran writes D for E, and drops the letter from an exponent of three digits.
_NUMBER = re.compile(
    r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(?:[eEdDqQ]([+-]?[0-9]+)|([+-][0-9]{3}))?"
)
# A spreadsheet's #N/A or ####, an old C library's 1.#INF, 12% and "Star #1" are no comments.
_SIGN = r"(?:\#(?!N/A|[A-Z/0]+[!?]|\#*[,;\t][-+]?[0-9])|[%!]|//)"
_WHOLE_COMMENT = re.compile(rf'[\s"]*{_SIGN}')
_LATE_COMMENT = re.compile(rf'"[^"]*"|((?<=[0-9])\#|(?<=[0-9.,;])\s+{_SIGN}|\s{_SIGN}\s)')
_QUOTED = re.compile(r'"[^"]*"')
_WORD = re.compile(r'"([^"]*)"|([^\s"]+)')
_SEPARATORS = re.compile(r'[\s,;|"]+')
_NUMERALS = re.compile(r"[-+0-9.eEdD*\s,;]{24,}")

_DECORATION = re.compile(r"[\s_]*\[[^\]]*\]|[\s_]*\([^)0-9][^)]*\)|\([0-9]+\)|\b[0-9]+:")
_UNITS = ("kg", "g", "msun", "m", "cm", "km", "au", "pc", "kpc", "kms")
_MEANINGS = {
    **dict.fromkeys(("m", "mass", "masses"), "mass"),
    **{
        f"{kind}{n}": f"{'v' * (kind == 'v')}{axis}"
        for n, axis in enumerate("xyz", 1)
        for kind in "xv"
    },
    **{
        form.format(a): a
        for a in "xyz"
        for form in ("{}", "r{}", "pos{}", "{}pos", "position{}", "{}position")
    },
    **{
        form.format(a): f"v{a}"
        for a in "xyz"
        for form in ("v{}", "vel{}", "{}vel", "velocity{}", "{}velocity")
    },
}
# Words that stand for three columns.
_VECTORS = {
    **dict.fromkeys(("position", "positions", "pos", "r", "xyz", "coordinates", "coords"), "x y z"),
    **dict.fromkeys(("velocity", "velocities", "vel", "v", "vxyz"), "vx vy vz"),
}
_MENTIONS = {
    "mass": "(?<!of )mass|masses|m(?![/=]| in )|gm|weights?",
    "position": "positions?|pos|coordinates|coords|xyz|x(?![0-9]{2}| in )",
    "velocity": "velocity|velocities|vel|momentum|momenta|vx|v",
}
_PROSE = re.compile(
    r"the|of|with|without|in|by|for|from|and|at|on|is|are|to|no|using|.*[=:].*|[-+.0-9]+\W*"
)
_UNIT = re.compile(rf"(?:{'|'.join(_UNITS)}|m_?sol|mpc|s|d|day|[kmg]?yr|-)(?:/\w+)?")
_QUANTITY = re.compile(
    r"[_0-9]|^(?:semi|axis|ecc|incl|node|peri|anom|omega|theta|long|lati|dist|para|radi|ener|time|ang)"
)
# Our own columns with an index, as in x0, x_i or r[0].
_IN_ORDER = re.compile(
    r"m(?:ass)?~ (?:x~ y~ z~|(?:[rx]~ ){2}[rx]~) (?:vx~ vy~ vz~|v~ v~ v~)".replace(
        "~", r"(?:[^a-z ]\S*)?"
    )
)
_GALACTIC = {"u": "vx", "v": "vy", "w": "vz"}


def number_in(cell: str) -> float | None:
    if "_" not in cell:
        with suppress(ValueError):
            return float(cell)
    match = _NUMBER.fullmatch(cell)
    return float(f"{match[1]}e{match[2] or match[3] or 0}") if match else None


def without_comment(line: str) -> str:
    if _WHOLE_COMMENT.match(line):
        return ""
    return next((line[: match.start()] for match in _LATE_COMMENT.finditer(line) if match[1]), line)


def numbers_in(line: str) -> tuple[int, int]:
    """How many of a line's words are numbers, and how many words it has."""
    words = [word.rpartition("*")[2] for word in _SEPARATORS.split(line) if word]
    return sum(number_in(word) is not None for word in words), len(words)


def is_data(line: str) -> bool:
    """Whether a line is data. A row with a typo or a label is; a title with a year in it is not."""
    numbers, words = numbers_in(line)
    mostly = numbers >= 7 or (numbers >= 4 and 2 * numbers > words)
    return 0 < numbers == words or mostly or bool(_NUMERALS.fullmatch(line) and "." in line)


def bare_names(line: str) -> str:
    """A row of names without its comment sign, its units and its numbering."""
    return re.sub(r'^([\s"]*)(?:[#%!]+|//)(?:[A-Za-z ]*:)?', r"\1", _DECORATION.sub("", line))


def meanings(words: list[str]) -> list[str | None]:
    """For each column's name, which of NAMES it stands for."""
    found = []
    for word in words:
        # A unit may follow a name, as in mass_kg.
        name, unit, *_ = [*re.split("[_ /]", word.lower().strip()), ""]
        plain = re.sub("[^a-z0-9]", "", word.lower())
        found.append(_MEANINGS.get(plain) or (_MEANINGS.get(name) if unit in _UNITS else None))
    if not set(found) & set(_GALACTIC.values()):
        return [
            m or _GALACTIC.get(word.lower().strip()) for m, word in zip(found, words, strict=True)
        ]
    return found


def spelled_out(line: str) -> list[str | None]:
    """The meanings of a line's words, where "position" or "pos_0 pos_1 pos_2" is x, y and z."""
    words = [word for word in _SEPARATORS.split(bare_names(line).lower()) if word]
    stems = [re.sub("[^a-z]", "", word) for word in words]
    found: list[str | None] = []
    for stem, group in groupby(zip(stems, meanings(words), strict=True), lambda pair: pair[0]):
        own = [meaning for _, meaning in group]
        vector = _VECTORS.get(stem) if len(own) in (1, 3) else None
        if stem == "x" and "y" not in stems and len(own) in (1, 3):
            vector = "x y z"
        found += vector.split() if vector and (len(own) == 1 or not all(own)) else own
    return found


def mentions(text: str) -> list[str]:
    """Which of the mass, the position and the velocity some text mentions, in its order."""
    found = {
        kind: re.search(rf"(?<![a-z])(?:{words})(?![a-z])", text.lower())
        for kind, words in _MENTIONS.items()
    }
    return [
        kind for _, kind in sorted((match.start(), kind) for kind, match in found.items() if match)
    ]


def are_names(words: list[str]) -> bool:
    """Whether some words are a row of other names than ours, and not a sentence or units."""
    plain = [word.strip().lower() for word in words]
    if any(map(_PROSE.fullmatch, plain)) or all(map(_UNIT.fullmatch, plain)):
        return False
    if _IN_ORDER.fullmatch(" ".join(plain[-7:])):
        return False
    named = [
        len(w) <= 3 or m or _QUANTITY.search(w) for w, m in zip(plain, meanings(words), strict=True)
    ]
    return 2 * sum(map(bool, named)) > len(plain)


def names_all_columns(line: str) -> bool:
    ways = (
        re.split(between, bare_names(line).replace('"', ""))
        for between in (r"[,;|\t]", r"[\s,;|]+")
    )
    return any(set(meanings(words)) >= set(NAMES) for words in ways)


class Dialect(NamedTuple):
    # None is any white space.
    delimiter: str | None = None
    decimal_comma: bool = False

    def cells(self, line: str) -> list[str]:
        if '"' not in line or len(line) > csv.field_size_limit():
            return [cell.strip() for cell in line.split(self.delimiter)]
        if self.delimiter is None:
            return [quoted or plain for quoted, plain in _WORD.findall(line)]
        (cells,) = csv.reader([line], delimiter=self.delimiter, skipinitialspace=True)
        return [cell.strip() for cell in cells]


def delimiter_of(rows: list[str], above: list[str]) -> str | None:
    """Guess the delimiter from some rows of data and the lines above them."""
    text = _QUOTED.sub('""', "\n".join(rows or above[-1:]))
    # A character is part of a label, and no delimiter, if it separates only some cells of a row, or
    # none of the names above it.
    names = [line for line in above if names_all_columns(line)]
    for sign in ";|,":
        if names and all(line.count(sign) >= 6 for line in (names[-1], *text.split("\n"))):
            if sign != ",":
                return sign
            # Names between commas may stand in a comment above rows with decimal commas.
            if all(line.count(";") < 6 for line in text.split("\n")) or re.search(
                "[0-9][.][0-9]", text
            ):
                text = text.replace(";", "").replace("|", "")
    for sign in (sign for sign in ";|" if sign in text):
        if not names or names[-1].count(sign) >= 6 or all(r.count(sign) >= 6 for r in rows):
            return sign
    # Between tabs, a cell may be empty or hold a name of several words.
    tabs = {row.count("\t") for row in rows}
    if (
        any(line.count("\t") >= max(6, *tabs) and names_all_columns(line) for line in above if tabs)
        and min(tabs) >= 6
    ):
        return "\t"
    words = text.split()
    with_commas = [word for word in words if "," in word]
    if names and "," not in names[-1] and not any(map(is_data, with_commas)):
        return None
    decimal = all(
        number_in(w.replace(",", ".")) is not None and "," not in (w[0], w[-1]) for w in with_commas
    )
    points = any("." in word and number_in(word) is not None for word in words)
    return "," if with_commas and (points or not decimal) else None
