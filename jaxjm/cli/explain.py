"""`jaxjm explain`."""

import sys
from pathlib import Path
from typing import Annotated

from jaxjm.atomic import write_atomically
from jaxjm.cli.policy import CheckInputs, DuplicateVisits
from jaxjm.cli.shared import (
    Dates,
    Decimal,
    Device,
    Horizons,
    Landmark,
    PatientsFile,
    Progress,
    SavedModel,
    VisitsFile,
    inputs,
    number_or_name,
    numbers,
    option,
)
from jaxjm.design.wanted import wanted_by
from jaxjm.execution.devices import using
from jaxjm.files.reading import open_readers, read_whole
from jaxjm.files.sources import all_files
from jaxjm.files.writing import check_output
from jaxjm.model import load
from jaxjm.report import report
from jaxjm.tables.cohort import Cohort
from jaxjm.tables.policy import InputPolicy


def explain(
    model: SavedModel,
    visits: VisitsFile,
    patients: PatientsFile = None,
    *,
    landmark: Landmark,
    horizons: Horizons,
    ids: Annotated[
        list[str] | None, option("A patient to explain. Repeat it for more.", "--id")
    ] = None,
    output: Annotated[Path | None, option("An .html file.", "--output", "-o")] = None,
    check_inputs: CheckInputs = True,
    duplicate_visits: DuplicateVisits = "raise",
    dates: Dates = None,
    decimal: Decimal = None,
    device: Device = None,
    progress: Progress = None,
) -> None:
    """Write one HTML page on what the risks rest on, for some patients or for the cohort."""
    check_output(output, [model, visits, patients], [".html", ".htm"])
    predictor, start = load(model), number_or_name(landmark)
    sources = all_files(*inputs(dates, decimal, visits, patients))
    lengths = numbers("--horizons", horizons) or []
    with using(device):
        readers = open_readers(sources, wanted_by(predictor.design, start), text_ids=True)
        own, about = [*read_whole(readers), None][:2]
        cohort = Cohort.join(
            own, about, predictor.model, InputPolicy(check_inputs, duplicate_visits)
        )
        page = report(predictor, cohort, ids, start, lengths, progress).encode()
    if output is None:
        sys.stdout.buffer.write(page)
        return
    with write_atomically(output) as file:
        file.write(page)
