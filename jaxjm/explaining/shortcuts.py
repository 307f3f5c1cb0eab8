"""What common shortcuts would make of the same records. They are comparisons, never defaults."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from jaxjm.design.ragged import Ragged
from jaxjm.errors import ArgumentError, listing, suggestion
from jaxjm.explaining.answers import side_by_side
from jaxjm.explaining.landmark_model import landmark_risks
from jaxjm.explaining.predictive import has_discrete_values
from jaxjm.scoring.plans import Plan
from jaxjm.scoring.question import Answer, Question

MAX_GRID_TIMES = 10_000  # up to a patient's landmark
ROUNDING = 2.5e-7  # relative: enough for times that were stored in float32
LANDMARK_MODEL = "landmark_model"


def _on_grid(own: Ragged, start: np.ndarray, step: float, is_discrete: bool) -> Ragged:
    """Each visit at the nearest time of the grid that is not after the landmark."""
    who = own.owners
    nearest = np.minimum(_floor(own.times[: len(who)] + step / 2, step), _floor(start[who], step))
    times = np.minimum(nearest * step, start[who])
    return Ragged.of(own.counts, times, own.values, own.extra)


def _carried_forward(own: Ragged, start: np.ndarray, step: float, is_discrete: bool) -> Ragged:
    counts, times, before = _grid(own, start, step)
    return _from_rows(own, counts, times, before)


def _interpolated(own: Ragged, start: np.ndarray, step: float, is_discrete: bool) -> Ragged:
    """Between a patient's first visit and their last. Counts and levels take the nearer value."""
    lasts = own.lasts
    counts, times, before = _grid(own, own.times[lasts], step)
    after = np.minimum(before + 1, np.repeat(lasts, counts))
    gaps = own.times[after] - own.times[before]
    share = (times - own.times[before]) / np.where(gaps > 0, gaps, np.inf)
    found = _from_rows(own, counts, times, np.where(share > 0.5, after, before))
    if is_discrete or not len(times):
        return found
    return replace(found, values=(1 - share) * own.values[before] + share * own.values[after])


def _grid(own: Ragged, end: np.ndarray, step: float) -> tuple[np.ndarray, ...]:
    """From each first visit to `end`: the counts, the times, and the latest row by each."""
    first = -_floor(-own.times.take(own.starts, mode="clip"), step)
    counts = np.where(own.counts > 0, _floor(end, step) - first + 1, 0).clip(0)
    if counts.max(initial=0) > MAX_GRID_TIMES:
        raise ArgumentError(
            f"step={step:g} gives a patient {counts.max():,.0f} times, past the limit of "
            f"{MAX_GRID_TIMES:,}. Use a longer one, in the model's unit of time."
        )
    counts = counts.astype(int)
    who = np.repeat(np.arange(len(counts)), counts)
    times = (first[who] + np.arange(len(who)) - (counts.cumsum() - counts)[who]) * step
    return (
        counts,
        np.minimum(times, end[who]),
        own.latest(who, times + 2 * ROUNDING * np.abs(times)),
    )


def _floor(times: np.ndarray, step: float) -> np.ndarray:
    return np.floor((times + ROUNDING * np.abs(times)) / step)


def _from_rows(own: Ragged, counts: np.ndarray, times: np.ndarray, rows: np.ndarray) -> Ragged:
    found = own.taken(rows, counts)
    return Ragged.of(counts, times, found.values, found.extra)


RECORDS = {"grid": _on_grid, "interpolated": _interpolated, "carried_forward": _carried_forward}
SHORTCUTS = (*RECORDS, LANDMARK_MODEL)


def shortcuts(
    question: Question,
    training: Question,
    names: Sequence[str],
    step: float,
    plan: Plan,
    progress: bool | None,
) -> Any:
    """`training` is for the landmark model."""
    _check(names, step)
    answers = {"joint_model": question.answer(plan, progress)}
    for name in names:
        if name == LANDMARK_MODEL:
            answers[name] = landmark_risks(question, training)
        else:
            answers[name] = _rescored(question, partial(RECORDS[name], step=step), plan, progress)
    return side_by_side(question, answers, "comparison")


def _rescored(question: Question, change: Any, plan: Plan, progress: bool | None) -> Answer:
    model, start = question.known.model, question.landmarks
    markers = tuple(
        change(own.in_time_order(), start, is_discrete=has_discrete_values(model, k))
        for k, own in enumerate(question.histories.markers)
    )
    changed = replace(question, histories=replace(question.histories, markers=markers))
    return changed.answer(plan, progress)


def _check(names: Sequence[str], step: float) -> None:
    if not isinstance(step, Real) or not 0 < float(step) < np.inf:
        raise ArgumentError(f"step must be a length of time above 0, not {step!r:.80}.")
    for name in names:
        if name not in SHORTCUTS:
            raise ArgumentError(
                f"Unknown shortcut {name!r}.{suggestion(str(name), SHORTCUTS)} Give a list from "
                f"{listing(SHORTCUTS)}."
            )
