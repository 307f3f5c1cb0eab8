"""Risk by adaptive Gauss-Hermite quadrature, with an error estimate for each axis.

Risk is `1 - Z(s + u) / Z(s)`, where Z(t) integrates the belief times survival to t.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.beliefs import NormalBelief
from jaxjm.kernels.estimate import Estimate, Sums, over_windows
from jaxjm.kernels.frame import MODE_TOLERANCE, Frame, ShapeNodes, hazard_slopes
from jaxjm.kernels.grid_error import grid_errors
from jaxjm.kernels.hazard import Integrals, Timeline
from jaxjm.kernels.mode import find_mode
from jaxjm.kernels.rules import Grid, Rule


def hermite_risk(
    belief: NormalBelief, timeline: Timeline, times: Float[Array, "times #patients"], grid: Grid
) -> Estimate:
    """The risk from `times[0]` to each later time. Errors are by grid axis, then for time."""
    mode = find_mode(belief, timeline, times[0], MODE_TOLERANCE)
    frame, n_axes = Frame.at(mode, belief, timeline, times[-1]), len(mode.root)
    sums = grid.shape.sum(
        lambda x, w: _shape_block(frame, timeline, times, grid.level, frame.place(x, w)),
        Sums.zeros(times, mode.hazard, 2 * n_axes),
    )
    steepness = jnp.abs(hazard_slopes(frame.curves, timeline, times[-1])).max(0)
    precision = jnp.stack([frame.curvature[j, j] for j in range(n_axes)])
    return sums.estimate(grid_errors(sums, grid.coverage, steepness, precision), mode.converged)


def _shape_block(
    frame: Frame, timeline: Timeline, times: Array, levels: Rule, nodes: ShapeNodes
) -> Sums:
    """The sums over one block of shape nodes, and all level nodes, at each time.

    With F the integrand, the changes are the sums of dF/dx and x dF/dx for each axis x in turn.
    """
    directions, pull = frame.curves.root, nodes.pull

    def slopes(phi: list[Array]) -> list[Array]:
        return [linalg.dot(phi, directions[:, j, None]) for j in range(len(pull) - 1)]

    def sums(hazard: Integrals, past_error: Array) -> Sums:
        mass, scaled, first, second, scaled_first = frame.over_levels(
            levels, nodes, hazard.value, lambda x, r: [jnp.ones_like(x), r, x, x**2, r * x]
        )
        coupling, spread = frame.curvature[-1][:, None], directions[-1, -1][None]
        changes = []
        for j, slope in enumerate(hazard.moments):
            shift = pull[j] * mass - coupling[j] * first - slope * scaled
            changes += [shift, nodes.x[j] * shift]
        changes += [
            pull[-1] * mass - coupling[-1] * first - spread * hazard.value * scaled,
            pull[-1] * first - coupling[-1] * second - spread * hazard.value * scaled_first,
        ]
        by_node = Sums(
            mass, scaled * past_error, scaled * (hazard.error - past_error), tuple(changes)
        )
        return jax.tree.map(linalg.total, by_node)

    return over_windows(timeline, nodes.curves, times, sums, slopes)
