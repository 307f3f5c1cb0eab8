"""Ridge-penalised proportional hazards regression with time-varying features and exact ties.

A row with relative hazard `r = exp(features @ coefficients)` has the event in risk set `k` with
probability `1 - exp(-baseline[k] * r)` (Prentice and Gloeckler, 1978). Without ties this is
asymptotically Cox's model, and without features it is exactly Kaplan and Meier's estimator. The
baseline is profiled out, so that one Newton step costs time linear in the rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxjm.validation.features import Features

ByRow = Float[np.ndarray, " rows"]
ByPatient = Float[np.ndarray, " patients"]
BySet = Float[np.ndarray, " sets"]
Coefficients = Float[np.ndarray, " columns"]

MAX_ITERATIONS = 50
NEWTON_TOLERANCE = 1e-6  # the squared length of the remaining step, in standard errors
BASELINE_TOLERANCE = 1e-10  # relative
MAX_STEP = 5.0  # in any row's log hazard
MAX_EXPONENT = 300.0


@dataclass(frozen=True)
class RiskSets:
    """Rows in counting-process form, grouped by patient.

    A row survives the risk sets in its half-open interval `[start, stop)`. Each of `event_rows`
    then has the event in risk set `stop`. Every risk set has an event and a survivor.
    """

    patient_count: int
    set_count: int
    patient_indices: Int[np.ndarray, " rows"]
    intervals: Int[np.ndarray, "rows 2"]
    event_rows: Int[np.ndarray, " events"]

    @cached_property
    def event_sets(self) -> Int[np.ndarray, " events"]:
        return self.intervals[self.event_rows, 1].astype(int)

    @cached_property
    def row_offsets(self) -> Int[np.ndarray, " patients+1"]:
        counts = np.bincount(self.patient_indices, minlength=self.patient_count)
        return np.append(0, counts.cumsum()).astype(np.int32)

    def build_interval_matrices(self, row_weights: ByRow) -> tuple[Any, Any]:
        """Return sparse matrices by row and by patient: -weight at `start`, +weight at `stop`.

        A product with `accumulate_sets(x)` is the weighted sum of `x` over the survived risk sets.
        """
        from scipy.sparse import csr_array  # slow to import

        entries = np.column_stack([-row_weights, row_weights]).ravel()
        by_row, by_patient = (
            csr_array((entries, self.intervals.ravel(), 2 * x), (len(x) - 1, self.set_count + 1))
            for x in (np.arange(len(row_weights) + 1, dtype=np.int32), self.row_offsets)
        )
        return by_row, by_patient

    def sum_by_patient(self, values: ByRow) -> ByPatient:
        return np.bincount(self.patient_indices, values, self.patient_count)

    def sum_events(self, values: Float[np.ndarray, " events"]) -> BySet:
        return np.bincount(self.event_sets, values, self.set_count)


def accumulate_sets(values: BySet) -> Float[np.ndarray, " sets+1"]:
    return np.append(0, values.cumsum())


def sum_survivors(interval_matrix: Any, values: np.ndarray) -> BySet:
    """Sum the weighted `values` over each risk set's survivors."""
    return (interval_matrix.T @ values)[:0:-1].cumsum()[::-1]


@dataclass(frozen=True)
class RegressionDesign:
    """`patient_features` are constant in time, and are stored once for all of a patient's rows."""

    risk_sets: RiskSets
    patient_features: Features
    row_features: Features

    @cached_property
    def penalties(self) -> Coefficients:
        return np.append(self.patient_features.penalties, self.row_features.penalties)

    def multiply_coefficients(self, coefficients: Coefficients) -> ByRow:
        constant, varying = np.split(coefficients, [len(self.patient_features.penalties)])
        by_patient = constant @ self.patient_features.values
        return by_patient[self.risk_sets.patient_indices] + varying @ self.row_features.values

    def sum_features(self, row_weights: ByRow) -> Coefficients:
        constant = self.patient_features.values @ self.risk_sets.sum_by_patient(row_weights)
        return np.append(constant, self.row_features.values @ row_weights)

    def compute_gram_matrix(self, row_weights: ByRow) -> Float[np.ndarray, "columns columns"]:
        sets, constant = self.risk_sets, self.patient_features.values
        weighted = self.row_features.values * row_weights
        cross = np.array([constant @ sets.sum_by_patient(x) for x in weighted])
        cross = cross.reshape(len(weighted), len(constant))
        return np.block(
            [
                [(constant * sets.sum_by_patient(row_weights)) @ constant.T, cross.T],
                [cross, weighted @ self.row_features.values.T],
            ]
        )


class Profile(NamedTuple):
    """The penalised log-likelihood at `coefficients`, with the baseline at its maximum."""

    coefficients: Coefficients
    relative_hazards: ByRow
    baseline: BySet
    survivor_totals: BySet
    row_intervals: Any
    patient_intervals: Any
    log_likelihood: float


@dataclass(frozen=True)
class HazardRegression:
    """A profile with its derivatives. The baseline's are with respect to its logarithm.

    `information` is the profile likelihood's, and `set_means` are the features' means in each risk
    set, weighted by the observed information.
    """

    design: RegressionDesign
    profile: Profile
    row_scores: ByRow
    event_scores: Float[np.ndarray, " events"]
    set_information: BySet
    set_means: Float[np.ndarray, "columns sets"]
    information: Float[np.ndarray, "columns columns"]

    @cached_property
    def gradient(self) -> Coefficients:
        penalty = self.design.penalties * self.profile.coefficients
        return self.design.sum_features(self.row_scores) - penalty

    @cached_property
    def newton_step(self) -> Coefficients:
        return np.linalg.solve(self.information, self.gradient)

    @property
    def converged(self) -> bool:
        return bool(self.gradient @ self.newton_step < NEWTON_TOLERANCE)

    def compute_influence(self, by_log_baseline: BySet, by_coefficient: Coefficients) -> ByPatient:
        """Return each patient's influence on a statistic that has these derivatives."""
        sets, profile = self.design.risk_sets, self.profile
        direction = np.linalg.solve(
            self.information, by_coefficient - self.set_means @ by_log_baseline
        )
        set_direction = by_log_baseline / self.set_information - direction @ self.set_means
        by_row = self.row_scores * self.design.multiply_coefficients(direction)
        by_row[sets.event_rows] += self.event_scores * set_direction[sets.event_sets]
        expected = profile.patient_intervals @ accumulate_sets(profile.baseline * set_direction)
        return sets.sum_by_patient(by_row) - expected


def fit_hazard_regression(design: RegressionDesign) -> HazardRegression:
    """Maximise the concave penalised likelihood by Newton's method with step halving."""
    fit = _differentiate_profile(design, _compute_profile(design, np.zeros(len(design.penalties))))
    for _ in range(MAX_ITERATIONS):
        if fit.converged:
            break
        largest_change = np.abs(design.multiply_coefficients(fit.newton_step)).max()
        step = fit.newton_step * min(1, MAX_STEP / largest_change)
        threshold = fit.profile.log_likelihood - 1e-12 * abs(fit.profile.log_likelihood)
        for _ in range(MAX_ITERATIONS):
            candidate = _compute_profile(design, fit.profile.coefficients + step)
            if candidate.log_likelihood >= threshold:
                break
            step = step / 2
        else:
            break
        fit = _differentiate_profile(design, candidate)
    return fit


def _compute_profile(design: RegressionDesign, coefficients: Coefficients) -> Profile:
    sets = design.risk_sets
    with np.errstate(all="ignore"):  # a NaN log-likelihood makes the caller halve its step
        relative_hazards = np.exp(design.multiply_coefficients(coefficients))
        row_intervals, patient_intervals = sets.build_interval_matrices(relative_hazards)
        totals = sum_survivors(patient_intervals, np.ones(sets.patient_count))
        at_events = relative_hazards[sets.event_rows]
        baseline = _solve_baseline(sets, at_events, totals)
        log_likelihood = np.log(-np.expm1(-baseline[sets.event_sets] * at_events)).sum()
        log_likelihood -= baseline @ totals + design.penalties @ coefficients**2 / 2
    intervals = (row_intervals, patient_intervals)
    return Profile(coefficients, relative_hazards, baseline, totals, *intervals, log_likelihood)


def _solve_baseline(sets: RiskSets, at_events: np.ndarray, survivor_totals: BySet) -> BySet:
    """Solve `sum(r / expm1(baseline * r)) = survivor_totals` over each risk set's events.

    The left side is log-convex and the start is a lower bound, so Newton's method is monotone.
    """
    event_counts = np.bincount(sets.event_sets, minlength=sets.set_count)
    baseline = event_counts / (survivor_totals + sets.sum_events(at_events) / 2)
    for _ in range(MAX_ITERATIONS):
        scores, curvatures = _differentiate_events(baseline[sets.event_sets] * at_events)
        totals = sets.sum_events(scores)
        step = np.log(totals / (baseline * survivor_totals))
        step *= totals / (totals + sets.sum_events(curvatures))
        baseline = baseline * (1 + step)
        if not np.abs(step).max() > BASELINE_TOLERANCE:
            break
    return baseline


def _differentiate_events(hazards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and minus the second derivative of log(1 - exp(-hazard)) by log(hazard)."""
    hazards = hazards.clip(max=MAX_EXPONENT)
    scores = hazards / np.expm1(hazards)
    return scores, scores * (hazards + scores - 1)


def _differentiate_profile(design: RegressionDesign, profile: Profile) -> HazardRegression:
    sets, baseline = design.risk_sets, profile.baseline
    event_scores, event_curvatures = _differentiate_events(
        baseline[sets.event_sets] * profile.relative_hazards[sets.event_rows]
    )
    row_curvatures = profile.row_intervals @ accumulate_sets(baseline)
    row_scores = -row_curvatures
    row_scores[sets.event_rows] += event_scores
    row_curvatures[sets.event_rows] += event_curvatures
    set_information = baseline * profile.survivor_totals + sets.sum_events(event_curvatures)
    blocks = (
        (design.patient_features, profile.patient_intervals, sets.patient_indices[sets.event_rows]),
        (design.row_features, profile.row_intervals, sets.event_rows),
    )
    set_sums = [
        baseline * sum_survivors(intervals, column)
        + sets.sum_events(event_curvatures * column[event_indices])
        for features, intervals, event_indices in blocks
        for column in features.values
    ]
    cross = np.array(set_sums).reshape(len(set_sums), sets.set_count)
    set_means = cross / set_information
    information = design.compute_gram_matrix(row_curvatures) - cross @ set_means.T
    information += np.diag(design.penalties)
    return HazardRegression(
        design, profile, row_scores, event_scores, set_information, set_means, information
    )
