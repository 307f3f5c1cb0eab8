"""One Parquet file's rows, in the types that it was saved with."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from jaxjm.errors import DataError
from jaxjm.files.database import scan
from jaxjm.files.decimal_marks import MarksBySeparator
from jaxjm.files.schemas import get_column_types, has_declared_levels
from jaxjm.files.wanted import Wanted

MOST_DIGITS = 38  # in DuckDB's decimals


class ParquetFile:
    """Arrow gives the types: DuckDB would lose the order of categories, and a duration's unit."""

    def __init__(self, path: Path, wanted: Wanted) -> None:
        # Spark's INT96 timestamps would otherwise be nanoseconds, which end in the year 2262.
        with pyarrow.parquet.ParquetFile(path, coerce_int96_timestamp_unit="us") as file:
            self.path, self.header = path, file.schema_arrow.names
            self.found = wanted.find(path, self.header)
            fields = {name: file.schema_arrow[k] for name, k in self.found.items()}
            self.types = get_column_types(fields)
            _require_exact_ids(path, wanted.id, self.types.get(wanted.id))
            self.categories = {
                name: _categories(file, field.name)
                for name, field in fields.items()
                if has_declared_levels(field) and name != wanted.id
            }

    def read_batches(self, database: Any, marks: MarksBySeparator) -> Generator[pa.Table]:
        columns = ", ".join(f"#{k + 1}" for k in self.found.values())
        query = f"SELECT {columns} FROM read_parquet(getvariable('path'), hive_partitioning=false)"
        for batch in scan(database, self.path, query):
            yield batch.rename_columns(list(self.found))


def _require_exact_ids(path: Path, name: str, kind: pa.DataType | None) -> None:
    if getattr(kind, "precision", 0) > MOST_DIGITS:
        raise DataError(
            f"In {str(path)!r}, the column {name!r} is {kind}, which would be rounded. Save the "
            "ids as text."
        )


def _categories(file: pyarrow.parquet.ParquetFile, name: str) -> list[Any]:
    first = next(file.iter_batches(1, columns=[name]), None)
    return [] if first is None else first[0].dictionary.to_pylist()
