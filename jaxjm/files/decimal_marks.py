"""Whether a comma or a point marks decimals, settled once for the files that share a separator."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from jaxjm.errors import DataError
from jaxjm.files.cells import POINT_NUMBER, changed
from jaxjm.files.wanted import Wanted

COMMA_NUMBER = r"^\s*([+\x{2212}-]?\d*),(\d+(?:[eE][+-]?\d+)?)\s*$"
THOUSANDS = r"^\s*[+-]?[1-9]\d{0,2},\d{3}\s*$"
# By decimal mark: numbers in which the other mark groups the thousands.
GROUPED = {
    ".": r"^\s*[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?\s*$",
    ",": r"^\s*[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?\s*$",
}
# Numbers with both a thousands mark and a decimal mark, such as 1,450.5, 1.450,5 and 1 450,5.
BOTH_MARKS = r"^\s*[+-]?[1-9]\d{0,2}((,\d{3})+\.|([. \x{a0}\x{202f}]\d{3})+,)\d+\s*$"


@dataclass
class DecimalMarks:
    """Reads 1,5 as 1.5, batch by batch, and keeps the first number with each mark."""

    separator: str
    stated: str | None
    comma: str | None = None
    point: str | None = None
    all_like_thousands: bool = True

    def with_points(self, table: pa.Table, wanted: Wanted, path: Path) -> pa.Table:
        # In a comma-separated file, a code with a comma in it is just that.
        names = {*wanted.numbers} - {wanted.id, *(wanted.codes if self.separator == "," else ())}
        if self.stated is not None:
            table = changed(table, names, self._ungrouped)
        if self.stated == ".":
            return table
        chunks = (x for name in table.column_names if name in names for x in table[name].chunks)
        cells = pa.chunked_array(chunks, pa.string())
        self.point = self.point or _first(_having(cells, "."), POINT_NUMBER, path)
        commas = _having(cells, ",")
        decimal_mask = pc.match_substring_regex(commas, COMMA_NUMBER)
        if _first(commas.filter(pc.invert(decimal_mask)), BOTH_MARKS, path):
            return self.with_points(changed(table, names, _remove_thousands_marks), wanted, path)
        if not len(commas := commas.filter(decimal_mask)):
            return table
        self.comma = self.comma or _first(commas, COMMA_NUMBER, path)
        self.all_like_thousands &= pc.all(pc.match_substring_regex(commas, THOUSANDS)).as_py()
        return changed(
            table, names, lambda c: pc.replace_substring_regex(c, COMMA_NUMBER, r"\1.\2")
        )

    def require_certainty(self) -> None:
        """Once all the files have been seen."""
        if self.stated == "," and self.point:
            raise DataError(
                f"The number {self.point} has a point, but the decimal mark is given as a comma. "
                "Correct the number, or the option."
            )
        may_be_thousands = self.all_like_thousands and self.separator != ";"
        if self.stated is None and self.comma and (self.point or may_be_thousands):
            raise DataError(
                f"The number {' or '.join(filter(None, (self.comma, self.point)))} could have a "
                "decimal mark or a thousands mark. Name the decimal mark with --decimal, or with "
                "Files(path, decimal=...)."
            )

    def _ungrouped(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        grouped = pc.match_substring_regex(column, GROUPED[str(self.stated)])
        other = "," if self.stated == "." else "."
        return pc.if_else(grouped, pc.replace_substring(column, other, ""), column)


MarksBySeparator = dict[str, DecimalMarks]


def _remove_thousands_marks(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """In each cell that matches `BOTH_MARKS`, keep only the last mark: the decimal mark."""
    ungrouped = pc.replace_substring_regex(column, r"([.,]\d+\s*$)|[., \x{a0}\x{202f}]", r"\1")
    return pc.if_else(pc.match_substring_regex(column, BOTH_MARKS), ungrouped, column)


def _having(cells: pa.ChunkedArray, mark: str) -> pa.ChunkedArray:
    return cells.filter(pc.match_substring(cells, mark))


def _first(cells: pa.ChunkedArray, pattern: str, path: Path) -> str | None:
    for part in (cells[:100], cells):  # nearly always the first will do
        if len(matches := part.filter(pc.match_substring_regex(part, pattern))):
            return f"{matches[0].as_py()!r} in {str(path)!r}"
    return None
