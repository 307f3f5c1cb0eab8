"""A marker at other times, from the posterior mean and covariance of the random effects."""

from statistics import NormalDist
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.families import AbstractFamily
from jaxjm.kernels.general.rows import Linear
from jaxjm.kernels.links import Link
from jaxjm.kernels.markers import GaussianMarker
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients

N_DRAWS = 4096
SCORES = np.linspace(-6, 6, 65)  # even steps in the normal score of a latent value


class Forecast(NamedTuple):
    """The latent marker, the random effects' part in it, and a Gaussian marker's measurement."""

    latent: Float[Array, "times patients"]
    latent_sd: Float[Array, "times patients"]
    departure: Float[Array, "times patients"]
    expected: Float[Array, "times patients"]
    sd: Float[Array, "times patients"]


def forecast(k: int, model: Model, batch: tuple[Patients, Array, Array, Array]) -> Forecast:
    """For marker k. The batch has the records, the times, and the mean and covariance of b."""

    def one(patient: Patients, times: Array, mean: Array, covariance: Array) -> Forecast:
        def moments(rows: Array, noise: Array | float = 0) -> tuple[Array, Array]:
            variance = (linalg.dense(rows[:, 1:], covariance) * rows[:, 1:]).sum(1).clip(0)
            return rows[:, 0] + linalg.dense(rows[:, 1:], mean), jnp.sqrt(variance + noise)

        terms = Link(k).terms(model.markers)
        rows = Linear.of(terms, model.n_effects, times, patient.covariates_at(times)).matrix
        (latent, spread), (carried, noise) = moments(rows), _residual(model, k, patient, times)
        return Forecast(latent, spread, latent - rows[:, 0], *moments(rows + carried, noise))

    return jax.vmap(one, out_axes=-1)(*batch)


def _residual(
    model: Model, k: int, patient: Patients, times: Array
) -> tuple[Array | float, Array | float]:
    """Given b, its mean as rows in `[1, b]`, and its variance. Only a past visit carries over."""
    marker, visits, own = model.markers[k], patient.visits[k], model.effect_slices[k]
    if not isinstance(marker, GaussianMarker):
        return 0, 0
    if marker.serial is None:
        return 0, marker.noise
    rows = marker.rows(visits, patient.covariates_for(visits))
    state = marker.serial.whiten(rows, visits.times, visits.mask, marker.noise)[1]
    is_after = state.started & (times >= state.last)
    left, added = marker.serial.step(jnp.where(is_after, times - state.last, jnp.inf))
    by_effect = jnp.pad(-state.mean[:-1], (own.start, model.n_effects - own.stop))
    carried = left[:, None] * jnp.append(state.mean[-1], by_effect)[None]
    return carried, left**2 * state.variance + added + marker.noise


def draws(
    family: AbstractFamily, batch: tuple[Array, Array, Array]
) -> tuple[Float[Array, " rows"], Float[Array, "draws rows"]]:
    """The mean, and draws, of measurements with a normal latent mean and sd, and an `extra`.

    All rows share the random numbers, so that none depends on the batch.
    """
    scores = np.array([NormalDist().inv_cdf((k + 0.5) / N_DRAWS) for k in range(N_DRAWS)])
    key = jax.random.key(0, impl="threefry2x32")

    def one(mean: Array, sd: Array, extra: Array) -> tuple[Array, Array]:
        drawn = family.sample(key, mean + sd * scores, jnp.full(N_DRAWS, extra))
        return _averaged(family.mean(mean + sd * SCORES, jnp.full(len(SCORES), extra))), drawn

    return jax.vmap(one, out_axes=-1)(*batch)


def ranks(
    family: AbstractFamily, batch: tuple[Array, Array, Array, Array]
) -> tuple[Float[Array, " rows"], ...]:
    """The mean of such measurements, and their `rank`. The batch ends with the values."""

    def one(mean: Array, sd: Array, *given: Array) -> tuple[Array, ...]:
        m, (extra, value) = mean + sd * SCORES, (jnp.full(len(SCORES), x) for x in given)
        return tuple(map(_averaged, (family.mean(m, extra), *family.rank(m, value, extra))))

    return jax.vmap(one)(*batch)


def _averaged(values: Float[Array, " scores"]) -> Float[Array, ""]:
    weights = np.exp(-(SCORES**2) / 2)
    return linalg.dense(values, jnp.asarray(weights / weights.sum(), values.dtype))
