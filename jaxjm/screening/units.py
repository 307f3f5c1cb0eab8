"""Decides whether a whole cohort is in other units than the model, from sums over partitions.

Any subgroup that is a fifth of the training population has about 5% of its values beyond a 1%
tail quantile, however it was selected. A change of unit moves far more than that.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxjm.design.ragged import distinct_times
from jaxjm.errors import DataError

MIN_COHORT_SIZE = 50
MIN_MEASURED_PATIENTS = 20
MIN_TAIL_FRACTION = 0.2  # of values beyond one tail quantile
MIN_OUTSIDE_FRACTION = 0.05  # of values that are a third of its length further
# Longer follow-up makes times larger, but only another unit makes the gaps between visits so.
MAX_SHORT_GAP = 0.2  # in training gaps
MIN_LONG_GAP = 3  # twice that, if only a quarter of the times are late
HINT = (
    "Convert it to the model's unit and coding or, if the values are right, give "
    "check_inputs=False (--no-check-inputs)."
)

BySide = Float[np.ndarray, "2"]  # below, and above


class UnitError(DataError):
    """A whole cohort is in other units than the model. No single patient or partition is."""


class ValueCounts(NamedTuple):
    """Sums for one column. Each patient's values together count as 1, unless stated otherwise.

    Attributes:
        total: The values, less the zeros of a nonnegative column.
        tail: Those beyond each tail quantile.
        outside: Those a third of the tail's length further.
        rescaled: The number of values far from the training median, less half the number of
            values. It is positive where the cohort's median is that far.
    """

    total: float
    tail: BySide
    outside: BySide
    rescaled: BySide

    def find_shifted_sides(self) -> list[bool]:
        return (
            (self.total >= MIN_MEASURED_PATIENTS)
            & (self.tail >= MIN_TAIL_FRACTION * self.total)
            & (self.outside >= MIN_OUTSIDE_FRACTION * self.total)
            & (self.rescaled > 0)
        ).tolist()


class CodeCounts(NamedTuple):
    """Sums for a covariate with two codes, to detect 1 or 2 in place of 0 or 1, or the reverse.

    Attributes:
        total: The number of patients.
        codes: The number of values equal to the lower code, and to the higher.
        outside: The patients with values below the lower code, and above the higher.
    """

    total: float
    codes: BySide
    outside: BySide

    def find_shifted_sides(self) -> list[bool]:
        is_outside = self.outside > MIN_OUTSIDE_FRACTION * self.total
        return (is_outside & (self.codes[::-1] == 0)).tolist()


class TimeCounts(NamedTuple):
    """Sums for the visit times.

    Attributes:
        patient_count: The number of patients.
        total: The number of positive times.
        shifted: The number of those that are much earlier, and much later, than the training times.
        gap_total: The total of the gaps between each patient's times, in training gaps.
        gap_count: The number of those gaps.
    """

    patient_count: int
    total: int
    shifted: BySide
    gap_total: float
    gap_count: float

    def find_shifted_sides(self) -> list[bool]:
        if self.total < MIN_MEASURED_PATIENTS:
            return [False, False]
        early_fraction, late_fraction = self.shifted / self.total
        # Patients with short follow-up have only early visits too, but seldom several of them.
        if self.gap_count < self.patient_count:
            return [False, late_fraction >= 0.5 and self.gap_total >= MIN_LONG_GAP * self.gap_count]
        gap = self.gap_total / self.gap_count
        is_late = late_fraction >= 0.25 and gap >= MIN_LONG_GAP * (1 + (late_fraction < 0.5))
        return [early_fraction >= 0.5 and gap <= MAX_SHORT_GAP, is_late]


Counts = ValueCounts | CodeCounts | TimeCounts


class ColumnShift(NamedTuple):
    """One column's sums. `expectation` says what the model expects, for the error message."""

    name: str
    expectation: str
    counts: Counts


@dataclass(frozen=True)
class CohortShift:
    """The sums of a cohort, or of one partition. Every partition has the same columns."""

    patient_count: int = 0
    columns: tuple[ColumnShift, ...] = ()


def validate_units(partitions: Iterable[CohortShift]) -> None:
    """Raise a `UnitError` that names each column whose shift suggests another unit."""
    shifts = list(partitions)
    if (patient_count := sum(x.patient_count for x in shifts)) < MIN_COHORT_SIZE:
        return
    if descriptions := list(dict.fromkeys(_describe_shifts(shifts))):
        raise UnitError(
            f"The cohort of {patient_count:,} patients seems to be in another unit than the model. "
            f"{' '.join(descriptions)} {HINT}"
        )


def sum_visit_gaps(
    patient_indices: Int[np.ndarray, " visits"], times: Float[np.ndarray, " visits"]
) -> tuple[float, int]:
    """Return the total and the number of the gaps between each patient's distinct times."""
    patient_indices, times = distinct_times((patient_indices, times))
    gaps = np.diff(times)[np.diff(patient_indices) == 0]
    return float(gaps.sum()), len(gaps)


def _describe_shifts(shifts: list[CohortShift]) -> Iterator[str]:
    for columns in zip(*(x.columns for x in shifts), strict=True):
        name, expectation, first_counts = columns[0]
        fields = zip(*(column.counts for column in columns), strict=True)
        counts = first_counts._make(np.sum(field, axis=0) for field in fields)
        is_low, is_high = counts.find_shifted_sides()
        if is_low or is_high:
            direction = "spread out" if is_low and is_high else "low" if is_low else "high"
            yield f"The column {name!r} is too {direction}: {expectation}."
