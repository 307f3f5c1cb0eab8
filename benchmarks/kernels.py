"""The functions on arrays: `score`, and the pure ones under `jax.jit`."""

from functools import partial

import jax
import numpy as np

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.harness.markdown import duration, gigabytes, table
from benchmarks.harness.processes import peak_memory
from benchmarks.harness.timing import by_size, seconds
from benchmarks.workloads import CALL, HORIZONS, LANDMARK, STANDARD, as_arrays, at_risk
from jaxjm import kernels as k

SIZES, BUDGET = (1, 10_000, 1_000_000), 2


def risk(model, patients, *_):
    return k.risk(model, patients, LANDMARK, HORIZONS, k.GaussHermite(9)).value


def marginal(model, patients, outcomes, _):
    return k.marginal_log_likelihood(model, patients, outcomes)


def gradient(function):
    return jax.grad(lambda *arguments: function(*arguments).sum())


# Each takes the model, the patients, their outcomes, and random effects for them.
PURE = {
    "log_prior": lambda model, _, __, b: k.log_prior(model, b),
    "marker_log_likelihood": lambda model, x, _, b: k.marker_log_likelihood(model, b, x),
    "log_survival": lambda model, x, _, b: k.log_survival(model, b, x.covariates, LANDMARK),
    "laplace_mode": lambda model, x, *_: k.laplace_mode(model, x, LANDMARK),
    "posterior": lambda model, x, *_: k.posterior(model, x, LANDMARK),
    "risk": risk,
    "grad(risk)": gradient(risk),
    "marginal_log_likelihood": marginal,
    "grad(marginal_log_likelihood)": gradient(marginal),
}
KERNELS = {
    "score": lambda model, x, *_: jm.score(model, x, **CALL),
    **{name: jax.jit(function) for name, function in PURE.items()},
}


def work_for(function, n):
    known, tables = cohorts.predictor(STANDARD), at_risk(n)
    outcomes = k.Outcomes(tables[1].time.to_numpy(), tables[1][["status"]].to_numpy() == 1)
    arguments = known.kernel_model, as_arrays(known, tables), outcomes, np.zeros((n, 2))
    return lambda: jax.block_until_ready(function(*arguments))


def measure(function, sizes):
    first = seconds(work_for(function, 1))
    taken = by_size(partial(work_for, function), sizes, BUDGET)
    cells = {f"{n:,}": duration(taken[n]) if n in taken else "" for n in sizes}
    return {"First call": duration(first), **cells, "Peak memory so far": gigabytes(peak_memory())}


def run(settings):
    jax.config.update("jax_enable_x64", True)
    chosen = settings.cases(KERNELS, quick=["log_prior", "marker_log_likelihood", "log_survival"])
    sizes = settings.size(SIZES, quick=(1, 1000))
    table(
        f"""The first call, for one patient, and later calls by the number of patients, up to the
        last that should take under {BUDGET} s. All are in float64; `risk` has 9 nodes an axis.""",
        ({"": f"`{name}`"} | measure(function, sizes) for name, function in chosen.items()),
    )
