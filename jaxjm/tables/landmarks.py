"""Each patient's landmark, and the windows after it, from the arguments of a prediction."""

from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxjm.errors import MAX_TIMES, ArgumentError, checked_times
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.columns import Column
from jaxjm.tables.dates import is_date

LAST_VISIT = "last_visit"

Windows = tuple[Float[np.ndarray, "#patients horizons"], Float[np.ndarray, "#patients horizons"]]


def find_landmarks(cohort: Cohort, landmark: object) -> Float[np.ndarray, " #patients"]:
    """One time for all, or one for each patient; in float32 if that is how they came.

    A date before a patient's origin gives a negative time. For `LAST_VISIT`, call
    `find_last_visits`.
    """
    is_number = isinstance(landmark, Real) and not isinstance(landmark, bool)
    if is_number and 0 <= (time := np.asarray(landmark)) < np.inf:
        return time[None].astype(np.float32 if time.dtype == np.float32 else float)
    if is_date(landmark) and not cohort.has(str(landmark)):
        return cohort.time_on("landmark", landmark)
    if not isinstance(landmark, str):
        raise ArgumentError(
            "landmark must be a time of 0 or more, a date, the name of a column about patients, "
            f"or {LAST_VISIT!r}, not {landmark!r:.80}."
        )
    if cohort.holds_dates(landmark):
        return cohort.complete(landmark, cohort.times_in(landmark))
    times = cohort.covariate(landmark)
    cohort.require_sizes(times, f"The landmark {landmark!r}", "a time")
    return times.astype(np.float32) if cohort.covariate_column(landmark).is_float32 else times


def windows(
    cohort: Cohort,
    start: Float[np.ndarray, " #patients"],
    horizons: Any,
    times: Any,
    *,
    is_common: bool,
) -> Windows:
    """The length of each window after the landmark, and its end."""
    if (horizons is None) == (times is None):
        raise ArgumentError(
            "Give either horizons (lengths after the landmark) or times, and not both."
        )
    if times is None:
        lengths = checked_times("horizons", horizons)[None]
        return lengths, start[:, None] + lengths
    is_list = np.iterable(times) and not isinstance(times, str)
    listed = list(islice(times, MAX_TIMES + 1)) if is_list else [times]
    if listed and all(map(is_date, listed)):
        checked_times("times", np.zeros(len(listed)))
        ends = np.column_stack([cohort.time_on("times", date) for date in listed])
    else:
        ends = checked_times("times", times)[None]
        if is_common and (ends < start).any():
            raise ArgumentError(
                f"times must not be before the landmark {start[0]:g}, but are {times!r:.200}."
            )
    return ends - start[:, None], ends


def find_last_visits(
    cohort: Cohort, is_recorded: Bool[np.ndarray, " visits"]
) -> Float[np.ndarray, " patients"]:
    """Return each patient's latest recorded visit, or their entry if there is none after it."""
    latest = cohort.entries.copy()
    np.fmax.at(latest, cohort.who[is_recorded], cohort.times[is_recorded])
    if cohort.has(LAST_VISIT):
        is_dated = cohort.holds_dates(LAST_VISIT)
        stated = (
            cohort.times_in(LAST_VISIT)
            if is_dated
            else cohort.per_patient(LAST_VISIT, Column.numbers)
        )
        cohort.patients.refuse(
            stated != latest,
            f"landmark={LAST_VISIT!r} is ambiguous: that column is not the latest visit",
            "Rename the column.",
        )
    return latest.astype(np.float32) if cohort.float32_times else latest
