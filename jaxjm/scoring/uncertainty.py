"""Risks averaged over the parameters' draws, from a few evaluations and a control variate.

The log-odds of a risk is nearly linear in the parameters. A rule's points give that line, whose
moments over all the draws are cheap, and so correct the rule. Each patient climbs to larger rules
on the strength of their own error alone.
"""

from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.polynomial import hermite_e

from jaxjm.errors import check_level
from jaxjm.kernels.methods import Enumeration
from jaxjm.kernels.records import Patients
from jaxjm.logistic import expit
from jaxjm.scoring.batches import patients_of, times_of
from jaxjm.scoring.parameter_rules import ParameterRule, ParameterRules
from jaxjm.scoring.plans import SMALLEST_TOLERANCE, Plan
from jaxjm.scoring.refinement import Refined, refine

DEFAULT_TOLERANCE, INNER_SHARE = 2e-3, 0.5  # the most that the random effects may take
CELLS, CACHED_CELLS = 2**22, 2**16
MARGIN, BEYOND_QUADRATIC, BEYOND_SERIES = 4.0, 0.3, 0.3
NODES, WEIGHTS = hermite_e.hermegauss(32)
# The normal density, and the terms that skewness and kurtosis add to it.
SERIES = hermite_e.hermevander(NODES, 4).T[[0, 3, 4]] * WEIGHTS / WEIGHTS.sum() / [[1], [6], [24]]


class Average(NamedTuple):
    risk: Float[np.ndarray, " risks"]
    error: Float[np.ndarray, " risks"]
    lower: Float[np.ndarray, " risks"]
    upper: Float[np.ndarray, " risks"]


class Averaging(NamedTuple):
    """`plan` is for each evaluation, and `tolerance` for the average."""

    rules: ParameterRules
    plan: Plan
    tolerance: float
    level: float

    @staticmethod
    def of(rules: ParameterRules, plan: Plan, tolerance: float | None, level: float) -> "Averaging":
        """`plan` has checked the tolerance."""
        check_level(level)
        tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
        if plan.adaptive or isinstance(plan.method, Enumeration):
            least = SMALLEST_TOLERANCE[plan.dtype.name]
            plan = replace(plan, tolerance=max(INNER_SHARE * tolerance, least))
        return Averaging(rules, plan, tolerance, level)

    def __call__(self, patients: Patients, times: Float[np.ndarray, "times #patients"]) -> Refined:
        n, n_risks = (
            np.shape(patients.covariates)[0],
            len(self.rules.flat.like.events) * (len(times) - 1),
        )
        found, settled, rows = np.empty((4, n_risks, n)), np.zeros(n, bool), np.arange(n)
        for size in self.rules.sizes:
            step, again = max(1, CELLS // (size * n_risks)), []
            for part in np.split(rows, range(step, len(rows), step)):
                found[..., part], settled[part], coarse = self._by(
                    self.rules[size], patients_of(patients, part), times_of(times, part)
                )
                again.append(part[coarse])
            if not len(rows := np.concatenate(again)):
                break
        return Refined(found[0], found[1], settled, (found[2], found[3]))

    def _by(self, rule: ParameterRule, patients: Patients, times: np.ndarray) -> tuple:
        """The average, who settled under every model, and for whom the rule is too coarse."""
        results = (refine(model, patients, times, self.plan)[:3] for model in rule.models)
        risks, errors, settled = map(np.stack, zip(*results, strict=True))
        flat = risks.reshape(len(risks), -1)
        if len(risks) == len(self.rules.draws):
            ends = np.quantile(flat, [(1 - self.level) / 2, (1 + self.level) / 2], axis=0)
            found = np.array(Average(flat.mean(0), np.zeros(flat.shape[1]), *ends))
        else:
            step = max(1, CACHED_CELLS // len(risks))
            parts = np.split(flat, range(step, flat.shape[1], step), axis=1)
            found = np.hstack(
                [_corrected(x, rule.points, self.rules.population, self.level) for x in parts]
            )
        found = found.reshape(4, *risks.shape[1:])
        errors = errors.mean(0)
        coarse = (found[1] + np.fmin(errors, self.plan.tolerance) > self.tolerance).any(0)
        found[1] += errors
        return found, settled.all(0), coarse


def _corrected(
    risks: Float[np.ndarray, "points risks"],
    points: np.ndarray,
    population: np.ndarray,
    level: float,
) -> Average:
    (n, n_axes), bounded = points.shape, risks.clip(1e-100, 1 - 1e-12)
    log_odds = np.log(bounded / (1 - bounded))
    centre = log_odds.mean(0)
    slopes = points.T @ (log_odds := log_odds - centre) / n
    line, spread = points @ slopes, np.linalg.norm(slopes, axis=0)
    third, fourth = _moments_along(population, slopes / np.where(spread > 0, spread, 1))
    plain, skewed, peaked = SERIES @ expit(centre + NODES[:, None] * spread)
    rest, bend = risks - expit(centre + line), log_odds - line
    risk = rest.mean(0) + plain + third * skewed + (fourth - 3) * peaked

    # The rule is exact for the part of the rest that is quadratic in the parameters.
    variance, bent = rest.var(0), np.maximum((bend**2).mean(0), 1e-300)
    inexact = variance - (1 - BEYOND_QUADRATIC**2) * (rest * bend).mean(0) ** 2 / bent
    error = MARGIN * np.sqrt(inexact.clip(0) / (n - n_axes - 1))
    error += BEYOND_SERIES * np.abs((fourth - 3) * peaked)

    # Cornish and Fisher's quantiles, with the line as a control variate for the skewness too.
    width, z = log_odds.std(0), NormalDist().inv_cdf((1 + level) / 2)
    cubes = third * spread**3 + _moments(log_odds.T)[0] - _moments(line.T)[0]
    shift = (cubes / np.maximum(width**3, 1e-300)).clip(-3 / z, 3 / z) * (z**2 - 1) / 6
    lower, upper = (expit(centre + width * (shift + side)) * risks.any(0) for side in (-z, z))
    return Average(risk.clip(risks.min(0), risks.max(0)), error, lower, upper)


def _moments_along(
    population: Float[np.ndarray, "draws axes"], directions: Float[np.ndarray, "axes risks"]
) -> Float[np.ndarray, "2 risks"]:
    step, columns = max(1, CACHED_CELLS // len(population)), np.ascontiguousarray(population.T)
    parts = np.split(directions.T, range(step, directions.shape[1], step))
    return np.hstack([_moments(part @ columns) for part in parts])


def _moments(x: Float[np.ndarray, "risks draws"]) -> Float[np.ndarray, "2 risks"]:
    """The third and the fourth."""
    square = x * x
    return np.array([np.vecdot(square, x), np.vecdot(square, square)]) / x.shape[1]
