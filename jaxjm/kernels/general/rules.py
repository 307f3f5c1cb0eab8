"""Rules for a general model: over the axes, over the random effects' mixture, and over time."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxjm.kernels.effects import AbstractEffects, DiscreteEffects, StudentEffects
from jaxjm.kernels.general.panels import Splits
from jaxjm.kernels.rules import Coverage, Rule, coverage_of, hermite_axes, hermite_grid, in_blocks
from jaxjm.kernels.sparse_grids import sparse_grid

Mean = TypeVar("Mean")

SCALE_NODES = 32  # where nothing controls the error
LEAST_RADIUS = 6.5  # of the ball that a grid is cut to


class Points(NamedTuple):
    """Nodes, with rows of weights for `dx / sqrt(2 pi)` on each axis.

    The first row integrates. Where some axes take a sparse grid, two more rows give what its last
    level and the one before changed. `coverage` is of the other axes, which come first.
    """

    rule: Rule
    coverage: Coverage | None


class Rules(NamedTuple):
    """`mixture` is None for normal random effects."""

    nodes: Any
    mixture: Rule | None
    splits: Splits


def point_block(n_axes: int) -> int:
    return {1: 16, 2: 24, 3: 64}.get(n_axes, 256)


def hermite_points(
    counts: tuple[int, ...], *, prune: bool = False, sparse: tuple[int, int] | None = None
) -> Points:
    """A product Gauss-Hermite grid, without the corners that lie past its longest axis.

    `sparse` is a number of further axes, and the level of a sparse grid over them.
    """
    axes, orders = hermite_axes(counts, prune=prune)
    x, log_weights = hermite_grid(axes)
    kept = np.linalg.norm(x, axis=0) <= max(LEAST_RADIUS, 1.1 * np.abs(x).max(initial=0))
    x, weights = x[:, kept], np.exp(log_weights[None, kept])
    if sparse is not None:
        others, by_level = sparse_grid(*sparse)
        x = np.vstack([np.tile(x, others.shape[1]), np.repeat(others, x.shape[1], 1)])
        weights = np.kron(np.vstack([by_level[0], np.diff(by_level, axis=0)]), weights)
    rule = in_blocks(x, weights, point_block(len(x)), 0)
    return Points(rule, coverage_of(axes, orders) if counts else None)


def mixture_rule(effects: AbstractEffects, n_scales: int = SCALE_NODES) -> Rule | None:
    """The first number in each node says which component it is."""
    if isinstance(effects, DiscreteEffects):
        return state_rule(len(effects.masses))
    return scale_rule(effects.df, n_scales) if isinstance(effects, StudentEffects) else None


def state_rule(n_states: int) -> Rule:
    return Rule(np.arange(n_states, dtype=float)[:, None], np.zeros(n_states))


def scale_rule(df: float, n_nodes: int) -> Rule:
    """For the scale that makes normal effects Student's: even steps in its normal score.

    A node holds the scale, its position, and whether it is at an end of the range.
    """
    from scipy.special import gammaincinv, logsumexp, ndtr  # slow to import

    # Large scales matter more: they take the weight when a patient is far from the rest.
    x = np.linspace(-1.1, 0.9, n_nodes) * 4.3 * (n_nodes / 12) ** (1 / 3)
    x *= min(1, 7.5 / x[-1])
    scales = np.sqrt((df / 2 - 1) / gammaincinv(df / 2, ndtr(x)))
    nodes = np.column_stack([scales, np.arange(n_nodes), np.isin(x, x[[0, -1]])])
    return Rule(nodes, -(x**2) / 2 - logsumexp(-(x**2) / 2))


def mix(
    mixture: Rule | None, component: Callable[[Any], tuple[Array, Mean]], dtype: Any
) -> tuple[Array, Mean]:
    """From each node's log evidence and values: the whole log evidence, and the posterior mean."""
    if mixture is None:
        return component(None)
    nodes, log_weights = (jnp.asarray(x, dtype) for x in (mixture.nodes, mixture.weights))
    component = jax.jit(component)  # so that finding its shapes does not trace it a second time

    def add(index: Array, state: tuple[Array, Mean]) -> tuple[Array, Mean]:
        log_evidence, values = component(nodes[index])
        log_evidence += log_weights[index].astype(log_evidence.dtype)
        total = jnp.logaddexp(state[0], log_evidence)
        share = jnp.exp(log_evidence - total)
        return total, jax.tree.map(lambda old, new: old + share * (new - old), state[1], values)

    nothing, zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(component, nodes[0]))
    used = len(nodes) if mixture.used is None else mixture.used
    return jax.lax.fori_loop(0, used, add, (nothing + jnp.finfo(nothing.dtype).min, zeros))


def component_of(node: Array | None) -> Array | None:
    return None if node is None else node[0]
