"""Calls jaxjm in forked children, and prints each outcome as JSON.

Its argument is a directory with fit.json, visits.csv and patients.csv. It runs as its own process,
because JAX must not have started when it begins.
"""

import json
import multiprocessing
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import jax
import pandas as pd

import jaxjm as jm
from jaxjm.execution.forking import require_usable_backend

TIMEOUT_SECONDS = 300
QUERY = {"landmark": 5, "horizons": [1, 3, 5]}
POSTERIOR_PATH = Path(__file__).parent / "saved_models" / "version_3" / "posterior.json"


def run_in_fork(function):
    """Return the result of `function` in a forked child, or the text of its exception."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def send_outcome():
        try:
            sender.send(function())
        except Exception as error:
            sender.send(f"{type(error).__name__}: {error}")

    child = multiprocessing.get_context("fork").Process(target=send_outcome)
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(TIMEOUT_SECONDS) else "timed out"
    except EOFError:
        return "exited"
    finally:
        child.kill()
        child.join()


def call_without_compiling(function):
    """Exit before any compilation, which would deadlock until the timeout."""

    def exit_on_lowering(event, *args, **kwargs):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            os._exit(1)

    jax.monitoring.register_event_duration_secs_listener(exit_on_lowering)
    function()
    return "completed"


def build_calls(fit, posterior, tables, paths):
    """Return a call of each public method and function, by name."""
    model, patients = fit.model, tables[1][["id", "trt", "age"]]
    calls = {
        "load": partial(jm.load, POSTERIOR_PATH),
        "score": lambda: jm.score(fit.kernel_model, fit.arrays(*tables), **QUERY),
        "compare_predictions": partial(jm.compare_predictions, {"fit": fit}, *tables, **QUERY),
        "plots.patient": partial(jm.plots.patient, fit, *tables, id=1, landmark=1, horizon=1),
        "predict from files": partial(fit.predict, *paths, **QUERY),
        "predict with uncertainty": partial(fit.predict, *tables, **QUERY, uncertainty=True),
        "predict on the CPU": partial(fit.predict, *tables, **QUERY, device="cpu"),
        "with_parameters": partial(model.with_parameters, fit.parameters, tables),
        "cross_validate": partial(model.cross_validate, *tables, **QUERY),
        "risk_curve": partial(fit.risk_curve, *tables, landmark=5, horizon=5),
        "risk_history": partial(fit.risk_history, *tables, horizons=1),
        "shortcuts": partial(fit.shortcuts, *tables, **QUERY, step=1),
        "next_measurement": partial(fit.next_measurement, *tables, **QUERY, delays=0.5),
        "simulate": partial(fit.simulate, patients, follow_up=5, visit_gap=1),
        "save": partial(fit.save, paths[0].with_name("copy.json")),
        "summary": lambda: (fit.summary(), posterior.summary()),
        "draw": partial(posterior.draw, 0),
        "to_json": fit.to_json,
    }
    for name in ("predict", "explain", "forecast", "validate", "evaluate", "benchmark"):
        calls[name] = partial(getattr(fit, name), *tables, **QUERY)
    for owner, names in (
        (model, ["fit", "sample", "numpyro_model", "log_likelihood"]),
        (fit, ["arrays", "check", "random_effects"]),
        (posterior, ["loo", "waic", "predictive_checks", "to_arviz"]),
    ):
        calls |= {name: partial(getattr(owner, name), *tables) for name in names}
    return calls


def main(directory):
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called")
    paths = [directory / "visits.csv", directory / "patients.csv"]
    tables = tuple(pd.read_csv(path) for path in paths)
    fit, posterior = jm.load(directory / "fit.json"), jm.load(POSTERIOR_PATH)
    fit.arrays(*paths)  # starts DuckDB's and Arrow's threads, but not JAX's
    outcomes = {"risks": run_in_fork(lambda: fit.predict(*paths, **QUERY).risk.tolist())}

    jax.devices()  # as the host program's own use of JAX would
    calls = build_calls(fit, posterior, tables, paths)
    outcomes["calls"] = {
        name: run_in_fork(partial(call_without_compiling, call)) for name, call in calls.items()
    }
    outcomes["grandchild"] = run_in_fork(
        partial(run_in_fork, partial(call_without_compiling, calls["predict"]))
    )
    require_usable_backend()  # the parent is unaffected
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
