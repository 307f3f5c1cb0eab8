"""Writes a table in each file format, and reads its columns back."""

import bz2
import gzip
import zipfile
from pathlib import Path

import openpyxl
import polars as pl
import pyarrow as pa
import pyreadstat

import jaxjm as jm
from jaxjm.files.reading import open_readers, read_whole
from jaxjm.files.wanted import Wanted


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)


def get_rows(table):
    return [list(table), *table.astype(object).to_numpy().tolist()]


def write_zip(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def write_text(table, path, encoding="utf-8", compress=bytes):
    text = table.assign(site="Besançon").to_csv(index=False)
    Path(path).write_bytes(compress(text.encode(encoding)))


# By the end of a file name: a function of the table and the path.
WRITERS = {
    ".xlsx": lambda table, path: write_workbook(
        path, Notes=[["Exported in 2020"]], Data=[["Title"], [], *get_rows(table), [], [" "]]
    ),
    ".xpt": lambda table, path: pyreadstat.write_xport(table.rename(columns=str.upper), path),
    ".dta": lambda table, path: table.to_stata(path, write_index=False),
    ".SAV": pyreadstat.write_sav,
    ".zsav": lambda table, path: pyreadstat.write_sav(table, path, compress=True),
    ".por": lambda table, path: pyreadstat.write_por(table.rename(columns=str.upper), path),
    ".feather": lambda table, path: table.to_feather(path, chunksize=100),
    ".arrow": lambda table, path: pl.from_pandas(table).write_ipc(path),
    ".csv.zip": lambda table, path: write_zip(
        path, {"a/": "", "a/b.csv": table.to_csv(), "__MACOSX/a/._b.csv": b"\0\5"}
    ),
    ".CSV.GZ": lambda table, path: write_text(table, path, compress=gzip.compress),
    ".csv.zst": lambda table, path: write_text(table, path, compress=pa.Codec("zstd").compress),
    ".csv.bz2": lambda table, path: write_text(table, path, compress=bz2.compress),
    "-cp1252.csv.gz": lambda table, path: write_text(table, path, "cp1252", gzip.compress),
    "-utf-16.txt": lambda table, path: write_text(table, path, "utf-16"),
    "-utf-16-be.csv": lambda table, path: write_text(table, path, "utf-16-be"),
}


def read_columns(*paths, numbers=("y",), labels=None):
    """Return the id and the named columns of each of `paths`, as lists."""
    columns = Wanted("id", labels or {}, numbers)
    sources = [x if isinstance(x, jm.Files) else jm.Files(x) for x in paths]
    tables = read_whole(open_readers(sources, columns))
    return [
        {x: table[x].to_pylist() for x in columns.names if x in table.schema.names}
        for table in tables
    ]


def read_column(path, name="y", **options):
    return read_columns(path, **options)[0][name]
