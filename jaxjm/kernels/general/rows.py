"""Linear predictors and log hazards at given times, as functions of the random effects.

Points have a leading 1, so that an offset, or a change of coordinates, is part of a matrix.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.groups import own
from jaxjm.kernels.hazard import Hazard
from jaxjm.kernels.links import Term
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients

Tree = TypeVar("Tree")
Points = Float[Array, "1+axes points"]

# Where along each axis a transform's slope is sampled.
PROBES = (-3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0)


class Linear(eqx.Module):
    matrix: Float[Array, "*rows 1+axes"]

    @staticmethod
    def of(terms: Iterable[Term], n_effects: int, times: Array, covariates: Array) -> "Linear":
        columns = [jnp.zeros_like(times)] * (1 + n_effects)
        for term in terms:
            column = 0 if term.effect is None else 1 + term.effect
            columns[column] += term.weight(covariates) * term.time(times)
        return Linear(jnp.stack(columns, -1))

    def at(self, points: Points) -> Float[Array, "*rows points"]:
        return linalg.dense(self.matrix, points)

    @property
    def slopes(self) -> Float[Array, "*rows axes"]:
        return self.matrix[..., 1:]


def as_points(x: Float[Array, "axes points"]) -> Points:
    return jnp.pad(x, ((1, 0), (0, 0)), constant_values=1)


def mapped(tree: Tree, centre: Float[Array, " axes"], root: Float[Array, "axes new"]) -> Tree:
    """The same rows, as functions of x where the old coordinates are `centre + root x`."""
    change = jnp.pad(jnp.column_stack([centre, root]), ((1, 0), (0, 0))).at[0, 0].set(1)

    def is_linear(node: Any) -> bool:
        return isinstance(node, Linear)

    return jax.tree.map(
        lambda x: Linear(x.at(change)) if is_linear(x) else x, tree, is_leaf=is_linear
    )


def gram(slopes: Float[Array, "*rows axes"], counted: Array) -> Float[Array, "axes axes"]:
    """The mean outer product of the rows that are counted."""
    rows = jnp.where(counted[..., None], slopes, 0).reshape(-1, slopes.shape[-1])
    return linalg.dense(rows.T, rows) / jnp.maximum(counted.sum(dtype=rows.dtype), 1)


class Transformed(eqx.Module):
    """`weight * function(inner)`."""

    function: Callable[[Array], Array] = eqx.field(static=True)
    weight: Float[Array, "*rows"]
    inner: Linear

    def at(self, points: Points) -> Float[Array, "*rows points"]:
        return self.weight[..., None] * self.function(self.inner.at(points))

    def steepest(self) -> Float[Array, "*rows axes"]:
        offset, slopes = self.inner.matrix[..., :1], self.inner.slopes
        values = jnp.stack([self.function(offset + x * slopes) for x in PROBES])
        return jnp.abs(self.weight[..., None] * jnp.abs(jnp.diff(values, axis=0)).max(0))


class LogHazard(eqx.Module):
    linear: Linear
    transformed: tuple[Transformed, ...]

    @staticmethod
    def of(model: Model, hazard: Hazard, patient: Patients, times: Array) -> "LogHazard":
        flat = times.ravel()
        covariates = patient.covariates_at(flat, just_before=True)

        def linear(terms: Iterable[Term]) -> Linear:
            return Linear.of(terms, model.n_effects, flat, covariates)

        log_baseline = own(hazard.baseline, jnp.asarray(patient.covariates)).log_hazard(flat)
        offset = jnp.pad(log_baseline[:, None], ((0, 0), (0, model.n_effects)))
        transformed = tuple(
            Transformed(
                link.transform,
                hazard.association[k] * link.by(flat, covariates),
                linear(link.terms(model.markers)),
            )
            for k, link in enumerate(hazard.links)
            if link.transform is not None
        )
        rows = LogHazard(Linear(linear(model.terms(hazard)).matrix + offset), transformed)
        return jax.tree.map(lambda x: x.reshape(*times.shape, *x.shape[1:]), rows)

    def at(self, points: Points) -> Float[Array, "*rows points"]:
        return sum((part.at(points) for part in self.transformed), self.linear.at(points))

    def steepest(self) -> Float[Array, "*rows axes"]:
        return sum((part.steepest() for part in self.transformed), jnp.abs(self.linear.slopes))

    def reach(self, counted: Array) -> Float[Array, "axes axes"]:
        """A Gram matrix that spans what it depends on, or would if a transform's weight grew."""
        total = gram(self.linear.slopes, counted)
        for part in self.transformed:
            inner, size = (
                gram(part.inner.slopes, counted),
                jnp.trace(gram(part.steepest(), counted)),
            )
            trace = jnp.trace(inner)
            total += inner * jnp.clip(size, 0.01, 100) / jnp.where(trace > 0, trace, 1)
        return total
