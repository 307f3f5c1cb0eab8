"""Writes results, block by block, as CSV, TSV or Parquet. They appear whole or not at all."""

import gzip
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from jaxjm.atomic import write_atomically
from jaxjm.errors import ArgumentError
from jaxjm.execution.threads import map_in_threads
from jaxjm.files.cells import FORMULA_START
from jaxjm.files.sources import PARQUET_SUFFIXES, TEXT_SUFFIXES, as_files, is_parquet
from jaxjm.tables.arrow import is_text

TABLE_SUFFIXES = (TEXT_SUFFIXES[0], *PARQUET_SUFFIXES, *TEXT_SUFFIXES[1:])
PLAIN_NUMBER = r"^[+-]?\d+(\.\d+)?$"
TABS = (".tsv", ".tsv.gz")
ROWS_PER_THREAD = 2**16
# Parquet would otherwise try a dictionary on these and on the id, which is slow.
DISTINCT = ("risk", "error", "lower", "upper")

Notify = Callable[[str], None]


def check_output(
    path: Path | None, others: list[Any], suffixes: Sequence[str] = TABLE_SUFFIXES
) -> None:
    """Refuses, before any work is done, an output that could not or should not be written."""
    if path is None:
        return
    path = path.expanduser()
    if any(_is_among(path, other) for other in others):
        raise ArgumentError(
            f"The output {str(path)!r} is one of the inputs or outputs. Choose another name."
        )
    if path.is_dir():
        raise ArgumentError(f"The output {str(path)!r} is a folder. Name a file.")
    if path.suffix and not path.name.lower().endswith(tuple(suffixes)):
        raise ArgumentError(f"The output {str(path)!r} must end in {' or '.join(suffixes[:2])}.")
    if not path.resolve().parent.is_dir():
        raise ArgumentError(
            f"The folder of the output {str(path)!r} does not exist. Make it first."
        )


def _is_among(path: Path, other: Any) -> bool:
    if (files := as_files(other)) is None:
        return False
    if path.resolve() == Path(files.path).expanduser().resolve():
        return True
    return path.exists() and any(map(path.samefile, files.matches))


def write_tables(tables: Iterable[pa.Table], path: Path | None, notify: Notify) -> None:
    """One or more blocks of a table, to a file or else to standard output."""
    if path is None:
        with tempfile.TemporaryFile() as draft:
            _write_text(tables, draft, ",", notify)
            draft.seek(0)
            shutil.copyfileobj(draft, sys.stdout.buffer)
        return
    with write_atomically(path) as file:
        if is_parquet(path):
            _write_parquet(tables, file)
            return
        lowered = path.name.lower()
        is_gzip = lowered.endswith(".gz")
        with gzip.GzipFile(path.name, "wb", 1, file) if is_gzip else nullcontext(file) as text:
            _write_text(tables, text, "\t" if lowered.endswith(TABS) else ",", notify)


def _write_parquet(tables: Iterable[pa.Table], file: Any) -> None:
    first = next(tables := iter(tables))
    repeating = [name for name in first.column_names[1:] if name not in DISTINCT]
    with pyarrow.parquet.ParquetWriter(file, first.schema, use_dictionary=repeating) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_text(tables: Iterable[pa.Table], file: Any, separator: str, notify: Notify) -> None:
    """Decimal points, at full precision."""
    escaped: Counter[str] = Counter()
    for k, table in enumerate(tables):
        if not k:
            header = _defused("header", pa.array(table.column_names), escaped)
            file.write(_formatted(pa.table({x: [x] for x in header.to_pylist()}), separator))
        safe = pa.table({x: _defused(x, table[x], escaped) for x in table.column_names})
        blocks = [safe[j : j + ROWS_PER_THREAD] for j in range(0, len(safe), ROWS_PER_THREAD)]
        file.writelines(map_in_threads(partial(_formatted, separator=separator), blocks))
    for name, count in escaped.items():
        notify(
            f"{count:,} cell(s) in {name!r} look like spreadsheet formulas, and start with an "
            "added ' in the CSV. Parquet output keeps them unchanged."
        )


def _formatted(table: pa.Table, separator: str) -> pa.Buffer:
    quoted = any(
        is_text(c) and pc.any(pc.match_substring_regex(pc.unique(c), f'[{separator}"\r\n]')).as_py()
        for c in table.columns
    )
    options = pyarrow.csv.WriteOptions(
        include_header=False, delimiter=separator, quoting_style="needed" if quoted else "none"
    )
    pyarrow.csv.write_csv(table, text := pa.BufferOutputStream(), options)
    return text.getvalue()


def _defused(name: str, column: pa.Array, escaped: Counter[str]) -> pa.Array:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if not is_text(column):
        return column
    distinct = pc.unique(column)
    suspects = distinct.filter(pc.match_substring_regex(distinct, FORMULA_START))
    formulas = suspects.filter(pc.invert(pc.match_substring_regex(suspects, PLAIN_NUMBER)))
    if not len(formulas):
        return column
    are_formulas = pc.is_in(column, formulas)
    escaped[name] += pc.sum(are_formulas).as_py()
    return pc.if_else(are_formulas, pc.utf8_replace_slice(column, 0, 0, "'"), column)
