"""Fits of up to 1,000,000 patients, and the calls on a fit."""

import io
from functools import partial

import jax

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.harness.markdown import duration, table
from benchmarks.harness.processes import Cost, in_new_process, peak_memory
from benchmarks.harness.timing import later, seconds, timed
from benchmarks.workloads import BASELINES, LANDMARK, QUIET, as_files, at_risk, read, trial

LONGEST_REPEATED = 30  # seconds; beyond that, compilation is a small part
FITS = [("sparse", 10_000, "Weibull"), ("standard", 1_000_000, "Weibull")]  # `peers` has others


def fit_cost(model, files, path="fit.json"):
    """In a new process, from pandas. The fit is saved at `path`."""
    return in_new_process(_fit_cost, model, files, path)


def _fit_cost(model, files, path):
    work = partial(model.fit, *read(files), **QUIET)
    first, fit = timed(work)
    assert fit.converged, fit.troubles
    fit.save(path)
    return Cost(first, later(work) if first < LONGEST_REPEATED else None, peak_memory())


def fits_table(fits):
    table(
        f"""From pandas, standard errors included, each in a new process. A fit of over
        {LONGEST_REPEATED} s is not repeated. Peak memory includes the tables.""",
        (fit_row(*case) for case in fits),
    )


def fit_row(scenario, n, baseline):
    files = as_files(trial(n, cohorts.SCENARIOS[scenario]))
    cost = fit_cost(cohorts.model(BASELINES[baseline]), files)
    return {"Cohort": f"{n:,} `{scenario}`", "Baseline": baseline} | cost.cells()


def calls_table(caption, works):
    table(
        caption,
        (
            {"": f"`{name}`", "First call": duration(seconds(work)), "Later": duration(later(work))}
            for name, work in works.items()
        ),
    )


def on_a_fit(fit):
    plot = partial(jm.plots.patient, fit, *at_risk(1), landmark=LANDMARK, horizon=5)
    return {
        "load": partial(jm.load, "fit.json"),
        "save": partial(fit.save, "copy.json"),
        "summary": lambda: str(fit.summary()),
        "with_parameters": partial(fit.with_parameters, fit.parameters),
        "plots.patient": lambda: plot().figure.savefig(io.BytesIO()),
        "grad(log_likelihood)": likelihood_gradient(),
    }


def likelihood_gradient():
    likelihood = cohorts.model().log_likelihood(*trial(10_000))
    gradient = jax.jit(jax.grad(lambda free: likelihood(likelihood.constrain(free))))
    return jax.enable_x64(True)(lambda: gradient(likelihood.start).block_until_ready())


def run(settings):
    fits_table(settings.size(FITS, quick=[("standard", 1000, "Weibull")]))
    works = settings.cases(on_a_fit(jm.load("fit.json")), quick=["load", "save", "summary"])
    calls_table("Calls on the last fit. The gradient is over 10,000 patients.", works)
