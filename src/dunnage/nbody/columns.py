"""Finding the columns of a table from a row of names above it."""

import re

from .text import Text

NAMES = ("mass", "x", "y", "z", "vx", "vy", "vz")

_UNIT = re.compile(r"[\s_]*(?:\[[^\]]*\]|\([^)]*\))")
_SPELLINGS = {
    **dict.fromkeys(("m", "mass", "masses"), "mass"),
    **{
        form.format(axis): axis
        for axis in "xyz"
        for form in ("{}", "r{}", "pos{}", "{}pos", "position{}", "{}position")
    },
    **{
        form.format(axis): f"v{axis}"
        for axis in "xyz"
        for form in ("v{}", "vel{}", "{}vel", "velocity{}", "{}velocity")
    },
}


def _meaning(word: str) -> str | None:
    plain = re.sub("[^a-z0-9]", "", word.lower())
    # A unit may follow a name, as in mass_kg.
    first = re.split("[_ /]", word.lower().strip())
    return _SPELLINGS.get(plain) or (
        _SPELLINGS.get(first[0]) if first[1:2] and first[1] in _UNITS else None
    )


_UNITS = ("kg", "g", "msun", "m", "cm", "km", "au", "pc", "kpc", "kms")


def _words(text: Text, line: str, front: int) -> list[str]:
    line = _UNIT.sub("", re.sub(r'^([\s"]*)(?:[#%!]+|//)(?:[\w ]*:)?', r"\1", line))
    words = text.dialect.cells(line)[front:]
    if len(words) < 2 or (text.dialect.delimiter is None and re.search("[,;\t]", line.strip())):
        words = [
            word
            for word in re.split("[,;\t]" if re.search("[,;\t]", line.strip()) else " ", line)
            if word.strip()
        ]
        if sum(_meaning(word) is not None for word in words) < len(NAMES):
            words = max(
                words,
                re.split(r"[\s,;]+", line.strip()),
                key=lambda w: sum(map(bool, map(_meaning, w))),
            )
    while words and not words[-1].strip():
        words.pop()
    return words


def named_columns(text: Text, front: int, trusting: bool) -> tuple[list[int], int] | None:
    """The places of mass, x, y, z, vx, vy and vz, and how many columns there are, if a row says.

    With `trusting`, a row of names that mean nothing is passed over.
    """
    width = int(text.counts.max(initial=0))
    for number, line, is_comment in reversed(text.preamble):
        words = _words(text, line, front)
        meanings = list(map(_meaning, words))
        found = [meaning for meaning in meanings if meaning]
        if set(found) == set(NAMES):
            if meanings[:7] == list(NAMES) and width <= len(words):
                return list(range(7)), len(words)
            if len(found) > 7:
                twice = next(name for name in NAMES if found.count(name) > 1)
                text.refuse(number, f"two columns are named for {twice}")
            if width == 7 and (is_comment or len(words) == 7):
                return [found.index(name) for name in NAMES], 7
            if width > len(words) and is_comment and found == list(NAMES):
                return None
            return [meanings.index(name) for name in NAMES], len(words)
        if len(set(found)) >= 3 and len(words) == width:
            missing = ", ".join(name for name in NAMES if name not in found)
            text.refuse(number, f"no column is named {missing}; a table needs {', '.join(NAMES)}")
    for number, line, is_comment in text.preamble[-1:]:
        if not (is_comment or trusting) and len(_words(text, line, front)) == width >= 7:
            text.refuse(
                number,
                f"this may name the columns, but not as {', '.join(NAMES)}; rename them, or give "
                "format 'table' if they come in that order, or 'nbabel' if an id comes first",
            )
    return None
