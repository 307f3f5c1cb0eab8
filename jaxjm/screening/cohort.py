"""Screens the patients of one partition against a training summary, or else against the model."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float, Int

from jaxjm import kernels
from jaxjm.design.coding import encode_cohort
from jaxjm.design.layout import Design
from jaxjm.design.ragged import Histories
from jaxjm.design.readings import Reading, Readings
from jaxjm.design.summaries import ColumnSummary, TrainingSummary
from jaxjm.design.visits import resolve_duplicates
from jaxjm.screening import implied, ranges
from jaxjm.screening.counts import count_times, count_values, find_tail_rows
from jaxjm.screening.ranges import Limits
from jaxjm.screening.units import CohortShift, ColumnShift, ValueCounts, validate_units
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.results import Flag

UNKNOWN_END = np.array([np.nan])  # `end_times` that make no hazard implausible


@dataclass
class Screening:
    """The values that deserve a flag, and the sums that `validate_units` judges.

    Attributes:
        patient_count: The number of patients screened.
        findings: For each flag, arrays of patient indices and of the times of their values.
        columns: Each column's sums.
    """

    patient_count: int
    findings: list[tuple[Flag, np.ndarray, np.ndarray]] = field(default_factory=list)
    columns: list[ColumnShift] = field(default_factory=list)

    @property
    def shift(self) -> CohortShift:
        return CohortShift(self.patient_count, tuple(self.columns))

    def compute_flags(self) -> Int[np.ndarray, " patients"]:
        """Return each patient's flag, from all the values that were screened."""
        flags = np.zeros(self.patient_count, np.uint16)
        for flag in (Flag.OUTSIDE_TRAINING_RANGE, Flag.IMPLAUSIBLE_VALUE):
            for _, patient_indices, _ in (x for x in self.findings if x[0] is flag):
                flags[patient_indices] = flag.value
        return flags

    def compute_flags_at(
        self, patient_indices: Int[np.ndarray, " rows"], landmarks: Float[np.ndarray, " rows"]
    ) -> Int[np.ndarray, " rows"]:
        """Return each row's flag, from that patient's values up to that landmark."""
        flags = np.zeros(len(patient_indices), np.uint16)
        for flag in (Flag.OUTSIDE_TRAINING_RANGE, Flag.IMPLAUSIBLE_VALUE):
            first_times = np.full(self.patient_count, np.inf)
            for _, *finding in (x for x in self.findings if x[0] is flag):
                np.minimum.at(first_times, *finding)
            flags[first_times[patient_indices] <= landmarks] = flag.value
        return flags

    def add_columns(
        self,
        readings: dict[str, Reading],
        summaries: dict[str, ColumnSummary],
        compute_limits: Callable[[ColumnSummary], Limits],
    ) -> None:
        """Add the findings and the sums of each column that has a summary."""
        for name in filter(summaries.__contains__, readings):
            reading, limits = readings[name], compute_limits(summaries[name])
            tail_rows = find_tail_rows(reading, limits)
            self.add_findings(reading, tail_rows, limits)
            counts = count_values(reading, tail_rows, limits)
            self.columns.append(ColumnShift(name, _describe_limits(limits), counts))

    def add_findings(
        self, reading: Reading, rows: Int[np.ndarray, " rows"], limits: Limits
    ) -> None:
        """`rows` must include all that are outside the ordinary range."""
        rows = rows[limits.ordinary.find_outside(reading.values[rows])]
        implausible_rows = rows[limits.plausible.find_outside(reading.values[rows])]
        for flag, flagged_rows in (
            (Flag.OUTSIDE_TRAINING_RANGE, rows),
            (Flag.IMPLAUSIBLE_VALUE, implausible_rows),
        ):
            finding = reading.patient_indices[flagged_rows], reading.times[flagged_rows]
            self.findings.append((flag, *finding))


def encode_and_screen(
    design: Design, model: kernels.Model, cohort: Cohort, end_times: Float[np.ndarray, " #patients"]
) -> tuple[Histories, Screening]:
    """Encode `cohort`'s records up to its landmark and, with `check_inputs`, screen their values.

    Args:
        end_times: The latest time for which each patient's hazard will be needed.
    """
    cohort = resolve_duplicates(cohort)
    histories, readings = encode_cohort(design, cohort)
    screening = Screening(cohort.size)
    if not cohort.policy.check_inputs:
        return histories, screening
    if (summary := design.learnt.summary) is None:
        _screen_by_model(screening, design, model, cohort, histories, end_times)
    else:
        _screen_by_summary(screening, summary, cohort, readings)
    return histories, screening


def validate_covariate_units(design: Design, cohort: Cohort, readings: dict[str, Reading]) -> None:
    """Raise a `UnitError` if a fit's summary shows that the covariates are in another unit."""
    if (summary := design.learnt.summary) is not None:
        screening = Screening(cohort.size)
        screening.add_columns(readings, summary.covariates, ranges.compute_covariate_limits)
        validate_units([screening.shift])


def _screen_by_summary(
    screening: Screening, summary: TrainingSummary, cohort: Cohort, readings: Readings
) -> None:
    screening.add_columns(readings.markers, summary.markers, ranges.compute_marker_limits)
    screening.add_columns(readings.covariates, summary.covariates, ranges.compute_covariate_limits)
    if summary.visit_times is not None:
        limits = ranges.compute_time_limits(summary.visit_times)
        rows = np.flatnonzero(ranges.Range(*limits.ordinary[:2]).find_outside(cohort.times))
        reading = Reading(cohort.times, cohort.who, cohort.times, np.zeros(0, int))
        screening.add_findings(reading, rows[readings.is_measured[rows]], limits)
        counts = count_times(cohort, summary.visit_times, summary.visit_gap)
        screening.columns.append(ColumnShift(cohort.time_name, _describe_limits(limits), counts))


def _screen_by_model(
    screening: Screening,
    design: Design,
    model: kernels.Model,
    cohort: Cohort,
    histories: Histories,
    end_times: Float[np.ndarray, " #patients"],
) -> None:
    for marker in implied.standardize_markers(design, model, histories):
        screening.add_findings(
            marker.extremes, np.arange(len(marker.extremes.values)), marker.limits
        )
        limits = ranges.compute_marker_limits(marker.limits.summary)
        tail_rows = find_tail_rows(marker.sample, limits)
        sums = count_values(marker.sample, tail_rows, limits, marker.min_median_shift)
        sums = ValueCounts._make(np.multiply(x, marker.sample_step) for x in sums)
        screening.columns.append(
            ColumnShift(marker.name, "the parameters imply other values", sums)
        )
    for name, patient_indices in implied.find_implausible_covariates(
        design, model, histories, end_times
    ):
        times = np.full(len(patient_indices), -np.inf)
        screening.findings.append((Flag.IMPLAUSIBLE_VALUE, patient_indices, times))
        counts = np.array([0, len(patient_indices)])
        shift = ValueCounts(cohort.size, counts, counts, counts - cohort.size / 2)
        screening.columns.append(
            ColumnShift(name, "its effect on the hazard is implausible", shift)
        )
    if follow_up := design.learnt.follow_up:
        time_counts = count_times(cohort, ColumnSummary(0, 0, 2 * follow_up), None)
        expectation = f"the training follow-up ends at {follow_up:.3g}"
        screening.columns.append(ColumnShift(cohort.time_name, expectation, time_counts))


def _describe_limits(limits: Limits) -> str:
    if limits.codes:
        return "the training values are {} or {}".format(*limits.codes)
    summary = limits.summary
    qualifier = "nonzero " * (summary.is_nonnegative and summary.has_zero)
    return (
        f"98% of the {qualifier}training values are from {summary.lower:g} to {summary.upper:g}, "
        f"with median {summary.median:g}"
    )
