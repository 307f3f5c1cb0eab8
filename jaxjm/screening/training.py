"""Summarises a fit's training data, and reports the extreme values in it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
from jaxtyping import Float, Int

from jaxjm.design.coding import encode_cohort
from jaxjm.design.readings import Reading
from jaxjm.design.records import Study
from jaxjm.design.summaries import ColumnSummary, TrainingSummary
from jaxjm.fitting.result import Trouble
from jaxjm.fitting.studies import Studies
from jaxjm.screening.follow_up import validate_training_follow_up
from jaxjm.screening.quantiles import round_to_scale, summarize_column
from jaxjm.screening.ranges import (
    Limits,
    compute_covariate_limits,
    compute_marker_limits,
    compute_time_limits,
    widen_margins,
)
from jaxjm.screening.units import sum_visit_gaps

MAX_REPORTED_IDS = 10


class ColumnValues(NamedTuple):
    """The values of one column that are not missing, the patient of each, and each one's first."""

    values: Float[np.ndarray, " rows"]
    patient_indices: Int[np.ndarray, " rows"]
    first_values: Float[np.ndarray, " first_rows"]


class PartitionValues(NamedTuple):
    """What one partition contributes. `gaps` has the total and the number of visit gaps."""

    markers: dict[str, ColumnValues]
    covariates: dict[str, ColumnValues]
    visit_times: Float[np.ndarray, " visits"]
    gaps: tuple[float, int]


def screen_training_data(studies: Studies, check_inputs: bool) -> list[Trouble]:
    """Store the training summary in the design, and return a trouble for each extreme column.

    With `check_inputs`, follow-up that is out of scale raises a `DataError`. Without it, the
    summary is still stored.
    """
    if check_inputs:
        validate_training_follow_up(studies)
    partitions = studies.parts.map(_collect_values)
    markers = _merge_columns([x.markers for x in partitions], studies.starts)
    covariates = _merge_columns([x.covariates for x in partitions], studies.starts)
    total_gap, gap_count = np.sum([x.gaps for x in partitions], axis=0)
    mean_gap = total_gap / max(gap_count, 1)
    visit_times = np.concatenate([x.visit_times for x in partitions])
    time_summary = summarize_column(visit_times)
    summary = studies.design.learnt.summary = TrainingSummary(
        _summarize_columns(markers, compute_marker_limits),
        _summarize_columns(covariates, compute_covariate_limits),
        time_summary and widen_margins(time_summary, visit_times, compute_time_limits),
        round_to_scale(mean_gap, mean_gap) if gap_count else None,
    )
    if not check_inputs:
        return []
    limits = [
        *((name, markers[name], compute_marker_limits(x)) for name, x in summary.markers.items()),
        *((k, covariates[k], compute_covariate_limits(x)) for k, x in summary.covariates.items()),
    ]
    return [trouble for column in limits for trouble in _report_extremes(studies, *column)]


def _collect_values(study: Study) -> PartitionValues:
    def drop_missing(reading: Reading) -> ColumnValues:
        values, patient_indices, times = (x[np.isfinite(reading.values)] for x in reading[:3])
        first_times = np.full(study.cohort.size, np.inf)
        np.minimum.at(first_times, patient_indices, times)
        return ColumnValues(values, patient_indices, values[times == first_times[patient_indices]])

    cohort = study.cohort
    readings = encode_cohort(study.design, cohort)[1]
    has_time = ~np.isnan(cohort.times)  # as in `count_times`, a row need not have a measurement
    times = cohort.times[has_time]
    return PartitionValues(
        {name: drop_missing(x) for name, x in readings.markers.items()},
        {name: drop_missing(x) for name, x in readings.covariates.items()},
        times,
        sum_visit_gaps(cohort.who[has_time], times),
    )


def _merge_columns(
    partitions: list[dict[str, ColumnValues]], first_patients: Int[np.ndarray, " partitions"]
) -> dict[str, ColumnValues]:
    pairs = list(zip(partitions, first_patients, strict=True))
    return {
        name: ColumnValues(
            np.concatenate([columns[name].values for columns in partitions]),
            np.concatenate([columns[name].patient_indices + first for columns, first in pairs]),
            np.concatenate([columns[name].first_values for columns in partitions]),
        )
        for name in partitions[0]
    }


def _summarize_columns(
    columns: dict[str, ColumnValues], compute_limits: Callable[[ColumnSummary], Limits]
) -> dict[str, ColumnSummary]:
    """The tails cover first visits too, which can be more extreme and are all that some have."""
    summaries = {}
    for name, column in columns.items():
        if (summary := summarize_column(column.values)) is None:
            continue
        first = summarize_column(column.first_values)
        if first is not None and first.is_nonnegative >= summary.is_nonnegative:
            lower, upper = min(summary.lower, first.lower), max(summary.upper, first.upper)
            summary = msgspec.structs.replace(summary, lower=lower, upper=upper)
        summaries[name] = widen_margins(summary, column.values, compute_limits)
    return summaries


def _report_extremes(
    studies: Studies, name: str, column: ColumnValues, limits: Limits
) -> Iterator[Trouble]:
    """The message is saved with the model, so it has no patient's value."""
    patient_indices = np.unique(
        column.patient_indices[limits.plausible.find_outside(column.values)]
    )
    if len(patient_indices):
        message = (
            f"The column {name!r} has an extreme value for {len(patient_indices):,} patient(s); "
            f"98% of its values are from {limits.summary.lower:g} to {limits.summary.upper:g}. "
            "The fit includes them. Correct any that is a typing error, a missing-value code or "
            "in another unit."
        )
        ids = studies.ids(patient_indices[:MAX_REPORTED_IDS])
        yield Trouble("extreme_value", message, tuple(ids.to_pylist()))
