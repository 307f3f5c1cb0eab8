"""`jaxjm simulate`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxjm.cli.policy import CheckInputs
from jaxjm.cli.shared import (
    Dates,
    Decimal,
    OutputTable,
    SavedModel,
    inputs,
    numbers,
    option,
    table,
    write,
)
from jaxjm.design.inputs import simulated_from
from jaxjm.errors import ArgumentError
from jaxjm.files.writing import check_output
from jaxjm.model import load
from jaxjm.specification.joint import Specification
from jaxjm.tables.cohort import Cohort


def simulate(
    model: SavedModel,
    patients: Annotated[str | None, table("A row per patient: the id and covariates.")] = None,
    *,
    count: Annotated[
        int | None, option("How many patients, if there is no covariate.", "--count", "-n")
    ] = None,
    follow_up: Annotated[
        str | None, option("A time, a range such as 4,14, or a column of PATIENTS.")
    ] = None,
    dropout: Annotated[float, option("The rate of leaving earlier.")] = 0,
    visit_gap: Annotated[float | None, option("The mean time between visits.")] = None,
    irregularity: Annotated[float, option("A gap's standard deviation over its mean.")] = 0,
    entry_visit: Annotated[bool, option("Whether there is a visit at time 0.")] = True,
    visit_times: Annotated[
        list[str] | None, option("Times such as 0,1,3, instead of gaps.")
    ] = None,
    changes: Annotated[
        str | None, option("A file with the id, the time and the time-varying covariates.")
    ] = None,
    model_scale: Annotated[
        bool, option("Give each marker as its formula has it.", "--model-scale")
    ] = False,
    seed: Annotated[int, option("Seed of the simulation.")] = 0,
    output: OutputTable = None,
    patients_output: Annotated[
        Path | None, option("A file for the patients. Without it, the visits repeat their columns.")
    ] = None,
    check_inputs: CheckInputs = True,
    dates: Dates = None,
    decimal: Decimal = None,
) -> None:
    """Simulate visits and outcomes from a saved model."""
    check_output(output, [model, patients, changes])
    check_output(patients_output, [model, patients, changes, output])
    if (patients is None) == (count is None):
        raise ArgumentError("Give either a PATIENTS file or --count, and not both.")
    predictor, planned = load(model), _follow_up(follow_up)
    if patients is None and changes is not None:
        raise ArgumentError("--changes needs a PATIENTS file.")
    about, changing = inputs(dates, decimal, patients, changes)
    given, paths = simulated_from(predictor.design, about or count, changing, planned, arrow=True)
    simulated = predictor.simulate(
        given,
        follow_up=planned,
        dropout=dropout,
        visit_gap=visit_gap,
        irregularity=irregularity,
        entry_visit=entry_visit,
        visit_times=numbers("--visit-times", visit_times),
        changes=paths,
        model_scale=model_scale,
        seed=seed,
        check_inputs=check_inputs,
    )
    visits, outcomes = map(pa.table, simulated)
    if patients_output is None:
        visits = _as_one_table(visits, outcomes, predictor.model)
    else:
        write(outcomes, patients_output)
    write(visits, output)


def _follow_up(text: str | None) -> list[float] | str | None:
    try:
        return numbers("--follow-up", None if text is None else [text])
    except ArgumentError:
        return text


def _as_one_table(visits: pa.Table, patients: pa.Table, model: Specification) -> pa.Table:
    """A patient with no visit gets one row, with no time and no marker."""
    if names := [name for name in model.time_varying if name in patients.column_names]:
        firsts = _first_values(Cohort.join(visits, patients, model), names)
        visits = pa.concat_tables([firsts, visits], promote_options="permissive")
        patients = patients.drop_columns(names)
    who = Cohort.join(visits, patients, model).who
    owners = np.append(who, np.setdiff1d(np.arange(len(patients)), who))
    order = np.argsort(owners, kind="stable")
    measured = visits.drop_columns(model.id).take(pa.array(order, mask=order >= len(who)))
    about = patients.take(owners[order])
    return pa.table({name: t[name] for t in (about, measured) for name in t.column_names})


def _first_values(cohort: Cohort, names: list[str]) -> pa.Table:
    """A row at entry, with the time-varying covariates that only the patients table gives."""
    model, early = cohort.model, cohort.times <= cohort.entries[cohort.who]
    columns = {name: cohort.patients.column(name).values for name in (model.id, *names)}
    for name in names:
        if name in cohort.visits:
            given = early & cohort.visits.column(name).stored.is_valid().to_numpy(False)
            columns[name] = pc.if_else(cohort.count(given) > 0, None, columns[name])
    return pa.table({model.time: cohort.as_stated(cohort.entries), **columns})
