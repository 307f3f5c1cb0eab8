"""Rounded quantiles of a column that reveal no patient's value, and ignore missing-value codes."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np
from jaxtyping import Float

from jaxjm.design.summaries import ColumnSummary

MIN_VALUE_COUNT = 20  # with fewer, a tail quantile describes single patients
MIN_NONZERO_COUNT = 5
TAIL_FRACTION = 0.02  # of the values on one side of the median
MIN_TRIMMED_COUNT = 2  # of the most extreme values, which a tail quantile skips
MAX_CODE_FRACTION = 0.1  # of a column that may be a missing-value code, such as -99 or 999
MIN_CODE_RATIO = 3  # to the next value; and of the gap from it to the central values' range
ROUNDING_FRACTION = 0.2  # a quantile's rounding step is at most this much of its scale

Values = Float[np.ndarray, " rows"]


def summarize_column(values: Values) -> ColumnSummary | None:
    """Return rounded quantiles of finite `values`, or None if there are too few.

    Each tail's quantile is taken among the values on its side of the median, so ties at the median
    do not hide a tail.
    """
    if len(values) < MIN_VALUE_COUNT or np.count_nonzero(values) < MIN_NONZERO_COUNT:
        return None
    ordered = np.sort(values).astype(float, copy=False)
    is_nonnegative = _is_nonnegative(ordered)
    ordered = ordered[ordered > 0] if is_nonnegative else ordered
    ordered = _remove_high_codes(-_remove_high_codes(-ordered[::-1])[::-1])
    median = float(ordered[len(ordered) // 2])
    lower, lower_factor = _find_tail_quantile(ordered[ordered < median], median, len(ordered))
    upper, upper_factor = _find_tail_quantile(ordered[ordered > median][::-1], median, len(ordered))
    upper = median + (upper - median) * upper_factor
    if is_nonnegative:
        lower = median * (lower / median) ** lower_factor
    else:
        lower = median + (lower - median) * lower_factor

    def get_scale(quantile: float, distance: float) -> float:
        return min(distance or math.inf, abs(quantile) if is_nonnegative else math.inf)

    lower_bound = round_to_scale(lower, get_scale(lower, median - lower), math.floor)
    upper_bound = round_to_scale(upper, get_scale(upper, upper - median), math.ceil)
    middle = round_to_scale(median, get_scale(median, (upper - lower) / 2))
    middle = min(max(middle, lower_bound), upper_bound)
    return ColumnSummary(lower_bound, middle, upper_bound, is_nonnegative, not values.all())


def round_to_scale(value: float, scale: float, rounding: Callable[[float], int] = round) -> float:
    """Round to a power of ten that is small beside `scale`, or beside `value` if that is inf."""
    if not (scale := abs(value) if math.isinf(scale) else scale):
        return 0.0
    exponent = math.floor(math.log10(ROUNDING_FRACTION * max(scale, 1e-300)))
    return float(f"{rounding(round(value / 10.0**exponent, 6))}e{exponent}")


def _is_nonnegative(ordered: Values) -> bool:
    """Negative values are codes if they are rare, and a tail's length below the positive ones."""
    negative, positive = ordered[ordered < 0], ordered[ordered > 0]
    if len(negative) > MAX_CODE_FRACTION * len(positive):
        return False
    lower, median = positive[len(positive) // 100], positive[len(positive) // 2]
    return not (negative > lower - (median - lower or MIN_CODE_RATIO * lower)).any()


def _remove_high_codes(ordered: Values) -> Values:
    """Cut the increasing values at a repeated one that a wide gap separates from all below it."""
    count = int(MAX_CODE_FRACTION * len(ordered))
    top = ordered[-count - 1 :]
    previous, value, following = top[:-2], top[1:-1], top[2:]
    is_code = (value == following) & (value > MIN_CODE_RATIO * previous) & (value > 0)
    is_code &= value - previous > MIN_CODE_RATIO * (top[0] - ordered[count])
    return ordered[ordered < value[is_code].min(initial=np.inf)]


def _find_tail_quantile(tail: Values, median: float, total_count: int) -> tuple[float, float]:
    """Return a value of `tail`, which starts at its extreme, and a factor for its distance.

    A short column's quantile is less extreme than 1%. The factor corrects that as for a normal
    distribution, unless the values end at a floor or a ceiling.
    """
    index = max(int(TAIL_FRACTION * len(tail)), MIN_TRIMMED_COUNT)
    if index >= len(tail):
        return median, 1
    level = min(max((index + 1) / (total_count + 1), TAIL_FRACTION / 2), 0.25)
    factor = NormalDist().inv_cdf(TAIL_FRACTION / 2) / NormalDist().inv_cdf(level)
    return float(tail[index]), 1 if tail[index] == tail[0] else factor
