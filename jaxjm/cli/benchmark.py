"""`jaxjm benchmark`."""

from pathlib import Path
from typing import Annotated

from jaxjm import plots
from jaxjm.accuracy.candidates import RULES
from jaxjm.accuracy.study import PRECISIONS
from jaxjm.cli.policy import CheckInputs, DuplicateVisits
from jaxjm.cli.shared import (
    PLOT_SUFFIXES,
    Dates,
    Decimal,
    Device,
    Horizons,
    Landmark,
    OutputTable,
    PatientsFile,
    Progress,
    SavedModel,
    VisitsFile,
    inputs,
    notify,
    number_or_name,
    numbers,
    option,
    plotting,
    write,
)
from jaxjm.design.inputs import tables_for
from jaxjm.errors import ArgumentError
from jaxjm.execution.devices import using
from jaxjm.files.writing import check_output
from jaxjm.model import load


def benchmark(
    model: SavedModel,
    visits: VisitsFile,
    patients: PatientsFile = None,
    *,
    landmark: Landmark,
    horizons: Horizons,
    output: OutputTable = None,
    plot: Annotated[Path | None, option("A .png, .svg or .pdf file for the plot.")] = None,
    error: Annotated[float, option("Name the cheapest rule within this error.")] = 1e-4,
    rules: Annotated[
        list[str] | None, option(f"One of {', '.join(RULES)}. Repeat it for more.", "--rule")
    ] = None,
    precision: Annotated[str | None, option("float64 or float32. By default, both.")] = None,
    sample: Annotated[int, option("The most patients to score.")] = 1000,
    seconds: Annotated[float, option("Skip a rule that would take longer on them.")] = 5,
    reference_tolerance: Annotated[float, option("The error allowed in the reference.")] = 1e-8,
    check_inputs: CheckInputs = True,
    duplicate_visits: DuplicateVisits = "raise",
    dates: Dates = None,
    decimal: Decimal = None,
    device: Device = None,
    progress: Progress = None,
) -> None:
    """Compare the integration rules' errors and speeds, on this model and cohort."""
    check_output(output, [model, visits, patients])
    check_output(plot, [model, visits, patients, output], PLOT_SUFFIXES)
    predictor, start = load(model), number_or_name(landmark)
    own, about = inputs(dates, decimal, visits, patients)
    with using(device):
        study = predictor.benchmark(
            *tables_for(predictor.design, own, about, start, arrow=True),
            landmark=start,
            horizons=numbers("--horizons", horizons) or [],
            rules=rules or list(RULES),
            precisions=precision or PRECISIONS,
            sample=sample,
            seconds=seconds,
            reference_tolerance=reference_tolerance,
            check_inputs=check_inputs,
            duplicate_visits=duplicate_visits,
            progress=progress,
        )
    write(study.table, output)
    if plot is not None:
        with plotting(plot) as ax:
            plots.accuracy(study.table, ax=ax)
    notify(
        f"On {study.n_patients:,} patients, the reference is within {study.reference_error:.0e}."
    )
    try:
        options = ", ".join(f"{name}={x!r}" for name, x in study.cheapest(error).items())
        notify(f"The cheapest rule within {error:g} is {options}.")
    except ArgumentError as reason:
        notify(str(reason))
