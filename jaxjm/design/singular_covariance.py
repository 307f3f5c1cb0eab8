"""Coordinates for an estimated covariance of the random effects that is singular, or nearly so.

The log of a conditional variance is far from normal when that variance is within its standard error
of 0. The entries of a pivoted Cholesky factor are not: each may take either sign.
"""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxjm.design.naming import Flat

Rows = Float[np.ndarray, "rows parameters"]

# A conditional variance is near 0 if its standard error is this many times its estimate.
MAX_RELATIVE_ERROR = 1.5
# Fractions of an effect's variance: the least error of a pivot, and what keeps each draw definite.
MIN_PIVOT_ERROR, JITTER = 1e-6, 1e-9


class SingularCovariance(NamedTuple):
    """`indices` has each entry's index among the parameters, in pivot order, and -1 for a zero.

    The first `rank` conditional variances are clearly above 0.
    """

    indices: Int[np.ndarray, "effects effects"]
    rank: int

    def compute_factors(self, values: Rows) -> Float[np.ndarray, "rows effects effects"]:
        return np.linalg.cholesky(_gather_matrices(self.indices, values))

    def write_coordinates(self, values: Rows, output: Rows) -> None:
        self._scatter_matrices(self.compute_factors(values), output)

    def write_values(self, coordinates: Rows, output: Rows) -> None:
        factors = np.tril(_gather_matrices(self.indices, coordinates))
        jitter = 1 + JITTER * np.eye(len(self.indices))
        self._scatter_matrices(factors @ factors.swapaxes(1, 2) * jitter, output)

    def write_deviations(self, mean: np.ndarray, deviations: Rows, output: Rows) -> None:
        """Map a square root of the parameters' covariance to one of the coordinates' covariance."""
        (factor,), size = self.compute_factors(mean[None]), len(self.indices)
        inverse = np.linalg.inv(factor)
        whitened = inverse @ _gather_matrices(self.indices, deviations) @ inverse.T
        tangents = factor @ (np.tril(whitened) * (1 - np.eye(size) / 2))
        # Linearisation fails in the singular block. There, only the diagonal varies, and by so much
        # that its square has the conditional variance's standard error.
        for k in range(self.rank, size):
            relative_variance = whitened[:, k, k] @ whitened[:, k, k]
            tangents[:, k, k] *= np.sqrt(2 / (1 + np.sqrt(1 + relative_variance / 2)))
            tangents[:, k + 1 :, k] = 0
        self._scatter_matrices(tangents, output)

    def _scatter_matrices(self, matrices: np.ndarray, output: Rows) -> None:
        mask = np.tril(self.indices >= 0)
        output[:, self.indices[mask]] = matrices[:, mask]


def find_singular_covariances(
    layout: Flat, mean: np.ndarray, deviations: Rows
) -> list[SingularCovariance]:
    """`deviations.T @ deviations` is the covariance of the estimates `mean`."""
    matrices = jax.tree.leaves(layout.rows_by_name()["random_effects"].get("covariance"))
    candidates = (_order_pivots(indices, mean, deviations) for indices in matrices)
    return [x for x in candidates if x.rank < len(x.indices)]


def _order_pivots(indices: np.ndarray, mean: np.ndarray, deviations: Rows) -> SingularCovariance:
    """Eliminate next the effect whose conditional variance has the smallest relative error."""
    (matrix,), tangents = (_gather_matrices(indices, x) for x in (mean[None], deviations))
    min_errors, rank = MIN_PIVOT_ERROR * matrix.diagonal(), 0
    order: list[int] = []
    remaining = list(range(len(indices)))
    while remaining:
        errors = np.linalg.norm(tangents[:, remaining, remaining], axis=0) + min_errors[remaining]
        relative_errors = errors / matrix[remaining, remaining]
        pivot = remaining.pop(relative_errors.argmin())
        rank += rank == len(order) and relative_errors.min() < MAX_RELATIVE_ERROR
        order.append(pivot)
        elimination = np.eye(len(indices))
        elimination[:, pivot] -= matrix[pivot] / matrix[pivot, pivot]
        matrix, tangents = (elimination @ x @ elimination.T for x in (matrix, tangents))
    return SingularCovariance(indices[np.ix_(order, order)], int(rank))


def _gather_matrices(indices: np.ndarray, values: Rows) -> Float[np.ndarray, "rows effects _"]:
    return np.where(indices >= 0, values[:, indices], 0)
