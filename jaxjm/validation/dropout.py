"""The censoring model: each patient's cumulative hazard of censoring, given their observations.

Censoring between visits follows a proportional hazards model of the latest values. Where follow-up
often ends at a visit, those patients' values are newer than the rest of the risk set's, which would
bias that model. They are compared with other visits instead: Kaplan and Meier's estimator gives
their overall hazard, and each visit adds its fitted hazard less the mean for its period.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjm.validation.censoring import ByPatient, FollowUp
from jaxjm.validation.features import Features, build_features
from jaxjm.validation.hazard_regression import (
    ByRow,
    BySet,
    HazardRegression,
    RegressionDesign,
    RiskSets,
    accumulate_sets,
    fit_hazard_regression,
    sum_survivors,
)
from jaxjm.validation.observations import Observations

PatientMask = Bool[np.ndarray, " patients"]
RowIndices = Int[np.ndarray, " rows"]

MIN_SHARED_COUNT, MIN_SHARED_FRACTION = 30, 0.1  # of the censorings, at one time
MIN_CENSORINGS_PER_PERIOD, MAX_PERIOD_COUNT = 200, 3
MAX_VISIT_DELAY = 0.01  # as a fraction of the horizon: censoring this soon is at the visit
MIN_VISIT_CENSORINGS = 5
VISIT_PERIOD_COUNT = 6  # each has its own intercept in the regression on visits
BOUNDARY_FACTOR = 1 + 1e-6  # so that a visit at a boundary stays there despite rounding


@dataclass(frozen=True)
class HazardTerm:
    """A regression whose hazard, times `sign`, is part of the hazard of censoring.

    Its risk sets are either at `set_times`, or are periods with one row for each of `visit_times`.
    """

    regression: HazardRegression
    sign: int
    set_times: BySet | None = None
    visit_times: ByRow | None = None


@dataclass(frozen=True)
class CumulativeHazard:
    """One term's cumulative hazard up to `horizon`, or to each patient's end of follow-up."""

    term: HazardTerm
    horizon: float

    @cached_property
    def baseline(self) -> BySet:
        baseline, times = self.term.regression.profile.baseline, self.term.set_times
        return baseline if times is None else baseline * (times <= self.horizon)

    @cached_property
    def by_row(self) -> ByRow:
        hazards = self.term.regression.profile.row_intervals @ accumulate_sets(self.baseline)
        times = self.term.visit_times
        return hazards if times is None else hazards * (times * BOUNDARY_FACTOR < self.horizon)

    def sum_by_patient(self) -> ByPatient:
        return self.term.sign * self.term.regression.design.risk_sets.sum_by_patient(self.by_row)

    def project_after_censoring(self) -> ByPatient:
        """Return the hazard that censored patients would have had yet to survive."""
        sets, profile = self.term.regression.design.risk_sets, self.term.regression.profile
        if self.term.visit_times is None:
            remaining = self.baseline[::-1].cumsum()[::-1][sets.event_sets]
        else:
            is_inside = self.term.visit_times[sets.event_rows] < self.horizon
            remaining = self.baseline[sets.event_sets] * is_inside
        hazards = self.term.sign * remaining * profile.relative_hazards[sets.event_rows]
        return np.bincount(sets.patient_indices[sets.event_rows], hazards, sets.patient_count)

    def compute_influence(self, terms: ByPatient) -> ByPatient:
        """Return the influence through the fit on the mean of `terms`.

        Each of `terms` is proportional to the exponential of the patient's cumulative hazard.
        """
        regression = self.term.regression
        sets = regression.design.risk_sets
        by_row = terms[sets.patient_indices] * self.by_row
        if self.term.visit_times is None:
            by_set = self.baseline * sum_survivors(regression.profile.patient_intervals, terms)
        else:
            by_set = np.bincount(sets.intervals[:, 0], by_row, sets.set_count)
        by_coefficient = regression.design.sum_features(by_row)
        return self.term.sign * regression.compute_influence(by_set, by_coefficient)


def build_landmark_features(observations: Observations) -> Features:
    """Encode each patient's covariates and marker values at the landmark."""
    first_rows = np.flatnonzero(observations.times == 0)
    varying = (x[first_rows] for x in observations.varying_covariates)
    markers = [x[first_rows] for x in observations.markers]
    return build_features(len(first_rows), [*observations.fixed_covariates, *varying], markers)


def fit_hazard_terms(
    follow_up: FollowUp, observations: Observations, landmark_features: Features, horizon: float
) -> list[HazardTerm]:
    """Fit the censoring before `horizon`. Later censoring often has other causes, and is unused."""
    data = _CensoringData(follow_up, observations, landmark_features, horizon)
    is_at_visit = data.find_visit_censoring()
    terms = [
        data.fit_over_time(is_event, is_at_visit, has_features=True)
        for is_event in _partition_censoring(follow_up.times, data.is_censored & ~is_at_visit)
    ]
    if is_at_visit.any():
        terms.append(
            data.fit_over_time(is_at_visit, np.zeros_like(is_at_visit), has_features=False)
        )
        terms += data.fit_over_visits(is_at_visit)
    return terms


def _partition_censoring(exit_times: ByPatient, is_censored: PatientMask) -> Iterator[PatientMask]:
    """Yield groups of censoring times that get their own coefficients, since their causes differ.

    Times that many patients share, as at a study's end, are one group. The rest are split into
    consecutive periods, as their number allows. `exit_times` are in increasing order.
    """
    counts = np.unique(exit_times[is_censored], return_counts=True)[1]
    is_shared = counts >= max(MIN_SHARED_COUNT, MIN_SHARED_FRACTION * counts.sum())
    cumulative_counts = np.cumsum(counts * ~is_shared)
    total = max(1, cumulative_counts.max(initial=0))
    period_count = np.clip(total // MIN_CENSORINGS_PER_PERIOD, 1, MAX_PERIOD_COUNT)
    groups = np.where(is_shared, -1, (cumulative_counts - 1) * period_count // total)
    for group in np.unique(groups):
        is_in_group = is_censored.copy()
        is_in_group[is_censored] = np.repeat(groups == group, counts)
        yield is_in_group


class _CensoringData:
    """The rows of `observations` before `horizon` and within follow-up, as intervals of time."""

    def __init__(
        self,
        follow_up: FollowUp,
        observations: Observations,
        landmark_features: Features,
        horizon: float,
    ) -> None:
        self.observations, self.landmark_features = observations, landmark_features
        self.horizon, self.exit_times = horizon, follow_up.times
        # Censoring of all the remaining patients leaves no survivor to weight.
        self.is_censored = (follow_up.causes < 0) & (self.exit_times <= horizon)
        self.is_censored &= self.exit_times < self.exit_times[-1]
        # A censored patient's last visit may be stored a little after the end of follow-up.
        limits = self.exit_times * np.where(follow_up.causes < 0, BOUNDARY_FACTOR, 1)
        limits = np.minimum(limits, horizon / BOUNDARY_FACTOR)
        self.rows = np.flatnonzero(observations.times < limits[observations.patient_indices])
        self.patient_indices = observations.patient_indices[self.rows]
        self.times = np.minimum(
            observations.times[self.rows], self.exit_times[self.patient_indices]
        )
        self.last_rows = np.flatnonzero(np.diff(self.patient_indices, append=-1))

    def find_visit_censoring(self) -> PatientMask:
        """Select those censored at a visit, if over twice as many as at random censoring times."""
        max_delay, last_times = MAX_VISIT_DELAY * self.horizon, self.times[self.last_rows]
        is_at_visit = self.is_censored & (last_times > 0)
        is_at_visit &= self.exit_times - last_times <= max_delay
        total_time = np.minimum(self.exit_times, self.horizon).sum()
        expected_count = self.is_censored.sum() * np.sum(self.times > 0) * max_delay / total_time
        return is_at_visit & (is_at_visit.sum() >= MIN_VISIT_CENSORINGS + 2 * expected_count)

    def fit_over_time(
        self, is_event: PatientMask, leaves_first: PatientMask, *, has_features: bool
    ) -> HazardTerm:
        """Fit a risk set at each time of `is_event`. `leaves_first` patients precede a tied one."""
        set_times = np.unique(self.exit_times[is_event])

        def count_sets(side: Literal["left", "right"]) -> np.ndarray:
            return np.searchsorted(set_times, self.exit_times, side)

        starts = np.searchsorted(set_times, self.times)
        stops = np.roll(starts, -1)
        stops[self.last_rows] = np.where(
            is_event | leaves_first, count_sets("left"), count_sets("right")
        )
        is_event_row = self._mark_last_rows(is_event)
        rows = np.flatnonzero(is_event_row | (stops > starts))
        risk_sets = self._build_risk_sets(rows, len(set_times), starts, stops, is_event_row)
        return HazardTerm(self._fit_regression(risk_sets, rows, has_features), 1, set_times)

    def fit_over_visits(self, is_event: PatientMask) -> list[HazardTerm]:
        """Fit whether a visit is the one that ends follow-up, with features and without."""
        is_event_row, is_visit = self._mark_last_rows(is_event), self.times > 0
        periods = (VISIT_PERIOD_COUNT * self.times / (self.horizon * BOUNDARY_FACTOR)).astype(int)
        event_counts, survivor_counts = (
            np.bincount(periods[mask], minlength=VISIT_PERIOD_COUNT)
            for mask in (is_event_row, is_visit & ~is_event_row)
        )
        is_informative = (event_counts > 0) & (survivor_counts > 0)
        if not len(rows := np.flatnonzero(is_visit & is_informative[periods])):
            return []
        starts = (is_informative.cumsum() - 1)[periods]
        risk_sets = self._build_risk_sets(
            rows, int(is_informative.sum()), starts, starts + ~is_event_row, is_event_row
        )
        return [
            HazardTerm(
                self._fit_regression(risk_sets, rows, sign > 0), sign, None, self.times[rows]
            )
            for sign in (1, -1)
        ]

    def _mark_last_rows(self, patient_mask: PatientMask) -> Bool[np.ndarray, " rows"]:
        row_mask = np.zeros(len(self.rows), bool)
        row_mask[self.last_rows] = patient_mask
        return row_mask

    def _build_risk_sets(
        self,
        rows: RowIndices,
        set_count: int,
        starts: np.ndarray,
        stops: np.ndarray,
        is_event_row: Bool[np.ndarray, " all_rows"],
    ) -> RiskSets:
        return RiskSets(
            len(self.exit_times),
            set_count,
            self.patient_indices[rows],
            np.column_stack([starts[rows], stops[rows]]).astype(np.int32),
            np.flatnonzero(is_event_row[rows]),
        )

    def _fit_regression(
        self, risk_sets: RiskSets, rows: RowIndices, has_features: bool
    ) -> HazardRegression:
        def select_rows(columns: list[Float[np.ndarray, " all_rows"]]) -> list[ByRow]:
            return [x[self.rows[rows]] for x in columns] if has_features else []

        constant = self.landmark_features if has_features else build_features(len(self.exit_times))
        varying = build_features(
            len(rows),
            select_rows(self.observations.varying_covariates),
            select_rows(self.observations.markers),
        )
        return fit_hazard_regression(RegressionDesign(risk_sets, constant, varying))
