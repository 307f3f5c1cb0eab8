"""The marginal likelihood of whole records under a general model, and the posterior of `b`.

The score is the posterior mean of the joint score, so nothing is differentiated through the search
for the mode.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxjm.kernels.beliefs import effects_given_markers
from jaxjm.kernels.families import AbstractFamily
from jaxjm.kernels.general.factors import PATIENTS, Blocks, add_up, history, occurrences
from jaxjm.kernels.general.frame import Frame, Seen
from jaxjm.kernels.general.panels import Splits
from jaxjm.kernels.general.rows import Linear, Points, Transformed, as_points, mapped
from jaxjm.kernels.general.rules import Rules, component_of, mix
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Records


def log_likelihood_and_score(
    model: Model, records: Records, rules: Rules
) -> tuple[Float[Array, " patients"], Float[Array, "leaves patients"]]:
    return _for_each(_score, model, records, rules)


def effects_given_records(
    model: Model, records: Records, rules: Rules
) -> tuple[Float[Array, "effects patients"], Float[Array, "effects effects patients"]]:
    mean, second = _for_each(_moments, model, records, rules)[1]
    return mean, second - mean[:, None] * mean[None]


def log_likelihood_given_effects(
    model: Model,
    records: Records,
    splits: Splits,
    z: Float[Array, "patients effects"],
    scales: Float[Array, " patients"] | None,
) -> Float[Array, " patients"]:
    """Its mean over standard normal z, and any Student-t scales, is the marginal likelihood.

    z is standardised given the Gaussian markers, and so it hardly depends on the parameters.
    """

    def one(record: Records, z: Array, scale: Array | None) -> Array:
        belief, log_density = effects_given_markers(model, record[0], scale)
        point = as_points((belief.mean + belief.root @ z)[:, None])
        factors = _factors(model, record, splits)
        return add_up(factors, lambda block: block.log_density(point)[0], log_density)

    return jax.vmap(one)(records, z, scales)


def _for_each(component: Callable[..., Any], model: Model, records: Records, rules: Rules) -> Any:
    def one(record: Records) -> Any:
        dtype = jnp.result_type(record[1].time)
        return mix(rules.mixture, partial(component, model, record, rules), dtype)

    return jax.vmap(one, out_axes=-1, axis_name=PATIENTS)(records)


def _factors(model: Model, record: Records, splits: Splits) -> list[Blocks]:
    patient, (time, events) = record[0], map(jnp.asarray, (record[1].time, record[1].events))
    factors = history(model, patient, time, splits)
    for k, hazard in enumerate(model.events):
        factors.append(
            occurrences(model, hazard, patient, time[None], events[k, None] != 0, splits)
        )
    return factors


def _frame(model: Model, record: Records, splits: Splits, node: Any) -> tuple[Seen, Frame]:
    factors = _factors(model, record, splits)
    seen = Seen.by(model, record[0], factors, component_of(node))
    return seen, Frame.at(model, seen, mapped(factors, seen.mean, seen.root))


def _log_evidence(seen: Seen, frame: Frame, mass: Array) -> Array:
    return jnp.where(frame.converged, seen.log_density + frame.log_scale + jnp.log(mass), jnp.nan)


def _score(model: Model, record: Records, rules: Rules, node: Any) -> tuple[Array, Array]:
    def parts(model: Model) -> tuple[Any, tuple[Seen, Frame]]:
        seen, frame = _frame(model, record, rules.splits, node)
        return (seen.log_density, [_numbers(b.factor) for b in frame.factors]), (seen, frame)

    (constant, numbers), backward, (seen, frame) = jax.vjp(parts, model, has_aux=True)

    def add(x: Array, rule_weights: Array, sums: tuple[Array, list]) -> tuple[Array, list]:
        points, integrand, _ = frame.weigh(x)
        weights = rule_weights[0] * integrand
        add_slopes = partial(_add_slopes, points=points, weights=weights)
        return sums[0] + weights.sum(), list(map(add_slopes, frame.factors, sums[1]))

    mass, slopes = rules.nodes.rule.fold(add, jax.tree.map(jnp.zeros_like, (constant, numbers)))
    (score,) = backward((jnp.ones_like(constant), jax.tree.map(lambda x: x / mass, slopes)))
    return _log_evidence(seen, frame, mass), ravel_pytree(score)[0]


def _numbers(factor: Any) -> Any:
    """The parts that depend on the parameters."""

    def is_parametric(node: Any) -> bool:
        return isinstance(node, Linear | Transformed | AbstractFamily)

    return eqx.filter(factor, jax.tree.map(is_parametric, factor, is_leaf=is_parametric))


def _add_slopes(blocks: Blocks, sums: Any, points: Points, weights: Array) -> Any:
    """Adds the weighted derivative of a factor's log density, in each of its numbers."""

    def step(index: Array, block: Any, sums: Any) -> Any:
        _, backward = jax.vjp(lambda x: eqx.combine(x, block).log_density(points), _numbers(block))
        return jax.tree.map(
            lambda total, part: jax.lax.dynamic_update_index_in_dim(
                total, total[index] + part, index, 0
            ),
            sums,
            backward(weights)[0],
        )

    return blocks.fold(step, sums)


def _moments(model: Model, record: Records, rules: Rules, node: Any) -> tuple[Array, Any]:
    seen, frame = _frame(model, record, rules.splits, node)

    def block(x: Array, weights: Array) -> Array:
        points, integrand, _ = frame.weigh(x)
        return (points * weights[:1] * integrand[None]) @ points.T

    products = rules.nodes.rule.sum(block, jnp.pad(jnp.zeros_like(frame.root), (1, 0)))
    to_b = jnp.column_stack([seen.mean + seen.root @ frame.centre, seen.root @ frame.root])
    mass = products[0, 0]
    second = to_b @ products @ to_b.T / mass + seen.unseen @ seen.unseen.T
    log_evidence = _log_evidence(seen, frame, mass)
    return log_evidence, (to_b @ products[0] / mass + 0 * log_evidence, second)
