"""Detects a fit whose marginal truncation rests on events that the data do not show.

The marginal likelihood divides by each patient's probability of being event-free at entry. It can
therefore gain by positing a population that mostly has its event before anyone else enters, with
the cohort as its extreme tail. The event times alone estimate the same probability, through the
Nelson-Aalen estimator for left-truncated data. Under the marginal model the two agree.
"""

from functools import partial

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxjm.design.records import Study
from jaxjm.fitting.integration import Integration
from jaxjm.fitting.result import Trouble
from jaxjm.fitting.studies import Studies
from jaxjm.kernels import Model
from jaxjm.kernels.likelihood import entry_log_likelihood_and_score
from jaxjm.kernels.records import Records

# The Nelson-Aalen probability over the model's. It is not a significance test: only the first few
# entrants are at risk near the start time, whatever the cohort's size.
MAX_PROBABILITY_RATIO = 3.0


def diagnose_truncation(model: Model, studies: Studies) -> list[Trouble]:
    """Return a "truncation" trouble if `model` makes reaching entry far rarer than the data do."""
    start_time = studies.entries.min()
    if model.is_conditional or (studies.entries == start_time).all():
        return []
    fitted, observed = compute_entry_probabilities(model, studies)
    if not observed > MAX_PROBABILITY_RATIO * fitted:
        return []
    message = (
        f"The marginal form of delayed entry cannot describe these data. It gives the patients a "
        f"mean probability of {fitted:.2g} of staying event-free from the earliest entry to their "
        f"own ({studies.design.specification.entry!r}), but the observed event times give "
        f"{observed:.2g}. So the estimates are of a population that mostly had its event unseen. "
        'Use JointModel(truncation="conditional"), where each hazard runs from the patient\'s '
        "own entry."
    )
    return [Trouble("truncation", message)]


def compute_entry_probabilities(model: Model, studies: Studies) -> tuple[float, float]:
    """Return the mean probability of being event-free at entry: by `model`, and by Nelson-Aalen."""
    fitted = studies.total(partial(_sum_entry_probabilities, model)) / studies.weights.sum()
    had_event = np.concatenate(studies.parts.map(_get_event_mask))
    cumulative_hazards = _estimate_cumulative_hazards(studies, had_event)
    return float(fitted), float(np.average(np.exp(-cumulative_hazards), weights=studies.weights))


def _get_event_mask(study: Study) -> Bool[np.ndarray, " patients"]:
    return np.asarray(study.events.any(1))


def _sum_entry_probabilities(model: Model, study: Study) -> float:
    """Use the coarsest quadrature rule, whose error is far below `MAX_PROBABILITY_RATIO`."""

    def sum_batch(rows: np.ndarray, log_probabilities: np.ndarray) -> float:
        return study.weights[rows] @ np.exp(log_probabilities)

    with jax.enable_x64(True):
        return sum(Integration(model, study).map(_compute_entry_log_probability, model, sum_batch))


def _compute_entry_log_probability(
    model: Model, records: Records, rules: object
) -> Float[Array, " patients"]:
    """Drop the score, so that XLA does not compile it."""
    return entry_log_likelihood_and_score(model, records, rules)[0]


def _estimate_cumulative_hazards(
    studies: Studies, had_event: Bool[np.ndarray, " patients"]
) -> Float[np.ndarray, " patients"]:
    """Evaluate the weighted Nelson-Aalen estimate, for all causes, at each patient's entry."""
    times, indices = np.unique([studies.entries, studies.ended], return_inverse=True)
    entry_indices, end_indices = indices.reshape(2, -1)
    weights = studies.weights * (studies.ended > studies.entries)
    sum_by_time = partial(np.bincount, minlength=len(times))
    changes = sum_by_time(entry_indices, weights) - sum_by_time(end_indices, weights)
    at_risk = changes.cumsum() - changes  # entry < time <= end of follow-up
    events = sum_by_time(end_indices, weights * had_event)
    increments = np.divide(events, at_risk, out=np.zeros(len(times)), where=events > 0)
    return increments.cumsum()[entry_indices]
