"""Smolyak's sparse Gauss-Hermite grids, whose size is a polynomial in the number of axes.

Level L is exact for a normal density times a polynomial of degree 2L + 1. Weights can be negative.
"""

import math
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
from jaxtyping import Float

from jaxjm.kernels.rules import hermite_grid, hermite_nodes

N_LEVELS = 3


@cache
def sparse_grid(
    n_axes: int, level: int
) -> tuple[Float[np.ndarray, "axes points"], Float[np.ndarray, "levels points"]]:
    """Nodes, and weights for `dx / sqrt(2 pi)` at this level and at the two below it."""
    nodes, weights = [], []
    for total in range(level + 1):
        shares = [_share(n_axes, level - below - total) for below in range(N_LEVELS)]
        for raised in combinations_with_replacement(range(n_axes), total) if any(shares) else ():
            counts = 2 * np.bincount(np.array(raised, int), minlength=n_axes) + 1
            x, log_weights = hermite_grid([hermite_nodes(n, n) for n in counts.tolist()])
            nodes.append(x)
            weights.append(np.outer(shares, np.exp(log_weights)))
    distinct, places = np.unique(np.hstack(nodes).round(13) + 0, axis=1, return_inverse=True)
    return distinct, np.stack([np.bincount(places.ravel(), row) for row in np.hstack(weights)])


def sparse_size(n_axes: int, level: int) -> int:
    """At most how many nodes the grid has."""
    off_centre = np.maximum(1, 2 * np.arange(level + 1))
    return int(np.polynomial.polynomial.polypow(off_centre, n_axes)[: level + 1].sum())


def _share(n_axes: int, spare: int) -> int:
    """Of a product rule whose levels add up to `spare` less than the grid's."""
    return (-1) ** spare * math.comb(n_axes - 1, spare) if spare >= 0 else 0
