"""Linear algebra on tiny matrices, with patients on the trailing axes.

Batched LAPACK calls and XLA's CPU reductions are slow at these sizes. Each loop here runs at trace
time over a short leading axis, and leaves XLA with elementwise work that it vectorises.

Without an axis of patients, the usual dense operations are used: they compile much faster.
"""

import operator
from collections.abc import Callable, Iterable
from functools import reduce, wraps
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Arguments = ParamSpec("Arguments")
Tree = TypeVar("Tree")

LONGEST_UNROLLED, LARGEST_FUSED = 32, 2


def dense(left: Array, right: Array) -> Array:
    """`left @ right`, at full precision on any device."""
    return jnp.matmul(left, right, precision="highest")


def at_full_precision(function: Callable[Arguments, Tree]) -> Callable[Arguments, Tree]:
    """By default a GPU multiplies float32 matrices with only 10 bits of each number."""

    @wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tree:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return wrapped


def once(tree: Tree) -> Tree:
    """The same arrays. XLA would otherwise compute them again inside each sum that reads them."""
    return jax.lax.optimization_barrier(tree)


def _apart(function: Callable[..., Array]) -> Callable[..., Array]:
    """Keeps work on a batch of larger matrices from being fused with what is around it."""

    @wraps(function)
    def wrapped(*arrays: Array) -> Array:
        if arrays[0].ndim == 2 or arrays[0].shape[1] <= LARGEST_FUSED:
            return function(*arrays)
        return once(function(*once(arrays)))

    return wrapped


def total(terms: Iterable[Array]) -> Array:
    """The sum of a few arrays, or over the leading axis of one."""
    if isinstance(terms, Array) and not 0 < len(terms) <= LONGEST_UNROLLED:
        return terms.sum(0)
    return reduce(operator.add, terms)


def dot(left: Iterable[Array], right: Iterable[Array]) -> Array:
    """The inner product over the leading axis."""
    if (
        isinstance(left, Array)
        and isinstance(right, Array)
        and (right.ndim == 1 or not 0 < len(left) <= LONGEST_UNROLLED)
    ):
        return (left * right).sum(0)
    return total(a * b for a, b in zip(left, right, strict=True))


def for_patients(matrix: Float[Array, "m n ..."]) -> Float[Array, "m n #patients"]:
    """A parameter that all patients share gets an axis for them."""
    return matrix if matrix.ndim > 2 else matrix[..., None]


def transpose(matrix: Float[Array, "m n *batch"]) -> Float[Array, "n m *batch"]:
    return matrix.swapaxes(0, 1)


@_apart
def matvec(matrix: Float[Array, "m n ..."], vector: Float[Array, "n ..."]) -> Float[Array, "m ..."]:
    if matrix.ndim == 2:
        return dense(matrix, vector)
    return dot(transpose(matrix), vector[:, None])


@_apart
def matmul(
    left: Float[Array, "m k ..."], right: Float[Array, "k n ..."]
) -> Float[Array, "m n ..."]:
    if left.ndim == 2:
        return dense(left, right)
    return dot(transpose(left)[:, :, None], right[:, None])


def identity_like(matrix: Float[Array, "n n *batch"]) -> Float[Array, "n n ..."]:
    return jnp.expand_dims(jnp.eye(len(matrix), dtype=matrix.dtype), range(2, matrix.ndim))


@_apart
def cholesky(matrix: Float[Array, "n n *batch"]) -> Float[Array, "n n *batch"]:
    """Lower-triangular L with L L' = matrix. In a batch, a direction without variance is 0."""
    if matrix.ndim == 2:
        return jnp.linalg.cholesky(matrix, symmetrize_input=False)
    columns: list[Array] = []
    for j, unit in enumerate(identity_like(matrix)):
        column = matrix[j] - total(c * c[j : j + 1] for c in columns) if columns else matrix[j]
        empty = column[j : j + 1] <= matrix[j, j : j + 1] * 8 * jnp.finfo(column.dtype).eps
        scale = jnp.where(empty, 0, 1 / jnp.sqrt(jnp.where(empty, 1, column[j : j + 1])))
        column *= scale * jnp.cumsum(unit, axis=0)
        columns.append(once(column) if len(matrix) > LARGEST_FUSED else column)
    return jnp.stack(columns, axis=1)


@_apart
def inverse_root(precision: Float[Array, "n n *batch"]) -> Float[Array, "n n *batch"]:
    """Lower-triangular L with L L' equal to the inverse of a positive-definite matrix."""
    if precision.ndim == 2:
        reverse = jnp.linalg.cholesky(precision[::-1, ::-1])
        inverse = jax.scipy.linalg.solve_triangular(reverse, identity_like(reverse), lower=True)
        return inverse.T[::-1, ::-1]
    columns, work = [], precision
    basis = identity_like(precision)
    # Gram-Schmidt in the matrix's inner product, last coordinate first.
    for j in reversed(range(len(precision))):
        pivot = work[j, j][None]
        columns.append(basis[j] / jnp.sqrt(pivot))
        share = (work[j, :j] / pivot)[:, None]
        basis = basis[:j] - share * basis[j][None]
        work = work[:j, :j] - share * work[j, :j][None]
        basis, work = once((basis, work)) if j >= LARGEST_FUSED else (basis, work)
    return jnp.stack(columns[::-1], axis=1)


def log_determinant(triangle: Float[Array, "n n *batch"]) -> Float[Array, "*batch"]:
    if triangle.ndim == 2:
        return jnp.log(jnp.diagonal(triangle)).sum()
    return total(jnp.log(triangle[j, j]) for j in range(len(triangle)))
