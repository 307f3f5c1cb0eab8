"""One worksheet's rows, as the text that a CSV export at full precision would have."""

from collections.abc import Generator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jaxjm.errors import DataError, listing
from jaxjm.files.cells import clean_labels
from jaxjm.files.csv import HEADER_SEARCH_LINES, SAMPLE_ID_COUNT
from jaxjm.files.decimal_marks import MarksBySeparator
from jaxjm.files.formats import translate_read_errors
from jaxjm.files.wanted import Wanted
from jaxjm.tables.columns import folded
from jaxjm.tables.ids import require_exact_ids
from jaxjm.tables.summary_rows import TAIL_ROW_COUNT, check_last_row

EXACT_INTEGER_LIMIT = 1e15  # Excel keeps 15 significant digits


class ExcelFile:
    """The sheet is read into memory when the file is opened."""

    def __init__(self, path: Path, column_schema: Wanted, sheet_name: str | None) -> None:
        self.path, self.column_schema = path, column_schema
        self.header, rows = _split_header(
            _read_sheet(path, column_schema, sheet_name), path, column_schema.id
        )
        self.found = column_schema.find(path, self.header)
        self.types = dict.fromkeys(self.found, pa.string())
        self.categories: dict[str, list[Any]] = {}
        rows = [row for row in rows if any(str(row[k]).strip() for k in self.found.values())]
        self._columns = {name: [row[k] for row in rows] for name, k in self.found.items()}
        ids = self._columns.get(column_schema.id, [])
        self.sample_ids = list(map(_format_cell, ids[:SAMPLE_ID_COUNT]))
        numeric_ids = pa.array([x for x in ids if type(x) in (int, float)], pa.float64())
        require_exact_ids(numeric_ids, column_schema.id, EXACT_INTEGER_LIMIT)
        if self.found.get(column_schema.id):
            labels = [row[0] for row in rows[-TAIL_ROW_COUNT:]]
            last_ids = list(map(_format_cell, ids[-TAIL_ROW_COUNT:]))
            check_last_row(labels, last_ids, repr(str(path)), column_schema.id)

    def read_batches(self, database: Any, marks: MarksBySeparator) -> Generator[pa.Table]:
        """Only text cells can have an ambiguous decimal mark, so numeric cells bypass `marks`."""
        text_cells = clean_labels(self._format_columns(is_text=True), self.column_schema)
        text_cells = marks["\t"].with_points(text_cells, self.column_schema, self.path)
        typed_cells = self._format_columns(is_text=False)
        yield pa.table({x: pc.coalesce(text_cells[x], typed_cells[x]) for x in self.found})

    def _format_columns(self, *, is_text: bool) -> pa.Table:
        """Return the text cells, or all the other cells, with nulls for the rest."""
        columns = {
            name: [
                _format_cell(x) or None if isinstance(x, str) == is_text else None for x in cells
            ]
            for name, cells in self._columns.items()
        }
        return pa.table(columns, pa.schema(self.types))


def _read_sheet(path: Path, column_schema: Wanted, sheet_name: str | None) -> list[list[Any]]:
    """Without `sheet_name`, exactly one sheet may name any of the model's columns."""
    from python_calamine import CalamineError, CalamineWorkbook

    with translate_read_errors(path, CalamineError), CalamineWorkbook.from_path(path) as workbook:
        names = workbook.sheet_names
        load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=False)
        if sheet_name is not None:
            matches = [name for name in names if name.casefold() == sheet_name.casefold()]
        elif len(names) > 1:
            matches = [x for x in names if _has_columns(load_sheet(x), column_schema)]
        else:
            matches = names
        if len(matches) != 1:
            raise DataError(
                f"{str(path)!r} has the sheets {listing(matches or names, 20)}. Select one with "
                f"Files(path, sheet=NAME) or, in a command, {path.name}#NAME."
            )
        return load_sheet(matches[0]).to_python(preserve_errors=True)


def _has_columns(sheet: Any, column_schema: Wanted) -> bool:
    cells = {folded(str(x)) for row in sheet.to_python(nrows=HEADER_SEARCH_LINES) for x in row}
    return not cells.isdisjoint(map(folded, column_schema.names))


def _split_header(
    rows: list[list[Any]], path: Path, id_name: str
) -> tuple[list[str], list[list[Any]]]:
    """Return the first row that names the id column, and the rows below it."""
    leading_rows = [list(map(_format_cell, row)) for row in rows[:HEADER_SEARCH_LINES]]
    for index, cells in enumerate(leading_rows):
        if folded(id_name) in map(folded, cells):
            return cells, rows[index + 1 :]
    raise DataError(
        f"{str(path)!r} has no header that names the id column {id_name!r}; its first row is "
        f"[{listing(next(iter(leading_rows), []), 20)}]. Rename that column, or set the model's id."
    )


def _format_cell(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return str(getattr(cell, "value", cell))  # an error cell's value is its text, such as #N/A
