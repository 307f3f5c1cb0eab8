"""Scales on which a design's columns are uncorrelated and of size 1."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

# Columns this close to collinear, as in R's `lm`, are not told apart.
RANK_TOLERANCE = 1e-7


class Spread(NamedTuple):
    """Of weighted rows: their total weight, their mean, and R of the QR of their departures."""

    weight: float
    centre: Float[np.ndarray, " columns"]
    root: Float[np.ndarray, "_ columns"]

    @staticmethod
    def of(rows: Float[np.ndarray, "rows columns"], weights: np.ndarray) -> "Spread":
        centre = (weights / (weights.sum() or 1)) @ rows
        return Spread(weights.sum(), centre, few_rows(np.sqrt(weights)[:, None] * (rows - centre)))

    @staticmethod
    def pooled(parts: Sequence["Spread"]) -> "Spread":
        weights, centres, roots = zip(*parts, strict=True)
        between = Spread.of(np.array(centres), np.array(weights))
        return between._replace(root=np.vstack([between.root, *roots]))

    @property
    def departures(self) -> Float[np.ndarray, "_ columns"]:
        """Rows whose sums of squares and products are the covariance."""
        return self.root / np.sqrt(self.weight)


def few_rows(rows: Float[np.ndarray, "rows columns"]) -> Float[np.ndarray, "_ columns"]:
    """With the same sums of squares and products, and none of the rounding in forming those."""
    return np.asarray(np.linalg.qr(rows, mode="r"))


def whitening(rows: np.ndarray, removed: Any = 0) -> tuple[np.ndarray, np.ndarray]:
    """S such that `rows @ S` has orthonormal columns, and which of them are not zero instead."""
    size = np.sqrt(np.einsum("ij,ij->j", rows, rows) + removed**2)
    size = np.where(size > 0, size, 1)
    triangle = few_rows(rows) / size
    _, singular, axes = np.linalg.svd(np.pad(triangle, ((0, len(size) - len(triangle)), (0, 0))))
    determined = singular > RANK_TOLERANCE
    # An SVD's signs are arbitrary. These make the result depend on the data alone.
    axes = axes * np.sign(axes @ np.exp(np.linspace(0, 1, len(size))))[:, None]
    return axes.T / np.where(determined, singular, 1) / size[:, None], determined


def diagonal(blocks: Iterable[np.ndarray]) -> np.ndarray:
    from scipy.linalg import block_diag  # slow to import, and scoring does not need it

    return block_diag(np.zeros((0, 0)), *blocks)
