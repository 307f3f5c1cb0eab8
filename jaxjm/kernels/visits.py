"""One marker's measurements, as rows of a linear model in functions of time."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxjm.kernels.columns import TimeFunction


class AbstractVisits(eqx.Module):
    @abc.abstractmethod
    def at(self, function: TimeFunction) -> Float[Array, "*patients rows"]:
        """A function of time in each row, and zero in rows that are padding."""

    @property
    @abc.abstractmethod
    def observed(self) -> Float[Array, "*patients rows"]:
        """The values, and zero in rows that are padding."""

    @property
    @abc.abstractmethod
    def count(self) -> Float[Array, "*patients"]:
        """The number of measurements."""


class Visits(AbstractVisits):
    """One marker's measurements, padded to a common length. Masked entries may hold anything.

    `extra` is for the families that need a second number about each measurement.
    """

    times: Float[ArrayLike, "*patients visits"]
    values: Float[ArrayLike, "*patients visits"]
    mask: Bool[ArrayLike, "*patients visits"]
    extra: Float[ArrayLike, "*patients visits"] | None = None

    def at(self, function: TimeFunction) -> Float[Array, "*patients visits"]:
        # Masking both inputs and outputs keeps NaN out of gradients as well as values.
        return jnp.where(self.mask, function(jnp.where(self.mask, self.times, 1)), 0)

    @property
    def observed(self) -> Float[Array, "*patients visits"]:
        return jnp.where(self.mask, self.values, 0)

    @property
    def count(self) -> Float[Array, "*patients"]:
        return jnp.sum(self.mask, -1).astype(self.observed.dtype)

    def filled(self) -> tuple[Float[Array, "*patients visits"], Float[Array, "*patients visits"]]:
        """The values and `extra`, with masked entries at which every family's density is finite."""
        values = jnp.where(self.mask, self.values, 0.5)
        return values, jnp.where(
            self.mask, jnp.ones_like(values) if self.extra is None else self.extra, 1
        )

    def until(self, landmark: Float[Array, "*patients"]) -> "Visits":
        """Masks the visits after the landmark."""
        mask = jnp.logical_and(self.mask, ~(self.times > landmark[..., None]))
        return Visits(self.times, self.values, mask, self.extra)


class CompactVisits(AbstractVisits):
    """A few rows with the same sums of squares and products as the visits: R of their QR.

    A Gaussian marker cannot tell the difference, whatever its parameters, so a fit's cost does not
    depend on the number of visits.
    """

    functions: tuple[TimeFunction, ...] = eqx.field(static=True)
    columns: tuple[Float[ArrayLike, "*patients rows"], ...]  # each function, then the values
    n_measurements: Float[ArrayLike, "*patients 1"]

    def at(self, function: TimeFunction) -> Float[Array, "*patients rows"]:
        return jnp.asarray(self.columns[self.functions.index(function)])

    @property
    def observed(self) -> Float[Array, "*patients rows"]:
        return jnp.asarray(self.columns[-1])

    @property
    def count(self) -> Float[Array, "*patients"]:
        return jnp.asarray(self.n_measurements)[..., 0]
