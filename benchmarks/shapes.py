"""Scoring speed by the number of visits and of horizons."""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks import cohorts
from benchmarks.harness.markdown import duration, number, table
from benchmarks.harness.timing import later, seconds
from benchmarks.workloads import CALL, LANDMARK, STANDARD, at_risk

MOST_ROWS = 2_000_000


def with_visits(n_visits, n):
    """Patients who each have that many visits before the landmark, along a line of their own."""
    patients, rng = at_risk(n)[1], np.random.default_rng(0)
    level, slope = rng.multivariate_normal(STANDARD.beta[:2], STANDARD.D, (n, 1)).transpose(2, 0, 1)
    t = np.sort(rng.uniform(0, LANDMARK, (n, n_visits)))
    y = rng.normal(level + slope * t, STANDARD.sigma)
    visits = {"id": patients.id.to_numpy().repeat(n_visits), "t": t.ravel(), "y": y.ravel()}
    return pd.DataFrame(visits), patients


def scoring(tables, **options):
    work = partial(cohorts.predictor(STANDARD).predict, *tables, **CALL | options)
    first, taken, n = seconds(work), later(work), len(tables[1])
    return {
        "Patients": f"{n:,}",
        "First call": duration(first),
        "Later": duration(taken),
        "Patients a second": number(n / taken),
    }


def by_visits(n_visits, n):
    tables = with_visits(n_visits, min(n, MOST_ROWS // n_visits))
    return {"Visits": f"{n_visits:,}"} | scoring(tables)


def by_horizons(n_horizons, n):
    horizons = np.linspace(0, 5, n_horizons + 1)[1:].tolist()
    tables = at_risk(min(n, MOST_ROWS // n_horizons))
    return {"Horizons": n_horizons} | scoring(tables, horizons=horizons)


def run(settings):
    n = settings.size(100_000, quick=1000)
    settings.leaves_out("other numbers of visits and horizons")
    counts = settings.size((1, 5, 20, 100, 1000), quick=[5])
    table(
        "`predict` from pandas. The first calls share what those above them compiled.",
        (by_visits(k, n) for k in counts),
    )
    counts = settings.size((1, 3, 10, 50, 200), quick=[3])
    table("The same, with horizons spread over 5 years.", (by_horizons(k, n) for k in counts))
