"""Detects follow-up times that are in another unit than the visits, or than other patients'."""

import numpy as np
from jaxtyping import Bool, Float

from jaxjm.design.layout import Design
from jaxjm.design.records import Study
from jaxjm.errors import DataError
from jaxjm.fitting.studies import Studies
from jaxjm.specification.joint import Specification
from jaxjm.tables.cohort import Cohort

MAX_SCALE_RATIO = 4  # just below weeks to months, the closest pair of units
MAX_OUTLIER_RATIO = 50
SCALE_QUANTILE = 0.95
MIN_PATIENT_COUNT = 10
MIN_TRUNCATED_FRACTION = 0.1  # of patients censored at one time, which shows a deliberate cut
OVERRIDE = "check_inputs=False (--no-check-inputs)"

Durations = Float[np.ndarray, " patients"]


def validate_training_follow_up(studies: Studies) -> None:
    """Raise a `DataError` if all follow-up, or some patients', is out of scale."""
    model = studies.design.specification
    durations = studies.ended - studies.entries
    if (is_outlier := _find_outliers(durations)).any():
        studies.refuse(
            is_outlier,
            f"The follow-up {model.event_time!r} lasts {durations[is_outlier].min():g} or more, "
            f"where the others' is at most {durations[~is_outlier].max():g},",
            f"Look for another unit or a missing-value code. If it is right, give {OVERRIDE}.",
        )
    visit_scale = _compute_scale(np.concatenate(studies.parts.map(_compute_study_spans)))
    follow_up_scale = _compute_scale(durations)
    if _is_out_of_scale(follow_up_scale, visit_scale, studies.ended):
        raise _build_scale_error(model, follow_up_scale, visit_scale)


def validate_new_follow_up(design: Design, cohort: Cohort, follow_up_times: Durations) -> None:
    """Raise a `DataError` if follow-up is out of scale with both the visits and a fit's own."""
    scale = _compute_scale(follow_up_times - cohort.entries)
    if _is_out_of_scale(scale, design.learnt.follow_up or np.nan, follow_up_times):
        visit_scale = _compute_scale(_compute_visit_spans(cohort))
        is_longer = scale > (design.learnt.follow_up or 0)
        if _is_out_of_scale(scale, visit_scale, follow_up_times) and is_longer == (
            scale > visit_scale
        ):
            raise _build_scale_error(design.specification, scale, visit_scale)


def _is_out_of_scale(scale: float, reference: float, follow_up_times: Durations) -> bool:
    """Follow-up that was cut at one time may be twice as much shorter than `reference`."""
    max_shortening = MAX_SCALE_RATIO * (1 + _is_truncated(follow_up_times))
    return scale > MAX_SCALE_RATIO * reference or reference > max_shortening * scale


def _is_truncated(times: Durations) -> bool:
    count = np.count_nonzero(times == times.max(initial=0))
    return bool(count > 1 and count >= MIN_TRUNCATED_FRACTION * len(times))


def _compute_study_spans(study: Study) -> Durations:
    return _compute_visit_spans(study.cohort)


def _compute_visit_spans(cohort: Cohort) -> Durations:
    """Return the time from entry to each patient's last row, late visits included."""
    last_times, whole = cohort.entries.copy(), cohort.whole or cohort
    np.fmax.at(last_times, whole.who, whole.times)
    return last_times - cohort.entries


def _compute_scale(durations: Durations) -> float:
    """Return a high quantile of the positive durations; NaN if there are too few to judge."""
    positive = durations[durations > 0]
    if len(positive) < MIN_PATIENT_COUNT:
        return np.nan
    return float(np.quantile(positive, SCALE_QUANTILE, method="lower"))


def _find_outliers(durations: Durations) -> Bool[np.ndarray, " patients"]:
    """Mark the durations beyond a gap in the top quarter. A wider spread allows a larger gap."""
    ordered = np.sort(durations[durations > 0])
    if len(ordered) < MIN_PATIENT_COUNT or _is_truncated(ordered):
        return np.zeros(len(durations), bool)
    top = ordered[3 * len(ordered) // 4 :]
    max_ratio = np.clip(top[0] / ordered[len(ordered) // 4], MAX_SCALE_RATIO, MAX_OUTLIER_RATIO)
    return durations >= top[1:][top[1:] / max_ratio > top[:-1]].min(initial=np.inf)


def _build_scale_error(model: Specification, follow_up: float, visits: float) -> DataError:
    exception = "measured only early in follow-up" if not visits > follow_up else "measured so late"
    return DataError(
        f"The follow-up {model.event_time!r} is out of scale with the visit times {model.time!r}: "
        f"{SCALE_QUANTILE:.0%} of patients are followed for at most {follow_up:.3g}, and have "
        f"their last visit within {np.nan_to_num(visits):.3g}. Give both columns the same unit. If "
        f"the markers really were {exception}, give {OVERRIDE}."
    )
