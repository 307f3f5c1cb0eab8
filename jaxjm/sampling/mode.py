"""Finds the posterior's mode with the fit's own search, and chooses the integration rules."""

from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxjm.execution.progress import Report
from jaxjm.fitting.cohort import CohortLikelihood
from jaxjm.fitting.estimation import starting_points
from jaxjm.fitting.optimiser import Objective, approximately
from jaxjm.fitting.smoothing import Smoothing
from jaxjm.fitting.studies import Studies
from jaxjm.kernels import DiscreteEffects, Model
from jaxjm.sampling.priors import Prior
from jaxjm.sampling.sites import evaluate, hyper_coordinates
from jaxjm.sampling.transport import Transport

# Multiples of a fit's tolerance. The first is 0.02 standard deviations: 2,500 draws' own error.
SLACK, SLACK_AWAY = 4, 20
N_AWAY = 4  # typical draws at which the rules are checked too
CURVATURE_STEP = 1e-4
OFFSET_TOLERANCE = 0.05  # a posterior depends on the log-likelihood's slopes, and not on its level


class Space:
    """The prior's coordinates and density, for a fit's search. Hyperparameters stay put."""

    def __init__(self, prior: Prior) -> None:
        self.prior, self.origin, self.is_hyper = prior, prior.origin, hyper_coordinates(prior)
        self.size = len(self.is_hyper)

    def start(self, seed: int) -> Float[np.ndarray, " free"]:
        free = np.zeros(self.size)
        if isinstance(effects := self.origin.effects, DiscreteEffects):  # whose states come first
            free[: effects.states.size] = np.random.default_rng(seed).normal(
                0, 1.5, effects.states.size
            )
        return free

    def linearised(self, free: np.ndarray) -> tuple[Model, Float[np.ndarray, "leaves free"]]:
        jacobian, (model, *_) = self._at(free)
        return model, jacobian[1:]

    def at(self, free: np.ndarray) -> tuple[float, np.ndarray]:
        jacobian, (_, value, *_) = self._at(free)
        return value - free**2 @ self.is_hyper / 2, np.where(self.is_hyper, -free, jacobian[0])

    def curvature(self, free: np.ndarray) -> Float[np.ndarray, "free free"]:
        """By differences, which saves compiling the prior again."""
        moved = [self.at(free + step)[1] for step in CURVATURE_STEP * np.eye(self.size)]
        found = (self.at(free)[1] - np.array(moved)) / CURVATURE_STEP
        return (found + found.T) / 2

    def values(self, free: np.ndarray) -> dict[str, np.ndarray]:
        """Of the sample sites."""
        return self._at(free)[1].values

    @cached_property
    def precision(self) -> Float[np.ndarray, " free"]:
        return self._at(np.zeros(self.size))[1].precision

    def _at(self, free: np.ndarray) -> tuple:
        return jax.tree.map(np.asarray, _linearised(self.prior, np.where(self.is_hyper, 0, free)))


@jax.jit
def _linearised(prior: Prior, free: Array) -> tuple:
    def flat(x: Array) -> tuple:
        found = evaluate(prior, x)
        return jnp.append(found.log_density, ravel_pytree(found.result)[0]), found

    return jax.jacfwd(flat, has_aux=True)(free)


def find_mode(studies: Studies, space: Space, report: Report) -> tuple[CohortLikelihood, Transport]:
    likelihood = CohortLikelihood(space, studies, report)
    likelihood.value_tolerance = max(likelihood.value_tolerance, OFFSET_TOLERANCE)
    objective = Objective(likelihood, space, Smoothing.none(space.size))
    optimum = approximately(objective, starting_points(likelihood), SLACK)
    transport = Transport.around(optimum, space.precision, space.is_hyper)
    axes = transport.axes(space.precision)
    for z in np.random.default_rng(0).normal(size=(N_AWAY, space.size)):
        likelihood.refine(optimum.point.free + axes @ z, axes, SLACK_AWAY)
    likelihood.refine(optimum.point.free, axes, SLACK_AWAY)  # `unsettled` must be the mode's
    return likelihood, transport
