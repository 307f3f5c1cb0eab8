"""Whether the wait for the next visit depends on what the record so far says about a marker.

It is a Cox model's score test for the waits, with a baseline for each number of visits so far, so
that any common schedule passes. Its variance allows for patients who simply come more often.
"""

from collections.abc import Iterator
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjm.checking.tests import DECIMALS, Test
from jaxjm.design.records import Study
from jaxjm.explaining.predictive import Belief
from jaxjm.fitting.verification import get_integration_flags
from jaxjm.kernels import Model, Patients
from jaxjm.scoring.batches import Batches, Rows
from jaxjm.scoring.plans import Plan

MOST_BASELINES = 30
MAX_STEPS, LEAST_INFORMATION = 20, 1e-6


class Waits(NamedTuple):
    """After each visit. A patient's last one is cut short by the end of follow-up."""

    who: Int[np.ndarray, " visits"]
    times: Float[np.ndarray, " visits"]
    is_complete: Bool[np.ndarray, " visits"]
    strata: list[tuple[np.ndarray, np.ndarray]]  # the rows of each, and the ranks of their lengths

    @staticmethod
    def of(study: Study) -> "Waits":
        who, times = study.histories.visits()
        entered = times >= study.cohort.entries[who]
        who, times = who[entered], times[entered]
        is_complete = np.diff(who, append=-1) == 0
        lengths = np.where(is_complete, np.roll(times, -1), study.ended[who]) - times
        return Waits(who, times, is_complete, _strata(who, lengths.clip(0)))

    def score(self, x: Float[np.ndarray, " visits"], slope: float) -> tuple[np.ndarray, float]:
        """Each patient's part in a covariate's score, and the information, with Breslow's ties."""
        parts, information = np.zeros(len(x)), 0.0
        for rows, ties in self.strata:
            own, came, rate = x[rows], self.is_complete[rows], np.exp(slope * x[rows])
            sums = (np.bincount(ties, rate * own**power) for power in range(3))
            waiting, first, second = (by_tie[::-1].cumsum()[::-1] for by_tie in sums)
            arrivals, mean = np.bincount(ties, came), first / waiting
            hazard = arrivals / waiting
            expected = own * hazard.cumsum()[ties] - (hazard * mean).cumsum()[ties]
            parts[rows] = came * (own - mean[ties]) - rate * expected
            information += arrivals @ (second / waiting - mean**2)
        return np.bincount(self.who, parts), information


def _strata(who: np.ndarray, lengths: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    counts = (np.arange(len(who)) - np.searchsorted(who, who)).clip(max=MOST_BASELINES)
    lengths = np.round(lengths / (lengths.max(initial=0) or 1), DECIMALS)
    members = (np.flatnonzero(counts == k) for k in np.unique(counts))
    return [(rows, np.unique(lengths[rows], return_inverse=True)[1]) for rows in members]


def visit_intensity(
    model: Model, study: Study, waits: Waits, plan: Plan, progress: bool | None
) -> Iterator[tuple[dict[str, Any], Test, int]]:
    """For each marker with random effects: its row, its test, and the flags of its integrals."""
    has_converged = np.ones(len(waits.who), bool)
    departures = np.full((len(model.markers), len(waits.who)), np.nan)

    def work(rows: Rows, patients: Patients) -> None:
        belief = Belief.at(model, patients, waits.times[rows], plan)
        has_converged[rows] = belief.settled
        for k, own in enumerate(departures):
            own[rows] = belief.forecast(k, waits.times[None, rows]).departure[0]

    batches = Batches.repeating(study.histories, plan, waits.who)
    batches.each(work, 4 * plan.n_curves, "Visits", progress)
    for name, marker, x in zip(study.design.markers, model.markers, departures, strict=True):
        if marker.random:
            flags = int(np.bitwise_or.reduce(get_integration_flags(np.isnan(x), has_converged)))
            yield *_result(name, waits, (x - x.mean()) / (x.std() or 1) if len(x) else x), flags


def _result(name: str, waits: Waits, x: np.ndarray) -> tuple[dict[str, Any], Test]:
    parts, information = waits.score(x, 0)
    variance = parts @ parts if information > LEAST_INFORMATION and len(parts) > 1 else 0.0
    test = Test.of("visit_intensity", name, parts.sum(keepdims=True), np.array([variance]))
    slope, error = _estimate(waits, x) if variance else (np.nan, np.nan)
    ratios = np.exp(slope + NormalDist().inv_cdf(0.975) * error * np.array([0, -1, 1])).tolist()
    row = dict(zip(("rate_ratio", "lower", "upper"), ratios, strict=True))
    return {"marker": name, **row, "p_value": test.p_value}, test


def _estimate(waits: Waits, x: np.ndarray) -> tuple[float, float]:
    """By Newton's method, with its robust standard error. NaN if there is no optimum."""
    slope = 0.0
    for _ in range(MAX_STEPS):
        parts, information = waits.score(x, slope)
        if not information > LEAST_INFORMATION:
            break
        slope += np.clip(step := parts.sum() / information, -0.5, 0.5)
        if abs(step) < 1e-5:
            return slope, float(np.linalg.norm(parts)) / information
    return np.nan, np.nan
