"""A change of variables under which the posterior is nearly standard normal.

It whitens by the curvature at the mode. Where a hyperparameter sets how far some coordinates are
shrunk, the whitening follows it, which takes away the funnel that makes NUTS diverge.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float

from jaxjm.fitting.optimiser import Optimum, axes_of
from jaxjm.sampling.sites import evaluate

LEAST_CURVATURE = 0.1  # about the default priors' own


class Transport(eqx.Module):
    """Without the shrinkage, the log density is about `pull'x - x' curvature x / 2`."""

    mode: Float[ArrayLike, " free"]
    pull: Float[ArrayLike, " free"]
    curvature: Float[ArrayLike, "free free"]

    @staticmethod
    def around(optimum: Optimum, precision: np.ndarray, is_hyper: np.ndarray) -> "Transport":
        values, vectors = np.linalg.eigh(optimum.information + optimum.penalty - np.diag(precision))
        curvature = (vectors * np.maximum(np.abs(values), LEAST_CURVATURE)) @ vectors.T
        curvature = np.where(is_hyper | is_hyper[:, None], np.eye(len(values)), curvature)
        mode = np.where(is_hyper, 0, optimum.point.free)
        return Transport(mode, curvature @ mode + precision * mode, curvature)

    def axes(self, precision: np.ndarray) -> Float[np.ndarray, "free free"]:
        return axes_of(np.asarray(self.curvature) + np.diag(precision), 0)

    def __call__(self, prior: Callable[[], Any], z: Float[Array, " free"]) -> tuple[Array, Array]:
        """The coordinates, and the log of the Jacobian. A hyperparameter's is its own z."""
        root = jnp.linalg.cholesky(self.curvature + jnp.diag(evaluate(prior, z).precision))
        centre = solve_triangular(root, jnp.asarray(self.pull), lower=True)
        return solve_triangular(root.T, centre + z), -jnp.log(jnp.diag(root)).sum()
