"""Measures of risks against outcomes, each with every patient's influence on it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxjm.logistic import logistic_regression
from jaxjm.validation.censoring import ByPatient, Window

LEAST_RISK = 1e-10  # how near 0 or 1 a risk is taken to be, for its log-odds


class Measure(NamedTuple):
    """`reason` is for a NaN, which has no influences, or a caveat. A share has a group's `size`."""

    value: float
    influence: ByPatient | None
    reason: str = ""
    size: float | None = None

    @staticmethod
    def undefined(reason: str) -> "Measure":
        return Measure(np.nan, None, reason)

    def standard_error(self) -> float:
        if self.influence is None or len(self.influence) < 2:
            return np.nan
        return float(np.sqrt(self.influence.var(ddof=1) / len(self.influence)))

    def interval(self, z: float, error: float) -> tuple[float, float]:
        """Wald's; or Wilson's for a share, which has a width at 0 and 1 too."""
        value = self.value
        if self.size is None:
            return value - z * error, value + z * error
        spread = value * (1 - value)
        pull = z**2 * (error**2 / spread if spread > 1e-12 else 1 / self.size)
        reach = np.sqrt(max(0, pull * spread + pull**2 / 4))
        return (value + pull / 2 - reach) / (1 + pull), (value + pull / 2 + reach) / (1 + pull)

    def __sub__(self, other: "Measure") -> "Measure":
        # A caveat on one side alone would pass for a difference.
        if self.influence is None or other.influence is None or self.reason != other.reason:
            return Measure.undefined(self.reason or other.reason)
        return Measure(self.value - other.value, self.influence - other.influence, self.reason)


class Trial(NamedTuple):
    """One event's risks and cases within one window, in the order of its follow-up."""

    window: Window
    risk: ByPatient
    cases: Bool[np.ndarray, " patients"]

    @property
    def case_weights(self) -> ByPatient:
        return self.window.weights * self.cases

    @property
    def control_weights(self) -> ByPatient:
        """A competing event makes a control."""
        return self.window.weights * ~self.cases

    @property
    def lack(self) -> str:
        """Which of the two outcomes nobody had, if either."""
        if not self.cases.any():
            return "no_events"
        return "" if self.control_weights.any() else "no_controls"

    def mean(self, terms: ByPatient) -> Measure:
        """Of terms that are weighted already."""
        return Measure(float(terms.mean()), self.window.influence(terms))

    def share(self, weights: ByPatient, chosen: np.ndarray, reason: str) -> Measure:
        """Of the weights, that which the chosen patients have."""
        if not (total := weights.mean()):
            return Measure.undefined(reason)
        value = float((weights * chosen).mean() / total)
        influence = self.window.influence(weights * (chosen - value) / total)
        return Measure(value, influence, size=weights.sum() ** 2 / (weights @ weights))


def auc(trial: Trial) -> Measure:
    """The chance that a case has a higher risk than a control. A tie counts half."""
    if reason := trial.lack:
        return Measure.undefined(reason)
    order = np.argsort(trial.risk)
    risk, weights, cases = trial.risk[order], trial.window.weights[order], trial.cases[order]
    ties = np.cumsum(np.append(False, risk[1:] != risk[:-1]))
    of_cases, of_controls = (np.bincount(ties, weights * x) for x in (cases, ~cases))
    totals = of_cases.sum(), of_controls.sum()
    below = (of_controls.cumsum() - of_controls / 2) / totals[1]
    above = 1 - (of_cases.cumsum() - of_cases / 2) / totals[0]
    value = float(of_cases @ below / totals[0])
    by_tie = np.column_stack([(above - value) / totals[1], (below - value) / totals[0]])
    terms = np.empty(len(order))
    terms[order] = len(order) * weights * by_tie.ravel()[2 * ties + cases]
    return Measure(value, trial.window.influence(terms))


def brier(trial: Trial) -> Measure:
    return trial.mean(trial.window.weights * (trial.cases - trial.risk) ** 2)


def integrated_brier(horizons: np.ndarray, scores: Iterable[Measure]) -> Measure:
    """The mean Brier score from 0, where it is 0, to the last horizon: by trapezoids."""
    widths = np.diff(horizons, prepend=0) / horizons[-1]
    value, influence = 0.0, np.zeros(1)
    for fraction, score in zip((widths + np.append(widths[1:], 0)) / 2, scores, strict=True):
        value, influence = value + fraction * score.value, influence + fraction * score.influence
    return Measure(float(value), influence)


def observed_over_expected(trial: Trial) -> Measure:
    if not trial.cases.any() or not (expected := trial.risk.mean()):
        return Measure.undefined("constant_risks" if trial.cases.any() else "no_events")
    value = float(trial.case_weights.mean() / expected)
    influence = trial.window.influence(trial.case_weights) - value * trial.risk
    return Measure(value, influence / expected)


def calibration_slope(trial: Trial) -> Measure:
    """Of the outcome's log-odds on the risk's. Below 1, the risks are too extreme."""
    if reason := trial.lack:
        return Measure.undefined(reason)
    risk, weights = trial.risk.clip(LEAST_RISK, 1 - LEAST_RISK), trial.window.weights
    log_odds = np.log(risk / (1 - risk))
    if np.ptp(log_odds[weights > 0]) < 1e-6:
        return Measure.undefined("constant_risks")
    centre, spread = log_odds.mean(), log_odds.std()
    features = np.stack([np.ones(len(risk)), (log_odds - centre) / spread])
    # Starting from perfect calibration saves steps. Far from it, Newton's method needs zeros.
    fit = logistic_regression(features, trial.cases, weights, np.array([centre, spread]))
    if (fit := fit or logistic_regression(features, trial.cases, weights)) is None:
        return Measure.undefined("perfect_separation")
    terms = np.linalg.pinv(fit.information)[1] / spread @ features * fit.residuals
    return Measure(float(fit.coefficients[1] / spread), trial.window.influence(terms))


def net_benefit(trial: Trial, threshold: float, *, treat_all: bool = False) -> Measure:
    """Of treating those whose risk is at least the threshold."""
    odds = threshold / (1 - threshold)
    gains = trial.window.weights * ((1 + odds) * trial.cases - odds)
    return trial.mean(gains if treat_all else gains * (trial.risk >= threshold))
