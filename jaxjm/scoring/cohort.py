"""Scores a whole cohort, from arrays or from batches of records."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool, Float

from jaxjm.design.coding import MAX_VISITS
from jaxjm.errors import ArgumentError, are_times, checked_times, listing
from jaxjm.execution.devices import Devices, chosen_devices, devices_holding, on_cpu, using
from jaxjm.execution.sharding import placed
from jaxjm.kernels.batching import comparable
from jaxjm.kernels.methods import AbstractMethod
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients
from jaxjm.scoring.batches import Batches, Times, arranged, in_float64, in_order, times_of
from jaxjm.scoring.plans import Plan, make_plan
from jaxjm.scoring.refinement import Refined, refine
from jaxjm.scoring.uncertainty import Averaging

AVERAGING_COST = 8  # less than its evaluations, each of which needs a large batch to be fast


class Scores(NamedTuple):
    """Risks, NaN on numerical failure, and their estimated errors.

    `settled` is false for a patient whose risks failed or did not reach the tolerance.
    """

    risk: Float[np.ndarray, "patients events horizons"]
    error: Float[np.ndarray, "patients events horizons"]
    settled: Bool[np.ndarray, " patients"]

    @staticmethod
    def missing(shape: tuple[int, int, int]) -> "Scores":
        return Scores(np.full(shape, np.nan), np.full(shape, np.nan), np.zeros(shape[0], bool))

    def store(self, rows: np.ndarray, found: Refined, places: np.ndarray) -> None:
        """`places` are those of `in_order`."""
        self.risk[rows], self.error[rows] = (arranged(x, places) for x in found[:2])
        self.settled[rows] = found.settled


def score(
    model: Model,
    patients: Patients,
    landmark: Float[ArrayLike, "..."],
    horizons: Sequence[float] | Float[ArrayLike, " horizons"],
    *,
    tolerance: float | None = None,
    method: str | AbstractMethod = "adaptive",
    precision: str = "float64",
    device: Devices = None,
    progress: bool | None = None,
) -> Scores:
    """Risks from arrays with one leading axis of patients: `predict` without the tables.

    `landmark` is one time or one per patient. The options are those of `predict`. Arrays that are
    on a GPU, or on several devices, are scored there, and the results stay there.
    """
    if not isinstance(model, Model) or not isinstance(patients, Patients):
        raise ArgumentError(
            "score takes a predictor's kernel_model, and its arrays(visits, patients)."
        )
    plan, n = make_plan(model, tolerance, method, precision), _n_patients(patients)
    homes = devices_holding(patients)
    with using(homes or None if device is None else device), jax.enable_x64(True):
        is_resident = n and homes and (len(chosen_devices()) > 1 or not on_cpu())
        xp: Any = jnp if is_resident else np
        start = np.atleast_1d(np.asarray(landmark))
        if start.shape not in ((1,), (n,)) or not are_times(start):
            raise ArgumentError(f"landmark must be one time of 0 or more, or {n} of them.")
        patients, start = comparable(jax.tree.map(xp.asarray, patients), xp.asarray(start))
        times = start + np.append(0, checked_times("horizons", horizons))[:, None]
        if is_resident:
            return _score_resident(model, patients, times, plan)
        return score_batches(model, _batches(patients, n), times, plan, progress)[0]


def _batches(patients: Patients, n: int) -> Batches:
    def take(rows: np.ndarray) -> Patients:
        return jax.tree.map(lambda x: x[rows[0] : rows[-1] + 1], patients)

    width = max(np.shape(visits.mask)[1] for visits in patients.visits)
    return Batches(take, {width: np.arange(n)}, n)


def _score_resident(model: Model, patients: Patients, times: Any, plan: Plan) -> Scores:
    """As one batch, with the last patient repeated until the devices have equal shares."""
    (times, places), n = in_order(times), np.shape(patients.covariates)[0]
    spare = -n % len(chosen_devices())
    patients = placed(patients, chosen_devices(), None if spare else 0)  # off the caller's mesh
    patients = jax.tree.map(lambda x: x if x.dtype == bool else x.astype(float), patients)
    if spare:
        patients = jax.tree.map(lambda x: jnp.pad(x, ((0, spare), (0, 0)), "edge"), patients)
        times = jnp.pad(times, ((0, 0), (0, spare * (times.shape[1] > 1))), "edge")
    risk, error, settled, *_ = refine(in_float64(model), patients, times, plan)
    found = (arranged(risk, places), arranged(error, places), settled)
    return Scores(*(x[:n] if spare else x for x in found))


def _n_patients(patients: Patients) -> int:
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(patients)]
    if any(len(shape) != 2 or shape[0] != shapes[0][0] for shape in shapes):
        raise ArgumentError(
            f"Each array needs two axes, with the patients first. The shapes are {shapes}."
        )
    for mask in (x.mask for x in patients.visits if np.shape(x.mask)[1] > MAX_VISITS):
        if len(rows := np.flatnonzero(np.sum(mask, 1) > MAX_VISITS)):
            raise ArgumentError(
                f"The visits are past the limit of {MAX_VISITS:,} per patient in row "
                f"{listing(rows.tolist())}. Average over longer intervals."
            )
    return shapes[0][0]


def score_batches(
    model: Model,
    batches: Batches,
    times: Times,
    plan: Plan,
    progress: bool | None,
    averaging: Averaging | None = None,
) -> tuple[Scores, Float[np.ndarray, "bounds patients events horizons"]]:
    """Rows in no batch get NaN. Only `averaging` gives bounds.

    `times[0]` is the landmark, and the later times are in any order that all rows share.
    """
    times, places = in_order(times)
    shape = (batches.size, len(model.events), len(places))
    scores, bounds = Scores.missing(shape), np.full((2 if averaging else 0, *shape), np.nan)
    scorer = averaging or partial(refine, in_float64(model), plan=plan)

    def work(rows: np.ndarray, patients: Patients) -> None:
        result = scorer(patients, times_of(times, rows))
        scores.store(rows, result, places)
        for whole, part in zip(bounds, result.bounds, strict=True):
            whole[rows] = arranged(part, places)

    cost = (plan.n_curves * len(times) // 4) * (AVERAGING_COST if averaging else 1)
    batches.each(work, cost, "Scoring patients", progress)
    return scores, bounds
