"""Inverse probability of censoring weights for each window, by the method of `censoring=`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxjm.design.layout import Design
from jaxjm.errors import ArgumentError, DataError, checked_times, listing
from jaxjm.execution.threads import map_in_threads
from jaxjm.tables.cohort import Cohort
from jaxjm.validation.censoring import ByPatient, FollowUp, Window
from jaxjm.validation.dropout import (
    CumulativeHazard,
    HazardTerm,
    build_landmark_features,
    fit_hazard_terms,
)
from jaxjm.validation.features import Features
from jaxjm.validation.observations import read_observations
from jaxjm.validation.positivity import has_low_probabilities, has_unrepresented_group

MODEL, KAPLAN_MEIER = "model", "kaplan-meier"
MAX_FITS = 6  # of the censoring model at one landmark; more horizons than this share fits
MIN_REGRESSION_CENSORINGS = 5  # with fewer, the penalised features hardly change the weights


class Weighting(NamedTuple):
    """The value of `censoring=`, and the horizons that were requested."""

    method: str
    horizons: Float[np.ndarray, " horizons"]

    @staticmethod
    def from_arguments(censoring: Any, horizons: Any) -> "Weighting":
        if not isinstance(censoring, str) or censoring not in (MODEL, KAPLAN_MEIER):
            raise ArgumentError(
                f"censoring must be one of {listing((MODEL, KAPLAN_MEIER))}, not {censoring!r:.80}."
            )
        return Weighting(censoring, np.unique(checked_times("horizons", horizons)))

    def build_windows(
        self, design: Design, at_landmark: Cohort, follow_up: FollowUp, grid: np.ndarray
    ) -> list[Window]:
        """Return a window for each time of `grid`, weighted by the fit for the next horizon."""
        if self.method == KAPLAN_MEIER:
            return list(map(follow_up.window, grid))
        # Censoring at the horizon itself hides no outcome, so those patients are controls.
        ended_counts = np.searchsorted(follow_up.times, grid, "right").tolist()
        if not (follow_up.causes[: ended_counts[-1]] < 0).any():
            return [Window(follow_up, count) for count in ended_counts]
        try:
            observations = read_observations(design, at_landmark, follow_up, grid[-1])
        except DataError as error:
            raise DataError(
                f"{error} The censoring model reads covariates and markers up to the longest "
                f"horizon; censoring={KAPLAN_MEIER!r} (--censoring {KAPLAN_MEIER}) does not."
            ) from None
        features = build_landmark_features(observations)
        indices = np.ceil(np.arange(1, MAX_FITS + 1) * len(self.horizons) / MAX_FITS).astype(int)
        fit_horizons = np.unique(self.horizons[indices - 1])
        fits = list(
            map_in_threads(
                lambda horizon: fit_hazard_terms(follow_up, observations, features, horizon),
                fit_horizons.tolist(),
            )
        )
        return [
            ModelWindow(follow_up, count, horizon, fits[index], features, observations.is_complete)
            for count, horizon, index in zip(
                ended_counts, grid, np.searchsorted(fit_horizons, grid), strict=True
            )
        ]


@dataclass(frozen=True)
class ModelWindow(Window):
    """A window whose weights come from the censoring model, normalised to a mean of 1."""

    horizon: float
    terms: list[HazardTerm]
    landmark_features: Features
    has_all_columns: bool

    @cached_property
    def weights(self) -> ByPatient:
        weights = self._is_complete * np.exp(np.minimum(self._log_weights, self._max_log_weight))
        return weights / weights.mean()

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        if self.fault:
            return ()
        projected = self._log_weights + sum(x.project_after_censoring() for x in self._hazards)
        uses_features = np.sum(~self._is_complete) >= MIN_REGRESSION_CENSORINGS
        conditions = {
            "positivity_violation": has_low_probabilities(-projected, self.weights)
            or has_unrepresented_group(self, self.landmark_features.values),
            "weights_truncated": self._is_truncated.any(),
            "censoring_model_not_converged": not all(x.regression.converged for x in self.terms),
            "censoring_model_lacks_columns": uses_features and not self.has_all_columns,
        }
        return tuple(name for name, holds in conditions.items() if holds)

    def influence(self, terms: ByPatient) -> ByPatient:
        """Include the influence through the normalisation, and through each regression."""
        centered = terms - terms.mean() * self.weights
        untruncated = np.where(self._is_truncated, 0, centered)
        return sum((x.compute_influence(untruncated) for x in self._hazards), centered)

    @cached_property
    def _hazards(self) -> list[CumulativeHazard]:
        return [CumulativeHazard(term, self.horizon) for term in self.terms]

    @cached_property
    def _log_weights(self) -> ByPatient:
        return sum((x.sum_by_patient() for x in self._hazards), np.zeros(self.size))

    @cached_property
    def _is_complete(self) -> Bool[np.ndarray, " patients"]:
        return (self.follow_up.causes >= 0) | (np.arange(self.size) >= self.n_ended)

    @property
    def _max_log_weight(self) -> float:
        """Kaplan and Meier's largest weight times sqrt(size), which keeps estimates consistent."""
        return float(np.log(np.sqrt(self.size) / self.follow_up.uncensored[self._n_censorings]))

    @cached_property
    def _is_truncated(self) -> Bool[np.ndarray, " patients"]:
        return self._is_complete & (self._log_weights > self._max_log_weight)
