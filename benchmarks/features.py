"""Every call on tables, from 1 patient to 1,000,000 and from each kind of table, with memory."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.harness.markdown import duration, gigabytes, ratio, table
from benchmarks.harness.processes import peak_memory
from benchmarks.harness.timing import by_size, later, seconds
from benchmarks.workloads import (
    CALL,
    HORIZONS,
    LANDMARK,
    QUIET,
    SIZES,
    SPARSE,
    STANDARD,
    as_files,
    as_frames,
    at_risk,
    fit_file,
    trial,
)

BUDGET, LONG_BUDGET, BRIEF = 3, 10, 0.2  # seconds for one call; the last is by kind of table


def known(scenario=STANDARD):
    return cohorts.predictor(scenario)


def saved_fit():
    return jm.load(fit_file())


class Feature(NamedTuple):
    """`verb(subject(), visits, patients)` is timed, on `cohort(n)` for n from `least`."""

    verb: Callable
    subject: Callable = known
    cohort: Callable = at_risk
    least: int = 1
    budget: float = BUDGET


def method(name, **options):
    return lambda subject, *tables: getattr(subject, name)(*tables, **options)


def simulate(subject, _, patients):
    return subject.simulate(patients, follow_up=(4, 14), visit_gap=1, irregularity=0.5)


def compare_predictions(subject, *tables):
    return jm.compare_predictions({"one": subject, "other": subject}, *tables, **CALL)


def curves(subject, *tables):
    validation = subject.validate(*tables, **CALL, censoring="kaplan-meier")
    return validation.roc(), validation.calibration(), validation.net_benefit()


predict, explain = method("predict", **CALL), method("explain", **CALL)
training = partial(Feature, subject=cohorts.model, cohort=trial, least=100)
FEATURES = {
    "predict": Feature(predict, budget=LONG_BUDGET),
    "predict with uncertainty": Feature(method("predict", uncertainty=True, **CALL), saved_fit),
    "risk_curve": Feature(method("risk_curve", landmark=LANDMARK, horizon=5, **QUIET)),
    "compare_predictions": Feature(compare_predictions),
    "evaluate": Feature(method("evaluate", **CALL), least=100, budget=LONG_BUDGET),
    "evaluate with Kaplan-Meier weights": Feature(
        method("evaluate", **CALL, censoring="kaplan-meier"), least=100, budget=LONG_BUDGET
    ),
    "validate and its curves": Feature(curves, least=100),
    "explain": Feature(explain, budget=LONG_BUDGET),
    "explain on sparse": Feature(
        explain, partial(known, SPARSE), partial(at_risk, scenario=SPARSE)
    ),
    "forecast": Feature(method("forecast", **CALL)),
    "shortcuts": Feature(method("shortcuts", step=1, **CALL), least=100),
    "risk_history": Feature(method("risk_history", horizons=HORIZONS, **QUIET)),
    "next_measurement": Feature(method("next_measurement", delays=1, **CALL)),
    "check": Feature(method("check", **QUIET), least=100),
    "random_effects": Feature(method("random_effects")),
    "arrays": Feature(method("arrays")),
    "simulate": Feature(simulate, budget=LONG_BUDGET),
    "fit": training(method("fit", **QUIET)),
    "cross_validate": training(method("cross_validate", **CALL)),
}
QUICK = ["predict", "evaluate", "forecast", "simulate"]


def measure(name, sizes):
    """A feature's row in the table by size, and its row in that by kind of table."""
    verb, make, cohort, least, budget = FEATURES[name]
    subject = make()
    call = partial(verb, subject)
    first = seconds(partial(call, *cohort(least)))
    taken = by_size(lambda n: partial(call, *cohort(n)), [n for n in sizes if n >= least], budget)
    row = {"": f"`{name}`", "First call": duration(first)}
    row |= {f"{n:,}": duration(taken[n]) if n in taken else "" for n in sizes}
    row["Peak memory"] = gigabytes(peak_memory())
    if isinstance(subject, jm.Predictor):
        scoring = later(partial(predict, subject, *cohort(max(taken))))
        row["Times `predict`'s"] = ratio(taken[max(taken)] / scoring)
    n = max((n for n in taken if taken[n] < BRIEF), default=least)
    return row, {"": f"`{name}`", "Patients": f"{n:,}"} | by_kind(call, cohort(n))


def by_kind(call, tables):
    files = {"CSV": as_files(tables, "csv"), "Parquet": as_files(tables, "parquet")}
    kinds = as_frames(tables) | files
    call(*files["CSV"])  # for its imports
    return {kind: duration(later(partial(call, *own), patience=0.1)) for kind, own in kinds.items()}


def run(settings):
    names, sizes = (
        settings.cases(FEATURES, quick=QUICK),
        settings.size(SIZES, quick=SIZES[:3]),
    )
    isolated, by_kinds = settings.isolation(), []

    def rows():
        for name in names:
            row, other = isolated(measure, name, sizes)
            by_kinds.append(other)
            yield row

    table(
        f"""From pandas: the first call, at the smallest size, and later calls by the number of
        `standard` patients, up to the last that should take under {BUDGET} s ({LONG_BUDGET} s for
        `predict`, `evaluate`, `explain` and `simulate`). The process's peak memory, tables
        included, and the ratio to `predict` are at that size.""",
        rows(),
    )
    table("Later calls, by the kind of table.", by_kinds)
