"""AUC and Brier score beside riskRegression's.

It prints that package's numbers, which the tests keep, and the largest relative differences.
"""

import numpy as np
import pandas as pd

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.harness.machine import PEER_SCRIPTS, peer_versions, rscript
from benchmarks.harness.markdown import paragraph, small, table

HORIZONS = [2, 4]
METRICS = ("AUC", "AUC's standard error", "Brier score", "Brier score's standard error")
# The number of causes, and the steps to which times and risks are rounded.
CASES = {"censored": (1, 1e-6, 1e-6), "tied": (1, 1, 0.05), "competing": (2, 1e-6, 1e-6)}
CASES["competing_and_tied"] = (2, 1, 0.05)


def cohort(name, n=300):
    """Patients, and a table of their risks. RandomState's numbers never change."""
    (n_causes, time_step, risk_step), rng = CASES[name], np.random.RandomState(0)
    rates = 0.12 * np.exp(rng.normal(size=(n, n_causes)))
    times = np.column_stack([rng.uniform(0, 10, n), rng.exponential(1 / rates)])
    patients = pd.DataFrame({"id": range(n), "time": np.ceil(times.min(1) / time_step) * time_step})
    guesses = rates * np.exp(rng.normal(0, 0.5, rates.shape))
    risks = [
        patients[["id"]].assign(
            horizon=u,
            event=f"cause{k + 1}",
            risk=np.round(-np.expm1(-u * x) / risk_step) * risk_step,
        )
        for u in HORIZONS
        for k, x in enumerate(guesses.T)
    ]
    return patients.assign(status=times.argmin(1)), pd.concat(risks, ignore_index=True)


def judge(n_causes):
    """Any predictor with these events can judge another model's risks."""
    names = [f"cause{k + 1}" for k in range(n_causes)]
    events = {name: jm.Event("value(y)", jm.Weibull(), code=k + 1) for k, name in enumerate(names)}
    parameters = cohorts.parameters(cohorts.SCENARIOS["standard"])
    own = parameters["events"]["death"] | {"coefficients": {"value(y)": 1}}
    model = jm.JointModel(
        cohorts.model().markers, events, time="t", event_time="time", status="status"
    )
    return model.with_parameters(parameters | {"events": dict.fromkeys(names, own)})


def validated(patients, risks, landmark=0, horizons=HORIZONS, **options):
    nothing = pd.DataFrame({"id": [], "t": [], "y": []})
    known = judge(risks.event.nunique())
    return known.validate(
        nothing, patients, landmark=landmark, horizons=horizons, risks=risks, **options
    )


def ours(name):
    """A row for each horizon and cause: AUC, its standard error, Brier score and its."""
    found = validated(*cohort(name), censoring="kaplan-meier").metrics()
    chosen = found[found.metric.isin(["auc", "brier"])]
    return chosen[["estimate", "standard_error"]].to_numpy().reshape(-1, 4)


def theirs(name):
    patients, risks = cohort(name)
    for (horizon, event), own in risks.groupby(["horizon", "event"]):
        patients[f"risk{event[-1]}_{horizon}"] = own.risk.to_numpy()
    patients.to_csv("risks.csv", index=False)
    printed = rscript(PEER_SCRIPTS / "riskRegression.R", "risks.csv").splitlines()[-1]
    return np.array(printed.split(), float).reshape(-1, len(METRICS))


def differences(name, expected):
    gaps = np.abs(ours(name) / expected - 1).max(0)
    return {"Case": name} | dict(zip(METRICS, map(small, gaps), strict=True))


def run(settings):
    if "riskRegression" not in peer_versions():
        paragraph("Skipped: riskRegression is not installed.")
        return
    found = {name: theirs(name) for name in settings.cases(CASES, quick=["competing_and_tied"])}
    table(
        "The largest relative differences, on 300 patients.",
        (differences(name, expected) for name, expected in found.items()),
    )
    for name, expected in found.items():
        paragraph(f"Its numbers for {name}: `{expected.round(8).tolist()}`")
