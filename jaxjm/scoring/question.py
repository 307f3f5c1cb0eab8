"""What a prediction is asked: whose risks, from which landmark, and over which windows."""

from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxjm import kernels
from jaxjm.design.expressions import outside_knots
from jaxjm.design.layout import Design
from jaxjm.design.ragged import Histories
from jaxjm.design.visits import find_recorded_visits
from jaxjm.kernels.groups import members
from jaxjm.scoring.batches import Batches, Times
from jaxjm.scoring.cohort import Scores, score_batches
from jaxjm.scoring.plans import Plan, make_plan
from jaxjm.scoring.uncertainty import Averaging
from jaxjm.screening.cohort import encode_and_screen
from jaxjm.screening.units import CohortShift, validate_units
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.landmarks import LAST_VISIT, find_landmarks, find_last_visits, windows
from jaxjm.tables.outcomes import outcome_flags
from jaxjm.tables.results import BOUNDS, NOT_AT_RISK, Flag, Labels, long_table

ByRisk = Float[np.ndarray, "patients events horizons"]
Flags = Int[np.ndarray, "#patients #events #horizons"]


class Known(NamedTuple):
    """A model with parameters, and whether the fit that gave them had a trouble."""

    design: Design
    model: kernels.Model
    has_troubles: bool

    @property
    def until(self) -> float:
        """The end of a fit's follow-up, or the last knot of a spline baseline."""
        baselines = (x for event in self.model.events for x in members(event.baseline))
        ends = [float(x.edges[-1]) for x in baselines if isinstance(x, kernels.SplineBaseline)]
        return min([*ends, self.design.learnt.follow_up or np.inf])

    @property
    def start_time(self) -> float:
        """The time before which no event's hazard runs."""
        return min(np.asarray(event.start_time or 0).item() for event in self.model.events)

    def flag_early_landmarks(
        self, landmarks: Float[np.ndarray, " rows"]
    ) -> Int[np.ndarray, " rows"]:
        """Flag landmarks before `start_time`. Rounding both to float32 keeps ties as ties."""
        is_early = landmarks.astype(np.float32) < np.float32(self.start_time)
        return Flag.LANDMARK_BEFORE_ENTRY.where(is_early)

    def plan(self, tolerance: float | None = None) -> Plan:
        """The default one."""
        return make_plan(self.model, tolerance, "adaptive", "float64")


class Answer(NamedTuple):
    risk: ByRisk
    error: ByRisk
    flags: Flags
    bounds: Any = ()


@dataclass(frozen=True)
class Question:
    """`outcomes` are the flags that hold for all of a patient's rows.

    A patient with any of the `withholding_flags` gets no risk. `shift` has the sums by which a
    cohort in another unit is refused.
    """

    known: Known
    cohort: Cohort
    histories: Histories
    start: Float[np.ndarray, " #patients"]
    lengths: Float[np.ndarray, "#patients horizons"]
    ends: Float[np.ndarray, "#patients horizons"]
    outcomes: Int[np.ndarray, " patients"]
    shift: CohortShift = field(default_factory=CohortShift)
    withholding_flags: Flag = NOT_AT_RISK | Flag.IMPLAUSIBLE_VALUE

    @staticmethod
    def of(
        known: Known,
        cohort: Cohort,
        landmark: Any,
        horizons: Any,
        times: Any = None,
        *,
        looks_back: bool = False,
        is_partition: bool = False,
    ) -> "Question":
        """With `looks_back`, `times` may come before the landmark.

        With `is_partition`, the caller must pass every partition's `shift` to `validate_units`.
        """
        if isinstance(landmark, str) and landmark == LAST_VISIT:
            landmarks = find_last_visits(cohort, find_recorded_visits(cohort))
        else:
            landmarks = find_landmarks(cohort, landmark)
        start, is_common = landmarks.astype(float), isinstance(landmark, Real) and not looks_back
        lengths, ends = windows(cohort, start, horizons, times, is_common=is_common)
        cohort = cohort.until(landmarks)
        histories, screening = encode_and_screen(known.design, known.model, cohort, ends.max(1))
        outcomes = outcome_flags(cohort, landmarks) | known.flag_early_landmarks(landmarks)
        if not is_partition:
            validate_units([screening.shift])
        outcomes = add_input_flags(outcomes, screening.compute_flags())
        return Question(known, cohort, histories, start, lengths, ends, outcomes, screening.shift)

    @cached_property
    def at_risk(self) -> Bool[np.ndarray, " patients"]:
        """The patients who get a risk."""
        return (self.outcomes & self.withholding_flags.value) == 0

    @property
    def landmarks(self) -> Float[np.ndarray, " patients"]:
        return np.broadcast_to(self.start, self.cohort.size)

    @property
    def times(self) -> Times:
        """The landmark, and then the end of each window."""
        ends = np.maximum(self.ends.T, self.start)
        return np.vstack([np.broadcast_to(self.start, ends.shape[1]), ends])

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.cohort.size, len(self.known.model.events), self.lengths.shape[1]

    def batches(self, plan: Plan) -> Batches:
        return Batches.of(self.histories, plan, np.flatnonzero(self.at_risk))

    def answer(
        self, plan: Plan, progress: bool | None, averaging: Averaging | None = None
    ) -> Answer:
        arguments = (self.batches(plan), self.times, plan, progress, averaging)
        scores, bounds = score_batches(self.known.model, *arguments)
        return self.flagged(scores, (averaging or plan).tolerance, bounds)

    def flagged(self, scores: Scores, tolerance: float, others: Any = ()) -> Answer:
        """Blanks the error, and the `others`, wherever a risk is missing."""
        failed = np.isnan(scores.risk)
        missed = ~scores.settled[:, None, None] & ~failed & ~(scores.error <= tolerance)
        flags = Flag.NUMERICAL_FAILURE.where(failed) | Flag.TOLERANCE_NOT_MET.where(missed)
        flags = (flags | self.caveats[:, None]) * self.at_risk[:, None, None]
        if (too_early := self.lengths[:, None] < 0).any():
            np.copyto(flags, Flag.TIME_BEFORE_LANDMARK.value, where=too_early)
            np.copyto(scores.risk, np.nan, where=too_early)
        for values in (scores.error, *others):
            np.copyto(values, np.nan, where=np.isnan(scores.risk))
        return Answer(scores.risk, scores.error, flags | self.outcomes[:, None, None], others)

    @property
    def caveats(self) -> Int[np.ndarray, "patients #horizons"]:
        """The flags that do not depend on how an integral went."""
        beyond = outside_knots(tuple(self.known.design.of_time), lambda _: self.ends)
        beyond = self.histories.extrapolated[:, None] | beyond | (self.ends > self.known.until)
        return Flag.EXTRAPOLATED.where(beyond) | Flag.FIT_NOT_CONVERGED.where(
            self.known.has_troubles
        )

    def windows(self, who: Any = slice(None)) -> dict[str, Any]:
        """The columns that name those patients' risks, by patient, event and horizon."""

        def column(values: np.ndarray) -> np.ndarray:
            return (values if len(values) == 1 else values[who])[:, None]

        return {
            "landmark": column(self.start[:, None]),
            "horizon": column(self.lengths),
            "time": column(self.ends),
            "event": Labels.along(self.known.design.specification.events, 1),
        }

    def table(self, **columns: Any) -> Any:
        """A row per patient, event and horizon, in that order."""
        who = np.arange(self.cohort.size)[:, None, None]
        return long_table(self.cohort, who, **self.windows(), **columns)

    def risk_table(self, answer: Answer) -> Any:
        return self.table(**self.get_risk_columns(answer))

    def get_risk_columns(self, answer: Answer) -> dict[str, Any]:
        return {
            "risk": answer.risk,
            "error": answer.error,
            "n_visits": self.histories.n_visits[:, None, None],
            "flag": Labels.of_flags(answer.flags),
            **dict(zip(BOUNDS, answer.bounds, strict=False)),
        }


def add_input_flags(
    outcomes: Int[np.ndarray, " rows"], input_flags: Int[np.ndarray, " rows"]
) -> Int[np.ndarray, " rows"]:
    """Return the outcome flags, with `input_flags` added for the rows that are at risk."""
    return outcomes | input_flags * ((outcomes & NOT_AT_RISK.value) == 0)
