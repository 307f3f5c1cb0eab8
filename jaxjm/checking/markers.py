"""Each measurement against its forecast from the record before it.

Under the model these residuals have mean 0 and variance 1 and are uncorrelated, however informative
the dropout: each forecast knows that the patient was still there.
"""

from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from jaxjm.checking.tests import Test, grouped
from jaxjm.design.ragged import Histories, Ragged
from jaxjm.design.records import Study
from jaxjm.execution.tiles import Tiling, run_tiled
from jaxjm.explaining.predictive import Belief
from jaxjm.fitting.verification import get_integration_flags
from jaxjm.kernels import Model, Patients, forecast
from jaxjm.scoring.batches import Batches, Rows
from jaxjm.scoring.plans import Plan
from jaxjm.tables.cohort import Cohort

FALSE_ALARMS = 0.05  # the chance of any outlier of a marker, under the model
MOST_VISITS_APART, N_LAGS = 10, 8
LEAST_TAIL = 1e-15
MOST_ROUNDS = 10  # of setting outliers aside

ByMeasurement = Float[np.ndarray, " measurements"]


class Residuals(NamedTuple):
    """Of one marker, in order of patient and time. A patient's first has no gap."""

    who: Int[np.ndarray, " measurements"]
    visit_time: ByMeasurement
    gap: ByMeasurement
    value: ByMeasurement
    expected: ByMeasurement
    residual: ByMeasurement
    outlier: Bool[np.ndarray, " measurements"]
    flags: Int[np.ndarray, " measurements"]

    def tests(self, name: str) -> Iterator[Test]:
        """Outliers are counted apart, and would swamp the rest."""
        from scipy.special import bdtrc  # slow to import

        residual = np.where(self.outlier, np.nan, self.residual)
        for title, along in (("time", self.visit_time), ("gap", self.gap)):
            yield Test.by_groups(f"mean_by_{title}", name, residual, along)
            yield Test.by_groups(f"variance_by_{title}", name, residual**2 - 1, along)
        n, count = max(1, len(residual)), int(self.outlier.sum())
        chance = float(bdtrc(count - 1, n, FALSE_ALARMS / n)) if count else 1.0
        yield Test("outliers", name, count, 0, chance)

    def variogram(self, name: str) -> tuple[list[dict[str, Any]], Test]:
        """By the time between two of a patient's measurements."""
        kept = np.flatnonzero(~self.outlier)
        steps = range(1, MOST_VISITS_APART + 1)
        pairs = np.hstack([np.stack([kept[:-k], kept[k:]]) for k in steps])
        first, second = pairs[:, self.who[pairs[0]] == self.who[pairs[1]]]
        lags = self.visit_time[second] - self.visit_time[first]
        a, b = self.residual[first], self.residual[second]
        groups = grouped(lags, N_LAGS)
        rows: list[dict[str, Any]] = []
        for own in (groups == k for k in np.unique(groups)):
            products, n = (a * b)[own], int(own.sum())
            by_patient = np.bincount(self.who[first][own], products)
            rows.append(
                {
                    "marker": name,
                    "lag": float(lags[own].mean()),
                    "n_pairs": n,
                    "semivariance": float(np.mean((a - b)[own] ** 2) / 2),
                    "expected": float(np.mean((a**2 + b**2)[own]) / 2),
                    "standard_error": float(np.linalg.norm(by_patient) / n),
                }
            )
        gaps = np.array([row["semivariance"] - row["expected"] for row in rows])
        errors = np.array([row["standard_error"] for row in rows])
        return rows, Test.of("variogram", name, gaps, errors**2)


def marker_residuals(
    model: Model, study: Study, plan: Plan, progress: bool | None
) -> list[Residuals]:
    """For each marker. The histories are in time order.

    An outlier would spoil the forecasts after it. So each patient's earliest is set aside, and
    their residuals are worked out again.
    """
    found = [_blank(own) for own in study.histories.markers]
    aside, again = [own.outlier.copy() for own in found], np.ones(study.cohort.size, bool)
    for _ in range(MOST_ROUNDS):
        trusted = study.histories.without(aside)
        for k, own in enumerate(found):
            rows = np.flatnonzero(again[own.who] & ~aside[k])
            own.expected[rows], own.residual[rows], has_converged = _scored(
                model, k, study, trusted, aside[k], rows, plan, progress
            )
            own.flags[rows] = get_integration_flags(np.isnan(own.residual[rows]), has_converged)
            limit = -NormalDist().inv_cdf(FALSE_ALARMS / 2 / max(1, len(own.who)))
            own.outlier[:] = ~(np.abs(own.residual) < limit)
        if not (again := _set_earliest_aside(found, aside, study.cohort.size)).any():
            break
    return found


def _blank(own: Ragged) -> Residuals:
    who = own.owners
    times, (expected, residual) = own.times[: len(who)], np.empty((2, len(who)))
    gaps = np.where(np.diff(who, prepend=-1) == 0, np.diff(times, prepend=0), np.nan)
    flags = np.zeros(len(who), int)
    return Residuals(who, times, gaps, own.values[: len(who)], expected, residual, who < 0, flags)


def _set_earliest_aside(found: list[Residuals], aside: list[np.ndarray], size: int) -> np.ndarray:
    """Returns who had a new outlier."""
    earliest = np.full(size, np.inf)
    new = [x.outlier & ~y for x, y in zip(found, aside, strict=True)]
    for own, rows in zip(found, new, strict=True):
        np.minimum.at(earliest, own.who[rows], own.visit_time[rows])
    for own, rows, chosen in zip(found, new, aside, strict=True):
        chosen |= rows & (own.visit_time == earliest[own.who])
    return earliest < np.inf


def _scored(
    model: Model,
    k: int,
    study: Study,
    trusted: Histories,
    aside: Bool[np.ndarray, " measurements"],
    chosen: Rows,
    plan: Plan,
    progress: bool | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For those measurements of marker k: the forecasts, the residuals, and which converged.

    The forecasts are from the `trusted` records, which lack what has been set `aside`.
    """
    from scipy.special import ndtri  # slow to import

    own = study.histories.markers[k]
    who, times, values = own.owners[chosen], own.times[chosen], own.values[chosen]
    slots = (np.cumsum(~aside) - 1)[chosen] - trusted.markers[k].starts[who]
    landmarks, found = np.maximum(times, study.cohort.entries[who]), np.empty((3, len(who)))
    has_converged = np.ones(len(who), bool)

    def work(rows: Rows, patients: Patients) -> None:
        earlier = _before(patients, k, times[rows], slots[rows])
        conditional = Belief.at(model, earlier, landmarks[rows], plan)
        has_converged[rows] = conditional.settled
        ahead = conditional.forecast(k, times[None, rows])
        if k not in model.family_markers:
            found[:2, rows] = ahead.expected[0], (values[rows] - ahead.expected[0]) / ahead.sd[0]
            return
        extra = np.zeros(len(rows)) if own.extra is None else own.extra[chosen[rows]]
        batch = (ahead.latent[0], ahead.latent_sd[0], extra, values[rows])
        family = model.family_markers[k].family
        found[:, rows] = run_tiled(forecast.ranks, family, batch, Tiling(16, 64, 0))

    Batches.repeating(trusted, plan, who).each(work, 4 * plan.n_curves, "Residuals", progress)
    if k not in model.family_markers:
        return found[0], found[1], has_converged
    # A count has a range of ranks, and takes one at random.
    rank = found[1] + (found[2] - found[1]) * _uniform(study.cohort, own.owners, k)[chosen]
    return found[0], ndtri(rank.clip(LEAST_TAIL, 1 - LEAST_TAIL)), has_converged


def _uniform(cohort: Cohort, who: np.ndarray, k: int) -> ByMeasurement:
    """The same numbers whatever the order of the patients, and not those of a simulation's seed."""
    found = np.empty(len(who))
    order = np.argsort(pc.rank(cohort.ids).to_numpy()[who], kind="stable")
    found[order] = np.random.default_rng([*b"residuals", k]).random(len(who))
    return found


def _before(patients: Patients, k: int, times: np.ndarray, slots: np.ndarray) -> Patients:
    """With marker k's earlier slots, and the other markers' earlier times."""
    earlier = [own.times < times[:, None] for own in patients.visits]
    earlier[k] = np.arange(earlier[k].shape[1]) < slots[:, None]
    pairs = zip(patients.visits, earlier, strict=True)
    return replace(patients, visits=tuple(replace(own, mask=own.mask & x) for own, x in pairs))
