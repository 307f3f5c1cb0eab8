"""Another model's risks, from a table like the one that `predict` returns."""

from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxjm.design.layout import Design
from jaxjm.errors import MAX_TIMES, DataError
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.columns import Table
from jaxjm.tables.joining import find_patients
from jaxjm.tables.landmarks import find_landmarks
from jaxjm.validation.censoring import FollowUp
from jaxjm.validation.landmarked import STEPS, Landmarked, grid_for
from jaxjm.validation.weighting import Weighting

CLOSE = 1e-6  # relative, so that times stored in float32 still match


def given_risks(
    risks: Any,
    design: Design,
    cohort: Cohort,
    landmark: Any,
    weighting: Weighting,
    *,
    is_only_landmark: bool,
) -> Landmarked:
    """Between the table's horizons, each cumulative hazard is taken to rise evenly."""
    grid, asked = grid_for(weighting.horizons), weighting.horizons
    landmarks = find_landmarks(cohort, landmark)
    start = np.broadcast_to(landmarks.astype(float), cohort.size)
    at_landmark = cohort.until(landmarks)
    follow_up = FollowUp.after(at_landmark, start, grid)
    table = Table.wrap(risks, "risks", cohort.model.id)
    who = find_patients(table, cohort.patients)
    chosen = np.ones(len(table), bool)
    if "landmark" in table or not is_only_landmark:
        chosen = _close(table.column("landmark").numbers(), start[who])
    lengths = table.column("horizon").numbers()
    ends = _knots(lengths[chosen], asked, len(follow_up.rows))
    found = _by_patient(table, who, lengths, chosen, cohort, ends)
    if len(follow_up.rows) and np.isnan(found[follow_up.rows]).all(0).any():
        place = f"{landmark:g}" if isinstance(landmark, Real) else repr(landmark)
        raise DataError(
            f"The risks table lacks some event's risks at the landmark {place} and the horizons "
            f"{asked.tolist()}. Ask for those that it has."
        )
    risk = _interpolated(found, ends, grid)
    no_flags = np.zeros((1, *risk.shape[1:]), np.uint16)
    is_coarse = np.diff(ends, prepend=0).max() > (1 + CLOSE) * ends[-1] / STEPS
    judged = Landmarked.of(
        landmark, at_landmark, follow_up, grid, risk, no_flags, design, weighting
    )
    return replace(judged, is_interpolated=bool(is_coarse))


def _knots(lengths: np.ndarray, asked: np.ndarray, n_at_risk: int) -> np.ndarray:
    """The horizons that were asked for, and any shorter ones that everyone at risk has."""
    others, counts = np.unique(lengths[(lengths > 0) & (lengths < asked[-1])], return_counts=True)
    others = others[counts >= max(n_at_risk, len(lengths) / MAX_TIMES)]
    return np.union1d(asked, others[~_close(others[:, None], asked).any(1)])


def _by_patient(
    table: Table,
    who: np.ndarray,
    lengths: np.ndarray,
    chosen: np.ndarray,
    cohort: Cohort,
    ends: np.ndarray,
) -> Float[np.ndarray, "patients events horizons"]:
    names, events = list(cohort.model.events), np.zeros(len(table))
    if "event" in table or len(names) > 1:
        events = table.column("event").codes(names, "Use the names of the model's events.")
    risk = table.column("risk").numbers()
    table.refuse(
        np.isnan(lengths + events), "A risk has no 'horizon' or no 'event'", "Fill those in."
    )
    table.refuse((risk < 0) | (risk > 1), "The column 'risk' is not from 0 to 1", "Give chances.")
    places = np.searchsorted((ends[1:] + ends[:-1]) / 2, lengths)
    rows = np.flatnonzero(chosen & _close(lengths, ends[places]))
    found = np.full((cohort.size, len(names), len(ends)), np.nan)
    cells = np.ravel_multi_index((who[rows], events[rows].astype(int), places[rows]), found.shape)
    table.take(rows).refuse(
        np.bincount(cells)[cells] > 1,
        "The risks table has two rows with one landmark, horizon and event",
        "Keep one model's rows.",
    )
    found.flat[cells] = risk[rows]
    return found


def _close(found: np.ndarray, meant: np.ndarray) -> Bool[np.ndarray, " rows"]:
    return np.isclose(found, meant, CLOSE, 0)


def _interpolated(risk: np.ndarray, ends: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """At a horizon itself, the risk is unchanged."""
    after, knots = np.searchsorted(ends, grid), np.append(0, ends)
    share = (grid - knots[after]) / (ends[after] - knots[after])
    free = np.pad(1 - risk, ((0, 0), (0, 0), (1, 0)), constant_values=1)
    between = 1 - free[..., after] ** (1 - share) * free[..., after + 1] ** share
    return np.where(share == 1, risk[..., after], between)
