"""Counts how far one partition's columns lie beyond their limits."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxjm.design.readings import Reading
from jaxjm.design.summaries import ColumnSummary
from jaxjm.screening.ranges import Limits, Range, compute_ordinary_range
from jaxjm.screening.units import (
    CodeCounts,
    TimeCounts,
    ValueCounts,
    sum_visit_gaps,
)
from jaxjm.tables.cohort import Cohort

MIN_UNIT_RATIO = 1.8  # between medians; kilograms to pounds is 2.2
MIN_MEDIAN_SHIFT = 0.7  # in tail lengths; the top fifth of normal values has 0.55
TIME_RATIO = 4  # to the training median, beyond which a time counts as shifted
# Gaps are measured only from half the fractions of early and late times that cause a refusal.
MIN_SHIFTED_FRACTIONS = np.array([0.25, 0.125])
MAX_EXACT_ROWS = 500_000
SAMPLE_STEP = 61  # a prime, so that it does not follow a regular number of visits


def find_tail_rows(reading: Reading, limits: Limits) -> Int[np.ndarray, " rows"]:
    """Return the rows beyond the tail quantiles. Only they can be outside any other limit."""
    lower, upper = limits.codes or (limits.summary.lower, limits.summary.upper)
    return np.flatnonzero((reading.values < lower) | (reading.values > upper))


def _estimate_count(values: Float[np.ndarray, " rows"], select: Callable[[np.ndarray], Any]) -> int:
    """Count the selected values: exactly, or from a systematic sample of a long column."""
    step = SAMPLE_STEP if len(values) > MAX_EXACT_ROWS else 1
    return step * int(np.count_nonzero(select(values[::step])))


def count_values(
    reading: Reading,
    tail_rows: Int[np.ndarray, " rows"],
    limits: Limits,
    min_median_shift: float = MIN_MEDIAN_SHIFT,
) -> ValueCounts | CodeCounts:
    """`min_median_shift` is in tail lengths, and applies to a signed column, which has no ratio."""
    summary, values = limits.summary, reading.values[tail_rows]
    weights = 1 / np.maximum(reading.counts[reading.patient_indices[tail_rows]], 1)
    total = float(np.count_nonzero(reading.counts))

    def sum_sides(lower: float, upper: float) -> np.ndarray:
        return np.array([weights[values < lower].sum(), weights[values > upper].sum()])

    if limits.codes:
        code_counts = [np.count_nonzero(reading.values == code) for code in limits.codes]
        return CodeCounts(total, np.array(code_counts), sum_sides(*limits.codes))
    if summary.is_nonnegative:
        # Zeros are the same in every unit, and negative values are missing-value codes.
        is_positive = values > 0
        excluded_count = len(values) - np.count_nonzero(is_positive)
        total -= weights[~is_positive].sum()
        values, weights = values[is_positive], weights[is_positive]
        low, high = summary.median / MIN_UNIT_RATIO, summary.median * MIN_UNIT_RATIO
        below = _estimate_count(reading.values, lambda x: (x > 0) & (x < low))
        above = _estimate_count(reading.values, lambda x: x > high)
        rescaled = np.array([below, above]) - (reading.counts.sum() - excluded_count) / 2
    else:
        tail_lengths = np.array([summary.lower, summary.upper]) - summary.median
        is_shifted = Range(*summary.median + min_median_shift * tail_lengths).find_outside
        rescaled = np.full(
            2, _estimate_count(reading.values, is_shifted) - reading.counts.sum() / 2
        )
    tail = sum_sides(summary.lower, summary.upper)
    outside = sum_sides(*compute_ordinary_range(summary, (1, 1))[:2])
    return ValueCounts(total, tail, outside, rescaled)


def count_times(cohort: Cohort, summary: ColumnSummary, training_gap: float | None) -> TimeCounts:
    """Count the positive times, even after the landmark, where a smaller unit puts nearly all."""
    whole = cohort.whole or cohort
    times = whole.times
    early_time, late_time = summary.lower, summary.upper
    if summary.is_nonnegative:
        early_time = max(early_time, summary.median / TIME_RATIO)
        late_time = min(late_time, summary.median * TIME_RATIO)
    total = _estimate_count(times, lambda x: x > 0)
    early_count = _estimate_count(times, lambda x: (x > 0) & (x < early_time))
    shifted = np.array([early_count, _estimate_count(times, lambda x: x > max(late_time, 0))])
    gaps = (0.0, 0)
    if training_gap and (shifted > MIN_SHIFTED_FRACTIONS * total).any():
        has_time = ~np.isnan(times)
        gaps = sum_visit_gaps(whole.who[has_time], times[has_time] / training_gap)
    return TimeCounts(cohort.size, total, shifted, *gaps)
