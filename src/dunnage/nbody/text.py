"""A text file as numbers on lines, however it was saved. What they mean is decided elsewhere."""

import codecs
import csv
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

MOST_BYTES = 8 << 30

# A spreadsheet's #N/A or ####, an old C library's 1.#INF, and 12% are values, and no comments.
_COMMENT = re.compile(
    r"""(?:^\s*"\s*)?(?:(?<![.#])\#(?!N/A|[A-Z/0]+[!?]|\#*[,;\t][-+]?[0-9])|(?<![^\s,;"])[%!]|//)"""
)
_COMMENT_SIGNS = "#%!/"
# Fortran writes D for E, and drops the letter from an exponent of three digits.
_NUMBER = re.compile(
    r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(?:[eEdDqQ]([+-]?[0-9]+)|([+-][0-9]{3}))?"
)
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.IGNORECASE)
_REPEATED = re.compile(r"([1-9][0-9]?)\*(.+)")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}(?:,[0-9]{3})+")
_SEPARATORS = re.compile(r'[\s,;|"]+')
_ODD_CHARACTERS = {"\N{MINUS SIGN}": "-", "\N{ZERO WIDTH NO-BREAK SPACE}": "", "\x1a": ""}
_CHUNK_LINES, _SAMPLE_LINES = 1 << 14, 1000


class Dialect(NamedTuple):
    # None is any white space.
    delimiter: str | None = None
    decimal_comma: bool = False

    def cells(self, line: str) -> list[str]:
        if self.delimiter is None:
            return line.replace('"', " ").split()
        if '"' not in line:
            return [cell.strip() for cell in line.split(self.delimiter)]
        return [
            cell.strip()
            for cell in next(csv.reader([line], delimiter=self.delimiter, skipinitialspace=True))
        ]


def number_in(cell: str) -> float | None:
    if match := _NUMBER.fullmatch(cell):
        return float(f"{match[1]}e{match[2] or match[3] or 0}")
    return float(cell) if _NOT_FINITE.fullmatch(cell) else None


def _is_data(line: str) -> bool:
    """A row with a mistake or a label in it is data still, and a title with a year in it is not."""
    words = [word.rpartition("*")[2] for word in _SEPARATORS.split(line) if word]
    numbers = sum(number_in(word.replace("\N{MINUS SIGN}", "-")) is not None for word in words)
    return 0 < numbers == len(words) or (numbers >= 4 and 2 * numbers > len(words)) or numbers >= 7


class Text:
    """`values` has all cells, with NaN for those that are no number, which `check` then names."""

    def __init__(self, path: Path) -> None:
        self.path, text = path, _decoded(path)
        whole = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        bare = whole
        if any(sign in text for sign in _COMMENT_SIGNS):
            bare = [
                _COMMENT.split(line, 1)[0]
                if "#" in line or "%" in line or "!" in line or "/" in line
                else line
                for line in whole
            ]
        first = next((n for n, line in enumerate(bare) if _is_data(line)), len(bare))
        # The lines before the data: each one's number, its text, and whether it is a comment.
        self.preamble = [
            (n + 1, whole[n], not bare[n].strip(' \t",;|'))
            for n in range(first)
            if whole[n].strip(' \t",;|')
        ]
        kept = [n for n in range(first, len(bare)) if bare[n].strip(' \t\f\xa0",;|')]
        self.lines, self._rows = np.array(kept, np.int64) + 1, [bare[n] for n in kept]
        self._front = 0
        self.dialect = self._find_dialect()
        chunks = [self._parse(start) for start in range(0, len(kept), _CHUNK_LINES)]
        self.values = np.concatenate([np.empty(0), *(values for values, _ in chunks)])
        self.counts = np.concatenate([np.empty(0, np.int64), *(counts for _, counts in chunks)])
        self.starts = np.cumsum(self.counts) - self.counts
        if kept and kept[-1] == len(whole) - 1 and not text[-1].isspace():
            self._check_last_number()

    def refuse(self, line: int, cause: str) -> NoReturn:
        raise ValueError(f"{self.path}, line {line}: {cause}")

    def line_of(self, place: int) -> int:
        return int(self.lines[np.searchsorted(self.starts, place, "right") - 1])

    def _find_dialect(self) -> Dialect:
        sample = self._rows[:_SAMPLE_LINES] + self._rows[_SAMPLE_LINES:][-_SAMPLE_LINES:]
        text = "\n".join(sample) or "\n".join(line for _, line, _ in self.preamble[-1:])
        delimiter = next((sign for sign in ";|" if sign in text), None)
        words = text.replace('"', " ").split()
        if delimiter is None and "," in text:
            inside = [word for word in words if "," in word]
            decimal = all(
                number_in(word.replace(",", ".")) is not None and "," not in (word[0], word[-1])
                for word in inside
            )
            if not decimal or any(_NUMBER.fullmatch(word) and "." in word for word in words):
                delimiter = ","
        # Between tabs, a cell may be empty or hold a name of several words.
        if delimiter is None and any(
            "\t" in line and not comment for _, line, comment in self.preamble
        ):
            delimiter = (
                "\t"
                if len({row.count("\t") for row in sample}) == 1
                and "\t" in text
                and " " not in text.strip()
                else None
            )
        dialect = Dialect(delimiter)
        commas = (
            [
                (n, cell)
                for n, row in enumerate(self._rows)
                if "," in row
                for cell in dialect.cells(row)
                if "," in cell
            ]
            if delimiter != "," or '"' in text
            else []
        )
        commas = [
            (n, cell) for n, cell in commas[:_SAMPLE_LINES] if not re.search("[^-+0-9.,eEdD]", cell)
        ]
        if commas and delimiter != ";" and all(_GROUPED.fullmatch(cell) for _, cell in commas):
            n, cell = commas[0]
            self.refuse(
                self.lines[n],
                f"the comma in {cell!r} may be a decimal one, or may group thousands; "
                "write the file with decimal points and no grouping",
            )
        return Dialect(delimiter, bool(commas))

    def _spelled(self, rows: list[str]) -> list[str]:
        """Rows with decimal points. A point that was there already spoils its number."""
        if not self.dialect.decimal_comma or self.dialect.delimiter == ",":
            return rows
        return "\n".join(rows).replace(".", "'").replace(",", ".").split("\n")

    def _cells(self, row: str) -> list[str]:
        cells = self.dialect.cells(row)
        if self.dialect.delimiter == "," and not self.dialect.decimal_comma and '"' not in row:
            # In Fortran's lists, blanks part numbers as commas do.
            cells = [
                word for cell in cells for word in (cell.split() if _is_data(cell) else [cell])
            ]
        if "*" in row:
            matches = [(cell, _REPEATED.fullmatch(cell)) for cell in cells]
            cells = [word for cell, m in matches for word in ([m[2]] * int(m[1]) if m else [cell])]
        return cells

    def _parse(self, start: int) -> tuple[NDArray[Any], NDArray[Any]]:
        rows = self._rows[start : start + _CHUNK_LINES]
        text = "\n".join(self._spelled(rows)).replace("D", "E").replace("d", "e")
        with suppress(ValueError):
            table = np.loadtxt(
                text.split("\n"), delimiter=self.dialect.delimiter, comments=None, ndmin=2
            )
            if len(table) == len(rows):
                return table.ravel(), np.full(len(rows), table.shape[1])
        cells = list(map(self._cells, rows))
        values = [self._value(cell) for row in cells for cell in row]
        return np.array(values, np.float64), np.array(list(map(len, cells)))

    def _value(self, cell: str) -> float:
        if self.dialect.decimal_comma:
            cell = cell.replace(".", "'").replace(",", ".")
        try:
            if "_" not in cell:
                return float(cell)
        except ValueError:
            pass
        number = number_in(cell)
        return math.nan if number is None else number

    def drop_empty_margins(self) -> int:
        """Drop a spreadsheet's empty cells around the rows. Returns the columns cut in front."""
        if self.dialect.delimiter is None or not np.isnan(self.values).any():
            return 0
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
        self.counts, self._front = self.counts - back - front, front
        self.starts = np.cumsum(self.counts) - self.counts
        return front

    def check(self, places: NDArray[Any], are_masses: bool = False) -> NDArray[Any]:
        """The values at these places, which must be finite."""
        values: NDArray[Any] = self.values[places]
        sound = np.isfinite(values) & ((values >= 0) if are_masses else True)
        if sound.all():
            return values
        place = int(places[~sound].min())
        row = int(np.searchsorted(self.starts, place, "right")) - 1
        cell = self._cells(self._rows[row])[place - self.starts[row] + self._front]
        if not cell:
            cause = f"value {place - self.starts[row] + 1} is missing"
        elif math.isfinite(self.values[place]):
            cause = f"the mass {cell} is negative"
        elif _NOT_FINITE.fullmatch(cell) or math.isinf(self.values[place]):
            cause = f"{cell} is not a finite number"
        elif self.dialect.decimal_comma and "." in cell:
            cause = f"{cell!r:.60} has a point, but other numbers in the file have decimal commas"
        else:
            cause = f"{cell!r:.60} is not a number"
        self.refuse(self.lines[row], cause)

    def _check_last_number(self) -> None:
        """With no line end after it, it may be cut short. That shows if all are of one form."""
        cells = [cell for row in self._rows[-12:] for cell in self._cells(row)][-12:]
        forms = [
            re.sub("[0-9]", "0", re.sub("^[+-]?[0-9]*", "", cell)).replace("-", "+")
            for cell in cells
        ]
        usual = forms[0]
        if (
            len(forms) == 12
            and set(forms[:-1]) == {usual}
            and len(usual) > 6
            and forms[-1] != usual
            and usual.startswith(forms[-1])
        ):
            self.refuse(
                self.lines[-1],
                f"the file seems cut off in its last number, {cells[-1]!r}; "
                "if it is whole, end the line",
            )


def _decoded(path: Path) -> str:
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is past the {MOST_BYTES >> 30} GiB that text may have; use .npz")
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8", "replace")
    if "\0" in text:
        raise ValueError(f"{path} is not a text file; if it is compressed, unpack it first")
    for odd, plain in () if text.isascii() else _ODD_CHARACTERS.items():
        text = text.replace(odd, plain)
    return text.rstrip("\x1a")
