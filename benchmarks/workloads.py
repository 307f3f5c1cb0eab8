"""The question that the timings ask, and its cohorts in each form that the library takes."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.harness.processes import in_new_process

STANDARD, SPARSE = cohorts.SCENARIOS["standard"], cohorts.SCENARIOS["sparse"]
BASELINES = {"Weibull": jm.Weibull(), "spline": jm.Spline()}
LANDMARK, HORIZONS = 5, [1, 3, 5]
QUIET = {"progress": False}
CALL = {"landmark": LANDMARK, "horizons": HORIZONS} | QUIET
CALL_OPTIONS = ["--landmark", LANDMARK, "--horizons", ",".join(map(str, HORIZONS))]
SIZES = (1, 100, 1000, 10_000, 100_000, 1_000_000)
MOST_SIMULATED = 2**15
WRITERS = {"csv": pyarrow.csv.write_csv, "parquet": pyarrow.parquet.write_table}
TOML = """
time = "t"
event_time = "time"
status = "status"
markers.y = {{formula = "{marker}", random = "1 + t"}}
events.death = {{formula = "{hazard}", baseline = "weibull"}}
"""


def at_risk(n, scenario=STANDARD):
    """Patients who are all followed past the landmark, with all their visits."""
    return resized(_simulated(scenario, min(n, MOST_SIMULATED)), n)


@cache
def _simulated(scenario, n):
    return cohorts.at_risk(scenario, n, LANDMARK)


def trial(n, scenario=STANDARD):
    """Patients from the start of follow-up, as a fit needs them."""
    return cohorts.simulate(scenario, n, seed=7)


def resized(tables, n):
    """The first `n` of endless copies. Ages move a little, so that no two patients share work."""
    step = tables[1].id.max() + 1
    offsets = step * np.arange(-(-n // len(tables[1])))
    visits, patients = (
        pd.concat([x.assign(id=x.id + k) for k in offsets], ignore_index=True) for x in tables
    )
    patients = patients[:n].assign(age=patients.age[:n] + np.random.default_rng(0).random(n) / 10)
    return visits[visits.id <= patients.id.max()], patients


def some(tables, rows):
    """The patients at these positions."""
    visits, patients = tables[0], tables[1].iloc[rows]
    return visits[visits.id.isin(patients.id)], patients


def as_arrays(known, tables):
    visits, patients = tables
    return known.arrays(visits[visits.t <= LANDMARK], patients)


def as_arrow(tables):
    return [pa.Table.from_pandas(x, preserve_index=False) for x in tables]


def as_frames(tables):
    """In each library that is installed."""
    frames = {"pandas": tables, "Arrow": as_arrow(tables)}
    if find_spec("polars"):
        import polars as pl

        frames["Polars"] = [pl.from_pandas(x) for x in tables]
    return frames


def as_files(tables, kind="csv", stem="cohort"):
    """The paths of the visits and the patients, in the present folder."""
    paths = [f"{stem}-{name}.{kind}" for name in ("visits", "patients")]
    for table, path in zip(as_arrow(tables), paths, strict=True):
        WRITERS[kind](table, path)
    return paths


def read(paths):
    return [pd.read_csv(path) for path in paths]


def model_file(marker=cohorts.MARKER):
    Path("model.toml").write_text(TOML.format(marker=marker, hazard=cohorts.HAZARD))
    return "model.toml"


def predictor_file():
    cohorts.predictor(STANDARD).save("known.json")
    return "known.json"


def fit_file():
    """It is fitted in another process, so that this one has compiled nothing."""
    in_new_process(_save_a_fit, "fit.json")
    return "fit.json"


def _save_a_fit(path):
    cohorts.model().fit(*trial(1000), **QUIET).save(path)
