"""Takes a request to wherever the tables are, and the risks to wherever they are wanted."""

import warnings
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

import narwhals as nw
import pyarrow as pa

from jaxjm.cluster.frames import is_dask
from jaxjm.cluster.scoring import risks_by_partition
from jaxjm.design.inputs import as_pandas, tables_for
from jaxjm.errors import ArgumentError
from jaxjm.files.sources import all_files
from jaxjm.files.writing import check_output, write_tables
from jaxjm.scoring.request import Request
from jaxjm.scoring.streaming import stream_risks


def deliver(
    request: Request,
    visits: Any,
    patients: Any,
    output: str | PathLike[str] | None,
    progress: bool | None,
) -> Any:
    if not isinstance(output, str | PathLike | None):
        raise ArgumentError(f"output must be the path of a file, not {output!r:.80}.")
    path = None if output is None else Path(output)
    check_output(path, [visits, patients])
    if sources := all_files(visits, patients):
        with closing(stream_risks(request, sources, progress)) as blocks:
            if path is None:
                return as_pandas(pa.concat_tables(blocks))
            return write_tables(blocks, path, warnings.warn)
    visits, patients = tables_for(request.known.design, visits, patients, request.landmark)
    if is_dask(visits) or is_dask(patients):
        if path is not None or progress:
            raise ArgumentError(
                "From Dask frames the risks are a lazy Dask frame. Leave out output and progress, "
                "and call its to_parquet or compute."
            )
        return risks_by_partition(request, visits, patients)
    risks = request.score_cohort(visits, patients, progress)
    if path is None:
        return risks
    return write_tables([nw.from_native(risks).to_arrow()], path, warnings.warn)
