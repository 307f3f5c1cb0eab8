"""What each measurement does to a patient's risks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxjm.execution.tiles import run_tiled
from jaxjm.kernels import Model, OrdinalFamily, Patients
from jaxjm.kernels.influence import gaussian_slopes
from jaxjm.scoring.attempts import tiling_of_records
from jaxjm.scoring.batches import Times, patients_of, times_of
from jaxjm.scoring.plans import Plan
from jaxjm.scoring.refinement import refine

CELLS = 2**19  # measurements left out at a time, times their records' width


class Influence(NamedTuple):
    """Of one marker's measurements. `numbers` are by time, by value, and the risk without it."""

    who: Int[np.ndarray, " measurements"]
    slots: Int[np.ndarray, " measurements"]
    numbers: Float[np.ndarray, "3 risks measurements"]
    settled: np.ndarray


def influences(
    model: Model, patients: Patients, times: Times, plan: Plan, summary: Any
) -> Iterator[Influence]:
    """For each marker in turn."""
    slopes = _slopes(model, patients, summary)
    for k, visits in enumerate(patients.visits):
        who, slots = np.nonzero(visits.mask)
        numbers, settled = np.empty((3, len(summary.squares), len(who))), np.ones(len(who), bool)
        numbers[:2] = slopes[k][:, :, slots, who].swapaxes(0, 1)
        step = max(1, CELLS // np.shape(visits.mask)[1])
        for part in (slice(first, first + step) for first in range(0, len(who), step)):
            rest = _without(patients_of(patients, who[part]), k, slots[part])
            found = refine(model, rest, times_of(times, who[part]), plan)
            numbers[2, :, part], settled[part] = found.risk, found.settled
        yield Influence(who, slots, numbers, settled)


def _slopes(model: Model, patients: Patients, summary: Any) -> dict[int, np.ndarray]:
    found = dict(zip(model.family_markers, map(summary.with_risks, summary.slopes), strict=True))
    for k, marker in model.family_markers.items():
        if isinstance(marker.family, OrdinalFamily):  # its levels have no scale
            found[k][:, 1] = np.nan
    if len(found) == len(model.markers):
        return found
    covariances = np.moveaxis(summary.with_risks(summary.products), -1, 0)
    tiling = tiling_of_records(model, patients, len(summary.squares))
    return found | run_tiled(gaussian_slopes, model, (patients, covariances), tiling)


def _without(patients: Patients, k: int, slots: Int[np.ndarray, " patients"]) -> Patients:
    visits = list(patients.visits)
    others = np.arange(np.shape(visits[k].mask)[1]) != slots[:, None]
    visits[k] = replace(visits[k], mask=visits[k].mask & others)
    return replace(patients, visits=tuple(visits))
