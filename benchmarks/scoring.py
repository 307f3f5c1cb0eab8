"""Scoring from arrays and data frames, beside a plain `jax.vmap` of the textbook method."""

from functools import partial

import numpy as np

import jaxjm as jm
from benchmarks import cohorts, plain_vmap
from benchmarks.harness.markdown import duration, number, ratio, table
from benchmarks.harness.timing import side_by_side
from benchmarks.workloads import CALL, SPARSE, STANDARD, as_arrays, as_frames, at_risk

BASELINE = "The baseline"


def own_landmarks(patients):
    drawn = np.random.default_rng(0).uniform(4, 6, len(patients))
    return np.minimum(drawn, patients.time.to_numpy() - 1e-6)


def from_arrays(n):
    known, tables = cohorts.predictor(STANDARD), at_risk(n)
    score = partial(jm.score, known.kernel_model, as_arrays(known, tables), **CALL)
    return {
        BASELINE: plain_vmap.compiled(STANDARD, plain_vmap.padded(*tables)),
        "`score` on the same arrays": score,
        "`score` with per-patient landmarks": partial(score, landmark=own_landmarks(tables[1])),
        "`score` in float32": partial(score, precision="float32"),
    }


def from_frames(n):
    predict, frames = cohorts.predictor(STANDARD).predict, as_frames(at_risk(n))
    return {f"`predict` from {kind}": partial(predict, *x, **CALL) for kind, x in frames.items()}


def from_other_tables(n):
    predict = partial(cohorts.predictor(STANDARD).predict, **CALL)
    sparse = partial(cohorts.predictor(SPARSE).predict, **CALL)
    visits, patients = tables = at_risk(n)
    shuffled = [x.assign(id="P" + x.id.astype(str)).sample(frac=1, random_state=0) for x in tables]
    with_own = visits, patients.assign(own=own_landmarks(patients))
    return {
        "pandas, with per-patient landmarks": partial(predict, *with_own, landmark="own"),
        'pandas, with `"last_visit"`': partial(predict, *tables, landmark="last_visit"),
        "pandas, from one table": partial(predict, visits.merge(patients)),
        "pandas, with text ids and shuffled rows": partial(predict, *shuffled),
        "pandas, on `sparse`": partial(sparse, *at_risk(n, SPARSE)),
    }


def rows(groups):
    rates = {}
    for n, works in groups:
        for name, taken in side_by_side(works).items():
            rates[name] = n / taken
            yield {
                "": name,
                "Patients": f"{n:,}",
                "Time": duration(taken),
                "Patients a second": number(rates[name]),
                "Times the baseline": ratio(rates[name] / rates[BASELINE]),
            }


def run(settings):
    n, n_many = settings.size((2**18, 10**6), quick=(2**13, 10_000))
    arrays = from_arrays(n)
    if settings.leaves_out(*list(arrays)[2:]):
        arrays = dict(list(arrays.items())[:2])
    groups = [(n, arrays), (n_many, from_frames(n_many))]
    if not settings.leaves_out("other landmarks, ids and cohorts from pandas"):
        groups.append((n, from_other_tables(n)))
    table(
        """Later calls, at landmark 5 for horizons 1, 3 and 5, in float64 at the default tolerance.
        The baseline is 9 x 9 adaptive Gauss-Hermite, from arrays on the device.""",
        rows(groups),
    )
