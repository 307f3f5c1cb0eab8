"""A few sets of parameters that stand for many draws: they have the same mean and covariance."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxjm.design.naming import Flat
from jaxjm.design.singular_covariance import Rows, SingularCovariance, find_singular_covariances
from jaxjm.design.unconstrained import Unconstrained
from jaxjm.kernels import Model

SPARE_POINTS, SPARE_PER_AXIS, GROWTH = 16, 0.5, 4  # those beyond one for each axis give the error
NORMAL_DRAWS = 2**12
STEP = 1e-4  # standard errors


class ParameterRule(NamedTuple):
    """`points` are the models in coordinates where the draws have mean 0 and covariance I."""

    models: list[Model]
    points: Float[np.ndarray, "points axes"]


class ParameterRules:
    """Ever larger rules. The last has all the draws."""

    def __init__(
        self, flat: Flat, draws: Rows, singular: Sequence[SingularCovariance] = ()
    ) -> None:
        self.flat, self.draws, self._built = flat, draws, {}
        self.chart = Unconstrained(flat, draws.mean(0), np.cov(draws.T), singular)
        self.centre, self.root, self.population = _whitened(self.chart.coordinates(draws))
        first = len(self.root) + max(SPARE_POINTS, int(SPARE_PER_AXIS * len(self.root)))
        sizes = first * GROWTH ** np.arange(16)
        self.sizes = [*sizes[2 * sizes <= len(draws)].tolist(), len(draws)]

    def __getitem__(self, size: int) -> ParameterRule:
        if size not in self._built:
            points, values = self.population, self.draws
            if size < len(values):
                points = _orthonormal(points[self._order[:size]])
                values = self.chart.values(self.centre + points @ self.root)
            self._built[size] = ParameterRule(list(map(self.flat.model, values)), points)
        return self._built[size]

    @cached_property
    def _order(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(len(self.draws))

    _built: dict[int, ParameterRule]


def build_normal_rules(flat: Flat, mean: np.ndarray, covariance: np.ndarray) -> ParameterRules:
    """Return the rules for a fit's normal approximation."""
    singular = find_singular_covariances(flat, mean, _compute_deviations(covariance))
    return ParameterRules(flat, normal_draws(flat, mean, covariance), singular)


def normal_draws(flat: Flat, mean: np.ndarray, covariance: np.ndarray) -> Rows:
    """Of a fit's normal approximation, bent just enough to keep every draw valid."""
    from scipy.stats import qmc  # slow to import

    deviations = _compute_deviations(covariance)
    chart = Unconstrained(flat, mean, covariance, find_singular_covariances(flat, mean, deviations))
    above, below = (chart.transform_regular(mean + x * deviations) for x in (STEP, -STEP))
    root = (above - below) / (2 * STEP)
    for matrix in chart.singular:
        matrix.write_deviations(mean, deviations, root)
    z = qmc.MultivariateNormalQMC(np.zeros(len(mean)), rng=0).random(NORMAL_DRAWS)
    centre = chart.coordinates(mean[None])
    draws = centre + _orthonormal(z) @ root
    for _ in range(3):  # so that their mean is the estimate, which on a boundary is impossible
        bias = chart.coordinates(chart.values(draws).mean(0, keepdims=True)) - centre
        draws -= np.where(chart.is_singular, 0, bias)
    return chart.values(draws)


def _compute_deviations(covariance: np.ndarray) -> Rows:
    """Return a square root of `covariance`: `deviations.T @ deviations` equals it."""
    errors = np.sqrt(np.abs(covariance.diagonal()))
    scales = np.where(errors > 0, errors, 1)
    values, vectors = np.linalg.eigh(covariance / np.outer(scales, scales))
    return ((vectors * np.sqrt(values.clip(0))) @ vectors.T) * errors


def _whitened(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`rows = centre + points @ root`, without any direction in which they do not vary."""
    centre, spread = rows.mean(0), np.where(np.ptp(rows, 0) > 0, rows.std(0), 1)
    left, sizes, right = np.linalg.svd((rows - centre) / spread, full_matrices=False)
    kept, scale = sizes > 1e-7 * sizes[0], np.sqrt(len(rows))
    return centre, (sizes[:, None] * right * spread)[kept] / scale, left[:, kept] * scale


def _orthonormal(points: np.ndarray) -> np.ndarray:
    """The nearest points with mean 0 and covariance I."""
    left, _, right = np.linalg.svd(points - points.mean(0), full_matrices=False)
    return left @ right * np.sqrt(len(points))
