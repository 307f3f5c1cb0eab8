"""The covariance of the estimates, from the curvature at the optimum."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxjm.fitting.optimiser import Matrix, Optimum

# In the coordinates, each patient adds about 1 to the curvature in a direction that they inform.
NO_SCORES = 1e-4
# Scores also vanish where a variance is 0, but there the curvature grows as the root of the size.
NO_CURVATURE = 0.02


class Curvature(NamedTuple):
    """`flat` spans what the data leave open, and `covariance` covers the other directions."""

    flat: Float[np.ndarray, "free flat"]
    covariance: Matrix
    is_maximum: bool

    @staticmethod
    def at(optimum: Optimum, n_patients: float) -> "Curvature":
        total = optimum.information + optimum.penalty
        spread, axes = np.linalg.eigh(optimum.point.outer + optimum.penalty)
        quiet = axes[:, spread < NO_SCORES]
        bend, turn = np.linalg.eigh(quiet.T @ total @ quiet)
        is_flat, quiet = np.abs(bend) < NO_CURVATURE * np.sqrt(n_patients), quiet @ turn
        rest = np.hstack([axes[:, spread >= NO_SCORES], quiet[:, ~is_flat]])
        values, vectors = np.linalg.eigh(rest.T @ total @ rest)
        root = rest @ vectors / np.sqrt(np.maximum(np.abs(values), np.finfo(float).eps))
        return Curvature(quiet[:, is_flat], root @ root.T, bool((values > 0).all()))

    @property
    def rank(self) -> int:
        return len(self.flat) - self.flat.shape[1]
