"""Longitudinal markers: their trajectories and their likelihood.

`covariates` have an axis for the visits, which has length 1 unless they vary with time.
"""

import abc
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxjm.kernels.columns import Column
from jaxjm.kernels.families import AbstractFamily
from jaxjm.kernels.linalg import matmul, transpose
from jaxjm.kernels.serial import SerialProcess
from jaxjm.kernels.visits import AbstractVisits, Visits


class Evidence(NamedTuple):
    """The log-likelihood as `constant + information'b - b' precision b / 2`."""

    constant: Float[Array, " patients"]
    information: Float[Array, "effects patients"]
    precision: Float[Array, "effects effects patients"]


class AbstractMarker(eqx.Module):
    """The linear predictor is `m(t) = fixed(t)' coefficients + random(t)' b`."""

    fixed: tuple[Column, ...] = eqx.field(static=True)
    random: tuple[Column, ...] = eqx.field(static=True)
    coefficients: Float[Array, " fixed"]

    @abc.abstractmethod
    def log_likelihood(
        self, b: Float[Array, "... random"], visits: Any, covariates: Array
    ) -> Float[Array, "..."]:
        """Of the unmasked visits, with all constants."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, b: Array, visits: Visits, covariates: Array) -> Array:
        """Independent measurements, in place of the visits' values."""

    def predictor(self, b: Array, visits: AbstractVisits, covariates: Array) -> Array:
        """m(t), and zero where masked."""
        fixed = self.coefficients[..., None] if self.coefficients.ndim > 1 else self.coefficients
        coefficients = [*fixed, *jnp.moveaxis(b[..., None], -2, 0)]
        terms = (
            c * column.multiplier(covariates) * visits.at(column.time)
            for column, c in zip((*self.fixed, *self.random), coefficients, strict=True)
        )
        return sum(terms, jnp.zeros_like(visits.observed, covariates.dtype))


class GaussianMarker(AbstractMarker):
    """`y(t) = m(t) + serial(t) + Normal(0, sigma)`. Either of the last two may be None."""

    sigma: Float[Array, ""] | None
    serial: SerialProcess | None = None

    def log_likelihood(self, b: Array, visits: AbstractVisits, covariates: Array) -> Array:
        residuals = visits.observed - self.predictor(b, visits, covariates)
        products, constant = self._products(jnp.moveaxis(residuals, -1, 0)[:, None], visits)
        return constant - products[0, 0] / 2

    def evidence(self, visits: AbstractVisits, covariates: Array) -> Evidence:
        """For a flat batch of patients, or for one."""
        products, constant = self._products(self.rows(visits, covariates), visits)
        return Evidence(constant - products[-1, -1] / 2, products[:-1, -1], products[:-1, :-1])

    @property
    def noise(self) -> Array | float:
        return 0 if self.sigma is None else self.sigma**2

    def rows(self, visits: AbstractVisits, covariates: Array) -> Float[Array, "visits columns ..."]:
        """The random columns, and then the values less their fixed part."""

        def scaled(column: Column, coefficient: Array | float = 1) -> Array:
            own = jnp.broadcast_to(coefficient, covariates.shape[:-2])
            multiplier = own[None] * column.multiplier(covariates).T
            return multiplier * visits.at(column.time).T

        mean = sum(map(scaled, self.fixed, self.coefficients))
        return jnp.stack([*map(scaled, self.random), visits.observed.T - mean], axis=1)

    def sample(self, key: PRNGKeyArray, b: Array, visits: Visits, covariates: Array) -> Array:
        mean = self.predictor(b, visits, covariates)
        if self.sigma is None:
            return mean
        return mean + self.sigma * jax.random.normal(key, mean.shape, mean.dtype)

    def _products(self, rows: Float[Array, "visits columns ..."], visits: Any) -> tuple[Array, ...]:
        """`rows' V^-1 rows` for the residuals' covariance V, and the log of their peak density."""
        noise, constant = self.noise, -visits.count * math.log(2 * math.pi) / 2
        if self.serial is None:
            products = matmul(transpose(rows), rows)
            scale = jnp.broadcast_to(noise, products.shape[2:])[None, None]
            return products / scale, constant - visits.count * jnp.log(noise) / 2
        shape = (*rows.shape[2:], len(rows))
        times, mask = (
            jnp.moveaxis(jnp.broadcast_to(x, shape), -1, 0) for x in (visits.times, visits.mask)
        )
        rows, filtered = self.serial.whiten(rows, times, mask, noise)
        return matmul(transpose(rows), rows), constant - filtered.log_determinant


class FamilyMarker(AbstractMarker):
    """Measurements that are independent given `b`, from any other family."""

    family: AbstractFamily

    def log_likelihood(self, b: Array, visits: Visits, covariates: Array) -> Array:
        return self.log_probs(b, visits, covariates).sum(-1)

    def log_probs(self, b: Array, visits: Visits, covariates: Array) -> Float[Array, "... visits"]:
        log_prob = self.family.log_prob(self.predictor(b, visits, covariates), *visits.filled())
        return jnp.where(visits.mask, log_prob, 0)

    def sample(self, key: PRNGKeyArray, b: Array, visits: Visits, covariates: Array) -> Array:
        return self.family.sample(key, self.predictor(b, visits, covariates), visits.filled()[1])
