"""One CSV file's rows, as text: where its header is, and whether each row is whole."""

import csv
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxjm.errors import DataError
from jaxjm.files.cells import clean_labels, trimmed
from jaxjm.files.database import scan
from jaxjm.files.decimal_marks import MarksBySeparator
from jaxjm.files.text import (
    UTF8_ENCODINGS,
    TextSource,
    detect_encoding,
    get_open_path,
    is_ascii_text,
)
from jaxjm.files.wanted import Wanted
from jaxjm.tables.columns import folded
from jaxjm.tables.summary_rows import TAIL_ROW_COUNT, check_last_row

SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 50
SAMPLE_ID_COUNT = 50
SAMPLE_BYTES = 2**16
BLOCK_BYTES = 2**22
DUCKDB_CODECS = (None, "gzip", "zstd")


class Layout(NamedTuple):
    lines_above: int
    separator: str
    header: list[str]


class Lines(NamedTuple):
    """DuckDB cannot read in parallel if a quoted cell `may_span` lines.

    `encoding_sample` is the first block that is not ASCII, if any. `tail` is the last bytes.
    """

    size: int
    may_span: bool
    has_odd_quotes: bool
    encoding_sample: bytes
    tail: bytes


class CsvFile:
    def __init__(self, path: Path, wanted: Wanted, member: str | None = None) -> None:
        self.path, self.wanted, self.source = path, wanted, TextSource(path, member)
        with self.source.open_binary() as stream:
            self.encoding = detect_encoding(stream.read(SAMPLE_BYTES), path)
        with self.source.open_text(self.encoding, errors="replace") as text:
            lines = list(islice(text, HEADER_SEARCH_LINES + SAMPLE_ID_COUNT))
        self.layout = _find_layout(lines[:HEADER_SEARCH_LINES], path, wanted.id)
        self.header, self.found = self.layout.header, wanted.find(path, self.layout.header)
        self.types = dict.fromkeys(self.found, pa.string())
        self.categories: dict[str, list[Any]] = {}
        _, self.sample_ids = self._parse_labels_and_ids(lines[self.layout.lines_above + 1 :])

    def read_batches(self, database: Any, marks: MarksBySeparator) -> Generator[pa.Table]:
        with ExitStack() as stack:
            path, compression, lines = self._open_as_utf8(stack)
            n_above, n_read = 0, 0
            query = self._query(compression, parallel=not lines.may_span)
            for batch in scan(database, path, query):
                n_above = n_above if n_read else self._header_row(batch)
                rows, n_read = batch[0 if n_read else n_above + 1 :], n_read + len(batch)
                table = self._cleaned(rows)
                yield marks[self.layout.separator].with_points(table, self.wanted, self.path)
        if n_read < lines.size or lines.has_odd_quotes:
            self._require_closed_quotes(n_read - n_above, check_last=lines.has_odd_quotes)
        if self.found[self.wanted.id] > 0:
            last_lines = lines.tail.decode(errors="replace").splitlines()[1:][-TAIL_ROW_COUNT:]
            labels, ids = self._parse_labels_and_ids(last_lines)
            check_last_row(labels, ids, repr(str(self.path)), self.wanted.id)

    def _open_as_utf8(self, stack: ExitStack) -> tuple[Path, str | None, Lines]:
        """Return the path and compression of the file, or of a copy that DuckDB can read."""
        with self.source.open_binary() as stream:
            lines = _count_lines(stream)
        self.encoding = detect_encoding(lines.encoding_sample, self.path)
        if self.encoding in UTF8_ENCODINGS and self.source.compression in DUCKDB_CODECS:
            return self.path, self.source.compression, lines
        copy = stack.enter_context(self.source.copy_as_utf8(self.encoding))
        lines = _count_lines(copy)
        copy.seek(0)
        return get_open_path(copy), None, lines

    def _parse_labels_and_ids(self, lines: list[str]) -> tuple[list[str], list[str]]:
        """Return the first cell and the id of each of `lines` that has an id."""
        id_index = self.found.get(self.wanted.id, 0)
        prefixes = (line[:SAMPLE_BYTES] for line in lines)  # the csv module limits a cell's size
        rows = (next(csv.reader([x], delimiter=self.layout.separator), []) for x in prefixes)
        id_rows = [row for row in rows if len(row) > id_index and row[id_index].strip()]
        return [row[0] for row in id_rows], [row[id_index].strip() for row in id_rows]

    def _query(self, compression: str | None, *, parallel: bool) -> str:
        """The wanted cells, whether a row is too short or too long, and the first cell too many.

        DuckDB's strict mode refuses mixed line endings, and its lax one drops extra cells. So
        rows are padded to one cell more than the header, with the only nulls that there are.
        """
        n = len(self.header)
        cells = ", ".join(f"nullif(c{k}, '')" for k in self.found.values())
        columns = ", ".join(f"'c{k}': 'VARCHAR'" for k in range(n + 1))
        return f"""
            SELECT {cells}, c{n - 1} IS NULL OR c{n} IS NOT NULL, c{n}
            FROM read_csv(
                getvariable('path'), columns={{{columns}}}, auto_detect=false, header=false,
                delim='{self.layout.separator}', quote='"', escape='"', strict_mode=false,
                null_padding=true, nullstr=chr(31), parallel={parallel}, hive_partitioning=false,
                compression='{compression or "none"}'
            )"""

    def _header_row(self, first: pa.Table) -> int:
        """It is looked for again among DuckDB's rows, since DuckDB counts lines in its own way."""
        cells = first[list(self.found).index(self.wanted.id)][:HEADER_SEARCH_LINES].to_pylist()
        for k, cell in enumerate(cells):
            if folded(cell or "") == folded(self.wanted.id):
                return k
        raise self._open_quote("the header")

    def _cleaned(self, rows: pa.Table) -> pa.Table:
        *columns, uneven, extra = rows.columns
        schema = pa.schema(self.types | {self.wanted.id: pa.large_string()})
        table = clean_labels(pa.table(columns, list(self.found)).cast(schema), self.wanted)
        if table[self.wanted.id].null_count:
            filled = reduce(pc.or_, (trimmed(x).is_valid() for x in (*table.columns, extra)))
            table, uneven = table.filter(filled), uneven.filter(filled)
        if pc.any(uneven).as_py():
            raise DataError(
                f"In {str(self.path)!r}, the row with {table.filter(uneven)[:1].to_pylist()[0]} "
                f"does not have the same number of cells as the header, {len(self.header)}. "
                "Correct it, or quote any cell that holds the separator."
            )
        return table

    def _require_closed_quotes(self, n_read: int, *, check_last: bool) -> None:
        """A stray quotation mark makes the rows after it part of one cell."""
        (lines_above, separator, header), n_full, last = self.layout, 0, ""
        with self.source.open_text(self.encoding, errors="replace") as file:
            for last in filter(str.strip, islice(file, lines_above, None)):
                n_full += last.count(separator) >= len(header) - 1
        if n_full > n_read:
            raise self._open_quote(f"{n_full - n_read:,} line(s) that look like rows")
        if check_last and re.search(rf'(^|[{separator}])\s*"[^"]*$', last):
            raise self._open_quote("the end of the file, which may have been cut short")

    def _open_quote(self, lost: str) -> DataError:
        return DataError(
            f'In {str(self.path)!r}, a quotation mark (") is not closed on its own line, and takes '
            f"in {lost}. Close it, or remove it."
        )


def _count_lines(stream: IO[bytes]) -> Lines:
    n_lines, n_quotes, may_span, sample, tail = 0, 0, False, b"", b""
    for block in iter(partial(stream.read, BLOCK_BYTES), b""):
        if not sample and not is_ascii_text(block):
            block = sample = block + stream.read(4)  # completes a UTF-8 character at the boundary
        codes = np.frombuffer(block, np.uint8)
        ends = np.flatnonzero(codes == ord("\n" if b"\n" in block else "\r"))
        n_lines += len(ends)
        tail = tail[-SAMPLE_BYTES:] + block[-SAMPLE_BYTES:]
        if n_quotes % 2 or b'"' in block:
            quotes = np.flatnonzero(codes == ord('"'))
            may_span |= bool(((n_quotes + np.searchsorted(quotes, ends)) % 2).any())
            n_quotes += len(quotes)
    n_lines += not tail.endswith((b"\n", b"\r"))
    return Lines(n_lines, may_span, bool(n_quotes % 2), sample, tail[-SAMPLE_BYTES:])


def _find_layout(lines: list[str], path: Path, id_name: str) -> Layout:
    """The header is the first row that names the id, under the separator that splits it most."""
    rows = (row for separator in SEPARATORS for row in _rows(lines, separator))
    named = [row for row in rows if folded(id_name) in map(folded, row.header)]
    if not named:
        raise DataError(
            f"{str(path)!r} has no header that names the id column {id_name!r}; it starts "
            f"{''.join(lines[:1])[:100]!r}. Rename that column, or set the model's id."
        )
    return min(named, key=lambda row: (row.lines_above, -len(row.header)))


def _rows(lines: list[str], separator: str) -> Iterator[Layout]:
    reader, lines_above = csv.reader(lines, delimiter=separator), 0
    for cells in reader:
        yield Layout(lines_above, separator, cells)
        lines_above = reader.line_num
