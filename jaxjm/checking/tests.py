"""Tests on terms that have mean 0 under the model, and the groups that they are summed in."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

N_GROUPS, LEAST_PER_GROUP, LEAST_EXPECTED = 5, 20, 5
DECIMALS = 5  # of the range, to which values that differ only by rounding agree


class Test(NamedTuple):
    """`statistic` is chi-squared. With no degree of freedom, there was nothing to test."""

    check: str
    subject: str
    statistic: float
    degrees_of_freedom: int
    p_value: float

    @staticmethod
    def of(
        check: str, subject: str, sums: np.ndarray, variances: np.ndarray, n_fitted: int = 0
    ) -> "Test":
        """From sums that are uncorrelated, but for the numbers that were fitted to them."""
        from scipy.special import chdtrc  # slow to import

        counted = variances > 0
        if (df := int(counted.sum()) - n_fitted) < 1:
            return Test(check, subject, np.nan, 0, np.nan)
        statistic = float(np.sum(sums[counted] ** 2 / variances[counted]))
        return Test(check, subject, statistic, df, float(chdtrc(df, statistic)))

    @staticmethod
    def by_groups(check: str, subject: str, terms: np.ndarray, along: np.ndarray) -> "Test":
        """Whether terms that are uncorrelated and alike have mean 0 in each group by `along`."""
        known = np.isfinite(terms + along)
        terms, groups = terms[known], grouped(along[known])
        variances = np.bincount(groups) * (terms @ terms) / max(1, len(terms))
        return Test.of(check, subject, np.bincount(groups, terms), variances)

    @staticmethod
    def of_counts(
        check: str, subject: str, observed: np.ndarray, expected: np.ndarray, *, rescaled: bool
    ) -> "Test":
        """Of events in groups. `rescaled` takes the overall rate as it is, to test the pattern."""
        if rescaled and expected.sum():
            expected = expected * observed.sum() / expected.sum()
        # The smallest groups are pooled, until they expect enough events for a chi-squared.
        order = np.argsort(expected, kind="stable")
        n_small = int(np.sum(expected < LEAST_EXPECTED))
        n_pooled = max(n_small, int(np.searchsorted(expected[order].cumsum(), LEAST_EXPECTED)) + 1)
        pools = (np.argsort(order) - n_pooled + 1).clip(0)
        observed, expected = np.bincount(pools, observed), np.bincount(pools, expected)
        variances = np.maximum(expected, LEAST_EXPECTED) * (expected > 0)
        return Test.of(check, subject, observed - expected, variances, n_fitted=rescaled)


def cuts_for(values: np.ndarray, most: int = N_GROUPS) -> Float[np.ndarray, " cuts"]:
    """The upper ends of about equal groups, but for the last."""
    count = int(np.clip(len(values) // LEAST_PER_GROUP, 1, most))
    cuts = np.unique(np.sort(values)[np.arange(1, count) * len(values) // count])
    if len(cuts) == 1 and cuts[0] == values.max():  # as for a covariate that is mostly 1
        return np.unique(values)[-2:-1]
    return cuts[cuts < values.max(initial=-np.inf)]


def grouped(values: np.ndarray, most: int = N_GROUPS) -> Int[np.ndarray, " values"]:
    values = np.round(values / ((np.ptp(values) or 1) if len(values) else 1), DECIMALS)
    return np.searchsorted(cuts_for(values, most), values)
