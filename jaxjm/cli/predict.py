"""`jaxjm predict`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import fields, replace
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.compute as pc

from jaxjm.cli.policy import CheckInputs, DuplicateVisits, OnInvalid
from jaxjm.cli.shared import (
    Dates,
    Decimal,
    Device,
    Landmark,
    OutputTable,
    PatientsFile,
    Progress,
    SavedModel,
    Scheduler,
    VisitsFile,
    inputs,
    notify,
    number_or_name,
    numbers,
    numbers_or_names,
    option,
)
from jaxjm.cluster.connection import connected
from jaxjm.errors import ArgumentError
from jaxjm.files.sources import all_files
from jaxjm.files.writing import check_output, write_tables
from jaxjm.model import load
from jaxjm.scoring.plans import METHODS, named_method
from jaxjm.scoring.streaming import stream_risks
from jaxjm.tables.policy import InputPolicy


def predict(
    model: SavedModel,
    visits: VisitsFile,
    patients: PatientsFile = None,
    *,
    landmark: Landmark,
    horizons: Annotated[
        list[str] | None, option("Lengths after the landmark, such as 1,3,5.")
    ] = None,
    times: Annotated[
        list[str] | None, option("Absolute times or dates, instead of horizons.")
    ] = None,
    output: OutputTable = None,
    tolerance: Annotated[float | None, option("Error allowed in each risk (1e-4).")] = None,
    method: Annotated[str, option(f"One of {', '.join(METHODS)}.")] = "adaptive",
    nodes: Annotated[int | None, option("Nodes on each axis, for gauss-hermite.")] = None,
    draws: Annotated[int | None, option("Draws, for the Monte Carlo methods and nuts.")] = None,
    seed: Annotated[int | None, option("Seed, for the Monte Carlo methods and nuts.")] = None,
    precision: Annotated[str, option("float64 or float32.")] = "float64",
    uncertainty: Annotated[
        bool, option("Average over the parameters, and add an interval.", "--uncertainty")
    ] = False,
    level: Annotated[float, option("The probability of that interval.")] = 0.95,
    check_inputs: CheckInputs = True,
    duplicate_visits: DuplicateVisits = "raise",
    on_invalid: OnInvalid = "raise",
    dates: Dates = None,
    decimal: Decimal = None,
    device: Device = None,
    scheduler: Scheduler = None,
    progress: Progress = None,
) -> None:
    """Score each patient's risk after the landmark."""
    check_output(output, [model, visits, patients])
    request = load(model)._request(
        landmark=number_or_name(landmark),
        horizons=numbers("--horizons", horizons),
        times=times and numbers_or_names(times),
        tolerance=tolerance,
        method=_method(method, nodes=nodes, draws=draws, seed=seed),
        precision=precision,
        uncertainty=uncertainty,
        level=level,
        device=device,
        policy=InputPolicy(check_inputs, duplicate_visits, on_invalid),
    )
    sources = all_files(*inputs(dates, decimal, visits, patients))
    with (
        connected(scheduler) as client,
        closing(stream_risks(request, sources, progress, client)) as blocks,
    ):
        write_tables(_reporting_flags(blocks), output, notify)


def _reporting_flags(blocks: Iterable[pa.Table]) -> Iterator[pa.Table]:
    counts: Counter[str] = Counter()
    for block in blocks:
        counts.update(
            {x["values"]: x["counts"] for x in pc.value_counts(block["flag"]).to_pylist()}
        )
        yield block
    for flag in filter(None, counts):
        notify(f"{counts[flag]:,} of {counts.total():,} rows are flagged {flag}.")


def _method(name: str, **settings: int | None) -> Any:
    method: Any = named_method(name)
    given = {key: value for key, value in settings.items() if value is not None}
    for key in given:
        if method is None or key not in (field.name for field in fields(method)):
            raise ArgumentError(f"--{key} does not apply to --method {name}. Leave it out.")
    return replace(method, **given) if given else name
