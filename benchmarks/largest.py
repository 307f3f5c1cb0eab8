"""The slowest fits, and files of up to 20,000,000 patients. It needs 15 GB of disk."""

from benchmarks import fitting, streaming
from benchmarks.harness.markdown import table
from benchmarks.harness.processes import command_cost
from benchmarks.workloads import as_files, model_file, trial


def fit_command(n):
    return command_cost("fit", model_file(), *as_files(trial(n)), "-o", "fit.json", again=False)


def predict_command(n, n_copies):
    tables = streaming.scattered(n // n_copies)
    for copy in range(n_copies):
        streaming.write_scattered(tables, "parquet", copy)
    return streaming.streamed("parquet")


COMMANDS = {
    "fit, 1,000,000 in CSV": lambda: fit_command(1_000_000),
    "predict, 20,000,000 in scattered Parquet": lambda: predict_command(20_000_000, 4),
}


def run(settings):
    if settings.leaves_out("all of this, which is `fitting` and `streaming` at larger sizes"):
        return
    fitting.fits_table([("sparse", 10_000, "spline"), ("standard", 1_000_000, "spline")])
    streaming.streaming_table([(1_500_000, ["parquet", "csv"]), (5_000_000, ["csv"])])
    rows = ({"Command": name} | cost().cells("Cold", "Warm") for name, cost in COMMANDS.items())
    table("Imports and compilation are included.", rows)
