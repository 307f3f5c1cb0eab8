"""Risks from NUTS over each patient's random effects: a check on the quadrature."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, UInt32

from jaxjm.kernels.beliefs import NormalBelief
from jaxjm.kernels.estimate import Estimate, Sums, over_replicates, weighted_sums
from jaxjm.kernels.frame import MODE_TOLERANCE
from jaxjm.kernels.general.incidence import Totals
from jaxjm.kernels.general.risk import Problem, concluded, framed
from jaxjm.kernels.hazard import Timeline
from jaxjm.kernels.mode import find_mode
from jaxjm.kernels.rules import Rule

WARMUP, MOST_DOUBLINGS = 100, 6  # the posterior is already whitened


class Chains(NamedTuple):
    """`slots` has a place for each draw."""

    seeds: UInt32[ArrayLike, "chains 2"]
    slots: Float[ArrayLike, "blocks chains points"]


def conjugate_risk(
    belief: NormalBelief, timeline: Timeline, times: Array, nodes: Chains
) -> Estimate:
    mode = find_mode(belief, timeline, times[0], MODE_TOLERANCE)
    landmark, whitened = jnp.broadcast_to(times[0], mode.hazard.shape), (mode.centre, mode.root)
    start_times = jax.tree.map(
        lambda x: jnp.broadcast_to(x, landmark.shape)[None], timeline.start_time
    )

    def draws_for(own: Any, line: Timeline) -> Array:
        own_belief, end, (centre, root), start_time = own
        line = replace(line, start_time=start_time)

        def potential(x: Array) -> Array:
            z = centre + root @ x
            curves = jax.tree.map(lambda y: y[..., None], own_belief).at(z[:, None, None])
            return z @ z / 2 + line.integrate(curves, 0 * end[None], end[None]).value[0, 0]

        return centre[:, None] + root @ _draws(potential, centre, nodes)

    def block(z: Array, _: Array) -> Sums:
        curves = belief.at(z)
        past = timeline.integrate(curves, 0 * landmark, landmark).value
        return weighted_sums(timeline, curves, jax.lax.stop_gradient(past), times)

    fixed = jax.lax.stop_gradient(((belief, landmark, whitened, start_times), timeline))
    draws = Rule(jax.vmap(draws_for, (-1, None), -1)(*fixed), nodes.slots)
    zeros = Sums.zeros(times, mode.hazard)
    sums, error = over_replicates(lambda rule: rule.sum(block, zeros), draws)
    return sums.estimate(error[None], mode.converged)


def general_risk(problem: Problem, nodes: Chains) -> tuple[Array, Estimate]:
    """The evidence is left unknown, so there can be no mixture."""
    frame, future = framed(problem)
    fixed = jax.lax.stop_gradient(frame)

    def block(x: Array, _: Array) -> Totals:
        points, integrand, error = frame.weigh(x)
        ones = integrand / jax.lax.stop_gradient(integrand)
        return future.totals(points, ones, error, jnp.ones_like(ones)[None])

    draws = _draws(lambda x: -jnp.log(fixed.weigh(x[:, None])[1][0]), frame.centre, nodes)
    zeros = future.zeros(1, frame.root.dtype)
    sums, error = over_replicates(
        lambda x: future.sums(x.sum(block, zeros)), Rule(draws, nodes.slots)
    )
    return concluded(frame, sums, error[None])


def _draws(
    potential: Callable[[Array], Array], like: Float[Array, " axes"], chains: Chains
) -> Float[Array, "blocks chains axes points"]:
    from numpyro.infer.hmc import hmc  # slow to import

    n_blocks, _, n_points = jnp.shape(chains.slots)
    # NumPyro's own arithmetic is in JAX's default precision, whatever the potential's is.
    begin, step = hmc(lambda x: potential(x.astype(like.dtype)).astype(x.dtype))

    def chain(seed: Array) -> Array:
        first = begin(
            jnp.zeros_like(like, float),
            WARMUP,
            adapt_mass_matrix=False,
            max_tree_depth=MOST_DOUBLINGS,
            forward_mode_differentiation=True,  # the integrals over time are loops of any length
            rng_key=jax.random.wrap_key_data(seed, impl="threefry2x32"),
        )
        states = jax.lax.scan(
            lambda x, _: (y := step(x), y.z), first, length=WARMUP + n_blocks * n_points
        )
        return states[1][WARMUP:].reshape(n_blocks, n_points, -1).swapaxes(1, 2)

    draws = jax.vmap(chain, out_axes=1)(jnp.asarray(chains.seeds))
    return jax.lax.stop_gradient(draws.astype(like.dtype))  # `potential` may close over tracers
