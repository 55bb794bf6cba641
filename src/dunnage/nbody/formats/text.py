"""A text file as numbers on lines, however it was saved. What they mean is decided elsewhere."""

import codecs
import io
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from .spelling import (
    BLANKS,
    NOT_FINITE,
    Dialect,
    delimiter_of,
    is_data,
    names_all_columns,
    number_in,
    numbers_in,
    without_comment,
)

MOST_BYTES = 8 << 30

_REPEATED = re.compile(r"([1-9][0-9]{0,7})\*(.+)")
_MOST_REPEATS = 1 << 25
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}(?:,[0-9]{3})+")
_WITH_COMMA = re.compile(r"[-+0-9.eEdD]*,[-+0-9.,eEdD]*")
_SUMMARY = re.compile(
    r'[\s",;|]*(?:(?:grand )?totals?\b|(?:sum|mean|average)[ ":]*[-+.0-9,;|\t])', re.IGNORECASE
)
_GROUPED_WITH_POINT = re.compile(_GROUPED.pattern + r"\.[0-9]*")
_SEPARATORS, _WHOLE_NUMBERS = re.compile(r'[,;|"]'), re.compile(r'[-+0-9\s,;|"]*')
_FENCE = re.compile(r"\s*(?:```|~~~)")
# As `write` spells every number.
_OWN_FORM = re.compile(r"-?[0-9]\.[0-9]{16}(?:e[+-][0-9]{2}|E[+-][0-9]{3})")
_COMMENT_SIGN = re.compile("[#%!/]")
_ODD_CHARACTERS = str.maketrans("\N{MINUS SIGN}", "-", "\N{ZERO WIDTH NO-BREAK SPACE}\x1a")
# In a file with decimal commas, a point becomes an apostrophe, so that its number does not parse.
_FORTRAN, _DECIMAL_COMMAS = str.maketrans("Dd", "Ee"), str.maketrans("Dd.,", "Ee'.")
_HEAD_BYTES, _CHUNK_LINES, _SAMPLE_LINES, _MOST_TITLES = 1 << 16, 1 << 14, 1000, 8


def _first_row(whole: list[str], bare: list[str]) -> int:
    """Where the data starts. Below a row of names, any line with a number in it is data."""
    first = next((n for n, line in enumerate(bare) if is_data(line)), len(bare))
    # Titles may look like data, but they are short.
    ends = (n for n, line in enumerate(bare[:_SAMPLE_LINES]) if numbers_in(line)[0] >= 7)
    above = range(min(next(ends, first), first + _MOST_TITLES))
    names = [n for n in above if names_all_columns(whole[n]) and (n < first or bare[n])]
    if not names:
        return first
    return next((n for n in range(names[-1] + 1, len(bare)) if numbers_in(bare[n])[0]), len(bare))


class Text:
    """A parsed text file. `values` has all cells, with NaN for non-numbers, which `check` reports.

    With `quickly`, NumPy alone reads a long file of plain rows. `has_lines` is then False, and
    errors cannot name their line.
    """

    _rows: list[str]

    def __init__(self, path: Path, *, quickly: bool) -> None:
        self.path, self.front, self._repeats = path, 0, 0
        if (size := path.stat().st_size) > MOST_BYTES:
            raise ValueError(
                f"{path} is past the {MOST_BYTES >> 30} GiB that text may have; use .npz"
            )
        # NumPy would try to decompress a file with one of these suffixes.
        quickly = quickly and path.suffix not in (".gz", ".bz2", ".xz", ".lzma")
        table = self._plain_table() if quickly and size > _HEAD_BYTES else None
        self.has_lines = table is None
        if table is None:
            unended = self._find_rows(_lines(path, path.read_bytes()))
            chunks = [
                self._parse(self._rows[n : n + _CHUNK_LINES])
                for n in range(0, len(self._rows), _CHUNK_LINES)
            ]
            self.values = np.concatenate([np.empty(0), *(values for values, _ in chunks)])
            self.counts = np.concatenate([np.empty(0, np.int64), *(counts for _, counts in chunks)])
            if unended:
                self._check_last_number()
        else:
            self.values, self.counts = table.ravel(), np.full(len(table), table.shape[1])
            self.lines = np.zeros(len(table), np.int64)
        self.written_counts, self.starts = self.counts, np.cumsum(self.counts) - self.counts
        if self.has_lines:
            self._drop_empty_margins()

    def _plain_table(self) -> NDArray[Any] | None:
        with self.path.open("rb") as file, suppress(ValueError, OSError):
            self._find_rows(_lines(self.path, file.read(_HEAD_BYTES))[:-1])
            file.seek(-1, os.SEEK_END)
            if len(self._rows) > 1 and file.read() == b"\n":
                skipped, sign = self.lines[0] - 1, self.dialect.delimiter
                return np.loadtxt(
                    self.path.absolute(),
                    float,
                    None,
                    sign,
                    skiprows=skipped,
                    ndmin=2,
                    encoding="utf-8-sig",
                )
        return None

    def _find_rows(self, whole: list[str]) -> bool:
        """Find the rows of data. Returns whether the last one lacks a line end."""
        bare = [without_comment(line) if _COMMENT_SIGN.search(line) else line for line in whole]
        first = _first_row(whole, bare)
        # The lines before the data: each one's number, its text, and whether it is a comment.
        self.preamble = [
            (n + 1, whole[n], not bare[n].strip(BLANKS))
            for n in range(first)
            if whole[n].strip(BLANKS)
        ]
        kept = [n for n in range(first, len(bare)) if bare[n].strip(BLANKS)]
        self.lines, self._rows = np.array(kept, np.int64) + 1, [bare[n] for n in kept]
        if fence := next((n for n in kept[-_SAMPLE_LINES:] if _FENCE.match(bare[n])), None):
            self.refuse(
                fence + 1, "this is a Markdown fence; keep only the lines between the fences"
            )
        self.has_header = False
        self._drop_column_numbers()
        if len(self._rows) > 1 and _SUMMARY.match(self._rows[-1]):
            self.refuse(
                self.lines[-1], "this row seems to sum up the others; remove it, or rename it"
            )
        # R starts each row with a quoted name, and has no heading for that column.
        self.has_row_names = bool(self._rows) and self._rows[0].startswith('"')
        self.dialect = self._find_dialect()
        return bool(self._rows) and kept[-1] == len(whole) - 1 and not whole[-1][-1].isspace()

    def _drop_column_numbers(self) -> None:
        """pandas heads a table that has no names with 0, 1, 2 and so on."""
        cells = _SEPARATORS.sub(" ", self._rows[0]).split() if self._rows else []
        if len(cells) < 7 or cells != list(map(str, range(len(cells)))):
            return
        rest = self._rows[1:_SAMPLE_LINES]
        if all(_WHOLE_NUMBERS.fullmatch(row) for row in rest) and (
            rest or "," not in self._rows[0]
        ):
            if "," in self._rows[0] and not self._rows[0].startswith(","):
                self.refuse(
                    self.lines[0], "this row may number the columns; remove it, or write 0.0"
                )
            if not self._rows[0].startswith(","):
                return
        self.lines, self._rows, self.has_header = self.lines[1:], self._rows[1:], True

    def refuse(self, line: int, cause: str) -> NoReturn:
        raise ValueError(f"{self.path}, line {line}: {cause}")

    def line_of(self, place: int) -> int:
        return int(self.lines[np.searchsorted(self.starts, place, "right") - 1])

    def _find_dialect(self) -> Dialect:
        every = range(len(self._rows))
        numbers = [*every[:_SAMPLE_LINES], *every[_SAMPLE_LINES:][-_SAMPLE_LINES:]]
        delimiter = delimiter_of(
            [self._rows[n] for n in numbers], [line for _, line, _ in self.preamble]
        )
        cells = ((n, cell) for n in numbers for cell in Dialect(delimiter).cells(self._rows[n]))
        commas = [(n, cell) for n, cell in cells if "," in cell and _WITH_COMMA.fullmatch(cell)]
        # These are refused later, and only in a column that is read.
        commas = [each for each in commas if not _GROUPED_WITH_POINT.fullmatch(each[1])]
        if commas and delimiter != ";" and all(_GROUPED.fullmatch(cell) for _, cell in commas):
            n, cell = commas[0]
            self.refuse(
                self.lines[n],
                f"the comma in {cell!r} may be a decimal one, or may group thousands; "
                "write the file with decimal points and no grouping",
            )
        return Dialect(delimiter, bool(commas))

    def _cells(self, row: str) -> list[str]:
        cells = self.dialect.cells(row)
        if self.dialect.delimiter == "," and not self.dialect.decimal_comma and '"' not in row:
            # In Fortran's list-directed output, both blanks and commas separate numbers.
            cells = [word for cell in cells for word in (cell.split() if is_data(cell) else [cell])]
        if "*" in row:
            matches = [(cell, _REPEATED.fullmatch(cell)) for cell in cells]
            self._repeats += sum(int(match[1]) for _, match in matches if match)
            if self._repeats > _MOST_REPEATS:
                raise ValueError(f"{self.path} repeats over {_MOST_REPEATS:,} values with *")
            cells = [word for cell, m in matches for word in ([m[2]] * int(m[1]) if m else [cell])]
        return cells

    def _parse(self, rows: list[str]) -> tuple[NDArray[Any], NDArray[Any]]:
        sign, commas = self.dialect
        with suppress(ValueError):
            text = "\n".join(rows).translate(
                _DECIMAL_COMMAS if commas and sign != "," else _FORTRAN
            )
            table = np.loadtxt(text.split("\n"), float, None, sign, ndmin=2)
            if len(table) == len(rows):
                return table.ravel(), np.full(len(rows), table.shape[1])
        cells = list(map(self._cells, rows))
        spelled = (
            cell.translate(_DECIMAL_COMMAS) if commas else cell for row in cells for cell in row
        )
        return np.array(list(map(number_in, spelled)), np.float64), np.array(list(map(len, cells)))

    def _drop_empty_margins(self) -> None:
        """Drop a spreadsheet's empty cells around the rows."""
        if self.dialect.delimiter is None or not np.isnan(self.values).any():
            return
        signs = f' \t"{self.dialect.delimiter}'
        front = min(
            row[: len(row) - len(row.lstrip(signs))].count(self.dialect.delimiter)
            for row in self._rows
        )
        back = np.array(
            [row[len(row.rstrip(signs)) :].count(self.dialect.delimiter) for row in self._rows]
        )
        places = np.arange(len(self.values)) - np.repeat(self.starts, self.counts)
        self.values = self.values[
            (places >= front) & (places < np.repeat(self.counts - back, self.counts))
        ]
        self.counts, self.front = self.counts - back - front, front
        self.starts = np.cumsum(self.counts) - self.counts

    def check(self, places: NDArray[Any], are_masses: bool = False) -> NDArray[Any]:
        """The values at these places, which must be finite."""
        values: NDArray[Any] = self.values[places]
        sound = np.isfinite(values) & ((values >= 0) if are_masses else True)
        if sound.all():
            return values
        if not self.has_lines:
            self.refuse(0, "a value is not sound")
        place = int(places[~sound].min())
        row = int(np.searchsorted(self.starts, place, "right")) - 1
        cell = self._cells(self._rows[row])[place - self.starts[row] + self.front]
        if not cell:
            cause = f"value {place - self.starts[row] + 1} is missing"
        elif math.isfinite(self.values[place]):
            cause = f"the mass {cell} is negative"
        elif NOT_FINITE.fullmatch(cell) or math.isinf(self.values[place]):
            cause = f"{cell} is not a finite number"
        elif _GROUPED_WITH_POINT.fullmatch(cell):
            cause = f"the comma in {cell!r} groups thousands; write the file with no grouping"
        elif self.dialect.decimal_comma and "." in cell:
            cause = f"{cell!r:.60} has a point, but other numbers in the file have decimal commas"
        else:
            cause = f"{cell!r:.60} is not a number"
        self.refuse(self.lines[row], cause)

    def _check_last_number(self) -> None:
        """Refuse a last number that has no line end, and looks cut short beside those before it."""
        cells = [cell for row in self._rows[-12:] for cell in self._cells(row)][-12:]
        forms = [
            re.sub("[0-9]", "0", re.sub("^[+-]?[0-9]*", "", cell)).replace("-", "+")
            for cell in cells
        ]
        own = [bool(_OWN_FORM.fullmatch(cell)) for cell in cells[-7:]] == [True] * 6 + [False]
        own = own and len(self._cells(self._rows[-1])) <= 7
        if len(cells) < 12 and not own:
            return
        usual = forms[0]
        fixed = (
            set(forms[:-1]) == {usual} != {forms[-1]}
            and len(usual) > 6
            and usual.startswith(forms[-1])
        )
        if own or fixed or len(cells[-1]) + 3 < min(map(len, cells[:-1])) >= 15:
            self.refuse(
                self.lines[-1],
                f"the file seems cut off in its last number, {cells[-1]!r}; "
                "if it is whole, end the line",
            )


def _lines(path: Path, data: bytes) -> list[str]:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = io.TextIOWrapper(io.BytesIO(data), "utf-16" if wide else "utf-8", "replace").read()
    if "\0" in text:
        raise ValueError(
            f"{path} is not a text file, nor of a binary format that Dunnage knows; if it is "
            "compressed, unpack it first"
        )
    return (text if text.isascii() else text.translate(_ODD_CHARACTERS)).rstrip("\x1a").split("\n")
