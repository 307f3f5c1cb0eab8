"""Every command, from start to exit, with an empty compilation cache and then a warm one."""

from functools import partial

from benchmarks.harness.markdown import table
from benchmarks.harness.processes import command_cost
from benchmarks.workloads import (
    CALL_OPTIONS,
    as_files,
    at_risk,
    fit_file,
    model_file,
    predictor_file,
    trial,
)

MILLION = 1_000_000


def asking(command, n, *options, kind="csv", model=predictor_file, output=None):
    files = as_files(at_risk(n), kind)
    return command, model(), *files, *CALL_OPTIONS, *options, "-o", output or f"out.{kind}"


def fit(n, *options):
    return "fit", model_file(), *as_files(trial(n)), *options, "-o", "out.json"


def simulate(n):
    patients = as_files(at_risk(n), "parquet")[1]
    options = "--follow-up", "4,14", "--visit-gap", 1, "-o", "out.parquet"
    return "simulate", predictor_file(), patients, *options


predict = partial(asking, "predict")
# Each writes its command's files, and returns the arguments.
COMMANDS = {
    "--help": lambda: ["--help"],
    "predict, 1 in CSV": lambda: predict(1),
    "predict, 1,000,000 in CSV": lambda: predict(MILLION),
    "predict, 1 in Parquet": lambda: predict(1, kind="parquet"),
    "predict, 1,000,000 in Parquet": lambda: predict(MILLION, kind="parquet"),
    "predict --uncertainty, 100": lambda: predict(100, "--uncertainty", model=fit_file),
    "evaluate, 1,000": lambda: asking("evaluate", 1000),
    "explain, 1": lambda: asking("explain", 1, output="out.html"),
    "simulate, 1": lambda: simulate(1),
    "simulate, 1,000,000": lambda: simulate(MILLION),
    "benchmark --rule laplace, 100": lambda: asking(
        "benchmark", 100, "--rule", "laplace", "--precision", "float64"
    ),
    "fit, 1,000": lambda: fit(1000),
    "fit --sample --draws 250, 100": lambda: fit(100, "--sample", "--draws", 250),
    "demo": lambda: ["demo"],
}


def run(settings):
    chosen = settings.cases(COMMANDS, quick=["predict, 1 in CSV"])
    table(
        "Imports are included. The numbers are of `standard` patients.",
        (
            {"Command": name} | command_cost(*arguments()).cells("Cold", "Warm")
            for name, arguments in chosen.items()
        ),
    )
