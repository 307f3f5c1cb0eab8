"""The posterior mode given survival, and the Laplace approximation around it.

In the belief's standard coordinates z, the mode minimises `|z|^2 / 2 + H(z)`, where H is the
cumulative hazard. That is convex and free of units, so damped Newton steps converge.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.beliefs import NormalBelief
from jaxjm.kernels.hazard import Timeline

MAX_STEPS = 100


class Mode(NamedTuple):
    """z is roughly `centre + root x` for standard normal x; `root` is lower-triangular."""

    centre: Float[Array, "axes patients"]
    root: Float[Array, "axes axes patients"]
    hazard: Float[Array, " patients"]
    hazard_error: Float[Array, " patients"]
    converged: Bool[Array, " patients"]

    @property
    def log_survival(self) -> Float[Array, " patients"]:
        """Laplace's approximation to `log E[exp(-H)]`."""
        return linalg.log_determinant(self.root) - _objective(self.centre, self.hazard)


class _Newton(NamedTuple):
    """A point, with the Newton step from it and twice the decrease that the step promises."""

    z: Array
    step: Array
    decrement: Array
    root: Array
    hazard: Array
    hazard_error: Array


class Derivatives(NamedTuple):
    """H at a point, its error from integrating over time, its gradient and its Hessian."""

    value: Array
    error: Array
    gradient: Array
    hessian: Array


def find_mode(
    belief: NormalBelief, timeline: Timeline, time: Float[Array, " #patients"], tolerance: float
) -> Mode:
    """A point within about `tolerance` standard deviations of the mode given survival to `time`.

    No gradient flows through it.
    """
    fixed = jax.lax.stop_gradient((belief, timeline, time))
    return descend(partial(_derivatives, *fixed), jnp.zeros_like(belief.root[0]), tolerance)


def exact_mode(belief: NormalBelief, timeline: Timeline, time: Float[Array, " #patients"]) -> Mode:
    """The mode to nearly full precision, and differentiable."""
    rough = find_mode(belief, timeline, time, float(jnp.finfo(belief.mean.dtype).eps) ** 0.4)
    return polish(partial(_derivatives, belief, timeline, time), rough)


def descend(derivatives: Callable[[Array], Derivatives], origin: Array, tolerance: float) -> Mode:
    """Damped Newton steps on `|z|^2 / 2 + H(z)`. No gradient flows through them."""

    def compute_derivatives(z: Array) -> Derivatives:
        # A time function or a transform may close over a value that is being differentiated.
        return jax.lax.stop_gradient(derivatives(z))

    def active(point: _Newton) -> Array:
        return ~(point.decrement <= tolerance**2)

    def advance(state: tuple[_Newton, Array, Array]) -> tuple[_Newton, Array, Array]:
        point, length, n_steps = state
        trial = _newton(compute_derivatives, point.z + length[None] * point.step)
        # Converged patients stay put, so that no result depends on the rest of the batch.
        accept = active(point) & _no_worse(trial, point)
        point = jax.tree.map(lambda new, old: _select(accept, new, old), trial, point)
        return point, jnp.where(accept, _first_length(point), length / 4), n_steps + 1

    def unfinished(state: tuple[_Newton, Array, Array]) -> Array:
        return active(state[0]).any() & (state[2] < MAX_STEPS)

    # A placeholder whose step leads to the origin, so that the loop holds the only evaluation.
    worst = jnp.full_like(origin[0], jnp.inf)
    first = _Newton(origin, origin, worst, origin[:, None] * origin[None], worst, worst)
    start = (first, jnp.ones_like(worst), jnp.int32(0))
    point, _, _ = jax.lax.while_loop(unfinished, advance, start)
    return Mode(point.z, point.root, point.hazard, point.hazard_error, ~active(point))


def polish(derivatives: Callable[[Array], Derivatives], rough: Mode) -> Mode:
    """One Newton step from the solution, which has the solution's derivative."""
    z = rough.centre + _newton(derivatives, rough.centre).step
    point = _newton(derivatives, z)
    return Mode(z, point.root, point.hazard, point.hazard_error, rough.converged)


def _objective(z: Array, hazard: Array) -> Array:
    return linalg.dot(z, z) / 2 + hazard


def _no_worse(trial: _Newton, point: _Newton) -> Array:
    rounding = _objective(point.z, jnp.abs(point.hazard)) * _rounding(point.z)
    return _objective(trial.z, trial.hazard) <= _objective(point.z, point.hazard) + rounding


def _rounding(like: Array) -> float:
    return 64 * float(jnp.finfo(like.dtype).eps)


def _first_length(point: _Newton) -> Array:
    """A Newton step cuts a huge hazard only by a factor of e, so longer ones are tried there."""
    return jnp.maximum(1, jnp.log(point.decrement / (1 + linalg.dot(point.z, point.z))) / 2)


def _select(mask: Array, new: Array, old: Array) -> Array:
    return jnp.where(jnp.broadcast_to(mask, new.shape), new, old)


def _newton(derivatives: Callable[[Array], Derivatives], z: Array) -> _Newton:
    hazard, error, gradient, hessian = derivatives(z)
    # The margin keeps the matrix positive definite when the hazard's share swamps the identity.
    root = linalg.inverse_root(
        hessian + linalg.identity_like(hessian) * (1 + hessian * _rounding(z))
    )
    scaled = linalg.matvec(linalg.transpose(root), z + gradient)
    return _Newton(z, -linalg.matvec(root, scaled), linalg.dot(scaled, scaled), root, hazard, error)


def _derivatives(belief: NormalBelief, timeline: Timeline, time: Array, z: Array) -> Derivatives:
    axes = range(len(z))
    pairs = list(combinations_with_replacement(axes, 2))

    def factors(phi: list[Array]) -> list[Array]:
        slopes = [linalg.dot(phi, belief.root[:, j, None]) for j in axes]
        return slopes + [slopes[i] * slopes[j] for i, j in pairs]

    integrals = timeline.integrate(belief.at(z[:, None]), jnp.zeros_like(time), time, factors)
    hazard, error, moments, _ = jax.tree.map(lambda x: x[0], integrals)
    second = dict(zip(pairs, moments[len(z) :], strict=True))
    hessian = jnp.array([[second[min(i, j), max(i, j)] for j in axes] for i in axes])
    return Derivatives(hazard, error, jnp.stack(moments[: len(z)]), hessian)
