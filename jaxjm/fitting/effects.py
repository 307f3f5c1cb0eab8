"""Each patient's random effects, given their whole record."""

from functools import partial

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxjm.design.records import Study
from jaxjm.design.start_times import validate_event_times
from jaxjm.fitting.integration import Integration
from jaxjm.fitting.verification import find_unconverged_patients, get_integration_flags
from jaxjm.kernels import Model
from jaxjm.kernels.likelihood import effects_given_records

TOLERANCE = 1e-4  # posterior standard deviations
MAX_FINAL_CHANGE = 3e-3  # likewise, in the step to the finest rule, which is itself more accurate
Moments = tuple[
    Float[np.ndarray, "effects patients"], Float[np.ndarray, "effects effects patients"]
]


def posterior_moments(model: Model, study: Study) -> tuple[Moments, Int[np.ndarray, " patients"]]:
    """The mean and the covariance, refined until they stop moving; and each patient's flags."""
    validate_event_times(model, study)
    n, q = study.cohort.size, model.n_effects
    mean, covariance = np.empty((q, n)), np.empty((q, q, n))

    def store(rows: np.ndarray, moments: Moments) -> None:
        mean[:, rows], covariance[..., rows] = moments

    with jax.enable_x64(True):
        integration = Integration(model, study)
        integration.refine(effects_given_records, model, _differ)
        list(integration.map(effects_given_records, model, store))
        is_unconverged = find_unconverged_patients(
            integration, effects_given_records, model, partial(_differ, tolerance=MAX_FINAL_CHANGE)
        )
    return (mean, covariance), get_integration_flags(np.isnan(mean.sum(0)), ~is_unconverged)


def _differ(coarse: Moments, fine: Moments, tolerance: float = TOLERANCE) -> np.ndarray:
    spread = np.sqrt(np.abs(fine[1].diagonal().T))
    means_agree = np.abs(fine[0] - coarse[0]) <= tolerance * spread
    covariances_agree = np.abs(fine[1] - coarse[1]) <= tolerance * spread * spread[:, None]
    return ~(means_agree.all(0) & covariances_agree.all((0, 1)))
