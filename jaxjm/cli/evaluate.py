"""`jaxjm evaluate`."""

from typing import Annotated, Any

from jaxjm.cli.policy import CheckInputs, DuplicateVisits
from jaxjm.cli.shared import (
    Dates,
    Decimal,
    Device,
    Horizons,
    OutputTable,
    PatientsFile,
    Progress,
    SavedModel,
    VisitsFile,
    inputs,
    numbers,
    numbers_or_names,
    option,
    write,
)
from jaxjm.design.inputs import tables_for
from jaxjm.errors import ArgumentError, listing
from jaxjm.execution.devices import using
from jaxjm.files.writing import check_output
from jaxjm.model import load

TABLES = ("metrics", "roc", "calibration", "net-benefit")


def evaluate(
    model: SavedModel,
    visits: VisitsFile,
    patients: PatientsFile = None,
    *,
    landmark: Annotated[list[str], option("Times such as 2,5; or dates, or columns of PATIENTS.")],
    horizons: Horizons,
    output: OutputTable = None,
    risks: Annotated[
        str | None, option("A file with another model's risks, as predict writes it.")
    ] = None,
    censoring: Annotated[
        str,
        option("model, for dropout that depends on covariates and markers; or kaplan-meier."),
    ] = "model",
    table: Annotated[str, option(f"One of {', '.join(TABLES)}.")] = "metrics",
    thresholds: Annotated[
        list[str] | None, option("Risks for the net benefit, such as 0.1,0.2.")
    ] = None,
    level: Annotated[float, option("The probability of the confidence intervals.")] = 0.95,
    check_inputs: CheckInputs = True,
    duplicate_visits: DuplicateVisits = "raise",
    dates: Dates = None,
    decimal: Decimal = None,
    device: Device = None,
    progress: Progress = None,
) -> None:
    """Judge the risks against the outcomes: AUC, Brier score, calibration and net benefit."""
    if table not in TABLES:
        raise ArgumentError(f"--table must be one of {listing(TABLES)}, not {table!r}.")
    if thresholds and table in ("roc", "calibration"):
        raise ArgumentError(f"--thresholds does not apply to --table {table}. Leave it out.")
    check_output(output, [model, visits, patients, risks])
    predictor, landmarks = load(model), numbers_or_names(landmark)
    own, about, given = inputs(dates, decimal, visits, patients, risks)
    lengths: Any = numbers("--horizons", horizons)
    with using(device):
        tables = tables_for(predictor.design, own, about, *landmarks, arrow=True)
        validation = predictor.validate(
            *tables,
            landmark=landmarks,
            horizons=lengths,
            risks=given,
            censoring=censoring,
            check_inputs=check_inputs,
            duplicate_visits=duplicate_visits,
            progress=progress,
        )
    cuts = [numbers("--thresholds", thresholds)] if thresholds else []
    write(getattr(validation, table.replace("-", "_"))(*cuts, level=level), output)
