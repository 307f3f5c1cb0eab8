"""Each patient's risks after each of their visits."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxjm.design.coding import MAX_RESCORED_VISITS, refuse_long_records
from jaxjm.design.covariates import reader
from jaxjm.design.expressions import outside_knots
from jaxjm.design.layout import Design
from jaxjm.errors import checked_times
from jaxjm.scoring.batches import Batches
from jaxjm.scoring.cohort import score_batches
from jaxjm.scoring.plans import Plan
from jaxjm.scoring.question import Known, Question, add_input_flags
from jaxjm.screening.cohort import encode_and_screen
from jaxjm.screening.units import validate_units
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.outcomes import outcome_flags_at
from jaxjm.tables.paths import Paths


def risk_history(
    known: Known, cohort: Cohort, horizons: Any, plan: Plan, progress: bool | None
) -> Any:
    """As `predict`, with each visit as a landmark."""
    lengths, cohort = checked_times("horizons", horizons)[None], cohort.until(np.array([np.inf]))
    histories, screening = encode_and_screen(known.design, known.model, cohort, lengths.max(1))
    validate_units([screening.shift])
    refuse_long_records(cohort, histories.lengths, MAX_RESCORED_VISITS, " in a risk history")
    who, start = histories.visits()
    outcomes = outcome_flags_at(cohort, who, start) | known.flag_early_landmarks(start)
    outcomes = add_input_flags(outcomes, screening.compute_flags_at(who, start))
    n_visits = np.arange(len(who)) - np.searchsorted(who, who) + 1
    is_extrapolated = histories.extrapolated[who]
    if known.design.varying and is_extrapolated.any():
        is_extrapolated = start >= _find_extrapolation_times(known.design, cohort)[who]
    # To a question, each visit is a patient. It reads no more of their histories than this.
    question = Question(
        known,
        replace(cohort, patients=cohort.patients.take(who)),
        replace(histories, n_visits=n_visits, extrapolated=is_extrapolated),
        start,
        lengths,
        start[:, None] + lengths,
        outcomes,
    )
    batches = Batches.repeating(histories, plan, who, np.flatnonzero(question.at_risk))
    scores = score_batches(known.model, batches, question.times, plan, progress)[0]
    return question.risk_table(question.flagged(scores, plan.tolerance))


def _find_extrapolation_times(design: Design, cohort: Cohort) -> Float[np.ndarray, " patients"]:
    """Return when each patient first has a covariate outside a spline's bounds, or infinity."""
    paths = Paths.of(cohort, design.specification.time_varying)
    is_outside = outside_knots(tuple(design.covariates), reader(cohort, paths))
    times = np.full(cohort.size, np.inf)
    np.minimum.at(times, paths.who[is_outside], paths.times[is_outside])
    return times
