"""The verbs that look behind a predictor's risks, and judge them."""

import abc
from collections.abc import Sequence
from datetime import date
from typing import Any

from jaxjm.accuracy.candidates import RULES
from jaxjm.accuracy.study import PRECISIONS, Benchmark, benchmark
from jaxjm.checking.checks import Checks, check
from jaxjm.design.inputs import as_tables, risks_for, tables_for
from jaxjm.design.records import Study, code_study
from jaxjm.errors import ArgumentError, check_level, checked_names, checked_times
from jaxjm.explaining.explanation import Explanation, explain
from jaxjm.explaining.forecasts import forecast
from jaxjm.explaining.history import risk_history
from jaxjm.explaining.next_measurement import next_measurement
from jaxjm.explaining.shortcuts import LANDMARK_MODEL, SHORTCUTS, shortcuts
from jaxjm.scoring.question import Known, Question
from jaxjm.screening.cohort import encode_and_screen
from jaxjm.screening.follow_up import validate_new_follow_up
from jaxjm.screening.units import validate_units
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.outcomes import observed_outcomes
from jaxjm.tables.policy import InputPolicy
from jaxjm.validation.given import given_risks
from jaxjm.validation.landmarked import landmarks_in, scored
from jaxjm.validation.tables import THRESHOLDS, Validation
from jaxjm.validation.weighting import Weighting

Landmark = float | str | date
Lengths = float | Sequence[float]
Times = Landmark | Sequence[Landmark]


class Inspectable(abc.ABC):
    """The part of a `Predictor` that needs only a model with known parameters."""

    @property
    @abc.abstractmethod
    def _known(self) -> Known: ...

    def explain(
        self,
        visits: Any,
        patients: Any = None,
        *,
        landmark: Landmark,
        horizons: Lengths | None = None,
        times: Times | None = None,
        tolerance: float | None = None,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Explanation:
        """What each risk rests on, for one patient or for a cohort.

        Returns:
            Tables of the evidence, the sensitivity to assumptions, the random effects, the timing
            of visits, and each measurement's influence.
        """
        plan = self._known.plan(tolerance)
        policy = InputPolicy(check_inputs, duplicate_visits)
        question = self._ask(visits, patients, policy, landmark, horizons, times)
        return explain(question, plan, progress)

    def forecast(
        self,
        visits: Any,
        patients: Any = None,
        *,
        landmark: Landmark,
        horizons: Lengths | None = None,
        times: Times | None = None,
        level: float = 0.95,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Any:
        """Each latent marker, and a measurement of it, given the record up to the landmark.

        Args:
            times: Absolute times or dates, instead of `horizons`. They may be before the landmark.
            level: The probability of each band.

        Returns:
            A table with a row per patient, marker and time: the `latent` value, `latent_sd`,
            `latent_lower` and `latent_upper`; and a measurement's `expected` value, `lower` and
            `upper`.
        """
        check_level(level)
        cohort = self._join(visits, patients, InputPolicy(check_inputs, duplicate_visits), landmark)
        question = Question.of(self._known, cohort, landmark, horizons, times, looks_back=True)
        return forecast(question, self._known.plan(), level, progress)

    def risk_history(
        self,
        visits: Any,
        patients: Any = None,
        *,
        horizons: Lengths,
        tolerance: float | None = None,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Any:
        """What `predict` would have said after each visit, with that visit as the landmark.

        Returns:
            The columns of `predict`, with a row per visit, event and horizon.
        """
        plan = self._known.plan(tolerance)
        cohort = self._join(visits, patients, InputPolicy(check_inputs, duplicate_visits))
        return risk_history(self._known, cohort, horizons, plan, progress)

    def next_measurement(
        self,
        visits: Any,
        patients: Any = None,
        *,
        landmark: Landmark,
        delays: Lengths,
        horizons: Lengths | None = None,
        times: Times | None = None,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Any:
        """How far one more measurement would narrow each risk's spread over trajectories.

        Args:
            delays: Lengths of time from the landmark to that measurement.

        Returns:
            A table with a row per patient, marker, delay, event and horizon: the `risk`, `risk_sd`,
            `risk_sd_after` the measurement, and the share of `variance_removed`.
        """
        policy = InputPolicy(check_inputs, duplicate_visits)
        question = self._ask(visits, patients, policy, landmark, horizons, times)
        return next_measurement(
            question, checked_times("delays", delays), self._known.plan(), progress
        )

    def check(
        self,
        visits: Any,
        patients: Any = None,
        *,
        against: str | Sequence[str] = (),
        drop_late_visits: bool = False,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Checks:
        """Tests whether whole records, with their outcomes, look as the model says.

        Args:
            against: Columns about patients, besides the model's own, to test the events against.
            drop_late_visits: As in `JointModel.fit`.

        Returns:
            Tables of the tests, and of the residuals behind them.
        """
        known, names = self._known, checked_names("against", against)
        visits, patients = tables_for(known.design, visits, patients, *names)
        policy = InputPolicy(check_inputs, duplicate_visits)
        study = self._encode_records(visits, patients, policy, drop_late_visits)
        return check(known.model, study, names, self._known.plan(), progress)

    def shortcuts(
        self,
        visits: Any,
        patients: Any = None,
        *,
        landmark: Landmark,
        horizons: Lengths,
        step: float,
        which: str | Sequence[str] = SHORTCUTS,
        training: Any = None,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Any:
        """The risks beside those that common shortcuts would give, for comparison only.

        Args:
            step: The time between the points of a regular grid, which starts at 0.
            which: From `"grid"`, `"interpolated"`, `"carried_forward"` and `"landmark_model"`.
            training: `(visits, patients)` to fit the landmark model to, in place of this cohort.

        Returns:
            A table with a row per patient, event, horizon and `comparison`: the `risk`, and its
            `difference` from the joint model's.
        """
        names = checked_names("which", which)
        if training is not None and LANDMARK_MODEL not in names:
            raise ArgumentError(f"training applies only to {LANDMARK_MODEL!r}. Leave it out.")
        policy = InputPolicy(check_inputs, duplicate_visits)
        question = learnt = self._ask(visits, patients, policy, landmark, horizons)
        if training is not None:
            learnt = self._ask(*as_tables("training", training), policy, landmark, horizons)
        return shortcuts(question, learnt, names, step, self._known.plan(), progress)

    def validate(
        self,
        visits: Any,
        patients: Any = None,
        *,
        landmark: Times,
        horizons: Lengths,
        risks: Any = None,
        censoring: str = "model",
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Validation:
        """Sets the risks beside the outcomes, for those who are followed past the landmark.

        Args:
            landmark: As in `predict`, but not `"last_visit"`; or a list of them.
            risks: Another model's, to judge in place of this one's: a table with the id,
                `horizon` and `risk`, and `event` and `landmark` if there are several.
            censoring: `"model"` weights by a regression of censoring on the covariates and the
                observed marker values. `"kaplan-meier"` assumes that it is independent of them.

        Returns:
            An object whose methods give metrics and curves.
        """
        landmarks = landmarks_in(landmark)
        weighting = Weighting.from_arguments(censoring, horizons)
        policy = InputPolicy(check_inputs, duplicate_visits)
        cohort = self._join(visits, patients, policy, *landmarks)
        if check_inputs:
            validate_new_follow_up(self._known.design, cohort, observed_outcomes(cohort)[0])
        if risks is None:
            plan = self._known.plan()
            parts = [scored(self._known, cohort, x, weighting, plan, progress) for x in landmarks]
        else:
            risks, only = risks_for(cohort, risks), len(landmarks) == 1
            parts = [
                given_risks(risks, self._known.design, cohort, x, weighting, is_only_landmark=only)
                for x in landmarks
            ]
        return Validation(cohort, parts, horizons, censoring)

    def evaluate(
        self,
        visits: Any,
        patients: Any = None,
        *,
        landmark: Times,
        horizons: Lengths,
        risks: Any = None,
        censoring: str = "model",
        thresholds: Lengths = THRESHOLDS,
        level: float = 0.95,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Any:
        """Judges the risks against the outcomes. It is short for `validate(...).metrics(...)`.

        Returns:
            A table with a row per `landmark`, `horizon`, `event` and `metric`: the `estimate`,
            `standard_error`, `lower` and `upper`.
        """
        found = self.validate(
            visits,
            patients,
            landmark=landmark,
            horizons=horizons,
            risks=risks,
            check_inputs=check_inputs,
            duplicate_visits=duplicate_visits,
            censoring=censoring,
            progress=progress,
        )
        return found.metrics(thresholds, level=level)

    def benchmark(
        self,
        visits: Any,
        patients: Any = None,
        *,
        landmark: Landmark,
        horizons: Lengths,
        rules: str | Sequence[str] = tuple(RULES),
        precisions: str | Sequence[str] = PRECISIONS,
        sample: int = 1000,
        seconds: float = 5,
        reference_tolerance: float = 1e-8,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        progress: bool | None = None,
    ) -> Benchmark:
        """Each integration rule's error and speed, on this model and these patients.

        Args:
            rules: The names of `predict`'s methods, and `"non-adaptive gauss-hermite"`.
            precisions: From `"float64"` and `"float32"`.
            sample: The most patients to score. They are drawn from those at risk.
            seconds: A setting that would take longer on them is skipped, with any finer ones.
            reference_tolerance: The error allowed in the risks that the others are set against.

        Returns:
            The table of errors and speeds, and a way to find the `cheapest` rule for an error.
        """
        chosen = checked_names("rules", rules), checked_names("precisions", precisions)
        policy = InputPolicy(check_inputs, duplicate_visits)
        question = self._ask(visits, patients, policy, landmark, horizons)
        return benchmark(question, *chosen, sample, seconds, reference_tolerance, progress)

    def _join(self, visits: Any, patients: Any, policy: InputPolicy, *columns: object) -> Cohort:
        """From files, the model's columns are read, and any of `columns` that is a name."""
        design = self._known.design
        visits, patients = tables_for(design, visits, patients, *columns)
        return Cohort.join(visits, patients, design.specification, policy)

    def _ask(
        self,
        visits: Any,
        patients: Any,
        policy: InputPolicy,
        landmark: Any,
        horizons: Any,
        times: Any = None,
    ) -> Question:
        cohort = self._join(visits, patients, policy, landmark)
        return Question.of(self._known, cohort, landmark, horizons, times)

    def _encode_records(
        self,
        visits: Any,
        patients: Any,
        policy: InputPolicy,
        drop_late_visits: bool,
        weights: str | None = None,
    ) -> Study:
        """Encode whole records with their outcomes, unless they are in other units."""
        design, model = self._known.design, self._known.model
        study = code_study(
            design, visits, patients, weights, drop_late_visits=drop_late_visits, policy=policy
        )
        if policy.check_inputs:
            validate_new_follow_up(design, study.cohort, study.ended)
            validate_units([encode_and_screen(design, model, study.cohort, study.ended)[1].shift])
        return study
