"""Draws each patient's random effects, outcome and measurements, and makes the two tables."""

from numbers import Integral
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa

from jaxjm.design.covariates import code_covariates
from jaxjm.design.layout import Design
from jaxjm.design.ragged import Histories
from jaxjm.errors import ArgumentError, DataError, ModelError, listing, require_count
from jaxjm.kernels import Model
from jaxjm.screening.cohort import validate_covariate_units
from jaxjm.simulation.censoring import FollowUp, censoring_times
from jaxjm.simulation.draws import Draws
from jaxjm.simulation.schedule import Planned, Schedule
from jaxjm.simulation.visits import Rows, changed_rows, measured_rows, trial_counts, visits_table
from jaxjm.specification.joint import Specification
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.policy import InputPolicy
from jaxjm.tables.results import with_columns

MAX_PATIENTS = 10**8


def simulate(
    design: Design,
    model: Model,
    patients: Any,
    schedule: Schedule,
    *,
    changes: Any,
    follow_up: FollowUp | None,
    dropout: float,
    seed: int,
    model_scale: bool,
    policy: InputPolicy,
) -> tuple[Any, Any]:
    require_count("seed", seed, 0, 2**63)
    named, rng = design.specification, np.random.default_rng(seed)
    schedule.check(next((name for name, x in named.recurrent.items() if x.column is None), None))
    statuses, cohort = _statuses(named), _cohort(design, patients, changes)
    draws = Draws(model, cohort, _histories(design, cohort, policy), rng)
    end = censoring_times(rng, cohort, follow_up, design.learnt.follow_up, dropout)
    b, event_times = draws.outcomes(end)
    times = np.column_stack([event_times, end])  # in the order of the status labels
    ended, status = times.min(1), statuses.take(times.argmin(1))
    recurrences = {
        x.column: draws.recurrences(k, b, ended) for k, x in enumerate(named.recurrent.values())
    }
    visits = schedule.visits(rng, cohort.entries, ended, recurrences.pop(None, None))
    parts = measured_rows(design, cohort, _drawn(design, draws, b, visits), model_scale=model_scale)
    parts += (
        Rows(*own, {str(name): np.ones(len(own[0]), np.int8)}) for name, own in recurrences.items()
    )
    outcomes = {
        named.event_time or "event_time": cohort.as_stated(ended),
        named.status or "status": status,
    }
    table = visits_table(cohort, [*parts, changed_rows(cohort, ended)])
    return table, with_columns(cohort.patients, outcomes)


def _statuses(model: Specification) -> pa.Array:
    """The events' codes, then the values that mean censoring."""
    model.require_distinct_statuses()
    if len(labels := model.status_labels) == len(model.events):
        raise ModelError("No status value means censoring. Give JointModel(censored=...).")
    return pa.array(np.array(labels))


def _cohort(design: Design, patients: Any, changes: Any) -> Cohort:
    named, table = design.specification, _patients_table(design, patients)
    if changes is not None and not named.time_varying:
        raise ArgumentError("changes needs a model with time_varying covariates. Leave it out.")
    cohort = (
        Cohort.unvisited(table, named) if changes is None else Cohort.join(changes, table, named)
    )
    if not cohort.size:
        raise DataError("The patients table is empty. Give a row for each patient to simulate.")
    if changes is not None:
        _check_changes(named, cohort.visits.frame.columns)
    if named.entry is not None:
        cohort.require(named.entry)
    return cohort


def _check_changes(model: Specification, columns: list[str]) -> None:
    absent = [name for name in model.time_varying if name not in columns]
    others = [name for name in columns if name not in (model.id, model.time, *model.time_varying)]
    if absent == model.time_varying:
        raise DataError(f"changes has none of the columns {absent}. Add one.")
    if absent and others:
        raise DataError(
            f"changes lacks {listing(absent)}, and has {listing(others)}, which the model does not "
            "let vary. Rename those columns, or leave them out."
        )


def _histories(design: Design, cohort: Cohort, policy: InputPolicy) -> Histories:
    """With nothing but the covariates and the entry times."""
    covariates, changes, extrapolated, readings = code_covariates(design, cohort)
    if policy.check_inputs:
        validate_covariate_units(design, cohort, readings)
    entry = None if design.specification.entry is None else cohort.entries[:, None]
    return Histories(covariates, (), (), changes, entry, np.zeros(cohort.size, int), extrapolated)


def _drawn(design: Design, draws: Draws, b: np.ndarray, visits: Planned) -> Rows:
    values = draws.measurements(b, visits, trial_counts(design, draws.cohort)[visits[0]])
    draws.cohort.patients.take(visits[0]).refuse(
        ~np.isfinite(values).all(0),
        "A marker's function of time is not finite at a visit",
        "Choose other visit times.",
    )
    return Rows(*visits, dict(zip(design.markers, values, strict=True)))


def _patients_table(design: Design, patients: Any) -> Any:
    """With ids from 0 where it has none."""
    name = design.specification.id
    if isinstance(patients, Integral):
        import pandas as pd  # slow to import, and the kernels do not need it

        require_count("The number of patients", patients, 1, MAX_PATIENTS)
        if needed := [source.name for source in design.covariate_sources]:
            raise ArgumentError(
                f"The model has the covariates {listing(needed)}, so it needs a table of patients "
                "with those columns, and not only their number."
            )
        return pd.DataFrame({name: np.arange(int(patients))})
    frame = nw.from_native(patients, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame) and name not in frame.columns:
        if name in getattr(nw.maybe_get_index(frame), "names", ()):
            return patients.reset_index(name)
        return frame.with_row_index(name).to_native()
    return patients
