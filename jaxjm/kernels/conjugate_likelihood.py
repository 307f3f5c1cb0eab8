"""The marginal likelihood of whole records under a conjugate model, and the posterior of `b`.

The hazard at an event is the exponential of a linear function of the curve, so it only shifts the
belief that the markers left. What remains is the integral that risk needs too: expected survival.
"""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.baselines import baseline_derivatives
from jaxjm.kernels.beliefs import (
    DiscreteBelief,
    Moments,
    curve_given_markers,
    effects_given_markers,
)
from jaxjm.kernels.effects import DiscreteEffects
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Outcomes, Records
from jaxjm.kernels.rules import Grid, Rule
from jaxjm.kernels.survival import LogSurvival, expected_survival

Rules = tuple[Grid | None, Rule]
"""A grid over normal random effects, and a rule over time."""


def log_likelihood_and_score(
    model: Model, records: Records, rules: Rules
) -> tuple[Float[Array, " patients"], Float[Array, "leaves patients"]]:
    """For a flat batch. The score's rows follow `ravel_pytree(model)`."""
    time, had_event = jnp.asarray(records[1].time), _had_event(records[1])
    baseline = model.timeline(model.events[0], rules[1], records[0].entry).baseline
    # With a copy of the parameters for each patient, one backward pass gives every patient's score.
    copies = jax.tree.map(lambda x: jnp.broadcast_to(x[..., None], (*x.shape, len(time))), model)
    (constant, belief), backward = jax.vjp(partial(_closed_form, records=records), copies)
    survival = _survival(model, belief, records, rules)
    (score,) = backward((jnp.ones_like(constant), survival.by_belief))
    log_baseline, by_baseline, _ = baseline_derivatives(
        lambda own: (jnp.where(had_event, own.log_hazard(jnp.where(had_event, time, 1)), 0), None),
        baseline,
    )
    flat, unflatten = ravel_pytree(baseline)
    rows = jnp.pad(by_baseline + survival.by_baseline, ((0, len(flat) - len(by_baseline)), (0, 0)))
    score = eqx.tree_at(lambda m: m.events[0].baseline, score, jax.vmap(unflatten, 1, -1)(rows))
    leaves = [leaf.reshape(-1, len(time)) for leaf in jax.tree.leaves(score)]
    return constant + log_baseline + survival.value, jnp.concatenate(leaves)


def effects_given_records(
    model: Model, records: Records, rules: Rules
) -> tuple[Float[Array, "effects patients"], Float[Array, "effects effects patients"]]:
    """The posterior mean and covariance of `b`, given a flat batch's visits and outcomes."""
    patients, outcomes = records
    slopes = _survival(model, _closed_form(model, records)[1], records, rules).by_belief
    if isinstance(model.effects, DiscreteEffects):
        states, weights = model.effects.states.T[..., None], slopes.log_weights
        mean = linalg.matvec(states, weights)
        centred = states - mean[:, None]
        return mean, linalg.matmul(centred * weights[None], linalg.transpose(centred))
    # The outcome moves b by its covariance with the curve, times the derivatives in the curve.
    effects, random = effects_given_markers(model, patients)[0], slice(-model.n_axes, None)
    loading = model.curve(model.events[0], jnp.asarray(patients.covariates))[1][random]
    covariance = linalg.matmul(effects.root, linalg.transpose(effects.root))
    cross, first = linalg.matmul(covariance, linalg.transpose(loading)), slopes.mean[random]
    second = 2 * slopes.covariance - first[:, None] * first[None]
    return (
        effects.mean + linalg.matvec(cross, first + _at_event(model, outcomes)[random]),
        covariance + linalg.matmul(linalg.matmul(cross, second), linalg.transpose(cross)),
    )


def _closed_form(model: Model, records: Records) -> tuple[Array, Moments | DiscreteBelief]:
    """What needs no quadrature, but for the baseline; and the belief once the event is seen."""
    belief, constant = curve_given_markers(model, records[0])
    phi = _at_event(model, records[1])
    if isinstance(belief, DiscreteBelief):
        log_weights = belief.log_weights + linalg.dot(phi[:, None], belief.curves)
        return constant, DiscreteBelief(belief.curves, log_weights)
    n_fixed = len(phi) - model.n_axes
    shift = jnp.pad(linalg.matvec(belief.covariance, phi[n_fixed:]), ((n_fixed, 0), (0, 0)))
    constant += linalg.dot(phi, belief.mean + shift / 2)
    return constant, Moments(belief.mean + shift, belief.covariance)


def _had_event(outcomes: Outcomes) -> Array:
    return jnp.asarray(outcomes.events)[:, 0] != 0


def _at_event(model: Model, outcomes: Outcomes) -> Float[Array, "functions patients"]:
    """The hazard's time functions at the event, and zero for the censored."""
    had_event = _had_event(outcomes)
    time = jnp.where(had_event, outcomes.time, 1)
    return jnp.stack([jnp.where(had_event, f(time), 0) for f in model.functions(model.events[0])])


def _survival(model: Model, belief: Any, records: Records, rules: Rules) -> LogSurvival:
    timeline = model.timeline(model.events[0], rules[1], records[0].entry)
    return expected_survival(belief, timeline, jnp.asarray(records[1].time), rules[0])
