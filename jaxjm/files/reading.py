"""Reads the columns that a model needs from any number of files, as one table."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any

import pyarrow as pa

from jaxjm.errors import DataError, listing, suggestion
from jaxjm.files.cells import as_codes, as_numbers
from jaxjm.files.csv import SEPARATORS, CsvFile
from jaxjm.files.database import connect
from jaxjm.files.decimal_marks import DecimalMarks
from jaxjm.files.excel import ExcelFile
from jaxjm.files.feather import FeatherFile
from jaxjm.files.formats import require_supported_format, translate_read_errors
from jaxjm.files.parquet import ParquetFile
from jaxjm.files.sources import Files
from jaxjm.files.statistical import StatisticalFile
from jaxjm.files.wanted import Wanted
from jaxjm.tables.dates import DateOrder
from jaxjm.tables.ids import format_ids, is_fractional, normalize_numeric_ids

UntypedFile = CsvFile | ExcelFile
File = UntypedFile | ParquetFile | FeatherFile | StatisticalFile

INTEGER_ID, FLOAT_ID = re.compile(r"-?\d+"), re.compile(r"-?\d+\.0+")


class Reader:
    """`batches` gives the rows, and `finished` does what had to wait until all were seen.

    With `text_ids`, numeric ids are converted to text. With `numeric_ids`, text ids that are equal
    as numbers, such as "7.0" and "7", get one spelling.
    """

    def __init__(
        self, source: Files, files: list[File], wanted: Wanted, *, text_ids: bool, numeric_ids: bool
    ) -> None:
        self.source, self.files, self.wanted, self.database = source, files, wanted, connect()
        self.numeric_ids = numeric_ids
        own = {file.path: self._types(file) for file in self.files}
        _require_same_columns(own, wanted.id, self.header)
        types = {
            name: _common_type([x[name] for x in own.values()]) for name in own[self.files[0].path]
        }
        if not text_ids:
            _require_one_kind_of_id(own, wanted.id)
        if text_ids or types[wanted.id] == pa.string():
            types[wanted.id] = pa.large_string()  # string arrays end at 2 GiB
        self.schema = pa.schema(types)
        texts = [name for name, kind in types.items() if kind == pa.string()]
        self.orders = {x: DateOrder(x, source.dates) for x in texts if x in wanted.dates}
        typed = (f for f in self.files if not isinstance(f, UntypedFile))
        saved_as_text = {x for f in typed for x, kind in f.types.items() if kind == pa.string()}
        self.untyped = set(texts) - saved_as_text

    @property
    def header(self) -> list[str]:
        return self.files[0].header

    def batches(self) -> Iterator[pa.Table]:
        marks = {x: DecimalMarks(x, self.source.decimal) for x in SEPARATORS}
        for file in self.files:
            batches = file.read_batches(self.database, marks)
            with _translate_errors(file.path), closing(batches):
                for batch in batches:
                    table = self._conformed(batch, file)
                    _require_ids(table, self.wanted.id, file.path)
                    for name, order in self.orders.items():
                        order.observe(table[name])
                    yield table
        for own in marks.values():
            own.require_certainty()

    def finished(self, table: pa.Table) -> pa.Table:
        columns = {name: table[name] for name in table.column_names}
        columns |= {name: order.year_first(table[name]) for name, order in self.orders.items()}
        for name in self.files[0].categories:
            known = dict.fromkeys(x for file in self.files for x in file.categories.get(name, ()))
            columns[name] = _categorical(columns[name], list(known))
        # The other columns are only named, for the message about a missing one.
        read = {self.header[k] for k in self.files[0].found.values()}
        others = [name for name in self.header if name not in columns and name not in read]
        return pa.table(columns | dict.fromkeys(others, pa.nulls(len(table))))

    def whole(self) -> pa.Table:
        return self.finished(pa.concat_tables([self.schema.empty_table(), *self.batches()]))

    def _types(self, file: File) -> dict[str, pa.DataType]:
        return file.types | dict.fromkeys(
            _get_partition_values(self.source, file, self.wanted), pa.string()
        )

    def _conformed(self, batch: pa.Table, file: File) -> pa.Table:
        n, kinds = len(batch), file.types
        partition_values = _get_partition_values(self.source, file, self.wanted)
        columns = {x: pa.repeat(pa.scalar(v, "string"), n) for x, v in partition_values.items()}
        id_name = self.wanted.id
        for name, kind in kinds.items():
            kind = pa.large_string() if name == id_name and kind == pa.string() else kind
            columns[name] = pa.nulls(n) if pa.types.is_null(kind) else batch[name].cast(kind)
        if self.schema.field(id_name).type == pa.large_string():
            ids = format_ids(columns[id_name], id_name)
            columns[id_name] = normalize_numeric_ids(ids, id_name) if self.numeric_ids else ids
        return pa.table({field.name: columns[field.name].cast(field.type) for field in self.schema})


def open_readers(
    sources: Sequence[Files], wanted: Wanted, *, text_ids: bool = False, numeric_ids: bool = False
) -> list[Reader]:
    """Ids in CSV, Excel or a directory's name have no type. Beside them, numbers are text too."""
    tables = [(x, [_open_file(x, path, wanted) for path in x.paths]) for x in sources]
    text_ids |= any(
        isinstance(file, UntypedFile) or wanted.id in _get_partition_values(source, file, wanted)
        for source, files in tables
        for file in files
    )
    numeric_ids |= _has_float_ids([file for _, files in tables for file in files], wanted.id)
    return [
        Reader(source, files, wanted, text_ids=text_ids, numeric_ids=numeric_ids)
        for source, files in tables
    ]


def header_of(files: Files, wanted: Wanted) -> list[str]:
    """The names of the first file's columns."""
    return _open_file(files, files.paths[0], wanted).header


def read_whole(readers: list[Reader]) -> list[pa.Table]:
    return [reader.whole() for reader in readers]


def read_typed(readers: list[Reader]) -> list[pa.Table]:
    """For a model that has yet to learn its levels: a CSV column of numerals becomes numbers."""
    tables, wanted = read_whole(readers), readers[0].wanted
    for name in dict.fromkeys(wanted.numbers):
        own = [k for k, reader in enumerate(readers) if name in reader.untyped]
        if name == wanted.id or wanted.labels.get(name) or not own:
            continue
        # A column that is in both tables takes one type.
        cells = pa.concat_tables(tables[k].select([name]) for k in own)[name]
        cells = as_codes(cells) if name in wanted.codes else as_numbers(cells)
        for k in own:
            place, n = tables[k].column_names.index(name), len(tables[k])
            tables[k], cells = tables[k].set_column(place, name, cells[:n]), cells[n:]
    return tables


def _open_file(source: Files, path: Path, column_schema: Wanted) -> File:
    with _translate_errors(path):
        match require_supported_format(path):
            case "CSV":
                return CsvFile(path, column_schema, source.member)
            case "Excel":
                return ExcelFile(path, column_schema, source.sheet)
            case "Parquet":
                return ParquetFile(path, column_schema)
            case "Feather":
                return FeatherFile(path, column_schema)
        return StatisticalFile(path, column_schema)


def _translate_errors(path: Path) -> AbstractContextManager[None]:
    import duckdb

    error_types = (pa.ArrowException, duckdb.Error, csv.Error, OSError, UnicodeError)
    return translate_read_errors(path, *error_types)


def _get_partition_values(
    source: Files, file: File, column_schema: Wanted
) -> dict[str, str | None]:
    """Return the model's columns that `file` has only in its directories' names."""
    values = source.folder_values(file.path)
    found = column_schema.find(file.path, list(values))
    return {name: [*values.values()][k] for name, k in found.items() if name not in file.found}


def _has_float_ids(files: list[File], id_name: str) -> bool:
    """Whether a file's ids have a fractional type, or are like "7.0" where another's are like 7.

    Text files are judged by their first ids. If all spell them alike, ids stay opaque labels.
    """
    id_types = [file.types.get(id_name, pa.null()) for file in files]
    samples = [file.sample_ids for file in files if isinstance(file, UntypedFile)]

    def match_any_file(pattern: re.Pattern[str]) -> bool:
        return any(ids and all(map(pattern.fullmatch, ids)) for ids in samples)

    has_integer_ids = any(map(pa.types.is_integer, id_types)) or match_any_file(INTEGER_ID)
    return any(map(is_fractional, id_types)) or (has_integer_ids and match_any_file(FLOAT_ID))


def _common_type(kinds: list[pa.DataType]) -> pa.DataType:
    """Where files disagree, text loses nothing: 4.3 in float32 would widen to 4.3000002."""
    distinct = {kind for kind in kinds if not pa.types.is_null(kind)} or {pa.null()}
    if len(distinct) == 1:
        return distinct.pop()
    if all(pa.types.is_integer(x) or pa.types.is_float64(x) for x in distinct):
        return pa.float64() if pa.float64() in distinct else pa.int64()
    return pa.string()


def _categorical(column: pa.ChunkedArray, known: list[Any]) -> pa.Array:
    first = pa.array(known).cast(column.type)
    return pa.concat_arrays([first, *column.chunks]).dictionary_encode()[len(first) :]


def _require_same_columns(types: dict[Path, dict], id_name: str, header: list[str]) -> None:
    (first, columns), *others = types.items()
    if id_name not in columns:
        raise DataError(
            f"{str(first)!r} has no column {id_name!r}.{suggestion(id_name, header)} "
            f"Its columns are {listing(header, 20)}."
        )
    for path, own in others:
        if differing := [name for name in {**columns, **own} if name not in own.keys() & columns]:
            raise DataError(
                f"Only one of {str(first)!r} and {str(path)!r} has {listing(differing)}. Give all "
                "of a table's files the same columns, or choose them with a pattern."
            )


def _require_one_kind_of_id(types: dict[Path, dict], name: str) -> None:
    known = {path: own[name] for path, own in types.items() if not pa.types.is_null(own[name])}
    if len(by_kind := {kind == pa.string(): path for path, kind in known.items()}) > 1:
        raise DataError(
            f"The column {name!r} is text in {str(by_kind[True])!r}, but not in "
            f"{str(by_kind[False])!r}. Give both the same type; text keeps leading zeros."
        )


def _require_ids(table: pa.Table, name: str, path: Path) -> None:
    missing = table[name].is_null(nan_is_null=True)
    if any(chunk.true_count for chunk in missing.chunks):
        raise DataError(
            f"In {str(path)!r}, the column {name!r} is missing in the row with "
            f"{table.filter(missing)[:1].to_pylist()[0]}. Fill in the ids, or remove such rows."
        )
