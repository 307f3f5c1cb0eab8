"""Classifies the rows of a visits table: those that record something, and exact duplicates."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from jaxjm.design.checks import responses_read
from jaxjm.design.expressions import sources
from jaxjm.design.formulas import parse
from jaxjm.specification import markers
from jaxjm.specification.markers import Marker
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.measurements import has_values

CONTINUOUS_FAMILIES = (
    markers.Gaussian | markers.StudentT | markers.CensoredGaussian | markers.Gamma | markers.Beta
)
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def find_occurrences(column: str, cohort: Cohort) -> Bool[np.ndarray, " visits"]:
    """Mark the rows that record the recurrent event in `column`."""
    marks = cohort.visits.column(column).numbers()
    cohort.visits.refuse(
        ~(np.isnan(marks) | (marks == 0) | (marks == 1)),
        f"The column {column!r} of a recurrent event is not 0 or 1",
        "Give each occurrence a row of its own, with a 1.",
    )
    cohort.require_times(marks == 1)
    return marks == 1


def find_recorded_visits(cohort: Cohort) -> Bool[np.ndarray, " visits"]:
    """Mark the rows with a measurement or a recurrent event, unlike a missed appointment's."""
    masks = [_find_measurements(cohort, marker) for marker in cohort.model.markers.values()]
    columns = (event.column for event in cohort.model.recurrent.values())
    masks += (find_occurrences(name, cohort) for name in columns if name is not None)
    return np.logical_or.reduce(masks)


def resolve_duplicates(cohort: Cohort) -> Cohort:
    """Apply the cohort's `duplicate_visits` policy, and return a cohort that needs it no more.

    A duplicate equals an earlier row in the patient, the time and every per-visit column of the
    model. Equal discrete values can be true replicates, so only a duplicate with a continuous
    measurement raises a `DataError`; `"drop"` removes every duplicate.
    """
    if (action := cohort.policy.duplicate_visits) == "keep":
        return cohort
    if len(duplicate_rows := _find_duplicate_rows(cohort)):
        if action == "drop":
            cohort = cohort.take_visits(np.delete(np.arange(len(cohort.who)), duplicate_rows))
        else:
            _validate_duplicates(cohort.take_visits(duplicate_rows))
    return replace(cohort, policy=replace(cohort.policy, duplicate_visits="keep"))


def _find_measurements(cohort: Cohort, marker: Marker) -> Bool[np.ndarray, " visits"]:
    return has_values(cohort, [x.name for x in sources(parse(marker.formula).response())])


def _validate_duplicates(duplicates: Cohort) -> None:
    for name, marker in duplicates.model.markers.items():
        if isinstance(marker.family, CONTINUOUS_FAMILIES):
            duplicates.visits.refuse(
                _find_measurements(duplicates, marker),
                f"A row of the visits is duplicated, with the same time {duplicates.time_name!r} "
                f"and the same value of the marker {name!r},",
                "Count such rows once with duplicate_visits='drop' (--duplicate-visits drop) or, "
                "if they are separate measurements, use duplicate_visits='keep'.",
            )


def _find_duplicate_rows(cohort: Cohort) -> Int[np.ndarray, " rows"]:
    if not len(rows := _find_tied_rows(cohort)):
        return rows
    tied = cohort.take_visits(rows)
    columns = [tied.who, tied.times + 0]  # adding 0 turns -0.0 into 0.0
    for name in filter(tied.visits.__contains__, _get_visit_columns(cohort)):
        column = tied.visits.column(name)
        columns.append(pc.if_else(column.is_missing, None, column.values))
    keys = [str(index) for index in range(len(columns))]
    table = pa.table([*columns, rows], [*keys, "row"])
    first_rows = table.group_by(keys).aggregate([("row", "min")])["row_min"].to_numpy()
    return np.setdiff1d(rows, first_rows, assume_unique=True)


def _find_tied_rows(cohort: Cohort) -> Int[np.ndarray, " rows"]:
    """Return a superset of the rows that share a patient, a time and any long label."""
    patient_indices, times = cohort.who, cohort.times
    is_next_patient = patient_indices[1:] > patient_indices[:-1]
    is_next_time = (patient_indices[1:] == patient_indices[:-1]) & (times[1:] > times[:-1])
    if (is_next_patient | is_next_time).all():
        return np.zeros(0, int)
    hashes = (patient_indices.astype(np.uint64) * HASH_MULTIPLIER) ^ (times + 0).view(np.uint64)
    if cohort.model.long is not None:
        label_codes = cohort.long_labels.dictionary_encode().indices.to_numpy()
        hashes = hashes * HASH_MULTIPLIER + label_codes.astype(np.uint64)
    sorted_hashes = np.sort(hashes)
    if not len(repeated := sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]):
        return np.zeros(0, int)
    is_tied = pc.is_in(hashes, pa.array(repeated)).to_numpy(zero_copy_only=False)
    return np.flatnonzero(is_tied & ~np.isnan(times))


def _get_visit_columns(cohort: Cohort) -> list[str]:
    """Return the model's columns, besides the time, that may differ between a patient's visits."""
    model = cohort.model
    per_patient = (model.time, model.event_time, model.status, model.entry, model.origin)
    names = [name for name in model.plain_columns if name not in per_patient]
    if model.long is None:
        return [*names, *model.time_varying, *(source.name for source in responses_read(model))]
    return [*names, *model.time_varying, model.long.name, model.long.value]
