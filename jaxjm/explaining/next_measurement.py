"""How far one more measurement is expected to narrow each risk's spread over trajectories.

By the law of total variance, it removes the variance of the risks that its values would give.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxjm.explaining.predictive import Belief, has_discrete_values, next_extra
from jaxjm.kernels import Patients, Visits
from jaxjm.scoring.batches import Rows, Times, arranged, in_order, times_of
from jaxjm.scoring.cohort import Scores
from jaxjm.scoring.plans import Plan
from jaxjm.scoring.question import Question
from jaxjm.scoring.refinement import refine
from jaxjm.scoring.summaries import settled_summary, with_evidence
from jaxjm.tables.results import Flag, Labels, long_table

# The normal scores of the values that are tried. Counts need more, so that none is stepped over.
GAUSSIAN_SCORES, FAMILY_SCORES = np.linspace(-5, 5, 17), np.linspace(-3.6, 3.6, 37)


class _Foreseen(Visits):
    """Visits of which none is set aside, though the last is after the landmark."""

    def until(self, landmark: Any) -> Visits:
        return self


def next_measurement(
    question: Question, delays: Float[np.ndarray, " delays"], plan: Plan, progress: bool | None
) -> Any:
    """A row per patient, marker, delay, event and horizon."""
    model, shape, (times, places) = question.known.model, question.shape, in_order(question.times)
    extras = [next_extra(model, k, own) for k, own in enumerate(question.histories.markers)]
    scores, spread, settled = Scores.missing(shape), np.full(shape, np.nan), np.ones(shape[0], bool)
    removed = np.full((len(model.markers), len(delays), *shape), np.nan)

    def work(rows: Rows, patients: Patients) -> None:
        own = times_of(times, rows)
        scored = refine(model, patients, own, plan)
        summary, settled[rows] = settled_summary(model, patients, own, plan, scored.rungs)
        scores.store(rows, scored, places)
        spread[rows] = arranged(summary.risk_sd, places)
        belief = Belief(model, patients, summary.mean, summary.covariance, settled[rows])
        for k, d in np.ndindex(removed.shape[:2]):
            found, fine = _variance_of_risk(belief, k, own, delays[d], extras[k][rows], plan)
            removed[k, d, rows], settled[rows] = arranged(found, places), settled[rows] & fine

    question.batches(plan).each(work, 2 * plan.n_curves * len(times), "Trying values", progress)
    answer = question.flagged(scores, plan.tolerance, [spread])
    flags = answer.flags | Flag.TOLERANCE_NOT_MET.where(~settled[:, None, None])
    # Where the two are nearly equal, as for a risk of nearly 0, rounding can order them wrongly.
    share = np.moveaxis((removed / np.where(spread > 0, spread**2, np.inf)).clip(max=1), 2, 0)
    share, spread = np.where(np.isnan(spread)[:, None, None], np.nan, share), spread[:, None, None]
    windows = {
        name: x if isinstance(x, Labels) else x[:, None, None]
        for name, x in question.windows().items()
    }
    return long_table(
        question.cohort,
        np.arange(shape[0]).reshape(-1, 1, 1, 1, 1),
        marker=Labels.along(question.known.design.markers, 3),
        delay=delays[:, None, None],
        **windows,
        risk=answer.risk[:, None, None],
        risk_sd=spread,
        risk_sd_after=spread * np.sqrt(1 - share),
        variance_removed=share,
        flag=Labels.of_flags(flags[:, None, None]),
    )


def _variance_of_risk(
    belief: Belief, k: int, times: Times, delay: float, extra: np.ndarray, plan: Plan
) -> tuple[Float[np.ndarray, "risks patients"], np.ndarray]:
    """Over the values of marker k that long after the landmark; and who settled at them all."""
    model, when = belief.model, times[0] + delay
    scores = FAMILY_SCORES if k in model.family_markers else GAUSSIAN_SCORES
    values = belief.measurement(k, belief.forecast(k, when[None]), scores, extra)[1][:, 0]
    widths = _widths(values, is_discrete=has_discrete_values(model, k))
    # Counts repeat, and each distinct set of values is scored once.
    firsts = np.flatnonzero(np.append(True, (values[1:] != values[:-1]).any(1)))
    tried = (_with_measurement(belief.patients, k, when, y, extra) for y in values[firsts])
    results, log_evidence = zip(*(with_evidence(model, x, times, plan) for x in tried), strict=True)
    weights = np.add.reduceat(widths, firsts) * np.exp(log_evidence - np.max(log_evidence, 0))
    risks, weights = np.array([x.risk for x in results]), (weights / weights.sum(0))[:, None]
    variance = (weights * (risks - (weights * risks).sum(0)) ** 2).sum(0)
    return variance, np.all([x.settled for x in results], 0)


def _widths(values: Float[np.ndarray, "values patients"], *, is_discrete: bool) -> np.ndarray:
    """How much of the line each increasing value stands for."""
    ends = values[:1] - is_discrete / 2, values[-1:] + is_discrete / 2
    return np.diff(np.vstack([ends[0], (values[1:] + values[:-1]) / 2, ends[1]]), axis=0)


def _with_measurement(
    patients: Patients, k: int, time: np.ndarray, value: np.ndarray, extra: np.ndarray
) -> Patients:
    """Every marker gains a slot, so that all share one compiled kernel."""

    def extended(own: Visits, is_measured: bool) -> Visits:
        pairs: Any = zip(
            (own.times, own.values, own.mask, own.extra),
            (time, value, is_measured, extra),
            strict=True,
        )
        columns: list[Any] = [
            old if old is None else np.column_stack([old, np.broadcast_to(new, len(value))])
            for old, new in pairs
        ]
        return _Foreseen(*columns)

    return replace(
        patients, visits=tuple(extended(x, j == k) for j, x in enumerate(patients.visits))
    )
