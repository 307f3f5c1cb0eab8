"""A cohort's likelihood as a pure function for NumPyro: marginal, or given the random effects."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, Int

from jaxjm.fitting.integration import Integration
from jaxjm.kernels import Model, StudentEffects, linalg
from jaxjm.kernels.general.likelihood import log_likelihood_given_effects
from jaxjm.kernels.general.panels import Splits
from jaxjm.kernels.likelihood import entry_log_likelihood_and_score, log_likelihood_and_score
from jaxjm.kernels.records import Records
from jaxjm.sampling.sites import draw


class Tiles(eqx.Module):
    """Patients of one width. Rule k is for the tiles from `bounds[k]` to `bounds[k + 1]`."""

    records: Records
    weights: Float[ArrayLike, "tiles patients"]
    rules: Any
    bounds: Int[ArrayLike, " rules+1"]

    def total(self, kernel: Callable[..., Any], model: Model) -> tuple[Array, Array]:
        """The log-likelihood and the score."""

        def add_tile(rules: Any, index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            records, weights = jax.tree.map(lambda x: x[index], (own.records, own.weights))
            values, scores = kernel(model, records, rules)
            return sums[0] + values @ weights, sums[1] + scores @ weights

        def add_rule(k: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            add = partial(add_tile, jax.tree.map(lambda x: x[k], own.rules))
            return jax.lax.fori_loop(own.bounds[k], own.bounds[k + 1], add, sums)

        own, zeros = jax.tree.map(jnp.asarray, self), jnp.zeros_like(ravel_pytree(model)[0])
        n_rules = jnp.sum(own.bounds < own.bounds[-1])
        return jax.lax.fori_loop(0, n_rules, add_rule, (zeros[0], zeros))


class Marginal(eqx.Module):
    """Each patient keeps the rule that an `Integration` chose."""

    groups: list[Tiles]
    kernel: Callable[..., Any] = eqx.field(static=True)

    @staticmethod
    def of(integration: Integration, kernel: Any = log_likelihood_and_score) -> "Marginal":
        groups: dict[Any, dict[int, list]] = defaultdict(lambda: defaultdict(list))
        for rung, rows, _ in integration.batches:
            rules = integration.rules(integration.ladder[rung])
            shapes = tuple(map(np.shape, jax.tree.leaves(rules)))
            groups[integration.study.widths[rows[0]], shapes][rung].append(rows)
        return Marginal([_tiles(integration, own) for own in groups.values()], kernel)

    def __call__(self, model: Model) -> Float[Array, ""]:
        def value_and_score(model: Model) -> tuple[Array, ...]:
            parts = (group.total(self.kernel, model) for group in self.groups)
            return tuple(map(linalg.total, zip(*parts, strict=True)))

        def differential(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
            value, score = value_and_score(*primals)
            return value, ravel_pytree(tangents)[0] @ score

        log_likelihood = jax.custom_jvp(lambda model: value_and_score(model)[0])
        log_likelihood.defjvp(differential)
        return log_likelihood(jax.tree.map(jnp.asarray, model))


def _tiles(integration: Integration, by_rung: dict[int, list[np.ndarray]]) -> Tiles:
    """In shapes that depend on the number of patients, and not on their rungs."""
    groups = [np.concatenate(parts) for parts in by_rung.values()]
    size, n_rules = integration.tiling(groups[0]).size, len(integration.ladder)
    counts = [-(-len(rows) // size) for rows in groups] + [0] * (n_rules - len(groups))
    bounds = np.cumsum([0, *counts], dtype=np.int32)
    slots = np.empty((sum(map(len, groups)) // size + n_rules) * size, int)
    weights = np.zeros(len(slots))
    for first, rows in zip(bounds * size, groups, strict=False):
        slots[first:] = rows[-1]
        slots[first:][: len(rows)], weights[first:][: len(rows)] = (
            rows,
            integration.study.weights[rows],
        )
    records, weights = jax.tree.map(
        lambda x: x.reshape(len(slots) // size, size, *x.shape[1:]),
        (integration.study.take(slots), weights),
    )
    rules = [integration.rules(integration.ladder[k]) for k in np.resize(list(by_rung), n_rules)]
    return Tiles(records, weights, jax.tree.map(lambda *x: np.stack(x), *rules), bounds)


class GivenEffects(eqx.Module):
    """Calling it also draws each patient's effects, as standard normal numbers."""

    groups: list[Records]
    splits: Splits
    at_entry: Marginal | None

    @staticmethod
    def of(integration: Integration) -> "GivenEffects":
        study, finest = integration.study, integration.ladder[integration.rungs.max()]
        groups = [study.take(np.flatnonzero(study.widths == x)) for x in np.unique(study.widths)]
        at_entry = None
        if study.histories.entry is not None and not integration.model.is_conditional:
            at_entry = Marginal.of(integration, entry_log_likelihood_and_score)
        return GivenEffects(groups, Splits.like(finest.time), at_entry)

    def __call__(self, model: Model) -> Float[Array, ""]:
        model = jax.tree.map(jnp.asarray, model)
        total = 0 if self.at_entry is None else -self.at_entry(model)
        for k, records in enumerate(self.groups):
            n, scales = np.size(records[1].time), None
            z = draw(f"effects{k}", dist.Normal(), np.zeros((n, model.n_effects)))
            if isinstance(model.effects, StudentEffects):
                half = model.effects.df / 2
                scales = draw(f"precisions{k}", dist.Gamma(half, half - 1), np.ones(n)) ** -0.5
            total += log_likelihood_given_effects(model, records, self.splits, z, scales).sum()
        return jnp.asarray(total)
