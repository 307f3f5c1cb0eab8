"""Splits files of any size into parts that hold whole patients, and puts results back in order.

Rows go to buckets by a hash of the id. That needs no table of all the ids, so memory does not grow
with the cohort, and it is several times faster than sorting the visits.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Int

from jaxjm.execution.pipeline import ahead, behind
from jaxjm.execution.progress import progress_bar
from jaxjm.files.database import BATCH_ROWS
from jaxjm.files.reading import Reader
from jaxjm.files.spill import N_BUCKETS, Spill, ranges
from jaxjm.tables.arrow import is_text
from jaxjm.tables.columns import Table
from jaxjm.tables.joining import first_rows

PART_SIZE = 2**21  # rows of visits and of results
BLOCK_ROWS = 2**19  # of results, put in order at once
ROW = "\0row"


class Part(NamedTuple):
    """The visits and any patients table, and each patient's first row in the whole of the last."""

    tables: list[pa.Table]
    rows: Int[np.ndarray, " patients"]


Scored = tuple[Int[np.ndarray, " patients"], Callable[[], pa.Table]]
"""A part's `rows`, and what makes its results: equally many rows for each patient."""


class FileParts:
    """`patient_size` is what a patient's results count for, beside one row of visits."""

    def __init__(self, readers: list[Reader], patient_size: float, least_parts: int = 1) -> None:
        self.readers, self.least_parts = readers, least_parts
        # Without a patients table, a patient is taken to have about four rows.
        self.row_sizes = [1, patient_size] if len(readers) > 1 else [1 + patient_size / 4]
        self._spills: list[Spill] = []

    @contextmanager
    def loaded(self, progress: bool | None) -> Iterator[None]:
        """Reads the files through: to memory if they are small, and otherwise to disk."""
        streams = [reader.batches() for reader in self.readers]
        self._heads = self._first_batches(streams)
        if self._heads_are_all:
            yield
            return
        with ExitStack() as self._exit_stack:
            for k, stream in enumerate(streams):
                self._spills.append(self._spilt(k, chain(self._heads.pop(0), stream), progress))
            sizes = np.dot(self.row_sizes, [spill.counts for spill in self._spills])
            self._ranges = ranges(sizes, min(PART_SIZE, max(1, sizes.sum()) / self.least_parts))
            yield

    def __len__(self) -> int:
        return len(self._ranges) if self._spills else 1

    def __iter__(self) -> Iterator[Part]:
        if self._spills:
            return (self._part([x.read(own) for x in self._spills]) for own in self._ranges)
        tables = list(map(pa.concat_tables, self._heads))
        return iter([self._part([*tables[:-1], _numbered(tables[-1], 0)])])

    def in_order(self, results: Iterable[Scored], rows_per_patient: int) -> Iterator[pa.Table]:
        """Yield the results in the patients' order. A part's further rows come last of all."""
        if not self._spills:
            yield from (table() for _, table in results)
            return
        spill, n_rows = self._open_spill(), self._spills[-1].counts.sum()

        def keep(rows: np.ndarray, make_table: Callable[[], pa.Table]) -> None:
            table = make_table()
            rows = np.repeat(rows, rows_per_patient)
            rows = np.pad(rows, (0, len(table) - len(rows)), constant_values=n_rows)
            spill.add(table.append_column(ROW, pa.array(rows)), rows * N_BUCKETS // (n_rows + 1))

        behind(keep, results)
        blocks = map(spill.read, ranges(spill.counts, BLOCK_ROWS))
        yield from ahead(_sorted(block).drop_columns(ROW) for block in blocks)

    def _first_batches(self, streams: list[Iterator[pa.Table]]) -> list[list[pa.Table]]:
        heads = [[reader.schema.empty_table()] for reader in self.readers]
        room, self._heads_are_all = float(PART_SIZE if self.least_parts == 1 else 0), False
        for head, stream, size in zip(heads, streams, self.row_sizes, strict=True):
            for batch in stream:
                head.append(batch)
                if (room := room - size * len(batch)) < 0:
                    return heads
        self._heads_are_all = True
        return heads

    def _open_spill(self) -> Spill:
        return self._exit_stack.enter_context(closing(Spill()))

    def _spilt(self, k: int, batches: Iterable[pa.Table], progress: bool | None) -> Spill:
        reader, spill = self.readers[k], self._open_spill()

        def keep(batch: pa.Table) -> None:
            buckets, is_last = _buckets(batch, reader), k == len(self.readers) - 1
            spill.add(_numbered(batch, spill.counts.sum()) if is_last else batch, buckets)
            report("Reading rows", int(spill.counts.sum()))

        with progress_bar(None, progress) as report:
            behind(keep, zip(_merged(batches)))
        return spill

    def _part(self, tables: list[pa.Table]) -> Part:
        *others, last = tables
        if others:
            last = _sorted(last)  # then the results are in order already
            rows = last[ROW].to_numpy()
        else:
            firsts = first_rows(Table.wrap(last, "visits", self.readers[0].wanted.id))
            rows = last[ROW].to_numpy()[firsts]
        tables = [*others, last.drop_columns(ROW)]
        return Part(list(map(Reader.finished, self.readers, tables)), rows)


def _merged(batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Each becomes a run that every part reads, so those of small files are joined."""
    waiting, n_rows = [], 0
    for batch in batches:
        waiting.append(batch)
        if (n_rows := n_rows + len(batch)) >= BATCH_ROWS:
            yield pa.concat_tables(waiting)
            waiting, n_rows = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def _buckets(batch: pa.Table, reader: Reader) -> Int[np.ndarray, " rows"]:
    """Ids that are equal hash alike, whichever type of number each table has."""
    ids = batch.select([reader.wanted.id]).rename_columns(["id"])
    key = "id::VARCHAR" if is_text(ids[0]) else "coalesce(try(id::DOUBLE), 0)"
    with reader.database.cursor() as cursor:
        found = cursor.from_arrow(ids).select(f"(hash({key}) % {N_BUCKETS})::SMALLINT")
        return found.to_arrow_table()[0].to_numpy()


def _numbered(table: pa.Table, first: int) -> pa.Table:
    return table.append_column(ROW, pa.array(np.arange(first, first + len(table))))


def _sorted(table: pa.Table) -> pa.Table:
    return table.take(np.argsort(table[ROW].to_numpy(), kind="stable"))
