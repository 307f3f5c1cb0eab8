"""One Feather (Arrow IPC) file's rows, in the types that it was saved with."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from jaxjm.files.database import BATCH_ROWS
from jaxjm.files.decimal_marks import MarksBySeparator
from jaxjm.files.schemas import get_column_types, has_declared_levels
from jaxjm.files.wanted import Wanted
from jaxjm.tables.arrow import plain


class FeatherFile:
    def __init__(self, path: Path, column_schema: Wanted) -> None:
        with pa.OSFile(str(path)) as file:
            schema = pa.ipc.open_file(file).schema
        self.path, self.header = path, schema.names
        self.found = column_schema.find(path, self.header)
        fields = {name: schema[index] for name, index in self.found.items()}
        self.types = get_column_types(fields)
        self.categories: dict[str, list[Any]] = {
            name: self._read_levels(name)
            for name, field in fields.items()
            if has_declared_levels(field) and name != column_schema.id
        }

    def read_batches(self, database: Any, marks: MarksBySeparator) -> Generator[pa.Table]:
        for batch in self._read_record_batches(list(self.found)):
            for offset in range(0, len(batch), BATCH_ROWS):
                columns = batch.slice(offset, BATCH_ROWS).columns
                yield pa.table(list(map(_decode_column, columns)), list(self.found))

    def _read_levels(self, name: str) -> list[Any]:
        batch = next(self._read_record_batches([name]), None)
        return [] if batch is None else batch[0].dictionary.to_pylist()

    def _read_record_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        options = pa.ipc.IpcReadOptions(included_fields=[self.found[name] for name in names])
        with pa.OSFile(str(self.path)) as file:
            reader = pa.ipc.open_file(file, options=options)
            yield from map(reader.get_batch, range(reader.num_record_batches))


def _decode_column(column: pa.Array) -> pa.Array:
    if column.type == pa.uuid():
        return pa.array([x and str(x) for x in column.to_pylist()], pa.string())
    return plain(column)
