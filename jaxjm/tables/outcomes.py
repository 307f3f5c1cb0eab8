"""What the outcome columns say: how follow-up ended, and who is still at risk at a landmark."""

from functools import partial

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjm.errors import DataError, ModelError, listing
from jaxjm.tables.cohort import Cohort, with_ties
from jaxjm.tables.columns import Column
from jaxjm.tables.results import Flag

NAME_EACH_STATUS = "Name each value as an Event's code, or in JointModel(censored=[...])."


def observed_outcomes(
    cohort: Cohort,
) -> tuple[Float[np.ndarray, " patients"], Bool[np.ndarray, "patients events"]]:
    """When each patient's follow-up ended, and which event happened then. None may be missing."""
    time, status = cohort.model.event_time, cohort.model.status
    if time is None or status is None:
        raise ModelError(
            "The model does not name its outcome columns. "
            "Give JointModel(event_time=..., status=...)."
        )
    if not cohort.size:
        raise DataError("The tables hold no patient. Check how they were read or filtered.")
    ended = cohort.complete(time, cohort.times_in(time))
    _check_event_times(time, cohort, ended)
    cohort.patients.refuse(
        np.isinf(ended),
        f"The event time {time!r} is infinite",
        "Give the time at which follow-up ended.",
    )
    _check_entries(cohort, ended)
    found = listing(cohort.covariate_column(status).levels(used_only=True), 20)
    remedy = f"The values found are {found}. {NAME_EACH_STATUS}"
    read = partial(Column.codes, labels=cohort.model.status_labels, remedy=remedy)
    codes = cohort.covariate(status, read)
    return ended, codes[:, None] == np.arange(len(cohort.model.events))


def outcome_flags(
    cohort: Cohort, landmark: Float[np.ndarray, " #patients"]
) -> Int[np.ndarray, " patients"]:
    """A status is read only where follow-up is not known to go past the landmark."""
    ended = _event_times(cohort, landmark)
    codes = _status_codes(cohort, ~(ended > landmark))
    return _flags(len(cohort.model.events), ended, codes, landmark, cohort.yet_to_enter)


def outcome_flags_at(
    cohort: Cohort, who: np.ndarray, times: np.ndarray
) -> Int[np.ndarray, " visits"]:
    """With each of those visits as a landmark."""
    latest = np.full(cohort.size, -np.inf)
    np.maximum.at(latest, who, times)
    ended = _event_times(cohort, latest)
    codes = _status_codes(cohort, ~(ended > latest))[who]
    ended = with_ties(ended[who], cohort.float32_times, times)
    return _flags(len(cohort.model.events), ended, codes, times, times < cohort.entries[who])


def _flags(
    n_events: int, ended: np.ndarray, codes: np.ndarray, landmark: np.ndarray, early: np.ndarray
) -> Int[np.ndarray, " patients"]:
    had_event, was_censored = codes < n_events, codes >= n_events
    return (
        Flag.EVENT_BY_LANDMARK.where(had_event & (ended <= landmark))
        | Flag.CENSORED_BEFORE_LANDMARK.where(was_censored & (ended < landmark))
        | Flag.FOLLOW_UP_ENDED.where(np.isnan(codes) & (ended < landmark))
        | Flag.LANDMARK_BEFORE_ENTRY.where(early)
        | Flag.EVENT_TIME_MISSING.where(had_event & np.isnan(ended))
    )


def _event_times(cohort: Cohort, landmark: np.ndarray) -> np.ndarray:
    if (name := cohort.model.event_time) is None or not cohort.has(name):
        return np.full(cohort.size, np.nan)
    ended = cohort.times_in(name)
    _check_event_times(name, cohort, ended)
    return with_ties(ended, cohort.covariate_column(name).is_float32, landmark)


def _check_event_times(name: str, cohort: Cohort, ended: np.ndarray) -> None:
    cohort.patients.refuse(
        ended < 0, f"The event time {name!r} is negative", "Measure it from the patient's entry."
    )


def _check_entries(cohort: Cohort, ended: np.ndarray) -> None:
    if cohort.model.entry is not None:
        cohort.require(cohort.model.entry)
        cohort.patients.refuse(
            ended.astype(np.float32) < cohort.entries.astype(np.float32),
            f"The event time {cohort.model.event_time!r} is before entry {cohort.model.entry!r}",
            "Measure both from the same time 0.",
        )


def _status_codes(cohort: Cohort, chosen: np.ndarray) -> np.ndarray:
    if cohort.model.status is None or not cohort.has(cohort.model.status) or not chosen.any():
        return np.full(cohort.size, np.nan)
    read = partial(Column.codes, labels=cohort.model.status_labels, remedy=NAME_EACH_STATUS)
    return cohort.per_patient(cohort.model.status, read, chosen)
