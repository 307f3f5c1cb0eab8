"""Recovery, speed and accuracy for each modelling option in the catalogue.

Each case is fitted to an independent simulator's cohort, and scored under its true parameters from
pandas, at the default tolerance. A slow case is also scored at looser ones.
"""

from functools import partial

import jax
import numpy as np

from benchmarks.catalogue import CASES
from benchmarks.harness.markdown import duration, number, small, table
from benchmarks.harness.timing import compiling, covered, later, seconds, timed
from benchmarks.workloads import QUIET, resized, some
from jaxjm.design.naming import entries

N_COPIES, N_TIGHT, N_BRUTE_FORCE = 5, 200, 3
TIGHT, LOOSER, LEAST_RATE = 3e-6, (3e-4, 1e-3, 3e-3, 1e-2), 1000


def recovery(case, known, tables):
    with compiling() as spans:
        first, fit = timed(partial(case.model.fit, *tables, **QUIET))
    found, truth = fit.summary().table, entries(known.design, known.parameters)
    z = (found.estimate - [entry.value for entry in truth]) / found.standard_error
    return {
        "Fit": duration(first) + "".join(f" ({trouble.kind})" for trouble in fit.troubles),
        "Once compiled": duration(first - covered(spans)),
        "Largest z": f"{z.abs().max():.1f}",
        "RMS z": f"{np.sqrt((z**2).mean()):.2f}",
    }


def risks(case, known, tables, tolerance=None):
    """A row for each patient."""
    question = {"landmark": case.landmark, "horizons": case.horizons}
    result = known.predict(*tables, **question, tolerance=tolerance, **QUIET)
    assert tolerance == TIGHT or not result.flag.any(), set(result.flag)
    return result.risk.to_numpy().reshape(len(tables[1]), -1)


def speed(score, tables):
    def rate(tolerance=None):
        return len(tables[1]) / later(partial(score, tables, tolerance), patience=1)

    if (default := rate()) < LEAST_RATE:
        for tolerance in LOOSER:
            if (loose := rate(tolerance)) >= LEAST_RATE:
                return f"{number(default, 2)} ({number(loose, 2)} at {tolerance:g})"
    return number(default, 2)


def largest_error(case, score, tables):
    found = score(tables)
    gaps = np.abs(found - score(tables, TIGHT)).max(1)
    worst = np.argsort(-gaps)[:N_BRUTE_FORCE]
    truth = case.true_risk(*some(tables, worst)).reshape(len(worst), -1)
    return max(gaps.max(), np.abs(found[worst] - truth).max())


def measure(case, n):
    jax.clear_caches()
    training, scored = case.simulate(n, seed=1), case.at_risk(n, seed=2)
    known = case.model.with_parameters(case.parameters, data=training)
    score = partial(risks, case, known)
    return recovery(case, known, training) | {
        "First score": duration(seconds(partial(score, some(scored, [0])))),
        "Patients a second": speed(score, resized(scored, N_COPIES * n)),
        "Largest error": small(largest_error(case, score, some(scored, slice(N_TIGHT)))),
    }


def run(settings):
    n, cases = settings.size(1000, quick=200), settings.cases(CASES, quick=["shared"])
    table(
        f"Fits to {n:,} patients, and scores of {N_COPIES * n:,}.",
        ({"Case": f"`{name}`"} | measure(case, n) for name, case in cases.items()),
    )
