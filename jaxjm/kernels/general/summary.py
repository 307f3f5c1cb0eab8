"""Any model's posterior at a landmark, summarised on the points that its risks take."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.beliefs import NormalBelief
from jaxjm.kernels.general.incidence import Future
from jaxjm.kernels.general.panels import Splits
from jaxjm.kernels.general.risk import Problem, framed, over_problems
from jaxjm.kernels.general.rows import as_points
from jaxjm.kernels.general.rules import Rules
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients
from jaxjm.kernels.rules import TIME_NODES, Rule
from jaxjm.kernels.summary import Summary, in_effects


def summarise(
    model: Model, patients: Patients, times: Float[Array, "times #patients"], rules: Rules
) -> Summary:
    solve = partial(_means, rules.nodes.rule)
    log_evidence, means = over_problems(solve, model, patients, times, rules)
    return Summary(log_evidence, *means)


def _means(rule: Rule, problem: Problem, patient: Patients, _: Any) -> tuple[Array, tuple]:
    (frame, future), (model, seen) = framed(problem), problem[:2]
    effects = NormalBelief(seen.mean, seen.root).mapped_axes(frame.centre, frame.root)

    def block(x: Array, weights: Array) -> tuple[Array, Array, tuple[Array, ...]]:
        points, integrand, _ = frame.weigh(x)
        risks, b = future.risks(points), effects.at(points[1:])
        tests = as_points(risks) * (weights[0] * integrand)[None]
        tested = partial(jnp.einsum, "tp,ijp->tij", tests, precision="highest")
        slopes = tuple(tested(_slopes(model, k, patient, b)) for k in model.family_markers)
        return tested(points[:, None] * points[None]), (tests[1:] * risks).sum(1), slopes

    block = jax.jit(block)  # so that finding its shapes does not trace it a second time
    first = (jnp.asarray(x, frame.root.dtype)[0] for x in (rule.nodes, rule.weights))
    sums = rule.sum(block, jax.tree.map(jnp.zeros_like, jax.eval_shape(block, *first)))
    mass = jnp.where(frame.converged, sums[0][0, 0, 0], jnp.nan)
    products, squares, slopes = jax.tree.map(lambda x: x / mass, sums)
    return frame.log_scale + jnp.log(mass), (
        in_effects(products, effects, seen.unseen),
        squares,
        slopes,
    )


def _slopes(
    model: Model, k: int, patient: Patients, b: Float[Array, "effects points"]
) -> Float[Array, "2 visits points"]:
    """Of each measurement's log density, in its time and in its value."""
    marker, visits = model.family_markers[k], patient.visits[k]
    covariates, own = patient.covariates_for(visits), b[model.effect_slices[k]].T

    def moved(steps: Array) -> Array:
        shifted = replace(visits, times=visits.times + steps[0], values=visits.values + steps[1])
        log_probs = marker.log_probs(own, shifted, covariates)
        return linalg.transpose(jnp.broadcast_to(log_probs, (len(own), len(visits.mask))))

    return jnp.moveaxis(jax.jacfwd(moved)(jnp.zeros(2, b.dtype)), -1, 0)


def risks_given_effects(
    model: Model, batch: tuple[Patients, Float[Array, "patients times"], Array]
) -> Float[Array, "events*horizons patients"]:
    """The batch has the records, the landmark and the later times, and b."""

    def one(patient: Patients, times: Array, b: Array) -> Array:
        future = Future.of(model, patient, times, Splits.like(2 * TIME_NODES))
        return future.risks(as_points(b[:, None]))[:, 0]

    return jax.vmap(one, out_axes=-1)(batch[0].until(batch[1][:, 0]), *batch[1:])
