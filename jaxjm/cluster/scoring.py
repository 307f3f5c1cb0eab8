"""Scoring through Dask. Each task is pure and carries its inputs, so a lost one is done again."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from jaxjm.cluster.connection import least_parts
from jaxjm.cluster.frames import aligned, narrowed
from jaxjm.cluster.partitions import Outcome
from jaxjm.design.wanted import wanted_by
from jaxjm.execution.pipeline import ahead
from jaxjm.files.parts import FileParts, Scored
from jaxjm.scoring.request import Request
from jaxjm.screening.units import CohortShift, validate_units


def risks_by_partition(request: Request, visits: Any, patients: Any) -> Any:
    """A lazy Dask frame. Asking about nobody gives its columns, and finds a wrong argument now."""
    import dask
    import dask.dataframe as dd

    wanted = wanted_by(request.known.design, request.landmark)
    pairs, given = aligned(visits, patients, wanted), {"visits": visits, "patients": patients}
    empty = [narrowed(x, title, wanted)._meta for title, x in given.items() if x is not None]
    meta = replace(request, device=None).score_cohort(*empty)  # the device is each worker's own
    encode = dask.delayed(partial(_encode_partition, request))
    partitions = [encode(pair) for pair in pairs]
    # Every partition's risks wait for the verdict on the units of the whole cohort.
    shifts = [dask.delayed(_get_shift)(x) for x in partitions if request.policy.check_inputs]
    verdict = dask.delayed(validate_units)(shifts)
    score = dask.delayed(partial(_score_partition, request))
    with dask.config.set({"dataframe.convert-string": False}):  # ids come back unchanged
        return dd.from_delayed([score(x, verdict) for x in partitions], meta, verify_meta=False)


def score_on_workers(client: Any, request: Request, parts: FileParts) -> Iterator[Scored]:
    """The parts travel with the tasks, so the workers need not see the files."""
    pending: deque[Any] = deque()
    most_pending = least_parts(client)
    shifts: list[CohortShift] = []
    for part in ahead(parts):
        pending.append((part.rows, client.submit(_score_tables, request, part.tables, pure=False)))
        if len(pending) > most_pending:
            rows, future = pending.popleft()
            yield _collect_result(rows, future, shifts)
    last_results = [_collect_result(rows, future, shifts) for rows, future in pending]
    validate_units(shifts)
    yield from last_results


def _collect_result(rows: Any, future: Any, shifts: list[CohortShift]) -> Scored:
    table, shift = future.result()
    shifts.append(shift)
    return rows, lambda: table


def _encode_partition(request: Request, tables: Any) -> Outcome:
    """An `Outcome` tells Dask its size, so that it can be spilled while it waits."""
    return Outcome(request.encode_partition(*tables))


def _get_shift(partition: Outcome) -> CohortShift:
    return partition.value.question.shift


def _score_partition(request: Request, partition: Outcome, verdict: None) -> Any:
    return request.score_partition(partition.value)


def _score_tables(request: Request, tables: Any) -> tuple[pa.Table, CohortShift]:
    partition = request.encode_partition(*tables)
    return request.score_partition(partition), partition.question.shift
