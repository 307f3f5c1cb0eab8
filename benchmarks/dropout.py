"""Bias and interval coverage of `evaluate` under dropout that depends on the marker.

Each `standard` cohort is censored by one dropout mechanism, and scored by the true model. The
targets are the metrics of a large cohort without dropout.
"""

import numpy as np
import pandas as pd

from benchmarks import cohorts
from benchmarks.harness.markdown import table

STANDARD = cohorts.SCENARIOS["standard"]
# The window ends before the scenario's administrative censoring starts, at year 4.
LANDMARK, HORIZON = 1.0, 2.9
QUERY = {"landmark": LANDMARK, "horizons": [HORIZON], "progress": False}
METRICS = ["observed_over_expected", "auc", "brier", "integrated_brier", "calibration_slope"]
MECHANISMS = [
    *("independent", "landmark_value", "latest_value", "latest_value_and_administrative"),
    *("at_visit", "at_visit_independent"),
]


def compute_dropout_rate(values):
    """The hazard doubles with each standard deviation of the marker."""
    return 0.12 * 2 ** ((values - 0.6) / 1.05)


def draw_dropout_times(mechanism, visits, patients, rng):
    """Return each patient's dropout time. `visits` are in order of id and time, from time 0."""
    count = len(patients)
    if mechanism == "independent":
        return LANDMARK + rng.exponential(1 / 0.15, count)
    if mechanism == "landmark_value":
        values = visits[visits.t <= LANDMARK].groupby("id").y.last().to_numpy()
        return LANDMARK + rng.exponential(1 / compute_dropout_rate(values))
    rates = compute_dropout_rate(visits.y) if "independent" not in mechanism else 0.15
    if mechanism.startswith("at_visit"):
        leaves = (rng.random(len(visits)) < rates / (1 + rates)) & (visits.t > LANDMARK)
        times = visits.t.where(leaves)
    else:
        times = visits.t.clip(lower=LANDMARK) + rng.exponential(1 / rates)
        times = times.where(times < visits.groupby("id").t.shift(-1).fillna(np.inf))
    times = times.groupby(visits.id).min().fillna(np.inf).to_numpy()
    if mechanism.endswith("administrative"):
        return np.minimum(times, rng.uniform(2, 9, count))
    return times


def apply_dropout(mechanism, visits, patients, seed=0):
    """Return the tables as they would be observed under that mechanism."""
    times = draw_dropout_times(mechanism, visits, patients, np.random.default_rng([1, seed]))
    censored = patients.assign(
        time=np.minimum(patients.time, times), status=patients.status * (patients.time <= times)
    )
    return visits[visits.t <= censored.time.to_numpy()[visits.id]], censored


def evaluate_cohort(predictor, mechanisms, patient_count, seed):
    """Yield the metrics of one cohort for each mechanism and weighting, with those uncensored."""
    tables = cohorts.simulate(STANDARD, patient_count, seed)
    uncensored = predictor.evaluate(*tables, **QUERY).estimate
    for mechanism in mechanisms:
        censored = apply_dropout(mechanism, *tables, seed)
        for censoring in ("model", "kaplan-meier"):
            metrics = predictor.evaluate(*censored, censoring=censoring, **QUERY)
            yield metrics.assign(mechanism=mechanism, censoring=censoring, uncensored=uncensored)


def summarize_results(results, targets):
    for (mechanism, censoring), group in results.groupby(["mechanism", "censoring"], sort=False):
        row = {"Dropout": f"`{mechanism}`", "`censoring`": censoring}
        for name in METRICS:
            metric = group[group.metric == name]
            coverage = ((metric.lower <= targets[name]) & (targets[name] <= metric.upper)).mean()
            bias = (metric.estimate / metric.uncensored).mean() - 1
            row[f"`{name}`"] = f"{coverage:.1%} ({bias:+.1%})"
        yield row | {"Flagged": f"{(group.flag[group.metric == 'auc'] != '').mean():.1%}"}


def run(settings):
    predictor = cohorts.predictor(STANDARD)
    mechanisms = settings.cases(dict.fromkeys(MECHANISMS), quick=["latest_value"])
    population = cohorts.simulate(STANDARD, settings.size(300_000, quick=5000), seed=10**6)
    targets = predictor.evaluate(*population, **QUERY).set_index("metric").estimate
    for patient_count, cohort_count in settings.size([(500, 300), (5000, 150)], quick=[(500, 2)]):
        results = pd.concat(
            metrics
            for seed in range(cohort_count)
            for metrics in evaluate_cohort(predictor, mechanisms, patient_count, seed)
        )
        table(
            f"""Coverage of 95% intervals, with the relative bias in brackets, in {cohort_count}
            cohorts of {patient_count:,} patients.""",
            summarize_results(results, targets),
        )
