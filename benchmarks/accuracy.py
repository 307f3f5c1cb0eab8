"""How far default risks are from the truth.

Every patient is compared with a run at tolerance 1e-8. In each scenario, the patients for whom the
two differ most, and a few others, are also compared with brute force. It fails on any miss.
"""

import numpy as np
import pandas as pd

from benchmarks import cohorts
from benchmarks.harness.markdown import sideways, small, table
from benchmarks.workloads import HORIZONS, LANDMARK

FIRST_SEED = 10_000  # the error estimate was tuned on lower ones
N_SCENARIOS, N_RANDOM, N_WORST, N_OTHERS = 280, 2000, 4, 6
NEGLIGIBLE = 1e-6  # what brute force itself is good to


def check(scenario, landmark, horizons, n_patients, seed):
    """A row for each risk: its estimated error, and its distance from the references."""
    visits, patients = cohorts.simulate(scenario, n_patients, seed)
    patients = patients[["id", "trt", "age"]]  # so everyone is scored, however unlikely to survive
    visits = visits[visits.id % 10 != 0]  # and a tenth have no visit
    model, call = cohorts.predictor(scenario), {"landmark": landmark, "horizons": horizons}
    risks = model.predict(visits, patients, progress=False, **call)
    tight = model.predict(visits, patients, progress=False, tolerance=1e-8, **call)
    single = model.predict(visits, patients, progress=False, precision="float32", **call)
    risks["from_tight"] = (risks.risk - tight.risk).abs()
    risks["float32"] = (single.risk - tight.risk).abs().where(single.flag == "")
    risks["from_truth"] = np.nan
    worst = risks.groupby("id").from_tight.max().nlargest(N_WORST).index
    for patient in patients[patients.id.isin([*worst, *range(N_OTHERS)])].itertuples():
        own = risks.id == patient.id
        truth = cohorts.settled_risk(scenario, visits, patient, landmark, horizons)
        risks.loc[own, "from_truth"] = np.abs(risks.risk[own] - truth)
    return risks


def summary(risks):
    understated = risks.from_tight > risks.error
    return {
        "Risks": f"{len(risks):,}",
        "Flagged": (risks.flag != "").sum(),
        "Largest difference from tolerance 1e-8": small(risks.from_tight.max()),
        "The same in float32": small(risks.float32.max()),
        "Flagged in float32": risks.float32.isna().sum(),
        "Risks checked by brute force": f"{risks.from_truth.count():,}",
        "Largest difference from brute force": small(risks.from_truth.max()),
        "`error` is below the difference from tolerance 1e-8": f"{understated.mean():.2%}",
        "and that difference is over 1e-6": (understated & (risks.from_tight > NEGLIGIBLE)).sum(),
    }


def run(settings):
    n = settings.size(100_000, quick=100)
    results = {
        f"`{name}`": check(scenario, LANDMARK, HORIZONS, n, 0)
        for name, scenario in settings.cases(cohorts.SCENARIOS, quick=["standard"]).items()
    }
    if not settings.leaves_out("the random scenarios"):
        seeds = range(FIRST_SEED, FIRST_SEED + N_SCENARIOS)
        results["Random"] = pd.concat(check(*cohorts.random_case(k), N_RANDOM, k) for k in seeds)
    table(
        f"Default risks. A full run has {N_SCENARIOS} random scenarios of {N_RANDOM:,} patients.",
        sideways({name: summary(risks) for name, risks in results.items()}),
    )
    risks = pd.concat(results.values())
    assert risks[["from_tight", "from_truth", "float32"]].max().max() <= 1e-4, (
        "A risk is too far off."
    )
    assert not risks.flag.any(), "A risk is flagged."
