"""Scoring and fitting on a GPU, if there is one, beside the baseline on the same card.

`python -m benchmarks.gpu` runs it alone, and needs no optional package.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxjm as jm
from benchmarks import cohorts, plain_vmap
from benchmarks.harness.machine import machine
from benchmarks.harness.markdown import duration, number, paragraph, ratio, small, table
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import later, seconds
from benchmarks.workloads import (
    CALL,
    HORIZONS,
    LANDMARK,
    QUIET,
    SPARSE,
    STANDARD,
    as_arrays,
    at_risk,
    trial,
)

N_DISTINCT, N_CHECKED = 2**18, 100
SIZES, BASELINE_CHUNKS = (1, 2**14, 2**20, 2**22, 2**24), (2**13, 2**16, 2**19)


def on_device(scenario, n):
    """Padded arrays, with as many copies of the simulated patients as make `n`."""
    padded = plain_vmap.padded(*at_risk(min(n, N_DISTINCT), scenario))
    with jax.enable_x64(True):
        return [jnp.asarray(x)[jnp.arange(n) % len(x)] for x in padded]


def scoring(scenario, n, **options):
    t, y, mask, trt, age = on_device(scenario, n)
    with jax.enable_x64(True):
        visits = jm.kernels.Visits(t, y, mask > 0)
        patients = jm.kernels.Patients(jnp.column_stack([trt, age]), (visits,))
    model = cohorts.predictor(scenario).kernel_model
    return lambda: jax.block_until_ready(jm.score(model, patients, **CALL, **options))


def baselines(n, chunks):
    for chunk in chunks:
        work = plain_vmap.on_device(STANDARD, on_device(STANDARD, n), chunk)
        yield f"The baseline, in chunks of {chunk:,}", n, work


def from_the_device(sizes, n_sparse):
    for n in sizes:
        yield "`score` on device arrays", n, scoring(STANDARD, n)
    yield "in float32", sizes[-1], scoring(STANDARD, sizes[-1], precision="float32")
    yield "on `sparse`", n_sparse, scoring(SPARSE, n_sparse)


def from_the_host(n, n_fitted, devices):
    known, tables, training = cohorts.predictor(STANDARD), at_risk(n), trial(n_fitted)
    score = partial(jm.score, known.kernel_model, as_arrays(known, tables), **CALL)
    predict = partial(known.predict, *tables, **CALL)
    fit = partial(cohorts.model().fit, *training, **QUIET)
    for device in devices:
        yield f"`score` on host arrays, {device}", n, partial(score, device=device)
        yield f"`predict` from pandas, {device}", n, partial(predict, device=device)
        yield f"`fit` from pandas, {device}", n_fitted, partial(fit, device=device)


def measured(cases):
    for name, n, work in cases:
        yield name, n, seconds(work), n / later(work, patience=2)


def row(name, n, first, rate, baseline):
    return {
        "": name,
        "Patients": f"{n:,}",
        "First call": duration(first),
        "Patients a second": number(rate),
        "Times the best baseline": "" if "fit" in name else ratio(rate / baseline),
    }


def rows(settings):
    n, n_fitted = settings.size((2**22, N_DISTINCT), quick=(2**16, 1000))
    plain = list(measured(baselines(n, settings.size(BASELINE_CHUNKS, quick=[2**13]))))
    best = max(rate for *_, rate in plain)
    resident = from_the_device(settings.size(SIZES, quick=[n]), n)
    hosted = from_the_host(n, n_fitted, settings.size(["gpu", "cpu"], quick=["gpu"]))
    for group in (plain, measured(resident), measured(hosted)):
        yield from (row(*found, best) for found in group)


def largest_error(n):
    """Of the last few patients, against brute force."""
    found = np.asarray(scoring(STANDARD, n)().risk)[-N_CHECKED:, 0]
    last = [np.asarray(x[-N_CHECKED:]) for x in on_device(STANDARD, n)]
    truth = [
        cohorts.true_risk(STANDARD, t[mask > 0], y[mask > 0], trt, age, LANDMARK, HORIZONS)
        for t, y, mask, trt, age in zip(*last, strict=True)
    ]
    return np.abs(found - truth).max()


def run(settings):
    if jax.default_backend() != "gpu":
        paragraph("Skipped: JAX finds no GPU. Install the cuda extra on a machine that has one.")
        return
    table(
        f"""On {jax.devices()[0].device_kind}, at landmark 5 for horizons 1, 3 and 5, at the default
        tolerance. The first calls share what those above them compiled.""",
        rows(settings),
    )
    n = settings.size(SIZES[-1], quick=2**16)
    paragraph(f"The largest error in the last {N_CHECKED} of {n:,} is {small(largest_error(n))}.")


if __name__ == "__main__":
    paragraph(machine())
    run(Settings())
