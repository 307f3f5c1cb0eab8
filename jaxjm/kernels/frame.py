"""A Gauss-Hermite grid's coordinates: centred at the mode, and scaled by the curvature there.

The last axis, the level, only scales the hazard. So time is integrated once per node of the other
axes, which set the hazard's shape.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.beliefs import NormalBelief
from jaxjm.kernels.hazard import Timeline, capped_exp
from jaxjm.kernels.mode import Mode
from jaxjm.kernels.rules import Rule

# The grid needs only to be near the mode: error control covers the rest.
MODE_TOLERANCE = 0.05
# Fractions of the time at risk at which the random effects' hold on the hazard is sampled.
PROBES = (0.1, 0.3, 0.5, 0.7, 0.85, 1.0)


class ShapeNodes(NamedTuple):
    """A block of nodes at level 0. `pull` is the gradient of the belief's log density there."""

    x: Float[Array, "axes points 1"]
    curves: Float[Array, "functions points patients"]
    pull: Float[Array, "axes points patients"]
    log_weight: Float[Array, "points patients"]


class Frame(NamedTuple):
    """In grid coordinates x, the log integrand is `peak - gradient'x - x' curvature x / 2 - H`."""

    curves: NormalBelief
    gradient: Float[Array, "axes patients"]
    curvature: Float[Array, "axes axes patients"]
    peak: Float[Array, " patients"]
    root: Float[Array, "axes axes patients"]  # z is the mode plus this times x

    @staticmethod
    def at(mode: Mode, belief: NormalBelief, timeline: Timeline, last_time: Array) -> "Frame":
        root = _align(mode.root, hazard_slopes(belief, timeline, last_time))
        return Frame(
            belief.mapped_axes(mode.centre, root),
            linalg.matvec(linalg.transpose(root), mode.centre),
            linalg.matmul(linalg.transpose(root), root),
            mode.hazard,
            root,
        )

    def place(self, nodes: Float[Array, "shape_axes points"], log_weights: Array) -> ShapeNodes:
        x = jnp.pad(nodes, ((0, 1), (0, 0)))[..., None]
        pull = -self.gradient[:, None] - linalg.matmul(self.curvature, x)
        log_weight = self.peak[None] + log_weights[:, None]
        log_weight += linalg.dot(x, pull - self.gradient[:, None]) / 2
        return ShapeNodes(x, self.curves.at(x), pull, log_weight)

    def over_levels(
        self,
        levels: Rule,
        nodes: ShapeNodes,
        hazard: Float[Array, "points patients"],
        factors: Callable[[Array, Array], list[Array]],
    ) -> list[Float[Array, "points patients"]]:
        """The integrand times each of `factors(x, r)`, summed over levels x that scale H by r."""

        def block(level_nodes: Array, log_weights: Array) -> list[Array]:
            x = level_nodes[:, None, None]
            scale = capped_exp(x * self.curves.root[-1, -1][None, None])
            own = log_weights[:, None, None] - self.curvature[-1, -1][None, None] * x**2 / 2
            exponent = own + nodes.log_weight[None] + x * nodes.pull[-1:] - scale * hazard[None]
            integrand = jnp.exp(exponent)
            return [linalg.dot(factor, integrand) for factor in factors(x, scale)]

        zero = jnp.zeros_like(hazard)
        return levels.sum(block, [zero] * len(factors(zero, zero)), often_one_block=True)


def hazard_slopes(
    belief: NormalBelief, timeline: Timeline, last_time: Float[Array, " #patients"]
) -> Float[Array, "probes axes patients"]:
    """How fast each axis moves the log hazard, at a few times from its start to the last."""
    fractions = jnp.asarray(PROBES, last_time.dtype)[:, None]
    end_time = jnp.where(last_time > 0, last_time, 1)[None]
    probes = fractions * end_time
    if timeline.start_time is not None:
        probes += (1 - fractions) * jnp.minimum(timeline.start_time[None], end_time)
    phi = jnp.stack([function(probes) for function in timeline.functions], axis=1)
    return jax.lax.stop_gradient(linalg.matmul(phi, belief.root))


def _align(
    root: Float[Array, "axes axes patients"], slopes: Float[Array, "probes axes patients"]
) -> Float[Array, "axes axes patients"]:
    """Turns the shape axes so that the first moves the log hazard most, and the last least."""
    if len(root) < 3:
        return root
    slopes = linalg.matmul(slopes, root[:, :-1])
    _, turn = jnp.linalg.eigh(jnp.moveaxis(linalg.matmul(linalg.transpose(slopes), slopes), -1, 0))
    turned = linalg.matmul(root[:, :-1], jnp.moveaxis(turn[..., ::-1], 0, -1))
    return jnp.concatenate([turned, root[:, -1:]], axis=1)
