"""A model with parameters, which scores tables of patients."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from datetime import date
from functools import cached_property
from os import PathLike
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxjm import kernels, storage
from jaxjm.atomic import write_atomically
from jaxjm.design.conversion import as_floats, to_model
from jaxjm.design.inputs import simulated_from
from jaxjm.design.layout import Design
from jaxjm.design.naming import Flat, covariance_name
from jaxjm.design.parameters import Parameters, check_parameters
from jaxjm.errors import MAX_TIMES, ArgumentError, checked_times, require_count
from jaxjm.execution.devices import Devices
from jaxjm.fitting.effects import posterior_moments
from jaxjm.fitting.result import Estimation, Trouble, has_failure
from jaxjm.fitting.verification import warn_of_flagged_patients
from jaxjm.inspection import Inspectable
from jaxjm.kernels.methods import AbstractMethod
from jaxjm.sampling.result import Sampling
from jaxjm.scoring.delivery import deliver
from jaxjm.scoring.parameter_rules import ParameterRules
from jaxjm.scoring.plans import Plan, make_plan
from jaxjm.scoring.question import Known
from jaxjm.scoring.request import Request
from jaxjm.scoring.uncertainty import Averaging
from jaxjm.screening.cohort import UNKNOWN_END, encode_and_screen
from jaxjm.screening.units import validate_units
from jaxjm.simulation.censoring import FollowUp
from jaxjm.simulation.cohort import simulate
from jaxjm.simulation.schedule import Schedule
from jaxjm.specification.joint import Specification
from jaxjm.tables.policy import InputPolicy
from jaxjm.tables.results import BOUNDS, REASON, table_by_patient


class Predictor(Inspectable):
    """A model with parameters, which scores, explains, checks and simulates patients.

    `JointModel.with_parameters` makes one. A `Fit` and a `Posterior` are predictors too.

    In every method, the tables, `landmark`, `horizons`, `times`, `tolerance`, `check_inputs`,
    `duplicate_visits` and `progress` are as in `predict`, though only it and `risk_curve` take Dask
    frames. Tables of results are of the same kind as `visits`. The parameters are taken as known,
    unless `uncertainty` is given.
    """

    estimation: Estimation | None = None
    sampling: Sampling | None = None

    def __init__(self, design: Design, parameters: Mapping[str, Any]) -> None:
        self.design = design
        self._parameters = check_parameters(design, parameters)
        self._kernel_model = to_model(design, self._parameters, as_floats)

    def __repr__(self) -> str:
        return f"<Predictor of {list(self.model.events)} from {list(self.model.markers)}>"

    @property
    def model(self) -> Specification:
        """The `JointModel` that the parameters belong to."""
        return self.design.specification

    @property
    def parameters(self) -> Parameters:
        """A copy of the parameters, in the shape that `with_parameters` takes."""
        return deepcopy(self._parameters)

    @property
    def kernel_model(self) -> kernels.Model:
        """The model as `jaxjm.kernels` takes it: a pytree whose leaves are the parameters."""
        return jax.tree.map(np.array, self._kernel_model)

    def with_parameters(self, parameters: Mapping[str, Any]) -> "Predictor":
        """The same model, with its levels and knots, under other parameter values."""
        return Predictor(self.design, parameters)

    def arrays(
        self,
        visits: Any,
        patients: Any = None,
        *,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
    ) -> kernels.Patients:
        """The tables as `jaxjm.kernels` takes them: all visits, padded to one length."""
        policy = InputPolicy(check_inputs, duplicate_visits)
        if self.design.learnt.summary is None:  # the arrays do not depend on the parameters
            policy = replace(policy, check_inputs=False)
        cohort = self._join(visits, patients, policy).until(np.array([np.inf]))
        histories, screening = encode_and_screen(
            self.design, self._kernel_model, cohort, UNKNOWN_END
        )
        validate_units([screening.shift])
        return histories.take(np.arange(cohort.size))

    def predict(
        self,
        visits: Any,
        patients: Any = None,
        *,
        landmark: float | str | date,
        horizons: float | Sequence[float] | None = None,
        times: float | str | date | Sequence[float | str | date] | None = None,
        tolerance: float | None = None,
        method: str | AbstractMethod = "adaptive",
        precision: str = "float64",
        uncertainty: bool = False,
        level: float = 0.95,
        device: Devices = None,
        output: str | PathLike[str] | None = None,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
        on_invalid: str = "raise",
        progress: bool | None = None,
    ) -> Any:
        """Each patient's risk, given their visits up to the landmark and no event by then.

        Args:
            visits: A row per visit: a pandas, Polars, Arrow or Dask table; or the path of a file,
                a folder or a pattern.
            patients: A table with a row per patient, unless `visits` repeats its columns.
            landmark: A time, a date, a column of `patients`, or `"last_visit"`.
            horizons: Lengths of time after the landmark.
            times: Absolute times or dates, instead of `horizons`.
            tolerance: The absolute error allowed in each risk: by default 1e-4, or 0.002 with
                `uncertainty`.
            method: A fixed rule, with no tolerance: `"gauss-hermite"`, `"laplace"`, `"plug-in"`,
                `"monte-carlo"`, `"quasi-monte-carlo"`, `"nuts"`, or an object such as
                `GaussHermite(15)`.
            precision: `"float64"`, or `"float32"`, which can meet a tolerance of 1e-4 or more.
            uncertainty: Also average over the parameters, and add `lower` and `upper`.
            level: The probability of that interval.
            device: `"cpu"`, `"gpu"` for all of them, or JAX devices. By default, JAX's own choice.
            output: A .csv or .parquet file to write in place of a result. From paths, memory then
                does not grow with the cohort.
            check_inputs: Whether to flag unusual values, to withhold the risk of a patient with an
                implausible one, and to refuse a cohort that seems to be in another unit.
            duplicate_visits: For a row that exactly repeats another: `"raise"` if it has a
                continuous measurement, `"drop"` to count it once, or `"keep"`.
            on_invalid: For a patient with an invalid row: `"raise"`, or `"flag"` to score the
                others, and add a column `reason`.
            progress: Whether to show a progress bar. By default only long runs do.

        Returns:
            A table with a row per patient, event and horizon: the id, `landmark`, `horizon`,
            `time`, `event`, `risk`, `error`, `n_visits` and `flag`. It is of the same kind as
            `visits`: pandas for a path, and lazy for Dask. With `output`, None.
        """
        request = self._request(
            landmark=landmark,
            horizons=horizons,
            times=times,
            tolerance=tolerance,
            method=method,
            precision=precision,
            uncertainty=uncertainty,
            level=level,
            device=device,
            policy=InputPolicy(check_inputs, duplicate_visits, on_invalid),
        )
        return deliver(request, visits, patients, output, progress)

    def risk_curve(
        self, visits: Any, patients: Any = None, *, horizon: float, points: int = 50, **options: Any
    ) -> Any:
        """The table of `predict`, at even steps from the landmark to a horizon.

        Args:
            horizon: The length of time that the curve covers.
            points: How many steps. The landmark itself has a row too.
            **options: Those of `predict`. `landmark` is required.
        """
        require_count("points", points, 1, MAX_TIMES - 1)
        horizons = np.linspace(0, checked_times("horizon", [horizon])[0], points + 1).tolist()
        return self.predict(visits, patients, horizons=horizons, **options)

    def random_effects(
        self,
        visits: Any,
        patients: Any = None,
        *,
        drop_late_visits: bool = False,
        check_inputs: bool = True,
        duplicate_visits: str = "raise",
    ) -> Any:
        """Each patient's random effects, given all their visits and their outcome.

        `drop_late_visits` is as in `JointModel.fit`. A `FitWarning` names any patient whose
        integral failed or missed its tolerance.

        Returns:
            A table with a row per patient: the id, each effect's posterior mean under its name, and
            their `var(...)` and `cov(..., ...)`.
        """
        policy = InputPolicy(check_inputs, duplicate_visits)
        study = self._encode_records(visits, patients, policy, drop_late_visits)
        (mean, covariance), flags = posterior_moments(self._kernel_model, study)
        warn_of_flagged_patients(study.cohort, flags, "The random effects")
        names = self.design.effect_names
        columns = dict(zip(names, mean, strict=True))
        for i, j in np.argwhere(np.tri(len(names))).tolist():
            columns[covariance_name(names, i, j)] = covariance[i, j]
        return table_by_patient(study.cohort, np.arange(study.cohort.size), columns)

    def simulate(
        self,
        patients: Any,
        *,
        follow_up: FollowUp | None = None,
        dropout: float = 0,
        visit_gap: float | None = None,
        irregularity: float = 0,
        entry_visit: bool = True,
        visit_times: Sequence[float] | None = None,
        changes: Any = None,
        model_scale: bool = False,
        seed: int = 0,
        check_inputs: bool = True,
    ) -> tuple[Any, Any]:
        """Draws visits and outcomes from the model, as the two tables that `fit` takes.

        Args:
            patients: A table with the covariates or, if the model has none, a number of patients.
            follow_up: When censoring comes: a time after entry, `(least, most)` for a uniform one,
                a date, or a column of `patients`. A fit's default is the longest follow-up in its
                data.
            dropout: The rate of earlier censoring, per unit of time.
            visit_gap: The mean time between visits.
            irregularity: A gap's standard deviation over its mean. At 0 visits are regular, and at
                1 they come at random.
            entry_visit: Whether there is a visit at entry, which by default is time 0.
            visit_times: Times that all patients share, instead of gaps.
            changes: A table with the id, the time, and the values of time-varying covariates.
            model_scale: Give each marker under its name as its formula has it, such as `log(y)`,
                and not as the column `y`.
            seed: The same seed gives the same tables.
            check_inputs: Whether a fit refuses covariates that seem to be in another unit.

        Returns:
            `(visits, patients)`, where the patients have gained their event time and status.
        """
        patients, changes = simulated_from(self.design, patients, changes, follow_up)
        return simulate(
            self.design,
            self._kernel_model,
            patients,
            Schedule(visit_times, visit_gap, irregularity, entry_visit),
            changes=changes,
            follow_up=follow_up,
            dropout=dropout,
            seed=seed,
            model_scale=model_scale,
            policy=InputPolicy(check_inputs),
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a small JSON file, with no patient's row in it, which `jaxjm.load` opens."""
        with write_atomically(path) as file:
            file.write(self.to_json())

    def to_json(self) -> bytes:
        """The bytes that `save` writes."""
        found = (self.estimation, self.sampling)
        return storage.encode(self.model, self.design.learnt, self._parameters, *found)

    def _draws(self) -> Float[np.ndarray, "draws parameters"]:
        raise ArgumentError(
            "uncertainty=True needs a fit or a posterior, and these parameters were given. "
            "Leave it out."
        )

    @property
    def _troubles(self) -> list[Trouble]:
        found = self.estimation or self.sampling
        return found.troubles if found else []

    @property
    def _known(self) -> Known:
        return Known(self.design, self._kernel_model, has_failure(self._troubles))

    @cached_property
    def _flat(self) -> Flat:
        return Flat(self.design, self._kernel_model)

    @cached_property
    def _parameter_rules(self) -> ParameterRules:
        return ParameterRules(self._flat, self._draws())

    def _request(
        self,
        *,
        landmark: Any,
        horizons: Any,
        times: Any,
        tolerance: float | None,
        method: str | AbstractMethod,
        precision: str,
        uncertainty: bool,
        level: float,
        device: Devices,
        policy: InputPolicy,
    ) -> Request:
        """The settings of `predict`, checked. The command line streams files with them too."""
        plan = make_plan(self._kernel_model, tolerance, method, precision)
        averaging = self._averaging(uncertainty, plan, tolerance, level)
        if policy.on_invalid == "flag" and self.model.id == REASON:
            raise ArgumentError(f"on_invalid='flag' adds a column {REASON!r}. Rename the id.")
        return Request(self._known, plan, averaging, landmark, horizons, times, device, policy)

    def _averaging(
        self, uncertainty: bool, plan: Plan, tolerance: float | None, level: float
    ) -> Averaging | None:
        if uncertainty not in (True, False):
            raise ArgumentError(f"uncertainty must be True or False, not {uncertainty!r:.80}.")
        if uncertainty and self.model.id in BOUNDS:
            raise ArgumentError(f"uncertainty=True adds a column {self.model.id!r}. Rename the id.")
        if not uncertainty and level != 0.95:
            raise ArgumentError("level applies only with uncertainty=True.")
        return Averaging.of(self._parameter_rules, plan, tolerance, level) if uncertainty else None
