"""Rows set aside in a temporary file by bucket, so that any range of buckets can be read back."""

import mmap
import tempfile

import numpy as np
import pyarrow as pa
from jaxtyping import Int

N_BUCKETS = 2**12


class Spill:
    """Each added table is a run sorted by bucket. Within a bucket, rows keep their order.

    The runs share one unnamed file, which the operating system frees on `close` or when the
    process ends, even by SIGKILL.
    """

    def __init__(self) -> None:
        self.counts = np.zeros(N_BUCKETS, int)
        self._file = tempfile.TemporaryFile(prefix="jaxjm-")  # noqa: SIM115
        self._runs: list[tuple[slice, Int[np.ndarray, " buckets+1"]]] = []

    def add(self, table: pa.Table, buckets: Int[np.ndarray, " rows"]) -> None:
        if (buckets[1:] < buckets[:-1]).any():
            table = table.take(np.argsort(buckets.astype(np.uint16), kind="stable"))
        offset = self._file.tell()
        with pa.ipc.new_stream(self._file, table.schema) as writer:
            writer.write_table(table)
        self._file.flush()
        counts = np.bincount(buckets, minlength=N_BUCKETS)
        self.counts += counts
        self._runs.append((slice(offset, self._file.tell()), np.append(0, np.cumsum(counts))))

    def read(self, buckets: range) -> pa.Table:
        pieces = []
        for byte_range, starts in self._runs:
            # One mapping for each run, so that the pages of only one are resident at a time.
            content = pa.py_buffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
            run = pa.ipc.open_stream(content[byte_range]).read_all()
            pieces.append(_copied(run[starts[buckets.start] : starts[buckets.stop]]))
        return pa.concat_tables(pieces)

    def close(self) -> None:
        self._file.close()


def ranges(sizes: Int[np.ndarray, " buckets"], most: float) -> list[range]:
    """Consecutive buckets with about the same total size, which is at most about `most`."""
    ends = np.cumsum(sizes)
    shares = np.linspace(0, ends[-1], int(np.ceil(ends[-1] / most)) + 1)[1:]
    stops = np.unique(np.searchsorted(ends, shares) + 1).tolist()
    return list(map(range, [0, *stops], stops))


def _copied(table: pa.Table) -> pa.Table:
    """So that the file is unmapped: its pages would count as the process's memory."""
    columns = [pa.concat_arrays(x.chunks) if x.num_chunks else x for x in table.columns]
    return pa.table(columns, schema=table.schema)
