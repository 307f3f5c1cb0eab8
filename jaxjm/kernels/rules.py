"""Quadrature rules, stored in equal blocks of nodes.

A kernel handles one block at a time. With the number of blocks in use as an argument, one compiled
kernel serves rules of every size, and its memory does not depend on the rule.
"""

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxjm.errors import ArgumentError

Sums = TypeVar("Sums")
Axis = tuple[np.ndarray, np.ndarray]
"""Nodes, and log weights."""

TIME_BLOCK = 8
LEVEL_BLOCK = 3
MAX_GRID = 2**20
CAPACITIES = (2**8, 2**12, 2**14)
TIME_NODES = 32  # per smooth piece, where nothing controls the error


class Rule(eqx.Module):
    """Nodes and weights. `used=None` takes every block, and allows reverse-mode differentiation."""

    nodes: Float[ArrayLike, "blocks ..."]
    weights: Float[ArrayLike, "blocks ..."]
    used: Int[ArrayLike, ""] | None = None

    def sum(
        self, block: Callable[[Array, Array], Sums], zeros: Sums, *, often_one_block: bool = False
    ) -> Sums:
        """Adds up `block(nodes, weights)`, a pytree with the shapes and dtype of `zeros`.

        `often_one_block` keeps the first block out of the loop: faster, but compiled twice.
        """

        def add(nodes: Array, weights: Array, sums: Sums) -> Sums:
            return jax.tree.map(jnp.add, sums, block(nodes, weights))

        if not often_one_block:
            return self.fold(add, zeros)
        nodes, weights = self._tables(zeros)
        return self.fold(add, block(nodes[0], weights[0]), first=1)

    def fold(self, step: Callable[[Array, Array, Sums], Sums], state: Sums, first: int = 0) -> Sums:
        """`state = step(nodes, weights, state)` for each block in turn."""
        nodes, weights = self._tables(state)
        last = len(nodes) if self.used is None else self.used
        return jax.lax.fori_loop(first, last, lambda k, x: step(nodes[k], weights[k], x), state)

    def _tables(self, like: object) -> tuple[Array, Array]:
        dtype = jax.tree.leaves(like)[0].dtype
        return jnp.asarray(self.nodes, dtype), jnp.asarray(self.weights, dtype)

    def padded(self) -> "Rule":
        """The same rule in arrays of a standard size, so that it seldom causes a recompilation."""
        nodes, weights = np.asarray(self.nodes), np.asarray(self.weights)
        capacity = next(size for size in CAPACITIES if size >= len(nodes))
        tables = (np.resize(table, (capacity, *table.shape[1:])) for table in (nodes, weights))
        return Rule(next(tables), next(tables), np.int32(len(nodes)))


def padded(rules: Sums) -> Sums:
    """With each rule in a pytree padded."""

    def is_rule(node: object) -> bool:
        return hasattr(node, "padded")

    return jax.tree.map(lambda x: x.padded() if is_rule(x) else x, rules, is_leaf=is_rule)


def in_blocks(nodes: np.ndarray, weights: np.ndarray, block: int, filler: float) -> Rule:
    """Splits the last axis into leading blocks; spare nodes repeat the last, weighted `filler`."""
    spare = -nodes.shape[-1] % block
    nodes = np.concatenate([nodes, np.repeat(nodes[..., -1:], spare, -1)], -1)
    weights = np.concatenate([weights, np.full((*weights.shape[:-1], spare), filler)], -1)
    n_blocks = nodes.shape[-1] // block
    return Rule(np.stack(np.split(nodes, n_blocks, -1)), np.stack(np.split(weights, n_blocks, -1)))


@cache
def time_rule(n_nodes: int) -> Rule:
    """Gauss-Legendre on [0, 1], with three rows of weights.

    The first row integrates. The others give the integrand's two highest Legendre coefficients,
    which are small only if the nodes resolve it.
    """
    x, weights = np.polynomial.legendre.leggauss(n_nodes)
    polynomials = np.polynomial.legendre.legvander(x, n_nodes - 1).T
    rows = [np.sqrt(2 * k + 1) * polynomials[k] for k in (0, n_nodes - 1, n_nodes - 2)]
    return in_blocks((x + 1) / 2, np.stack(rows) * weights / 2, TIME_BLOCK, 0)


def pruned_order(n_nodes: int) -> int:
    """The order of the Gauss-Hermite rule whose central `n_nodes` nodes are best worth having.

    A full rule wastes most of a large budget far in the tails. This one's reach grows only as the
    fourth root of the count, and the rest goes into closer spacing.
    """
    reach = 4.8 * (n_nodes / 12) ** 0.25
    order = (np.pi * n_nodes / (2 * reach)) ** 2
    return n_nodes + 2 * max(0, int(order - n_nodes) // 2)


@cache
def hermite_nodes(n_nodes: int, order: int) -> Axis:
    """The central nodes of a Gauss-Hermite rule, and log weights for `dx / sqrt(2 pi)`."""
    from scipy.special import roots_hermitenorm  # slow to import

    x, weights = (a[(order - n_nodes) // 2 :][:n_nodes] for a in roots_hermitenorm(order))
    return x, np.log(weights / np.sqrt(2 * np.pi)) + x**2 / 2


def hermite_grid(axes: list[Axis]) -> tuple[np.ndarray, np.ndarray]:
    """The product of one rule per axis: nodes of shape (axes, points), and log weights."""
    if (size := math.prod(len(x) for x, _ in axes)) > MAX_GRID:
        raise ArgumentError(
            f"A grid of {size:,} nodes is past the limit of {MAX_GRID:,}. Use fewer nodes per axis."
        )
    log_weights = reduce(np.add.outer, [w for _, w in axes], np.zeros(())).ravel()
    nodes = np.meshgrid(*[x for x, _ in axes], indexing="ij")
    return np.reshape(nodes, (len(axes), len(log_weights))), log_weights


class Coverage(NamedTuple):
    """How well a rule covers each axis, in standard deviations."""

    frequency: Float[ArrayLike, " axes"]  # 2 pi over the spacing of the central nodes
    reach: Float[ArrayLike, " axes"]  # half a step past the last node
    tail: Float[ArrayLike, " axes"]  # the normal mass that the two outermost nodes stand for


class Grid(eqx.Module):
    """A product Gauss-Hermite rule over the random effects.

    `level` runs along the last axis, which only scales the hazard; `shape` covers the others.
    """

    shape: Rule
    level: Rule
    coverage: Coverage


def shape_block(n_axes: int) -> int:
    """Nodes per block of a grid's `shape` rule; `n_axes` includes the level."""
    return {1: 1, 2: 8, 3: 24}.get(n_axes, 72)


def hermite_axes(counts: tuple[int, ...], *, prune: bool) -> tuple[list[Axis], list[int]]:
    """Each axis's rule, and the order of the Gauss-Hermite rule that it is the middle of."""
    orders = [pruned_order(n) if prune else n for n in counts]
    return list(map(hermite_nodes, counts, orders)), orders


def coverage_of(axes: list[Axis], orders: list[int]) -> Coverage:
    inner, last = np.transpose([x[-2:] for x, _ in axes])
    tails = np.array([math.erfc(x / math.sqrt(2)) for x in (inner + last) / 2])
    return Coverage(2 * np.sqrt(orders), last + (last - inner) / 2, tails)


def product_grid(counts: tuple[int, ...], *, prune: bool = False) -> Grid:
    """A grid with `counts` nodes on each axis, the level last."""
    axes, orders = hermite_axes(counts, prune=prune)
    return Grid(
        in_blocks(*hermite_grid(axes[:-1]), shape_block(len(counts)), -np.inf),
        in_blocks(*axes[-1], LEVEL_BLOCK, -np.inf),
        coverage_of(axes, orders),
    )
