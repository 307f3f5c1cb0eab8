"""The ranges of ordinary and of plausible values that follow from a column's summary.

Limits are multiples of a tail's length, which is the distance from the median to its quantile.
So each tail has its own scale, and a skewed column is not judged as a symmetric one.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from msgspec.structs import replace

from jaxjm.design.summaries import MAX_MARGIN, ColumnSummary

# In tail lengths beyond the tail's quantile. For normal values, one step of the first is 3.1
# standard deviations from the mean. Markers get the widest margin, since acute illness moves them.
ORDINARY_MARGIN = 1 / 3
COVARIATE_MARGIN = 4
MARKER_MARGIN = 8
MIN_IMPLAUSIBLE_RATIO = 1.5  # to a positive quantile, for a narrow column such as a calendar year
MIN_TAIL_FRACTION = 0.25  # of the distance between the quantiles: for a floor or a ceiling


class Range(NamedTuple):
    """A closed interval, and whether 0 counts as inside it too."""

    lower: float
    upper: float
    includes_zero: bool = False

    def find_outside(self, values: Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        """Mark the values outside the range. NaN is inside."""
        is_outside = (values < self.lower) | (values > self.upper)
        return is_outside & (values != 0) if self.includes_zero else is_outside


class Limits(NamedTuple):
    """Nested ranges for one column.

    Attributes:
        summary: The quantiles, beyond which about 2% of the training values lie.
        ordinary: A value outside it is flagged `outside_training_range`.
        plausible: A value outside it is flagged `implausible_value`.
        codes: For a covariate whose training values are 0 or 1, or else 1 or 2, those values.
    """

    summary: ColumnSummary
    ordinary: Range
    plausible: Range
    codes: tuple[int, int] | None = None


def compute_marker_limits(summary: ColumnSummary) -> Limits:
    return _compute_limits(summary, MARKER_MARGIN)


def compute_covariate_limits(summary: ColumnSummary) -> Limits:
    if summary.has_zero and summary.lower == summary.upper == 1:
        return Limits(summary, Range(0, 1), Range(0, 1), (0, 1))
    limits = _compute_limits(summary, COVARIATE_MARGIN)
    has_codes = not summary.has_zero and (summary.lower, summary.upper) == (1, 2)
    return limits._replace(codes=(1, 2)) if has_codes and summary.median in (1, 2) else limits


def compute_time_limits(summary: ColumnSummary) -> Limits:
    """A time's sign and ratio mean nothing, since its origin is arbitrary."""
    ordinary = _extend_tails(summary, *(ORDINARY_MARGIN * x for x in summary.margins))
    plausible = _extend_tails(summary, MARKER_MARGIN, MARKER_MARGIN)._replace(includes_zero=True)
    return Limits(summary, ordinary, plausible)


def compute_ordinary_range(summary: ColumnSummary, margins: tuple[int, int]) -> Range:
    """Return the range that reaches `margins` steps beyond the tail quantiles."""
    lower_margin, upper_margin = (ORDINARY_MARGIN * x for x in margins)
    ordinary = _extend_tails(summary, lower_margin, upper_margin)
    if summary.is_nonnegative and (summary.lower < summary.median or ordinary.lower <= 0):
        ratio = summary.lower / summary.median
        return ordinary._replace(lower=summary.lower * ratio**lower_margin)
    return ordinary


def widen_margins(
    summary: ColumnSummary,
    values: Float[np.ndarray, " rows"],
    compute_limits: Callable[[ColumnSummary], Limits],
) -> ColumnSummary:
    """Return `summary` with the smallest margins whose ordinary range covers `values`.

    Values beyond the widest margins are outliers, and do not count.
    """
    candidates = [replace(summary, margins=(x, x)) for x in range(1, MAX_MARGIN + 1)]
    ranges = [compute_limits(candidate).ordinary for candidate in candidates]
    values = values[ranges[0].find_outside(values)]
    values = values[~ranges[-1].find_outside(values)]
    lower_margin = 1 + sum(bool((values < x.lower).any()) for x in ranges)
    upper_margin = 1 + sum(bool((values > x.upper).any()) for x in ranges)
    return replace(summary, margins=(lower_margin, upper_margin))


def _compute_limits(summary: ColumnSummary, margin: float) -> Limits:
    plausible = _extend_tails(summary, margin, margin)
    if summary.is_nonnegative:
        # One more tail length on the log scale allows for a lognormal column.
        ratio = max(summary.upper / summary.median, MIN_IMPLAUSIBLE_RATIO)
        plausible = plausible._replace(
            lower=min(max(plausible.lower, 0), summary.lower / MIN_IMPLAUSIBLE_RATIO),
            upper=max(plausible.upper, summary.upper * ratio),
        )
    return Limits(summary, compute_ordinary_range(summary, summary.margins), plausible)


def _extend_tails(summary: ColumnSummary, lower_margin: float, upper_margin: float) -> Range:
    min_length = MIN_TAIL_FRACTION * (summary.upper - summary.lower) or abs(summary.median)
    return Range(
        summary.lower - lower_margin * max(summary.median - summary.lower, min_length),
        summary.upper + upper_margin * max(summary.upper - summary.median, min_length),
        summary.has_zero,
    )
