"""Scoring and fitting on Dask workers on this machine, beside pandas in one process."""

from functools import partial
from importlib.util import find_spec

from benchmarks import cohorts
from benchmarks.harness.markdown import duration, gigabytes, paragraph, table
from benchmarks.harness.processes import command_cost, peak_memory
from benchmarks.harness.timing import later, seconds
from benchmarks.workloads import (
    CALL,
    CALL_OPTIONS,
    QUIET,
    STANDARD,
    as_files,
    at_risk,
    model_file,
    predictor_file,
    trial,
)

N_PARTITIONS = 4


def predict(*tables):
    risks = cohorts.predictor(STANDARD).predict(*tables, **CALL)
    return risks.compute() if hasattr(risks, "compute") else risks


def fit(*tables):
    return cohorts.model().fit(*tables, **QUIET)


CASES = {
    "predict, 1": (predict, at_risk, 1),
    "predict, 10,000": (predict, at_risk, 10_000),
    "predict, 1,000,000": (predict, at_risk, 1_000_000),
    "fit, 10,000": (fit, trial, 10_000),
}


def measure(client, compares, verb, cohort, n):
    import dask.dataframe as dd

    tables = cohort(n)
    work = partial(verb, *(dd.from_pandas(x, npartitions=N_PARTITIONS) for x in tables))
    return {
        "First call": duration(seconds(work)),
        "Later": duration(seconds(work)),
        "A worker's peak memory so far": gigabytes(max(client.run(peak_memory).values())),
        "Later, in pandas": duration(later(partial(verb, *tables))) if compares else "",
    }


def command_rows(address):
    commands = {
        "predict": [predictor_file(), *as_files(at_risk(10_000), stem="new"), *CALL_OPTIONS],
        "fit": [model_file(), *as_files(trial(10_000))],
    }
    for name, arguments in commands.items():
        cost = command_cost(name, *arguments, "--scheduler", address, again=False)
        yield {"Command": f"{name} --scheduler", "Time": duration(cost.first)}


def run(settings):
    if not find_spec("distributed"):
        paragraph("Skipped: Dask is not installed.")
        return
    from distributed import Client

    cases = settings.cases(CASES, quick=["predict, 1"])
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    n_workers, compares = settings.size(2, quick=1), not settings.leaves_out("pandas")
    with Client(n_workers=n_workers, **local) as client:
        table(
            f"""`standard` patients in {N_PARTITIONS} partitions, on {n_workers} worker(s). The
            first calls share what those above them compiled.""",
            ({"": name} | measure(client, compares, *case) for name, case in cases.items()),
        )
        if not settings.leaves_out("the commands"):
            rows = command_rows(client.scheduler.address)
            table("10,000 patients in CSV, on those workers, with imports included.", rows)
