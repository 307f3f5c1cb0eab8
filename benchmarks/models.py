"""Scoring speed by model and by method."""

from functools import partial

import jax
import numpy as np

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.harness.markdown import duration, number, table
from benchmarks.harness.timing import by_size, seconds
from benchmarks.workloads import CALL, STANDARD, at_risk

SPLINE = "ns(t, knots={}, lower_bound=0, upper_bound=12)"
METHODS = ("plug-in", "laplace", "gauss-hermite", "monte-carlo", "quasi-monte-carlo")
SIZES, BUDGET = (256, 2048, 25_000, 100_000, 400_000), 2  # fewer patients would not fill the tiles


def variant(random, covariance, baseline=None):
    """The `standard` model with other random effects, or another baseline."""
    given = cohorts.parameters(STANDARD)
    given["random_effects"]["covariance"] = covariance
    if baseline:
        rates = np.linspace(-7.5, -7, len(baseline.cuts) + 1)
        given["events"]["death"]["baseline"] = {"log_rates": rates}
    return cohorts.model(baseline, random=random).with_parameters(given)


def cases():
    standard, cuts = cohorts.predictor(STANDARD), jm.PiecewiseConstant([2, 4, 6, 8, 10])
    models = {
        "Random intercept and slope": standard,
        "Random intercept alone": variant("1", [[1.0]]),
        "Piecewise baseline with 5 cuts": variant("1 + t", STANDARD.D, cuts),
        "Quadratic, 3 random effects": variant("1 + t + I(t**2)", np.diag([1, 0.032, 1e-4])),
        "Spline, 4 random effects": variant(SPLINE.format([2, 5]), np.eye(4)),
        "Spline, 6 random effects": variant(SPLINE.format([1, 3, 5, 8]), np.eye(6)),
    }
    predict = partial(standard.predict, **CALL)
    return {
        **{name: partial(known.predict, **CALL) for name, known in models.items()},
        "tolerance=1e-6": partial(predict, tolerance=1e-6),
        **{method: partial(predict, method=method) for method in METHODS},
    }


def measure(predict, sizes):
    jax.clear_caches()
    first = seconds(partial(predict, *at_risk(1)))
    n, taken = by_size(lambda n: partial(predict, *at_risk(n)), sizes, BUDGET).popitem()
    return {
        "First call": duration(first),
        "Patients": f"{n:,}",
        "Patients a second": number(n / taken),
        "Flagged": f"{(predict(*at_risk(min(n, 1024))).flag != '').mean():.1%}",
    }


def run(settings):
    chosen = settings.cases(cases(), quick=["plug-in"])
    sizes = settings.size(SIZES, quick=SIZES[:1])
    table(
        "`standard` patients from pandas. A first call is for one, with nothing compiled.",
        ({"Model or option": name} | measure(x, sizes) for name, x in chosen.items()),
    )
