"""The distribution of a marker at other times, given a record up to a landmark."""

from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxjm.design.ragged import Ragged
from jaxjm.execution.tiles import Tiling, bound, run_tiled
from jaxjm.kernels import Model, Patients, forecast
from jaxjm.kernels.families import AbstractFamily, BinomialFamily
from jaxjm.scoring.attempts import tiling_of_records
from jaxjm.scoring.plans import Plan
from jaxjm.scoring.summaries import settled_summary

ROWS_PER_SORT = 1024
ByTime = Float[np.ndarray, "times rows"]


class Belief(NamedTuple):
    """Some records, and the posterior moments of their random effects."""

    model: Model
    patients: Patients
    mean: Float[np.ndarray, "effects rows"]
    covariance: Float[np.ndarray, "effects effects rows"]
    settled: Bool[np.ndarray, " rows"]

    @staticmethod
    def at(model: Model, patients: Patients, landmark: np.ndarray, plan: Plan) -> "Belief":
        summary, settled = settled_summary(model, patients, np.stack([landmark] * 2), plan)
        return Belief(model, patients, summary.mean, summary.covariance, settled)

    def forecast(self, k: int, times: Float[np.ndarray, "times #rows"]) -> Any:
        """A `Forecast` of marker k, in NumPy arrays."""
        times = np.broadcast_to(times.T, (len(self.settled), len(times)))
        batch = (self.patients, times, self.mean.T, self.covariance.T)
        tiling = tiling_of_records(self.model, self.patients, times.shape[1])
        return run_tiled(bound(forecast.forecast, k), self.model, batch, tiling)

    def measurement(
        self, k: int, found: Any, scores: np.ndarray, extra: Float[np.ndarray, " rows"]
    ) -> tuple[ByTime, Float[np.ndarray, "scores times rows"]]:
        """The mean of a measurement, and its quantiles at those normal scores."""
        if (family := _family(self.model, k)) is None:
            return found.expected, found.expected + scores[:, None, None] * found.sd
        shape = found.latent.shape
        batch = [np.broadcast_to(x, shape).ravel() for x in (found.latent, found.latent_sd, extra)]
        known = np.flatnonzero(np.isfinite(batch[0] + batch[1]))  # a sampler can loop on NaN
        results = np.full((1 + len(scores), len(batch[0])), np.nan)
        for rows in (known[i : i + ROWS_PER_SORT] for i in range(0, len(known), ROWS_PER_SORT)):
            results[:, rows] = _drawn(family, tuple(x[rows] for x in batch), scores)
        return results[0].reshape(shape), results[1:].reshape(-1, *shape)


def _drawn(family: AbstractFamily, batch: tuple, scores: np.ndarray) -> np.ndarray:
    mean, draws = run_tiled(forecast.draws, family, batch, Tiling(2, 32, 0))
    ranks = [int(NormalDist().cdf(z) * len(draws)) for z in scores]
    return np.vstack([mean, np.sort(draws.T).T[np.minimum(ranks, len(draws) - 1)]])


def next_extra(model: Model, k: int, measured: Ragged) -> Float[np.ndarray, " patients"]:
    """A binomial's trials are the patient's latest, or else 1. No limit censors a value."""
    if not isinstance(_family(model, k), BinomialFamily):
        return np.zeros(len(measured.counts))
    own = measured.in_time_order()
    assert own.extra is not None
    return np.where(own.counts > 0, own.extra[own.lasts], 1)


def has_discrete_values(model: Model, k: int) -> bool:
    """Whether marker k is measured in counts or levels."""
    return (family := _family(model, k)) is not None and family.is_discrete


def _family(model: Model, k: int) -> AbstractFamily | None:
    """None for a Gaussian marker."""
    return model.family_markers[k].family if k in model.family_markers else None
