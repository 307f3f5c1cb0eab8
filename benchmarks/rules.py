"""Error against time for every integration rule, and its plot."""

from functools import partial

import pandas as pd
from matplotlib.figure import Figure

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.catalogue import CASES
from benchmarks.harness.markdown import number, paragraph, ratio, small, table
from benchmarks.workloads import CALL, at_risk

N_PATIENTS, DEFAULT = 200, "tolerance=0.0001"
GRIDS = ["plug-in", "laplace", "non-adaptive gauss-hermite", "gauss-hermite", "adaptive"]
# A rule's settings stop at the first that would take more seconds than these.
FULL = [
    {"rules": [*GRIDS, "monte-carlo", "quasi-monte-carlo"], "seconds": 2},
    {"rules": ["nuts"], "precisions": "float64", "seconds": 10},
]
QUICK = [{"rules": ["laplace"], "precisions": "float64", "reference_tolerance": 1e-4}]


def simulated(name, n):
    scenario = cohorts.SCENARIOS[name]
    return cohorts.predictor(scenario), at_risk(n, scenario)


def five_markers(n):
    case = CASES["five_markers"]
    return case.model.with_parameters(case.parameters), case.at_risk(n)


COHORTS = {name: partial(simulated, name) for name in cohorts.SCENARIOS}
COHORTS["five markers"] = five_markers


def study(name, n, passes):
    known, tables = COHORTS[name](n)
    parts = [known.benchmark(*tables, **CALL, **options) for options in passes]
    found = pd.concat([part.table for part in parts], ignore_index=True)
    table(
        f"{n} patients of {name}. The reference is within {small(parts[0].reference_error)}.",
        map(described, found.dropna().itertuples()),
    )
    return found


def described(row):
    return {
        "Rule": f"{row.rule} {row.setting}".strip(),
        "Precision": row.precision,
        "Largest error": small(row.max_error),
        "Patients a second": number(row.patients_per_second),
    }


def against_fixed_rules(name, found):
    for default in found[found.setting == DEFAULT].itertuples():
        fixed = found[(found.rule != default.rule) & (found.precision == default.precision)]
        rivals = fixed[fixed.max_error <= default.max_error].nlargest(1, "patients_per_second")
        for row in (default, *rivals.itertuples()):
            times = ratio(default.patients_per_second / row.patients_per_second)
            yield {"Cohort": name} | described(row) | {"Time over the default's": times}
        if rivals.empty:
            yield {"Cohort": name, "Rule": "none as accurate", "Precision": default.precision}


def plot(studies, path):
    figure = Figure((4 * len(studies), 4.6), layout="constrained")
    axes = figure.subplots(1, len(studies), sharey=True, squeeze=False)[0]
    for ax, (name, found) in zip(axes, studies.items(), strict=True):
        jm.plots.accuracy(found, ax=ax).set_title(name)
        ax.label_outer()
    legend = axes[0].get_legend()
    labels = [text.get_text() for text in legend.get_texts()]
    figure.legend(legend.legend_handles, labels, loc="outside lower center", ncols=5)
    for ax in axes:
        ax.get_legend().remove()
    figure.savefig(path, dpi=100)


def run(settings):
    n, passes = settings.size((N_PATIENTS, FULL), quick=(20, QUICK))
    settings.leaves_out("every rule but Laplace")
    studies = {name: study(name, n, passes) for name in settings.cases(COHORTS, quick=["standard"])}
    rows = [row for name, found in studies.items() for row in against_fixed_rules(name, found)]
    if rows:
        table("The default, beside the fastest fixed rule that was as accurate.", rows)
    plot(studies, settings.plot or "discarded.png")
    for name, found in studies.items():
        if missing := sorted(set(found.rule) - set(found.dropna().rule)):
            paragraph(f"No point on {name}: {', '.join(missing)}.")
