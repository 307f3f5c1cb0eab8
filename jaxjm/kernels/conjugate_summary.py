"""A conjugate model's posterior at a landmark, summarised on the grid that its risks take."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.beliefs import (
    DiscreteBelief,
    NormalBelief,
    curve_given_markers,
    effects_given_markers,
)
from jaxjm.kernels.effects import DiscreteEffects
from jaxjm.kernels.estimate import over_windows
from jaxjm.kernels.frame import MODE_TOLERANCE, Frame, ShapeNodes
from jaxjm.kernels.hazard import Timeline
from jaxjm.kernels.mode import find_mode
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients
from jaxjm.kernels.rules import Grid, Rule
from jaxjm.kernels.summary import Summary, in_effects


def summarise(
    model: Model,
    patients: Patients,
    times: Float[Array, "times #patients"],
    rules: tuple[Any, Rule],
) -> Summary:
    timeline = model.timeline(model.events[0], rules[1], patients.entry)
    if isinstance(model.effects, DiscreteEffects):
        belief, log_density = curve_given_markers(model, patients)
        assert isinstance(belief, DiscreteBelief)
        found = _over_states(model.effects.states, belief, timeline, times)
    else:
        effects, log_density = effects_given_markers(model, patients)
        curve = effects.mapped(*model.curve(model.events[0], jnp.asarray(patients.covariates)))
        found = _over_grid(*_turned(effects, curve, model.n_axes), timeline, times, rules[0])
    return found._replace(log_evidence=found.log_evidence + log_density)


def _hazards(timeline: Timeline, curves: Array, times: Array) -> Float[Array, "times points _"]:
    return over_windows(timeline, curves, times, lambda hazard, _: hazard.value)


def _over_states(
    states: Array, belief: DiscreteBelief, timeline: Timeline, times: Array
) -> Summary:
    hazards = _hazards(timeline, belief.curves, times)
    log_terms, risks = belief.log_weights - hazards[0], -jnp.expm1(hazards[:1] - hazards[1:])
    tests = jax.nn.softmax(log_terms, 0)[None] * jnp.concatenate([1 + 0 * risks[:1], risks])
    points = jnp.pad(states, ((0, 0), (1, 0)), constant_values=1)
    products = jnp.einsum("tsp,si,sj->tijp", tests, points, points)
    return Summary(jax.nn.logsumexp(log_terms, 0), products, (tests[1:] * risks).sum(1))


def _turned(
    effects: NormalBelief, curve: NormalBelief, n_axes: int
) -> tuple[NormalBelief, NormalBelief, Array]:
    """The curve and b along the same triangular axes, and the root of what is left of b."""
    rows = jnp.concatenate([curve.root[-n_axes:], effects.root])
    root = linalg.cholesky(linalg.matmul(rows, linalg.transpose(rows)))
    own = jnp.pad(root[:n_axes, :n_axes], ((len(curve.mean) - n_axes, 0), (0, 0), (0, 0)))
    seen, unseen = root[n_axes:, :n_axes], root[n_axes:, n_axes:]
    return NormalBelief(curve.mean, own), NormalBelief(effects.mean, seen), unseen


def _over_grid(
    belief: NormalBelief,
    effects: NormalBelief,
    unseen: Array,
    timeline: Timeline,
    times: Array,
    grid: Grid,
) -> Summary:
    mode = find_mode(belief, timeline, times[0], MODE_TOLERANCE)
    frame, size = Frame.at(mode, belief, timeline, times[-1]), 1 + len(mode.root)

    def block(x: Array, log_weights: Array) -> tuple[Array, Array]:
        nodes = frame.place(x, log_weights)
        hazards = _hazards(timeline, nodes.curves, times)

        def mass(hazard: Array) -> Array:
            (own,) = frame.over_levels(grid.level, nodes, hazard, lambda x, _: [jnp.ones_like(x)])
            return linalg.total(own)

        # The square of a chance of surviving is that of surviving twice the hazard.
        return (
            jax.lax.map(lambda hazard: _products(frame, grid.level, nodes, hazard), hazards),
            jax.lax.map(mass, 2 * hazards[1:] - hazards[:1]),
        )

    zeros = jnp.zeros((len(times), size, size, len(mode.hazard)), times.dtype)
    alive, twice = grid.shape.sum(block, (zeros, zeros[1:, 0, 0]))
    mass = jnp.where(mode.converged, alive[0, 0, 0], jnp.nan)
    products = jnp.concatenate([alive[:1], alive[:1] - alive[1:]]) / mass[None, None, None]
    return Summary(
        jnp.log(mass) + mode.log_survival,
        in_effects(products, effects.mapped_axes(mode.centre, frame.root), unseen),
        1 + (twice - 2 * alive[1:, 0, 0]) / mass[None],
    )


def _products(
    frame: Frame, levels: Rule, nodes: ShapeNodes, hazard: Array
) -> Float[Array, "1+axes 1+axes patients"]:
    """Of `[1, x]`, weighted by the integrand, over a block of shape nodes and all level nodes."""
    by_power = frame.over_levels(levels, nodes, hazard, lambda x, _: [jnp.ones_like(x), x, x**2])
    ones = jnp.ones_like(nodes.x[0])
    terms = [(ones, 0), *((x, 0) for x in nodes.x[:-1]), (ones, 1)]
    found = {
        (i, j): linalg.dot(a * b, by_power[p + q])
        for i, (a, p) in enumerate(terms)
        for j, (b, q) in enumerate(terms[: i + 1])
    }
    indices = range(len(terms))
    return jnp.array([[found[max(i, j), min(i, j)] for j in indices] for i in indices])
