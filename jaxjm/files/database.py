"""DuckDB, set up to stream rows in order and to download nothing."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from jaxjm.execution.pipeline import ahead

BATCH_ROWS = 2**19
SETTINGS = {
    "arrow_large_buffer_size": True,  # a batch may have over 2 GiB of text ids
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_file_cache": False,  # each file is read once, and the cache would keep it
    "temp_directory": "",  # no spill files, which would outlive a killed process
}


def connect() -> Any:
    import duckdb  # slow to import, and data frames do not need it

    return duckdb.connect(config=SETTINGS)  # type: ignore[arg-type]


def scan(database: Any, path: Path, query: str) -> Iterator[pa.Table]:
    """The rows of a query in which `getvariable('path')` is the file, which so stays text.

    They are read in another thread: in the main one, DuckDB would turn Ctrl-C into its own error.
    """
    return ahead(_batches(database, path, query))


def _batches(database: Any, path: Path, query: str) -> Iterator[pa.Table]:
    with database.cursor() as cursor:
        cursor.execute("SET VARIABLE path = ?", [glob.escape(str(path.absolute()))])
        for batch in cursor.sql(query).to_arrow_reader(BATCH_ROWS):
            yield pa.Table.from_batches([batch])
