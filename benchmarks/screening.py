"""What the input checks add to the time of scoring 1,000,000 patients, in memory and from files.

Whole calls vary by more than the checks cost, so the checks are timed inside each call.
"""

import statistics
import time
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

from benchmarks import cohorts
from benchmarks.harness.markdown import duration, table
from benchmarks.harness.timing import seconds
from benchmarks.workloads import CALL, QUIET, STANDARD, as_files, at_risk, trial
from jaxjm.design import visits
from jaxjm.screening import cohort

CHECKS = [
    (visits, "_find_duplicate_rows"),
    (cohort, "_screen_by_summary"),
    (cohort, "_screen_by_model"),
    (cohort.Screening, "compute_flags"),
]


def measure_call(predict):
    """Return the seconds of one call, and the CPU seconds that it spent in the checks."""
    durations = []

    def wrap_check(check):
        def run_check(*arguments):
            start = time.thread_time()
            result = check(*arguments)
            durations.append(time.thread_time() - start)
            return result

        return run_check

    with ExitStack() as stack:
        for owner, name in CHECKS:
            stack.enter_context(patch.object(owner, name, wrap_check(getattr(owner, name))))
        return seconds(predict), sum(durations)


def measure_overhead(predict, repeat_count):
    measurements = [measure_call(predict) for _ in range(repeat_count)]
    total, checks = map(statistics.median, zip(*measurements, strict=True))
    return {
        "The call": duration(total),
        "Its checks": duration(checks),
        "Added": f"{checks / (total - checks):.1%}",
    }


def run(settings):
    patient_count, repeat_count = settings.size((1_000_000, 3), quick=(1000, 3))
    tables = at_risk(patient_count)
    sources = {
        "pandas": (tables, {}),
        "Parquet": (as_files(tables, "parquet"), {"output": "risks.parquet"}),
    }
    predictors = {"Given parameters": cohorts.predictor(STANDARD)}
    if not settings.leaves_out("a fitted model"):
        predictors["A fit"] = cohorts.model().fit(*trial(1000), **QUIET)
    table(
        f"{patient_count:,} patients, and the median of {repeat_count} calls.",
        (
            {"Model": name, "From": source}
            | measure_overhead(partial(predictor.predict, *inputs, **CALL, **options), repeat_count)
            for name, predictor in predictors.items()
            for source, (inputs, options) in sources.items()
        ),
    )
