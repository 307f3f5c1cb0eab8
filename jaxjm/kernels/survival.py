"""The log probability of surviving to a time, averaged over a belief, with its derivatives.

Each derivative is a posterior mean, so nothing is differentiated through the search for the mode.
That in the covariance is half the mean second derivative in the curve (Price's theorem). It needs
no matrix root or inverse, and so stays exact where the association or a variance is 0.
"""

from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.beliefs import DiscreteBelief, Moments
from jaxjm.kernels.frame import MODE_TOLERANCE, Frame
from jaxjm.kernels.hazard import Timeline
from jaxjm.kernels.mode import find_mode
from jaxjm.kernels.rules import Grid


class LogSurvival(NamedTuple):
    """`log E[exp(-H)]`, NaN on numerical failure. `by_belief` has the belief's own shape."""

    value: Float[Array, " patients"]
    by_belief: Any
    by_baseline: Float[Array, "parameters patients"]


class _Hazard(NamedTuple):
    """H at each curve, with its first and second derivatives in the curve's coefficients."""

    value: Float[Array, "points patients"]
    first: list[Array]
    second: dict[tuple[int, int], Array]  # of random coefficients, counted from the end
    by_baseline: Float[Array, "parameters points patients"]


def expected_survival(
    belief: Moments | DiscreteBelief, timeline: Timeline, time: Float[Array, " patients"], grid: Any
) -> LogSurvival:
    if isinstance(belief, DiscreteBelief):
        return _over_states(belief, timeline, time)
    return _over_grid(belief, timeline, time, grid)


def _hazard(timeline: Timeline, curves: Array, time: Array, n_random: int) -> _Hazard:
    # The last function is the constant, so its derivatives need no integrals of their own.
    n_shapes = len(curves) - 1
    pairs = list(combinations_with_replacement(range(-n_random, -1), 2))

    def factors(phi: list[Array]) -> list[Array]:
        return [*phi[:-1], *(phi[i] * phi[j] for i, j in pairs)]

    value, _, moments, by_baseline = timeline.integrate(
        curves, jnp.zeros_like(time), time, factors, by_baseline=True
    )
    assert by_baseline is not None
    first = [*moments[:n_shapes], value]
    second = dict(zip(pairs, moments[n_shapes:], strict=True))
    second |= {(i, -1): first[i] for i in range(-n_random, 0)}
    return _Hazard(value, first, second, by_baseline)


def _over_states(belief: DiscreteBelief, timeline: Timeline, time: Array) -> LogSurvival:
    hazard = _hazard(timeline, belief.curves, time, 0)
    log_terms = belief.log_weights - hazard.value
    weights = jax.nn.softmax(log_terms, 0)
    return LogSurvival(
        jax.nn.logsumexp(log_terms, 0),
        DiscreteBelief(-weights[None] * jnp.stack(hazard.first), weights),
        -linalg.dot(weights[:, None], hazard.by_baseline.swapaxes(0, 1)),
    )


def _over_grid(moments: Moments, timeline: Timeline, time: Array, grid: Grid) -> LogSurvival:
    belief, axes = moments.belief(), range(-len(moments.covariance), 0)
    mode = find_mode(belief, timeline, time, MODE_TOLERANCE)
    frame = Frame.at(mode, belief, timeline, time)

    def block(x: Array, log_weights: Array) -> tuple[Array, Array, dict, Array]:
        nodes = frame.place(x, log_weights)
        hazard = _hazard(timeline, nodes.curves, time, len(axes))
        mass, scaled, squared = frame.over_levels(
            grid.level, nodes, hazard.value, lambda x, r: [jnp.ones_like(x), r, r**2]
        )
        second = {
            (i, j): linalg.total(squared * hazard.first[i] * hazard.first[j] - scaled * curvature)
            for (i, j), curvature in hazard.second.items()
        }
        first = jnp.stack([linalg.dot(scaled, slope) for slope in hazard.first])
        by_baseline = linalg.dot(scaled[:, None], hazard.by_baseline.swapaxes(0, 1))
        return linalg.total(mass), first, second, by_baseline

    zero = jnp.zeros_like(time)
    zeros = (
        zero,
        jnp.zeros_like(moments.mean),
        dict.fromkeys(combinations_with_replacement(axes, 2), zero),
        jnp.zeros((timeline.baseline.n_parameters, len(time)), time.dtype),
    )
    mass, first, second, by_baseline = grid.shape.sum(block, zeros)
    mass = jnp.where(mode.converged, mass, jnp.nan)
    curvature = jnp.array([[second[min(i, j), max(i, j)] for j in axes] for i in axes])
    return LogSurvival(
        jnp.log(mass) + mode.log_survival,
        Moments(-first / mass[None], curvature / (2 * mass[None, None])),
        -by_baseline / mass[None],
    )
