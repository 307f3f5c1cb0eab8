"""Summaries of each patient's posterior at a landmark, refined until they stop moving."""

from itertools import count
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjm.execution.tiles import run_tiled
from jaxjm.kernels import Model, Patients, conjugate_summary
from jaxjm.kernels.general import summary as general_summary
from jaxjm.kernels.summary import Summary
from jaxjm.scoring.attempts import rules_on_device, tiling_of_records
from jaxjm.scoring.batches import Times, patients_of, times_of
from jaxjm.scoring.plans import Plan
from jaxjm.scoring.refinement import Refined, alike, climb, refine

# What the step to the last rule may move, which itself is then far nearer than this.
MOMENT_TOLERANCE = 3e-3  # posterior standard deviations
SPREAD_TOLERANCE = 1e-3  # in the standard deviation of a risk
TIME_PACE = 3  # steps for each one on the ladder of time

Rungs = Int[np.ndarray, "ladders patients"]


def summary_on(model: Model, patients: Patients, times: Times, plan: Plan, rungs: Rungs) -> Any:
    """A `Summary` in NumPy arrays, with each patient on their own rungs."""
    groups, parts = alike(rungs), []
    tiling = tiling_of_records(model, patients, len(times))
    for rows in groups:
        common, own = (times, None) if times.shape[1] == 1 else (None, times[:, rows].T)
        shared = (model, rules_on_device(plan, tuple(rungs[:, rows[0]].tolist())), common)
        parts.append(run_tiled(_kernel, shared, (patients_of(patients, rows), own), tiling))
    places = np.argsort(np.concatenate(groups))
    return jax.tree.map(lambda *x: np.concatenate(x, -1).take(places, -1), *parts)


def with_evidence(
    model: Model, patients: Patients, times: Times, plan: Plan
) -> tuple[Refined, Float[np.ndarray, " patients"]]:
    """The risks, and the log of the chance of the record and of no event by the landmark."""
    found = refine(model, patients, times, plan)
    assert found.rungs is not None
    return found, summary_on(model, patients, times, plan, found.rungs).log_evidence


def _kernel(shared: Any, batch: Any) -> Summary:
    (model, rules, common), (patients, own) = shared, batch
    times = common if own is None else own.T
    engine: Any = conjugate_summary if model.is_conjugate else general_summary
    return engine.summarise(model, patients.until(times[0]), times, rules)


def settled_summary(
    model: Model, patients: Patients, times: Times, plan: Plan, rungs: Rungs | None = None
) -> tuple[Any, Bool[np.ndarray, " patients"]]:
    """At least one rung higher on every ladder; and for whom the ladders sufficed."""
    rows = np.arange(np.shape(patients.covariates)[0])
    rungs = np.zeros((len(plan.ladders), len(rows)), np.int8) if rungs is None else rungs
    found, settled = summary_on(model, patients, times, plan, rungs), np.zeros(len(rows), bool)
    for step in count():
        # Time converges much faster than the axes, and would multiply their cost.
        higher = _higher(rungs, plan, with_time=step % TIME_PACE == 0 or len(rungs) == 1)
        if not (moved := (higher != rungs).any(0)).any():
            break
        rows, rungs = rows[moved], higher[:, moved]
        finer = summary_on(model, patients_of(patients, rows), times_of(times, rows), plan, rungs)
        again = _differ(jax.tree.map(lambda x, rows=rows: x.take(rows, -1), found), finer)
        for whole, part in zip(jax.tree.leaves(found), jax.tree.leaves(finer), strict=True):
            whole[..., rows] = part
        settled[rows], rows, rungs = ~again, rows[again], rungs[:, again]
    return found, settled


def _higher(rungs: Rungs, plan: Plan, *, with_time: bool) -> Rungs:
    higher, jumps = rungs.copy(), np.append(np.ones(len(rungs) - 1, int), with_time)
    for rows in alike(rungs):
        own = climb(tuple(rungs[:, rows[0]].tolist()), jumps, plan)
        higher[:, rows] = np.array(own)[:, None]
    return higher


def _differ(coarse: Any, fine: Any) -> Bool[np.ndarray, " patients"]:
    """A failure does not differ: a finer rule would not mend it."""
    covariance = fine.covariance
    spread = np.sqrt(np.abs(covariance.diagonal().T)) + 1e-4 * np.abs(fine.mean) + 1e-100
    return (
        (np.abs(fine.mean - coarse.mean) > MOMENT_TOLERANCE * spread).any(0)
        | (
            np.abs(covariance - coarse.covariance) > MOMENT_TOLERANCE * spread * spread[:, None]
        ).any((0, 1))
        | (np.abs(fine.risk_sd - coarse.risk_sd) > SPREAD_TOLERANCE).any(0)
    )
