"""`jaxjm fit`."""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

from jaxjm.cli.policy import CheckInputs, DuplicateVisits
from jaxjm.cli.shared import (
    Dates,
    Decimal,
    Device,
    PatientsFile,
    Progress,
    Scheduler,
    VisitsFile,
    file,
    inputs,
    notify,
    option,
)
from jaxjm.cluster.connection import connected, spread_over
from jaxjm.design.inputs import tables_for
from jaxjm.errors import ArgumentError, FitWarning
from jaxjm.execution.devices import using
from jaxjm.files.writing import check_output
from jaxjm.model import JointModel, load


def fit(
    model: Annotated[Path, file("The model (TOML).")],
    visits: VisitsFile,
    patients: PatientsFile = None,
    *,
    output: Annotated[Path | None, option("A .json file for the fit.", "--output", "-o")] = None,
    weights: Annotated[str | None, option("A column of case weights.")] = None,
    robust: Annotated[bool | None, option("Sandwich standard errors.")] = None,
    tolerance: Annotated[
        float | None, option("Stop this many standard errors from the optimum (0.001).")
    ] = None,
    max_iterations: Annotated[int | None, option("The most steps of the search (500).")] = None,
    start: Annotated[Path | None, option("A saved model (JSON) with starting values.")] = None,
    drop_late_visits: Annotated[
        bool, option("Leave out visits after the end of follow-up.", "--drop-late-visits")
    ] = False,
    sample: Annotated[bool, option("Draw from the posterior, with NUTS.", "--sample")] = False,
    seed: Annotated[int | None, option("With --sample: the seed (0).")] = None,
    chains: Annotated[int | None, option("With --sample: how many chains (4).")] = None,
    draws: Annotated[int | None, option("With --sample: draws that each keeps (1000).")] = None,
    warmup: Annotated[int | None, option("With --sample: draws that each takes first.")] = None,
    target_accept: Annotated[
        float | None, option("With --sample: nearer 1 is safer (0.8).")
    ] = None,
    effects: Annotated[str | None, option("With --sample: marginal or joint.")] = None,
    check_inputs: CheckInputs = True,
    duplicate_visits: DuplicateVisits = "raise",
    dates: Dates = None,
    decimal: Decimal = None,
    device: Device = None,
    scheduler: Scheduler = None,
    progress: Progress = None,
) -> None:
    """Fit a model by maximum likelihood or sample it, save it, and print its summary."""
    settings = {"seed": seed, "chains": chains, "draws": draws, "warmup": warmup}
    options = _given(
        settings | {"target_accept": target_accept, "effects": effects}, sample, "needs"
    )
    search = {"tolerance": tolerance, "max_iterations": max_iterations, "start": start}
    options |= _given(
        {"robust": robust, "scheduler": scheduler} | search, not sample, "does not apply to"
    )
    if options.pop("scheduler", None):
        options["device"], device = device, None  # it is then each worker's own
    check_output(output, [model, visits, patients], [".json"])
    if start is not None:
        options["start"] = load(start)
    joint = JointModel.from_toml(model)
    own, about = inputs(dates, decimal, visits, patients)
    recording = warnings.catch_warnings(record=True, action="always", category=FitWarning)
    with using(device), connected(scheduler) as client, recording as caught:
        tables = tables_for(joint, own, about, weights, arrow=client is None)
        if client is not None:
            tables[0] = spread_over(client, tables[0])
        fitted = (joint.sample if sample else joint.fit)(
            *tables,
            **options,
            weights=weights,
            drop_late_visits=drop_late_visits,
            check_inputs=check_inputs,
            duplicate_visits=duplicate_visits,
            progress=progress,
        )
    if output is None:
        sys.stdout.buffer.write(fitted.to_json())
        notify(str(fitted.summary()))
    else:
        fitted.save(output)
        print(fitted.summary())
    for warning in caught:
        notify(f"Warning: {warning.message}")


def _given(options: dict[str, Any], are_allowed: bool, relation: str) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    if given and not are_allowed:
        raise ArgumentError(f"--{next(iter(given)).replace('_', '-')} {relation} --sample.")
    return given
