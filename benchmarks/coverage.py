"""Bias and coverage of fits.

The cohorts come from a simulator that shares no code with the library. It fails if pooled coverage
is outside 93% to 97%, a parameter's is below 89%, or a fit has a trouble other than a boundary.
"""

import warnings

import pandas as pd

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.harness.markdown import sideways, table

FIRST_SEED = 10_000


def one_cohort(scenario, n_patients, seed):
    """A row for each parameter. An interval that is missing counts as a miss."""
    with warnings.catch_warnings(action="ignore", category=jm.FitWarning):
        fit = cohorts.model().fit(*cohorts.simulate(scenario, n_patients, seed), progress=False)
    truth = cohorts.in_order(scenario)
    found = fit.summary().table[: len(truth)].assign(truth=truth)
    return found.assign(
        miss=found.estimate - found.truth,
        covered=found.truth.between(found.lower, found.upper),
        converged=fit.converged,
        troubled=any(trouble.kind != "boundary" for trouble in fit.troubles),
    )


def study(scenario, n_cohorts, n_patients):
    """The fits' rows, by parameter."""
    seeds = range(FIRST_SEED, FIRST_SEED + n_cohorts)
    return pd.concat(one_cohort(scenario, n_patients, seed) for seed in seeds).groupby("parameter")


def summary(found):
    coverage, spread = found.covered.mean(), found.estimate.std()
    bias, errors = found.miss.mean().abs() / spread, found.standard_error.mean() / spread
    return {
        "Fits that converged": found.converged.sum().min(),
        "Coverage of 95% intervals, pooled": f"{coverage.mean():.1%}",
        "for the worst parameter": f"{coverage.min():.1%}",
        "Largest bias, in standard deviations of the estimate": f"{bias.max():.2f}",
        "Standard errors, over those": f"{errors.min():.2f} to {errors.max():.2f}",
    }


def require_coverage(found):
    coverage = found.covered.mean()
    assert 0.93 <= coverage.mean() <= 0.97 and coverage.min() >= 0.89, coverage
    assert not found.troubled.any().any(), "A fit had a trouble."


def run(settings):
    n_cohorts, n_patients = settings.size((200, 2000), quick=(3, 300))
    scenarios = settings.cases(cohorts.SCENARIOS, quick=["standard"])
    studies = {f"`{name}`": study(x, n_cohorts, n_patients) for name, x in scenarios.items()}
    table(
        f"""{n_cohorts} cohorts of {n_patients:,} patients. Chance alone gives a bias of about
        {n_cohorts**-0.5:.2f}.""",
        sideways({name: summary(found) for name, found in studies.items()}),
    )
    if not settings.quick:
        for found in studies.values():
            require_coverage(found)
