"""`jaxjm predict` on scattered files of up to 5,000,000 patients, beside `predict` in memory."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset

from benchmarks import cohorts
from benchmarks.harness.markdown import duration, gigabytes, ratio, small, table
from benchmarks.harness.processes import command_cost
from benchmarks.harness.timing import timed
from benchmarks.workloads import CALL, CALL_OPTIONS, STANDARD, WRITERS, at_risk, predictor_file

N_FILES, N_DISTINCT = 20, 25_000


def scattered(n):
    """Copies of simulated patients under random ids, with enough noise that nothing compresses."""
    (visits, patients), rng = at_risk(min(n, N_DISTINCT)), np.random.default_rng(0)
    ids, n_copies = rng.permutation(n) * 7 + 1000, n // len(patients)
    copy, row = np.divmod(rng.permutation(len(visits) * n_copies), len(visits))
    who = patients.id.searchsorted(visits.id)[row] + copy * len(patients)
    measured = {
        "t": visits.t.to_numpy()[row] * rng.uniform(0.999, 1, len(row)),
        "y": visits.y.to_numpy()[row] + rng.normal(0, 0.01, len(row)),
    }
    about = {name: np.tile(patients[name], n_copies) for name in patients.columns}
    return pa.table({"id": ids[who], **measured}), pa.table(about | {"id": ids})


def write_scattered(tables, kind, copy=0):
    """Adds files to the folders `visits` and `patients`. Up to 7 copies have ids of their own."""
    for folder, rows, n_files in zip(("visits", "patients"), tables, (N_FILES, 1), strict=True):
        Path(folder).mkdir(exist_ok=True)
        step = -(-len(rows) // n_files)
        for k in range(n_files):
            part = rows[k * step : (k + 1) * step]
            part = part.set_column(0, "id", [part["id"].to_numpy() + copy])
            WRITERS[kind](part, f"{folder}/{copy}-{k:02}.{kind}")


def streamed(kind):
    """The cost of scoring those folders, which are then removed."""
    arguments = predictor_file(), "visits", "patients", *CALL_OPTIONS, "-o", f"out.{kind}"
    cost = command_cost("predict", *arguments, again=False)
    for folder in ("visits", "patients"):
        shutil.rmtree(folder)
    return cost


def rows(n, kinds):
    predict, tables = partial(cohorts.predictor(STANDARD).predict, **CALL), scattered(n)
    predict(*scattered(min(n, N_DISTINCT)))  # compiles
    in_memory, expected = timed(partial(predict, *tables))
    for kind in kinds:
        write_scattered(tables, kind)
        cost = streamed(kind)
        found = pyarrow.dataset.dataset(f"out.{kind}", format=kind).to_table(["id", "risk"])
        assert found["id"].equals(expected["id"])
        yield {
            "Patients": f"{n:,}",
            "From and to": kind,
            "The command": duration(cost.first),
            "Its peak memory": gigabytes(cost.peak),
            "In memory": duration(in_memory),
            "Ratio of times": ratio(cost.first / in_memory),
            "Risks differ by": small(np.abs(np.subtract(found["risk"], expected["risk"])).max()),
        }


def streaming_table(cases):
    table(
        f"""The patients have random ids, and their visits are shuffled over {N_FILES} files. The
        command's time has its imports and compilation; in memory is a later call on the same rows
        in Arrow.""",
        (row for case in cases for row in rows(*case)),
    )


def run(settings):
    cases = [(500_000, ["parquet", "csv"]), (5_000_000, ["parquet"])]
    streaming_table(settings.size(cases, quick=[(1000, ["parquet"])]))
