"""When follow-up ends, unless an event comes first."""

from collections.abc import Sequence
from datetime import date

import numpy as np
from jaxtyping import Float

from jaxjm.errors import ArgumentError, checked_times, require_number
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.dates import is_date

FollowUp = float | Sequence[float] | str | date


def censoring_times(
    rng: np.random.Generator,
    cohort: Cohort,
    follow_up: FollowUp | None,
    default: float | None,
    dropout: float,
) -> Float[np.ndarray, " patients"]:
    """The planned end of follow-up, or an earlier, exponential time of dropping out."""
    require_number("dropout", dropout)
    if follow_up is not None:
        planned = _planned(rng, cohort, follow_up)
    elif default is None:
        raise ArgumentError("Give follow_up: a time, (least, most), or a column of the patients.")
    else:
        planned = np.full(cohort.size, default)
    cohort.require_sizes(
        planned - cohort.entries, f"The follow-up {follow_up!r}, from entry,", "a time"
    )
    if dropout:
        return np.minimum(planned, cohort.entries + rng.exponential(1 / dropout, cohort.size))
    return planned


def _planned(rng: np.random.Generator, cohort: Cohort, follow_up: FollowUp) -> np.ndarray:
    if is_date(follow_up) and not cohort.has(str(follow_up)):
        return cohort.time_on("follow_up", follow_up)
    if isinstance(follow_up, str):
        if cohort.holds_dates(follow_up):
            return cohort.complete(follow_up, cohort.times_in(follow_up))
        return cohort.covariate(follow_up)
    ends = checked_times("follow_up", follow_up)
    if len(ends) > 2 or ends[0] > ends[-1]:
        raise ArgumentError(
            f"follow_up must be a time, (least, most) or a column, not {follow_up}."
        )
    return cohort.entries + rng.uniform(ends[0], ends[-1], cohort.size)
