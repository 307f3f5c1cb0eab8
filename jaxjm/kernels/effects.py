"""Distributions of the random effects. Each is a mixture of normal ones, perhaps of one."""

import abc
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxjm.kernels import linalg
from jaxjm.kernels.groups import ByGroup, for_each

Covariance = Float[Array, "effects effects"] | ByGroup


class Prior(NamedTuple):
    """The distribution of `mean + root z`, where z is standard normal. A mean of None is 0."""

    mean: Float[Array, "effects ..."] | None
    root: Float[Array, "effects effects ..."]


class AbstractEffects(eqx.Module):
    @abc.abstractmethod
    def log_prior(
        self, b: Float[Array, " effects"], covariates: Float[Array, " covariates"]
    ) -> Float[Array, ""]:
        """One patient's log density, or log mass, at `b`."""

    @abc.abstractmethod
    def sample(self, key: PRNGKeyArray, covariates: Array) -> Float[Array, " effects"]:
        """One patient's draw."""

    @abc.abstractmethod
    def component(self, node: Any, covariates: Float[Array, "*patients _"]) -> tuple[Prior, Any]:
        """The normal distribution that a node of a mixture stands for, and its log weight."""


class AbstractContinuousEffects(AbstractEffects):
    """`means` has each group's but the first, whose mean is 0."""

    covariance: Covariance
    means: ByGroup | None = None

    def _prior(self, covariates: Float[Array, "*patients _"]) -> Prior:
        covariance = for_each(self.covariance, covariates, 2)
        # Both triangles count, so that the gradient is symmetric.
        root = linalg.cholesky((covariance + linalg.transpose(covariance)) / 2)
        if self.means is None:
            return Prior(None, root)
        means = ByGroup(
            (jnp.zeros_like(self.means.values[0]), *self.means.values), self.means.covariate
        )
        return Prior(for_each(means, covariates, 1), root)

    def _own(self, covariates: Float[Array, " covariates"]) -> tuple[Array | float, Array]:
        mean, root = self._prior(covariates)
        return 0 if mean is None else mean, root

    def _distance(self, b: Array, covariates: Array) -> tuple[Array, Array]:
        """The squared Mahalanobis distance, and the log of the normal density at the mean."""
        mean, root = self._own(covariates)
        z = jax.scipy.linalg.solve_triangular(root, b - mean, lower=True)
        return z @ z, -linalg.log_determinant(root) - len(b) * math.log(2 * math.pi) / 2


class NormalEffects(AbstractContinuousEffects):
    """`b ~ Normal(mean, covariance)`."""

    def log_prior(self, b: Array, covariates: Array) -> Array:
        distance, peak = self._distance(b, covariates)
        return peak - distance / 2

    def sample(self, key: PRNGKeyArray, covariates: Array) -> Array:
        mean, root = self._own(covariates)
        return mean + root @ jax.random.normal(key, root.shape[:1], root.dtype)

    def component(self, node: None, covariates: Array) -> tuple[Prior, float]:
        return self._prior(covariates), 0


class StudentEffects(AbstractContinuousEffects):
    """Multivariate t with that `covariance`: normal effects times a random scale, the node."""

    df: float = eqx.field(static=True, default=4.0)

    def log_prior(self, b: Array, covariates: Array) -> Array:
        (distance, peak), power = self._distance(b, covariates), (self.df + len(b)) / 2
        constant = math.lgamma(power) - math.lgamma(self.df / 2)
        constant -= len(b) * math.log(self.df / 2 - 1) / 2
        return peak + constant - power * jnp.log1p(distance / (self.df - 2))

    def sample(self, key: PRNGKeyArray, covariates: Array) -> Array:
        (mean, root), (for_noise, for_scale) = self._own(covariates), jax.random.split(key)
        scale = jnp.sqrt((self.df - 2) / jax.random.chisquare(for_scale, self.df, (), root.dtype))
        return mean + scale * root @ jax.random.normal(for_noise, root.shape[:1], root.dtype)

    def component(self, node: Array, covariates: Array) -> tuple[Prior, float]:
        mean, root = self._prior(covariates)
        return Prior(mean, node * root), 0


class DiscreteEffects(AbstractEffects):
    """`b = states[k]` with probability `masses[k]`. The node is k."""

    states: Float[Array, "states effects"]
    masses: Float[Array, " states"]

    def log_prior(self, b: Array, covariates: Array) -> Array:
        return jnp.log(jnp.where((b[None] == self.states).all(-1), self.masses, 0).sum())

    def sample(self, key: PRNGKeyArray, covariates: Array) -> Array:
        return jax.random.choice(key, self.states, (1,), p=self.masses)[0]

    def component(self, node: Array, covariates: Array) -> tuple[Prior, Array]:
        state, log_mass = (x[node.astype(jnp.int32)] for x in (self.states, jnp.log(self.masses)))
        return Prior(state, jnp.zeros((len(state), len(state)), state.dtype)), log_mass
