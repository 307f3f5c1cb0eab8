"""One landmark's outcomes beside the risks that were given there."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxjm.design.layout import Design
from jaxjm.errors import ArgumentError, checked_times
from jaxjm.scoring.plans import Plan
from jaxjm.scoring.question import ByRisk, Flags, Known, Question
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.landmarks import LAST_VISIT
from jaxjm.tables.results import NOT_AT_RISK, Flag
from jaxjm.validation.censoring import FollowUp, Window
from jaxjm.validation.metrics import Measure, Trial, brier, integrated_brier
from jaxjm.validation.weighting import Weighting

STEPS = 6  # of the grid for the integrated Brier score, up to the longest horizon
MAX_LANDMARKS = 100
DECIMALS = 12  # so that risks which differ by rounding alone are tied


@dataclass(frozen=True)
class Landmarked:
    """`risks` follow the `grid`, which has every horizon, and the follow-up's order of patients.

    `flags` combine the flags of all patients' risks, and `patient_flags` those of each patient's.
    Each of `windows` caches its weights, which all events and metrics share.
    """

    label: float | str
    follow_up: FollowUp
    grid: Float[np.ndarray, " times"]
    risks: Float[np.ndarray, "events times patients"]
    flags: Int[np.ndarray, "events times"]
    patient_flags: Int[np.ndarray, " patients"]
    windows: list[Window]
    is_interpolated: bool = False  # whether the risks between horizons are guesses
    _brier_scores: dict[tuple[int, int], Measure] = field(default_factory=dict, init=False)

    @staticmethod
    def of(
        label: Any,
        cohort: Cohort,
        follow_up: FollowUp,
        grid: np.ndarray,
        risk: ByRisk,
        flags: Flags,
        design: Design,
        weighting: Weighting,
    ) -> "Landmarked":
        """`cohort` is the result of `Cohort.until` at the landmark."""
        rows = follow_up.rows
        risks = np.moveaxis(risk.take(rows, 0), 0, -1).round(DECIMALS)
        cohort.patients.take(rows).refuse(
            np.isnan(risks).any((0, 1)),
            f"At the landmark {label!r}, a risk is missing",
            "Everyone at risk needs one: see its flag, or remove those patients.",
        )
        is_followed = np.zeros((cohort.size, 1, 1), bool)
        is_followed[rows] = True
        # Any large cohort has a patient outside the training range, which says nothing of a metric.
        flags = (flags & np.uint16(~Flag.OUTSIDE_TRAINING_RANGE)) * is_followed
        label = float(label) if isinstance(label, Real) else str(label)
        return Landmarked(
            label,
            follow_up,
            grid,
            np.ascontiguousarray(risks),
            np.bitwise_or.reduce(flags, 0),
            np.bitwise_or.reduce(flags, (1, 2))[rows],
            weighting.build_windows(design, cohort, follow_up, grid),
        )

    @cached_property
    def implausible_count(self) -> int:
        """The number of patients at risk who have an implausible value."""
        return int(np.count_nonzero(self.patient_flags & Flag.IMPLAUSIBLE_VALUE.value))

    def trial(self, event: int, place: int) -> Trial:
        window = self.windows[place]
        return Trial(window, self.risks[event, place], window.cases(event))

    def compute_brier(self, event: int, index: int) -> Measure:
        """Cache the score, since the integrated score of every later horizon includes it."""
        if (event, index) not in self._brier_scores:
            self._brier_scores[event, index] = brier(self.trial(event, index))
        return self._brier_scores[event, index]

    def integrated_brier(self, event: int, place: int) -> Measure:
        scores = (self.compute_brier(event, k) for k in range(place + 1))
        found = integrated_brier(self.grid[: place + 1], scores)
        return found._replace(reason="interpolated_risks" if self.is_interpolated else "")


def landmarks_in(landmark: Any) -> list[Any]:
    is_list = isinstance(landmark, list | tuple | range) or (
        isinstance(landmark, np.ndarray) and landmark.ndim
    )
    found = list(landmark) if is_list else [landmark]
    if not 1 <= len(found) <= MAX_LANDMARKS:
        raise ArgumentError(
            f"landmark has {len(found):,} entries, and takes from 1 to {MAX_LANDMARKS}. For each "
            "patient's own, give the name of a column."
        )
    if any(isinstance(x, str) and x == LAST_VISIT for x in found):
        raise ArgumentError(
            "Which visit is a patient's last depends on their outcome, so that landmark cannot "
            "judge a model. Give a time, a date or a column."
        )
    return found


def grid_for(horizons: Any) -> Float[np.ndarray, " times"]:
    """The horizons in order, with even steps between them."""
    ends = np.unique(checked_times("horizons", horizons))
    if not ends[0]:
        raise ArgumentError("horizons must be above 0: nothing can happen in an empty window.")
    spans = zip(np.append(0, ends[:-1]), ends, strict=True)
    parts = (np.linspace(a, b, 1 + math.ceil(STEPS * (b - a) / ends[-1] - 1e-9)) for a, b in spans)
    return np.unique(np.concatenate([*parts, ends]))[1:]


def build_inputs(known: Known, cohort: Cohort, landmark: Any, grid: np.ndarray) -> Question:
    """Implausible patients are scored too, since omitting them would flatter the model."""
    return replace(Question.of(known, cohort, landmark, grid), withholding_flags=NOT_AT_RISK)


def scored(
    known: Known,
    cohort: Cohort,
    landmark: Any,
    weighting: Weighting,
    plan: Plan,
    progress: bool | None,
) -> Landmarked:
    grid = grid_for(weighting.horizons)
    question = build_inputs(known, cohort, landmark, grid)
    follow_up = FollowUp.after(question.cohort, question.start, grid)
    answer = question.answer(plan, progress)
    return Landmarked.of(
        landmark,
        question.cohort,
        follow_up,
        grid,
        answer.risk,
        answer.flags,
        known.design,
        weighting,
    )
