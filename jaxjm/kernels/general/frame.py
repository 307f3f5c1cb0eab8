"""Coordinates for one patient's integral: only the directions that matter, around their mode.

No gradient flows through the choice of directions, and none is lost. The others are independent of
everything and have mean 0, so a small change in what the factors see has no first-order effect.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.beliefs import effects_given_markers
from jaxjm.kernels.families import AbstractFamily
from jaxjm.kernels.frame import MODE_TOLERANCE
from jaxjm.kernels.general.factors import Blocks, add_up
from jaxjm.kernels.general.rows import Points, as_points, mapped
from jaxjm.kernels.mode import Derivatives, Mode, descend, polish
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients

# Nodes x move out to `sinh(k x) / k`, where the posterior's tails may be heavy.
HEAVY_STRETCH = 0.4
# Where the posterior is not log-concave, its curvature is taken to be at least this much.
LEAST_CURVATURE = 0.5


class Seen(NamedTuple):
    """Given the Gaussian markers, `b = mean + root z + unseen y` for standard normal z and y."""

    mean: Float[Array, " effects"]
    root: Float[Array, "effects axes"]
    unseen: Float[Array, "effects others"]
    log_density: Float[Array, ""]
    reach: Float[Array, "axes axes"]

    @staticmethod
    def by(model: Model, patient: Patients, factors: Sequence[Blocks], node: Any) -> "Seen":
        """Under one component of the random effects' mixture."""
        belief, log_density = effects_given_markers(model, patient, node)
        mean, root = belief.mean, belief.root
        standard = jax.lax.stop_gradient(mapped(factors, mean, root))
        # `reach` calls any transform, which may close over a value that is being differentiated.
        reach = jax.lax.stop_gradient(linalg.total(blocks.factor.reach() for blocks in standard))
        n_axes = model.n_axes
        if n_axes == len(mean):
            return Seen(mean, root, root[:, :0], log_density, reach)
        sizes, axes = _principal(reach)
        root = linalg.dense(root, axes)
        reach = jnp.diag(sizes[:n_axes])
        return Seen(mean, root[:, :n_axes], root[:, n_axes:], log_density, reach)


def _principal(gram: Float[Array, "axes axes"]) -> tuple[Array, Array]:
    sizes, axes = jnp.linalg.eigh(gram)
    return sizes[::-1], axes[:, ::-1]


class Frame(eqx.Module):
    """`z = centre + root x`, and the factors as functions of x. The first axis matters most.

    `log_scale` is the log of what the integrand has been divided by.
    """

    centre: Float[Array, " axes"]
    root: Float[Array, "axes axes"]
    factors: list[Blocks]
    peak: Float[Array, ""]
    log_scale: Float[Array, ""]
    converged: Bool[Array, ""]
    stretch: float = eqx.field(static=True)

    @staticmethod
    def at(model: Model, seen: Seen, factors: list[Blocks], least_stretch: float = 0) -> "Frame":
        """`factors` are functions of z."""
        mode = find_mode(model, factors, seen.reach[0], MODE_TOLERANCE)
        root = linalg.dense(mode.root, _principal(mode.root.T @ seen.reach @ mode.root)[1])
        heavy = any(family.has_heavy_tails for family in _random_families(model))
        return Frame(
            mode.centre,
            root,
            mapped(factors, mode.centre, root),
            -mode.hazard - mode.centre @ mode.centre / 2,
            mode.log_survival,
            mode.converged,
            HEAVY_STRETCH if heavy else least_stretch,
        )

    def weigh(self, x: Float[Array, "axes points"]) -> tuple[Points, Array, Array]:
        """The points, the integrand there, and the error of its log from time."""
        log_volume = zeros = jnp.zeros_like(x[0])
        if self.stretch:
            log_volume = linalg.total(jnp.log(jnp.cosh(self.stretch * x)))
            x = jnp.sinh(self.stretch * x) / self.stretch
        points, z = as_points(x), self.centre[:, None] + linalg.dense(self.root, x)
        start = (log_volume - linalg.dot(z, z) / 2 - self.peak, zeros)
        log_integrand, error = add_up(
            self.factors, lambda block: (block.log_density(points), block.error(points)), start
        )
        return points, jnp.exp(log_integrand), error


def _random_families(model: Model) -> list[AbstractFamily]:
    return [marker.family for marker in model.family_markers.values() if marker.random]


def find_mode(model: Model, factors: list[Blocks], like: Array, tolerance: float) -> Mode:
    fixed = jax.lax.stop_gradient(factors)
    return descend(lambda z: _derivatives(model, fixed, z), jnp.zeros_like(like), tolerance)


def exact_mode(model: Model, factors: list[Blocks], like: Array) -> Mode:
    """The mode to nearly full precision, and differentiable."""
    rough = find_mode(model, factors, like, float(jnp.finfo(like.dtype).eps) ** 0.4)
    return polish(lambda z: _derivatives(model, factors, z), rough)


def _derivatives(model: Model, factors: list[Blocks], z: Float[Array, " axes"]) -> Derivatives:
    def of_block(block: Any) -> Derivatives:
        def loss(z: Array) -> Array:
            return -block.log_density(as_points(z[:, None]))[0]

        def slope(z: Array) -> tuple[Array, tuple[Array, Array]]:
            value, gradient = jax.value_and_grad(loss)(z)
            return gradient, (value, gradient)

        hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(z)
        return Derivatives(value, block.error(as_points(z[:, None]))[0], gradient, hessian)

    zero = jnp.zeros_like(z)
    found = add_up(factors, of_block, Derivatives(zero[0], zero[0], zero, jnp.outer(zero, zero)))
    transforms = (link.transform for hazard in model.hazards for link in hazard.links)
    if all(family.is_log_concave for family in _random_families(model)) and not any(transforms):
        return found
    values, axes = jnp.linalg.eigh(jax.lax.stop_gradient(found.hessian))
    lift = jnp.maximum(jnp.abs(1 + values), LEAST_CURVATURE) - (1 + values)
    return found._replace(hessian=found.hessian + (axes * lift[None]) @ axes.T)
