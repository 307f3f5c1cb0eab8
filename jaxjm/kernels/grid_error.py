"""The error of a Gauss-Hermite grid along each axis, from the one pass that gave the risk.

An exact integral would not change if its grid were shifted or stretched. How fast the computed
risk changes under each move measures the oscillation that the grid is missing, in its two phases.
Unlike the difference between two rules, the pair seldom vanishes by chance. Two more terms cover
what no node can see. The constants are set so that `benchmarks/accuracy.py` seldom finds the sum
below the true error.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels.estimate import Sums
from jaxjm.kernels.rules import Coverage

SHIFT_MARGIN, STRETCH_MARGIN, BEYOND_MARGIN = 3.0, 2.5, 4.0
SHARE_BETWEEN_NODES, TAIL_DECAY = 0.1, 0.75


def grid_errors(
    sums: Sums,
    coverage: Coverage,
    steepness: Float[Array, "axes patients"],
    precision: Float[Array, "axes patients"],
) -> Float[Array, "axes horizons patients"]:
    """Along each axis, `steepness` is the log hazard's slope and `precision` the belief's."""
    frequency, reach, tail = (jnp.asarray(x, steepness.dtype)[:, None, None] for x in coverage)
    steepness, precision = jnp.maximum(steepness, 1e-6)[:, None], precision[:, None]
    risk = jnp.abs(sums.risk)[None]

    # Survival falls from 1 to 0 over this width, which sets how fast its spectrum decays.
    width = jnp.pi / 2 / steepness + 1 / frequency
    moves = jnp.stack([jnp.abs(sums.effect_of(change)) for change in sums.changes])
    measured = (SHIFT_MARGIN * moves[0::2] + STRETCH_MARGIN * moves[1::2] / width) / frequency

    # A sharp fall can hide between the nodes, or among the outermost.
    coarseness = 1 - frequency * width
    between = SHARE_BETWEEN_NODES * jnp.minimum(risk, jnp.abs(1 - risk)) * jnp.exp(coarseness)
    hidden = between + tail * jnp.exp(TAIL_DECAY * coarseness)

    # The curvature that survival adds at the mode fades as the hazard falls, so that tail is wider
    # than the grid supposes.
    faded = (1 - precision) * steepness * reach / (2 + steepness * reach)
    beyond = BEYOND_MARGIN * risk * faded**2 * jnp.exp((faded - 1) * reach**2 / 2)
    return measured + hidden + beyond
