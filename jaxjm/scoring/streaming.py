"""Scores files of any size, a part at a time. Reading and writing overlap with the scoring."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from jaxjm.cluster.connection import least_parts
from jaxjm.cluster.scoring import score_on_workers
from jaxjm.design.wanted import wanted_by
from jaxjm.errors import DataError
from jaxjm.execution.devices import resolved
from jaxjm.execution.pipeline import ahead
from jaxjm.execution.progress import progress_bar
from jaxjm.files.parts import FileParts, Scored
from jaxjm.files.reading import Reader, open_readers
from jaxjm.files.sources import Files
from jaxjm.scoring.request import Request
from jaxjm.screening.units import UnitError, validate_units

USUAL_CURVES, MOST_SLOWDOWN = 6, 100  # a slower model takes smaller parts, to show progress


def stream_risks(
    request: Request, sources: list[Files], progress: bool | None, client: Any = None
) -> Generator[pa.Table]:
    """One or more blocks, which together are the table that `predict` gives in memory.

    With a Dask `client`, its workers do the scoring.
    """
    if client is None:
        resolved(request.device)  # a missing GPU is refused before the files are read
    readers = open_readers(sources, wanted_by(request.known.design, request.landmark))
    least = 1 if client is None else least_parts(client)
    rows_per_patient = _count_result_rows(request, readers)
    parts = FileParts(readers, rows_per_patient * _estimate_slowdown(request), least)
    with parts.loaded(progress), _in_one_of(len(parts)):
        yield from parts.in_order(_scored(request, parts, progress, client), rows_per_patient)


def _scored(
    request: Request, parts: FileParts, progress: bool | None, client: Any
) -> Iterator[Scored]:
    """Progress counts the parts or, if there is only one and it is here, its patients."""
    if client is not None:
        return _counted(score_on_workers(client, request, parts), len(parts), progress)
    if len(parts) > 1:
        return _counted(_score_here(request, parts, False), len(parts), progress)
    return _score_here(request, parts, progress)


def _count_result_rows(request: Request, readers: list[Reader]) -> int:
    """Count one patient's rows on empty tables, which also finds a wrong argument or column."""
    empty_tables = (reader.finished(reader.schema.empty_table()) for reader in readers)
    question = request.encode_partition(*empty_tables).question
    return int(np.prod(question.shape[1:]))


def _estimate_slowdown(request: Request) -> float:
    slowdown = request.plan.n_curves / USUAL_CURVES * (MOST_SLOWDOWN if request.averaging else 1)
    return np.clip(slowdown, 1, MOST_SLOWDOWN)


def _score_here(request: Request, parts: FileParts, progress: bool | None) -> Iterator[Scored]:
    """`FileParts.in_order` releases no result of several parts before the last has come."""
    shifts = []
    for rows, partition in ahead((x.rows, request.encode_partition(*x.tables)) for x in parts):
        shifts.append(partition.question.shift)
        if len(shifts) == len(parts):
            validate_units(shifts)
        answer = request.compute_risks(partition, progress)
        yield rows, partial(request.build_table, partition, answer)


def _counted(scored: Iterator[Scored], total: int, progress: bool | None) -> Iterator[Scored]:
    with progress_bar(total, progress) as report:
        for n_done, part in enumerate(scored, 1):
            report("Scoring parts of the files", n_done)
            yield part


@contextmanager
def _in_one_of(n_parts: int) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        if n_parts == 1 or isinstance(error, UnitError):
            raise
        raise DataError(f"{error} That is in one of {n_parts:,} parts of the files.") from None
