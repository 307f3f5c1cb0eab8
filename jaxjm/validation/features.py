"""Design columns of the censoring model: standardised, winsorised, and with ridge penalties."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Values = Float[np.ndarray, " rows"]

RANGE_QUANTILES = (0.05, 0.95)
RANGE_IN_STANDARD_DEVIATIONS = 3.3  # between RANGE_QUANTILES of a normal distribution
KNOT_QUANTILES = (0.15, 0.5, 0.85)
MIN_PENALTY = 4.0  # a prior standard deviation of 0.5 in the log hazard ratio
KNOT_PENALTY_FACTOR = 4.0


class Features(NamedTuple):
    """A transposed design matrix, and the precision of each coefficient's normal prior."""

    values: Float[np.ndarray, "columns rows"]
    penalties: Float[np.ndarray, " columns"]


def build_features(
    row_count: int, covariates: Sequence[Values] = (), markers: Sequence[Values] = ()
) -> Features:
    """Encode each covariate as a linear term, and each marker as a linear spline.

    NaN is a missing value, which gets an indicator column. Constant columns are omitted. The
    penalty grows with the number of linear terms, so that the prior variance of the log hazard
    stays bounded.
    """
    linear_terms: list[Values] = []
    knot_terms: list[Values] = []
    for index, values in enumerate([*covariates, *markers]):
        is_missing = np.isnan(values)
        if is_missing.all():
            continue
        if is_missing.any():
            linear_terms.append(2.0 * is_missing)
        if (standardized := _standardize_values(values, is_missing)) is not None:
            linear_terms.append(standardized)
            if index >= len(covariates):
                knot_terms += _build_knot_terms(standardized, is_missing)
    penalty = max(MIN_PENALTY, len(linear_terms))
    penalties = [penalty] * len(linear_terms) + [KNOT_PENALTY_FACTOR * penalty] * len(knot_terms)
    matrix = np.array([*linear_terms, *knot_terms]).reshape(len(penalties), row_count)
    return Features(matrix, np.array(penalties))


def _standardize_values(values: Values, is_missing: np.ndarray) -> Values | None:
    """Centre and scale by quantiles, which outliers do not move. Return None for a constant."""
    observed = values[~is_missing]
    lower, upper = np.quantile(observed, RANGE_QUANTILES, method="nearest")
    if lower == upper:  # as for a rare category
        lower, upper = observed.min(), observed.max()
    if lower == upper:
        return None
    # Values are winsorised at one range beyond each quantile: 5 standard deviations if normal.
    in_ranges = ((values - (lower + upper) / 2) / (upper - lower)).clip(-1.5, 1.5)
    return np.where(is_missing, 0, RANGE_IN_STANDARD_DEVIATIONS * in_ranges)


def _build_knot_terms(standardized: Values, is_missing: np.ndarray) -> Iterator[Values]:
    """Yield a column for each interior knot, whose coefficient is the change in slope there."""
    observed = standardized[~is_missing]
    knots = np.unique(np.quantile(observed, KNOT_QUANTILES, method="nearest"))
    for knot in knots[(knots > observed.min()) & (knots < observed.max())]:
        yield np.abs(standardized - knot) / 2
