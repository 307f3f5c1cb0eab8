"""The spline baseline's knots and penalty, and the choice of smoothing.

The penalty treats each coefficient's departure from the straight line through its neighbours as
normal, with one standard deviation: the `roughness`. At 0 the log hazard is straight (Gompertz).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxjm.fitting.coordinates import Coordinates
from jaxjm.kernels.baselines import DEGREE, SplineBaseline
from jaxjm.kernels.groups import members

ROUGHNESSES, FIRST_ROUGHNESS = np.geomspace(1e-4, 3, 2001), 0.1
# With fewer, the spline could put a spike on each of a few tied times.
EVENT_TIMES_PER_PIECE = 4


def place_knots(
    times: Float[np.ndarray, " events"],
    weights: Float[np.ndarray, " events"],
    most_pieces: int,
    start_time: float,
    follow_up: float,
) -> Float[np.ndarray, " knots"]:
    """The hazard's start time, quantiles of the event times, and the end of follow-up."""
    pieces = np.clip(len(np.unique(times)) // EVENT_TIMES_PER_PIECE, 1, most_pieces)
    # The nudge keeps rounding in the weights from choosing between two neighbours.
    shares = np.arange(1, pieces) / pieces - 1e-10
    inner = np.quantile(times, shares, weights=weights, method="inverted_cdf")
    return np.unique([start_time, *inner, follow_up])


class Smoothing(NamedTuple):
    """`departures @ free` is what the penalty shrinks. It has no rows without a spline.

    The rows of one hazard, as `owners` tells them, share their `roughness`.
    """

    departures: Float[np.ndarray, "departures free"]
    owners: Int[np.ndarray, " departures"]
    roughness: Float[np.ndarray, " departures"]

    @staticmethod
    def of(coordinates: Coordinates) -> "Smoothing":
        rows, owners, identity = [], [], np.eye(coordinates.size)
        parts = (coordinates.hazards, coordinates.origin.hazards, coordinates.hazard_slices)
        for k, (axes, hazard, own) in enumerate(zip(*parts, strict=True)):
            for baseline, within in zip(
                members(hazard.baseline), axes.slices(hazard)[1:], strict=True
            ):
                if isinstance(baseline, SplineBaseline):
                    rows += list(_departures(baseline, identity[own][within]))
                    owners += [k] * len(baseline.edges)
        departures = np.reshape(rows, (-1, coordinates.size))
        return Smoothing(departures, np.array(owners, int), np.full(len(rows), FIRST_ROUGHNESS))

    @staticmethod
    def none(size: int) -> "Smoothing":
        return Smoothing(np.zeros((0, size)), np.zeros(0, int), np.zeros(0))

    @property
    def curvature(self) -> Float[np.ndarray, "free free"]:
        return self._standard.T @ self._standard

    def chosen(self, optimum: np.ndarray, covariance: np.ndarray) -> "Smoothing":
        """By restricted maximum likelihood, from a normal approximation to the unpenalised fit."""
        roughness = self.roughness.copy()
        for owner in np.unique(self.owners):
            own = self.departures[self.owners == owner]
            noise, axes = np.linalg.eigh(own @ covariance @ own.T)
            variances = np.maximum(noise, 0) + ROUGHNESSES[:, None] ** 2
            deviance = (np.log(variances) + (axes.T @ own @ optimum) ** 2 / variances).sum(1)
            roughness[self.owners == owner] = ROUGHNESSES[deviance.argmin()]
        return self._replace(roughness=roughness)

    def log_evidence(self, free: np.ndarray, covariance: np.ndarray) -> float:
        """What averaging over the departures adds to the log-likelihood at the penalised fit."""
        shrinkage = np.linalg.slogdet(self._standard @ covariance @ self._standard.T)[1]
        return float(shrinkage - np.sum((self._standard @ free) ** 2)) / 2

    @property
    def _standard(self) -> Float[np.ndarray, "departures free"]:
        return self.departures / self.roughness[:, None]


def spline_basis(baseline: SplineBaseline) -> Float[np.ndarray, "coefficients coefficients"]:
    """From a level, half the rise over follow-up, and the departures, to the coefficients."""
    times = np.cumsum([0, *_gaps(baseline)])
    wiggles = np.linalg.pinv(_departures(baseline, np.eye(len(times))))
    return np.column_stack([np.ones_like(times), 2 * times / times[-1] - 1, wiggles])


def _gaps(baseline: SplineBaseline) -> np.ndarray:
    """In proportion to those between the times that the coefficients stand for."""
    knots = np.pad(baseline.edges, DEGREE - 1, mode="edge")
    return knots[DEGREE:] - knots[:-DEGREE]


def _departures(baseline: SplineBaseline, coefficients: np.ndarray) -> np.ndarray:
    gaps = _gaps(baseline)
    share = (gaps[:-1] / (gaps[:-1] + gaps[1:]))[:, None]
    return coefficients[1:-1] - (1 - share) * coefficients[:-2] - share * coefficients[2:]
