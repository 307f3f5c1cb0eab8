"""Coordinates in which any vector is a valid set of parameters. They need no training data."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Int

from jaxjm.design.naming import Flat
from jaxjm.design.singular_covariance import Rows, SingularCovariance


class Unconstrained:
    """Logs, Cholesky factors and gaps; and the other parameters less their regression on those.

    Without that regression, a Weibull's intercept would follow its shape along a line that
    depends on the unit of time, while the shape went along a curve. The matrices in `singular`
    have their own coordinates, and take no part in the regression.
    """

    def __init__(
        self,
        flat: Flat,
        mean: np.ndarray,
        covariance: np.ndarray,
        singular: Sequence[SingularCovariance] = (),
    ) -> None:
        rows = flat.rows_by_name()
        effects, markers = rows["random_effects"], rows["markers"].values()
        singular_indices = np.concatenate([[], *(x.indices.ravel() for x in singular)])
        self.singular, self.is_singular = singular, np.isin(np.arange(len(mean)), singular_indices)
        matrices = jax.tree.leaves(effects.get("covariance"))
        self.matrices = [rows for rows in matrices if not self.is_singular[rows[0, 0]]]
        self.orders = [own["thresholds"] for own in markers if "thresholds" in own]
        self.masses = effects.get("masses")
        in_matrices = np.concatenate([[], *(rows.ravel() for rows in self.matrices)])
        self.positive = flat.is_positive & ~np.isin(np.arange(len(mean)), in_matrices)
        self.positive &= ~self.is_singular
        bent = self.positive | np.isin(
            np.arange(len(mean)), np.concatenate([in_matrices, *self.orders])
        )
        spread = np.sqrt(covariance.diagonal()).clip(min=np.finfo(float).tiny ** 0.4)
        correlation = covariance / np.outer(spread, spread)
        slopes = np.linalg.lstsq(correlation[bent][:, bent], correlation[bent][:, ~bent], 1e-10)[0]
        slopes[:, self.is_singular[~bent]] = 0
        self.mean, self.bent, self.slopes = mean, bent, slopes * spread[~bent] / spread[bent, None]

    def coordinates(self, values: Rows) -> Rows:
        coordinates = self.transform_regular(values)
        for matrix in self.singular:
            matrix.write_coordinates(values, coordinates)
        return coordinates

    def transform_regular(self, values: Rows) -> Rows:
        """Return the coordinates, but with the entries of the singular matrices unchanged."""
        found = values.copy()
        found[:, ~self.bent] -= self._explained(values)
        found[:, self.positive] = np.log(values[:, self.positive])
        for rows in self.orders:
            found[:, rows[1:]] = np.log(np.diff(values[:, rows]))
        for rows, free in self._lower_halves():
            root = np.linalg.cholesky(np.where(rows >= 0, values[:, rows], 0))
            diagonal = np.diagonal(root, axis1=1, axis2=2)
            found[:, rows[free]] = (root / diagonal[..., None])[:, free]
            found[:, rows.diagonal()] = np.log(diagonal)
        return found

    def values(self, coordinates: Rows) -> Rows:
        found = coordinates.copy()
        found[:, self.positive] = np.exp(coordinates[:, self.positive])
        if self.masses is not None:
            found[:, self.masses] /= found[:, self.masses].sum(1, keepdims=True)
        for rows in self.orders:
            found[:, rows[1:]] = found[:, rows[:1]] + np.exp(coordinates[:, rows[1:]]).cumsum(1)
        for rows, free in self._lower_halves():
            root = np.where(np.eye(len(rows)), 1, free * coordinates[:, rows])
            root *= np.exp(coordinates[:, rows.diagonal(), None])
            found[:, rows[free]] = (root @ root.swapaxes(1, 2))[:, free]
        for matrix in self.singular:
            matrix.write_values(coordinates, found)
        found[:, ~self.bent] += self._explained(found)
        return found

    def _explained(self, values: Rows) -> np.ndarray:
        return (values - self.mean)[:, self.bent] @ self.slopes

    def _lower_halves(self) -> Iterator[tuple[Int[np.ndarray, "effects effects"], np.ndarray]]:
        return ((rows, np.tril(rows >= 0)) for rows in self.matrices)
