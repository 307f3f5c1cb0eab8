"""How each risk moves with a Gaussian measurement's time and value.

The derivative of a posterior mean is its covariance with the derivative of the log-likelihood. That
is quadratic in b, so the risks' covariances with `[1, b] [1, b]'` are all that it takes.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels.markers import GaussianMarker
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients
from jaxjm.kernels.visits import Visits


def gaussian_slopes(
    model: Model, batch: tuple[Patients, Float[Array, "patients risks 1+effects 1+effects"]]
) -> dict[int, Float[Array, "risks 2 visits patients"]]:
    """By the index of the marker."""
    patients, covariances = batch[0], jnp.moveaxis(batch[1], 0, -1)
    first, second = covariances[:, 0, 1:], covariances[:, 1:, 1:]
    parts = enumerate(zip(model.markers, patients.visits, model.effect_slices, strict=True))
    return {
        k: _slopes(marker, patients, visits, first[:, own], second[:, own, own])
        for k, (marker, visits, own) in parts
        if isinstance(marker, GaussianMarker)
    }


def _slopes(
    marker: GaussianMarker, patients: Patients, visits: Visits, first: Array, second: Array
) -> Array:
    covariates = patients.covariates_for(visits)

    def terms(times: Array, values: Array) -> tuple[Array, Array]:
        return marker.evidence(replace(visits, times=times, values=values), covariates)[1:]

    backward = jax.vjp(terms, visits.times, visits.values)[1]
    return jax.lax.map(lambda x: jnp.stack(backward(x)).swapaxes(1, 2), (first, -second / 2))
