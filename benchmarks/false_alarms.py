"""How often the input checks flag or refuse real patients, and whether they detect another unit.

It needs the six public studies as CSV files in `../shared/data`, and is skipped without them.
"""

import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import jaxjm as jm
from benchmarks.harness.markdown import paragraph, table

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
MIN_COHORT_SIZE = 50  # the smallest that can be refused
UNIT_FACTORS = (12, 1 / 12)


class Study(NamedTuple):
    """Markers are modelled as they were recorded, so that a skewed one stays skewed."""

    markers: list[str]
    covariates: list[str]
    columns: dict[str, str]
    landmark: float
    horizon: float


STUDIES = {
    "pbc": Study(
        ["serBilir", "albumin", "prothrombin"],
        ["age"],
        {"time": "year", "event_time": "years", "status": "status2"},
        5,
        3,
    ),
    "aids": Study(
        ["CD4"],
        [],
        {"id": "patient", "time": "obstime", "event_time": "Time", "status": "death"},
        12,
        4,
    ),
    "prothro": Study(["pro"], [], {"event_time": "Time", "status": "death"}, 3, 3),
    "paquid": Study(
        ["IST", "BVRT"],
        ["CEP", "male"],
        {"time": "age", "event_time": "agedem", "status": "dem", "entry": "age_init"},
        80,
        5,
    ),
    "valve": Study(["grad", "lvmi"], ["age"], {"event_time": "fuyrs", "status": "status"}, 3, 3),
    "epileptic": Study(["dose"], ["age"], {"event_time": "days", "status": "withdrawn"}, 365, 365),
}


def build_model(study):
    time = study.columns.get("time", "time")
    markers = {name: jm.Marker(f"{name} ~ {time}") for name in study.markers}
    formula = " + ".join([*study.covariates, *(f"value({name})" for name in markers)])
    return jm.JointModel(markers, {"event": jm.Event(formula, jm.Weibull())}, **study.columns)


def load_tables(name, directory):
    visits, patients = (pd.read_csv(directory / f"{name}_{x}.csv") for x in ("visits", "patients"))
    if "withdrawal" in patients:
        patients["withdrawn"] = 1 * (patients.withdrawal != "none")
    return visits, patients


def select_patients(tables, id_name, ids):
    return [x[x[id_name].isin(ids)] for x in tables]


def select_extreme_fifths(tables, model, study):
    """Yield the patients with the highest and the lowest of each column, and of follow-up."""
    visits, patients = (x.set_index(model.id) for x in tables)
    keys = [patients[name] for name in (*study.covariates, model.event_time)]
    for name in study.markers:
        keys += (visits.groupby(model.id)[name].agg(x).dropna() for x in ("first", "last"))
    count = max(MIN_COHORT_SIZE, len(patients) // 5)
    for key in keys:
        for selection in (key.nlargest(count), key.nsmallest(count)):
            yield select_patients(tables, model.id, selection.index)


def is_rejected(fit, tables, study):
    try:
        fit.predict(*tables, landmark=study.landmark, horizons=study.horizon, progress=False)
    except jm.DataError as error:
        if "another unit" not in str(error):
            raise
        return True
    return False


def count_false_alarms(name, directory, split_count):
    """Fit each half of `split_count` random splits, and score the other half."""
    study, tables, counts = STUDIES[name], load_tables(name, directory), Counter()
    model = build_model(study)
    for seed in range(split_count):
        ids = np.random.default_rng(seed).permutation(tables[1][model.id])
        halves = [select_patients(tables, model.id, ids[start::2]) for start in (0, 1)]
        for training, scored in (halves, halves[::-1]):
            with warnings.catch_warnings(action="ignore", category=jm.FitWarning):
                fit = model.fit(*training, drop_late_visits=True, progress=False)
            for cohort in (scored, *select_extreme_fifths(scored, model, study)):
                counts.update(cohorts=1, rejected=is_rejected(fit, cohort, study))
            # Without outcomes and at the last visit, every patient and every value counts.
            unlabelled = scored[1].drop(columns=[model.event_time, model.status])
            flags = fit.predict(
                scored[0], unlabelled, landmark="last_visit", horizons=study.horizon, progress=False
            ).flag
            counts.update(
                risks=len(flags),
                withheld=flags.str.contains("implausible_value").sum(),
                outside=flags.str.contains("outside_training_range").sum(),
            )
            numeric = [x for x in study.covariates if tables[1][x].nunique() > 2]
            for column in (*study.markers, *numeric, model.time):
                for factor in UNIT_FACTORS:
                    changed = [
                        x.assign(**{column: x[column] * factor}) if column in x else x
                        for x in scored
                    ]
                    counts.update(changes=1, detected=is_rejected(fit, changed, study))
    return counts


def format_row(name, counts):
    return {
        "Study": name,
        "Cohorts refused": f"{counts['rejected']} of {counts['cohorts']}",
        "Risks withheld": f"{counts['withheld']} of {counts['risks']:,}",
        "Flagged as outside": f"{counts['outside'] / counts['risks']:.1%}",
        "Changes of unit refused": f"{counts['detected']} of {counts['changes']}",
    }


def run(settings):
    if not DATA_DIRECTORY.is_dir():
        paragraph("Skipped: the studies' files are not in ../shared/data.")
        return
    split_count = settings.size(2, quick=1)
    names = settings.cases(STUDIES, quick=["aids"])
    table(
        f"""In {split_count} random split(s), each half is fitted and scores the other half, and
        that half's extreme fifths by each column. A change of unit multiplies or divides one
        column by 12.""",
        (format_row(x, count_false_alarms(x, DATA_DIRECTORY, split_count)) for x in names),
    )
