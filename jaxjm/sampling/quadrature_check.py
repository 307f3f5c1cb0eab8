"""Checks the draws against a finer rule, since chains keep the rules chosen around the mode."""

import jax
import numpy as np
from jaxtyping import Float

from jaxjm.design.naming import Flat
from jaxjm.fitting.integration import Integration
from jaxjm.fitting.result import Trouble
from jaxjm.fitting.trust_region import GROSS_ERROR
from jaxjm.kernels.likelihood import log_likelihood_and_score

CHECKS_PER_CHAIN = 4


def check_quadrature(
    integration: Integration, layout: Flat, draws: Float[np.ndarray, "chains draws parameters"]
) -> list[Trouble]:
    """Return a failure if a chain reached parameters at which the rules are grossly wrong."""

    def compute_error(_: np.ndarray, coarse: tuple, fine: tuple) -> float:
        with np.errstate(all="ignore"):
            return np.abs(fine[0] - coarse[0]).max()

    levels = np.minimum(integration.rungs, len(integration.ladder) - 2)
    mask = np.ones(len(levels), bool)
    indices = np.linspace(0, draws.shape[1] - 1, CHECKS_PER_CHAIN + 1).astype(int)[1:]
    with jax.enable_x64(True):
        errors = [
            error
            for model in map(layout.model, np.concatenate(draws[:, indices]))
            for error in integration.compare(
                log_likelihood_and_score, model, compute_error, levels, mask
            )
        ]
    message = (
        "A chain reached hazards too steep for its integration rule: a finer rule moves a "
        f"patient's log-likelihood by {np.max(errors):.2g}. Give the association and the baseline "
        "tighter priors, or use fit."
    )
    return [] if np.max(errors) <= GROSS_ERROR else [Trouble("integration", message)]
