"""Cross-validation by patient: each patient's risks come from a fit to the other folds."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Int

from jaxjm.errors import DataError, require_count
from jaxjm.scoring.question import Known, Question
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.landmarks import find_landmarks
from jaxjm.tables.outcomes import observed_outcomes
from jaxjm.tables.results import Flag
from jaxjm.validation.censoring import FollowUp
from jaxjm.validation.landmarked import Landmarked, build_inputs, grid_for
from jaxjm.validation.weighting import Weighting


def assign_folds(cohort: Cohort, n_folds: int, seed: int) -> Int[np.ndarray, " patients"]:
    """Each fold has its share of each outcome. The order of the rows does not matter."""
    events = observed_outcomes(cohort)[1]
    require_count("folds", n_folds, 2, cohort.size)
    require_count("seed", seed, 0, 2**63)
    shuffled = np.random.default_rng(seed).permutation(pc.sort_indices(cohort.ids).to_numpy())
    causes = events[shuffled] @ np.arange(1, events.shape[1] + 1)
    folds = np.empty(cohort.size, int)
    folds[shuffled[np.argsort(causes, kind="stable")]] = np.arange(cohort.size) % n_folds
    return folds


def _admit_early_entrants(question: Question) -> Question:
    """Score those who entered before the other folds did, with a hazard of 0 until its start."""
    waived_flags = Flag.LANDMARK_BEFORE_ENTRY.where(~question.cohort.yet_to_enter)
    return replace(question, outcomes=question.outcomes & ~waived_flags)


def out_of_fold(
    fit: Callable[..., Known],
    cohort: Cohort,
    folds: Int[np.ndarray, " patients"],
    landmarks: list[Any],
    weighting: Weighting,
    progress: bool | None,
) -> list[Landmarked]:
    grid, starts = grid_for(weighting.horizons), [find_landmarks(cohort, x) for x in landmarks]
    shape = (len(landmarks), cohort.size, len(cohort.model.events), len(grid))
    risks, flags = np.full(shape, np.nan), np.zeros(shape, np.uint16)
    for fold in np.unique(folds):
        try:
            known, held_out = fit(*cohort.tables_of(folds != fold)), cohort.only(folds == fold)
            plan = known.plan()
            for k, landmark in enumerate(landmarks):
                question = _admit_early_entrants(build_inputs(known, held_out, landmark, grid))
                answer = question.answer(plan, progress)
                risks[k, folds == fold], flags[k, folds == fold] = answer.risk, answer.flags
        except DataError as error:
            raise DataError(f"With fold {fold + 1} held out: {error}") from None
    results = []
    for k, (landmark, start) in enumerate(zip(landmarks, starts, strict=True)):
        at_landmark = cohort.until(start)
        follow_up = FollowUp.after(at_landmark, start.astype(float), grid)
        # One censoring model serves all folds. The last fold's design has encoded every patient.
        results.append(
            Landmarked.of(
                landmark, at_landmark, follow_up, grid, risks[k], flags[k], known.design, weighting
            )
        )
    return results
