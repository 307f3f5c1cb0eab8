"""Moments of the random effects and of the risks that they give, at a landmark."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.beliefs import NormalBelief


class Summary(NamedTuple):
    """Posterior means, each of a test times something. The tests are 1, and then each risk given b.

    `products` is of `[1, b] [1, b]'`. `slopes` has, for each marker that is not Gaussian, that of
    each measurement's log density in its time and in its value. `squares` is of the risks alone.
    """

    log_evidence: Float[Array, " patients"]
    products: Float[Array, "1+risks 1+effects 1+effects patients"]
    squares: Float[Array, "risks patients"]
    slopes: tuple[Float[Array, "1+risks 2 visits patients"], ...] = ()

    @property
    def risk(self) -> Float[Array, "risks patients"]:
        return self.products[1:, 0, 0]

    @property
    def risk_sd(self) -> Float[Array, "risks patients"]:
        return (self.squares - self.risk**2).clip(0) ** 0.5

    @property
    def mean(self) -> Float[Array, "effects patients"]:
        return self.products[0, 0, 1:]

    @property
    def covariance(self) -> Float[Array, "effects effects patients"]:
        return self.products[0, 1:, 1:] - self.mean[:, None] * self.mean[None]

    def with_risks(self, means: Float[Array, "1+risks m n patients"]) -> Array:
        """The covariances of each risk with what has these means."""
        return means[1:] - self.risk[:, None, None] * means[:1]


def in_effects(
    products: Float[Array, "tests 1+axes 1+axes ..."], effects: NormalBelief, unseen: Array
) -> Float[Array, "tests 1+effects 1+effects ..."]:
    """From products of x, where b is `effects` at x plus other noise with the root `unseen`."""
    first = ((1, 0), *[(0, 0)] * (unseen.ndim - 1))
    change = jnp.concatenate([effects.mean[:, None], effects.root], 1)
    change, unseen = jnp.pad(change, first).at[0, 0].set(1), jnp.pad(unseen, first)
    noise = linalg.matmul(unseen, linalg.transpose(unseen))

    def mapped(own: Array) -> Array:
        moved = linalg.matmul(linalg.matmul(change, own), linalg.transpose(change))
        return moved + own[:1, :1] * noise

    return jax.vmap(mapped)(products)
