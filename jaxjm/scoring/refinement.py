"""Error control: a cheap rule for everyone, then finer ones for the patients who need them.

Each patient climbs the plan's ladders on the strength of their own errors alone, so a risk never
depends on who else is scored.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients
from jaxjm.scoring.attempts import attempts_for
from jaxjm.scoring.jumps import MAX_JUMP, decode_jumps
from jaxjm.scoring.plans import Plan


class Refined(NamedTuple):
    """`settled` is false where the ladders ran out before the tolerance was met."""

    risk: Float[np.ndarray, "events*horizons patients"]
    error: Float[np.ndarray, "events*horizons patients"]
    settled: Bool[np.ndarray, " patients"]
    bounds: tuple[Float[np.ndarray, "events*horizons patients"], ...] = ()
    rungs: Int[np.ndarray, "ladders patients"] | None = None


def refine(
    model: Model, patients: Patients, times: Float[np.ndarray, "times #patients"], plan: Plan
) -> Refined:
    """Risks from `times[0]` to each later time, for a flat batch of patients.

    They are NumPy arrays, unless the patients' arrays are JAX's.
    """
    attempts, first = attempts_for(model, patients, times, plan), (0,) * len(plan.ladders)
    reached = np.zeros((len(first), np.shape(patients.covariates)[0]), np.int8)
    queues: dict[tuple[int, ...], list[np.ndarray]] = {}
    rungs, rows = first, None
    while True:
        for higher, members in _next_rungs(rungs, attempts.on(rungs, rows), plan):
            queues.setdefault(higher, []).append(members if rows is None else rows[members])
        if not queues:
            return Refined(**attempts.ledger.kept._asdict(), rungs=reached)
        rungs = min(queues, key=sum)  # cheapest first, so that nobody can join this queue later
        rows = np.sort(np.concatenate(queues.pop(rungs)), kind="stable")
        reached[:, rows] = np.array(rungs)[:, None]


def _next_rungs(
    rungs: tuple[int, ...], codes: Int[np.ndarray, " patients"], plan: Plan
) -> list[tuple[tuple[int, ...], Int[np.ndarray, " _"]]]:
    """Groups patients by the rungs to try next. Those with nowhere to go are left out."""
    again = np.flatnonzero(codes != 0)
    groups = [again[members] for members in _equal(codes[again])]
    strides = np.array([ladder.stride for ladder in plan.ladders])
    jumps = (decode_jumps(codes[own[0]], len(rungs)) for own in groups)
    targets = (climb(rungs, own + -own % strides, plan) for own in jumps)
    return [(to, members) for to, members in zip(targets, groups, strict=True) if to != rungs]


def _equal(keys: Int[np.ndarray, " patients"]) -> list[Int[np.ndarray, " _"]]:
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def alike(columns: Int[np.ndarray, "ladders patients"]) -> list[Int[np.ndarray, " _"]]:
    """The groups of patients whose columns are equal."""
    return _equal(np.ravel_multi_index(tuple(columns), tuple(columns.max(1, initial=0) + 1)))


def climb(rungs: tuple[int, ...], jumps: np.ndarray, plan: Plan) -> tuple[int, ...]:
    """Takes as much of the jumps as the ladders and the budget allow."""
    for most in range(MAX_JUMP, 0, -1):
        steps = zip(rungs, np.minimum(jumps, most).tolist(), plan.ladders, strict=True)
        higher = tuple(min(rung + jump, len(ladder.counts) - 1) for rung, jump, ladder in steps)
        if plan.affordable(higher):
            return higher
    return rungs
