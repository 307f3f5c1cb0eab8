"""Sampling, the calls on a posterior, and the speed and accuracy of its risks."""

import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.fitting import calls_table
from benchmarks.harness.markdown import duration, gigabytes, number, small, table
from benchmarks.harness.processes import peak_memory
from benchmarks.harness.timing import later, timed
from benchmarks.workloads import CALL, QUIET, as_files, as_frames, at_risk, trial

BRIEF = {"chains": 2, "draws": 50, "warmup": 50}


def sampled(model, tables, **options):
    """The seconds and the posterior, whose troubles the tables name."""
    with warnings.catch_warnings(action="ignore", category=jm.FitWarning):
        return timed(lambda: model.sample(*tables, **QUIET, **options))


def troubles(found):
    return ", ".join(trouble.kind for trouble in found.troubles) or "none"


def sample_rows(calls, options):
    for name, n, tables in calls:
        taken, posterior = sampled(cohorts.model(), tables, **options)
        posterior.save(f"posterior-{n}.json")
        yield {
            "Call": name,
            "Patients": f"{n:,}",
            "Time": duration(taken),
            "Effective draws, at worst": number(posterior.summary().table.ess_bulk.min()),
            "Troubles": troubles(posterior),
            "Peak memory so far": gigabytes(peak_memory()),
        }


def later_calls(n):
    kinds = as_frames(trial(100)) | {"CSV": as_files(trial(100))}
    yield from ((f"later, from {kind}", 100, tables) for kind, tables in kinds.items())
    yield "later, from pandas", n, trial(n)


def on_a_posterior(posterior, tables):
    works = {
        "save": partial(posterior.save, "copy.json"),
        "load": partial(jm.load, "copy.json"),
        "summary": lambda: str(posterior.summary()),
        "loo": partial(posterior.loo, *tables, **QUIET),
        "waic": partial(posterior.waic, *tables, **QUIET),
        "predictive_checks": partial(posterior.predictive_checks, *tables, replicates=50, **QUIET),
    }
    return works | ({"to_arviz": posterior.to_arviz} if find_spec("arviz") else {})


def uncertainty_row(posterior, n_timed, n_checked):
    predict, few = partial(posterior.predict, uncertainty=True, **CALL), at_risk(n_checked)
    found = predict(*few)
    each = [posterior.draw(k).predict(*few, **CALL).risk for k in range(len(posterior.draws))]
    ends = found[["lower", "upper"]].T - np.quantile(each, [0.025, 0.975], axis=0)
    return {
        "Patients a second": number(n_timed / later(partial(predict, *at_risk(n_timed)))),
        f"Over {n_checked} patients, the largest distance from the average over all draws": small(
            np.abs(found.risk - np.mean(each, 0)).max()
        ),
        "of an interval's end from its quantile": small(np.abs(ends).max(axis=None)),
    }


def run(settings):
    n, options = settings.size((1000, {"draws": 250}), quick=(100, BRIEF))
    calls = [("first, from pandas", 100, trial(100))]
    calls += [] if settings.leaves_out("later calls of sample") else later_calls(n)
    table(f"`sample` under a Weibull baseline, with {options}.", sample_rows(calls, options))
    posterior = jm.load(f"posterior-{n}.json")
    works = settings.cases(on_a_posterior(posterior, trial(n)), quick=["save", "load", "summary"])
    calls_table(
        "Calls on the last posterior, and its patients. The checks have 50 replicates.", works
    )
    if not settings.leaves_out("its risks"):
        table("`uncertainty=True`, from pandas.", [uncertainty_row(posterior, 20_000, 300)])
