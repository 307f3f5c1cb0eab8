"""From weighted curves to risks: the part that every integration rule shares."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.hazard import Integrals, Timeline
from jaxjm.kernels.rules import Rule

Stacked = TypeVar("Stacked")


class Estimate(NamedTuple):
    """Risks, and their estimated errors by source. The last source is the integral over time."""

    risk: Float[Array, "horizons patients"]
    errors: Float[Array, "sources horizons patients"]


class Sums(NamedTuple):
    """Weighted survival to the landmark (row 0) and to each horizon, and changes to it.

    `past` and `future` are the changes from the time rule's error before and after the landmark.
    """

    survival: Array
    past: Array
    future: Array
    changes: tuple[Array, ...] = ()

    @staticmethod
    def zeros(times: Array, like: Float[Array, " patients"], n_changes: int = 0) -> "Sums":
        zero = jnp.zeros((len(times), len(like)), like.dtype)
        return Sums(zero, zero, zero, (zero,) * n_changes)

    @property
    def risk(self) -> Float[Array, "horizons patients"]:
        return (self.survival[:1] - self.survival[1:]) / self.survival[:1]

    @property
    def unknown_error(self) -> Float[Array, "1 horizons patients"]:
        return jnp.full_like(self.risk, jnp.nan)[None]

    @staticmethod
    def laplace(log_survival: Array, time_error: Array, converged: Array) -> Estimate:
        """From a separate approximation at each time."""
        survival = jnp.exp(log_survival - log_survival[:1])
        future = survival * (time_error + time_error[:1]).at[0].set(0)
        sums = Sums(survival, jnp.zeros_like(survival), future)
        return sums.estimate(sums.unknown_error, converged.all(0))

    def effect_of(
        self, change: Float[Array, "times patients"]
    ) -> Float[Array, "horizons patients"]:
        """How far a small change to `survival` moves the risk."""
        return ((1 - self.risk) * change[:1] - change[1:]) / self.survival[:1]

    def estimate(
        self, errors: Float[Array, "sources horizons patients"], valid: Bool[Array, " patients"]
    ) -> Estimate:
        """The risk, NaN where not `valid`, with the time rule's error after the other `errors`."""
        time_error = jnp.abs(self.effect_of(self.past)) + jnp.abs(self.effect_of(self.future))
        risk = jnp.where(valid[None], self.risk, jnp.nan)
        return Estimate(risk, jnp.concatenate([errors, time_error[None]]))


def over_replicates(sums_of: Callable[[Rule], Sums], draws: Rule) -> tuple[Sums, Array]:
    """The sums over all the draws, and three standard errors of each risk."""
    tables = tuple(jnp.swapaxes(jnp.asarray(x), 0, 1) for x in (draws.nodes, draws.weights))
    replicates = jax.lax.map(lambda own: sums_of(Rule(own[0], own[1], draws.used)), tables)
    sums, n = jax.tree.map(linalg.total, replicates), len(replicates.survival)
    moves = jax.lax.stop_gradient(jax.vmap(sums.effect_of)(replicates.survival))
    return sums, 3 * jnp.sqrt(linalg.total(moves**2) * n / (n - 1))


def over_windows(
    timeline: Timeline,
    curves: Float[Array, "functions points patients"],
    times: Float[Array, "times #patients"],
    summarise: Callable[[Integrals, Array], Stacked],
    factors: Callable[[list[Array]], list[Array]] = lambda phi: [],
) -> Stacked:
    """Stacks `summarise(hazard from 0, its error by times[0])` over the increasing times."""

    def window(
        carry: tuple[Integrals, Array], ends: tuple[Array, Array, Array]
    ) -> tuple[tuple[Integrals, Array], Stacked]:
        (so_far, past_error), (lower, upper, is_past) = carry, ends
        hazard = jax.tree.map(jnp.add, so_far, timeline.integrate(curves, lower, upper, factors))
        past_error = jnp.where(is_past, hazard.error, past_error)
        return (hazard, past_error), summarise(hazard, past_error)

    zeros = timeline.zeros(curves, factors)
    starts = jnp.concatenate([jnp.zeros_like(times[:1]), times[:-1]])
    windows = (starts, times, jnp.arange(len(times)) == 0)
    return jax.lax.scan(window, (zeros, zeros.error), windows)[1]


def weighted_sums(
    timeline: Timeline,
    curves: Float[Array, "functions points patients"],
    log_weights: Float[Array, "points #patients"],
    times: Float[Array, "times #patients"],
) -> Sums:
    """The sums over given curves, whose weights do not yet include survival."""

    def summarise(hazard: Integrals, past_error: Array) -> Sums:
        survival = jnp.exp(log_weights - hazard.value)
        by_point = Sums(survival, survival * past_error, survival * (hazard.error - past_error))
        return jax.tree.map(linalg.total, by_point)

    return over_windows(timeline, curves, times, summarise)
