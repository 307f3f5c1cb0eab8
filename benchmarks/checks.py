"""How often the model checks fire when they should not.

Each cohort of 300 is checked under the true parameters, and under a fit to it.
"""

import pandas as pd

from benchmarks import cohorts
from benchmarks.harness.markdown import table
from benchmarks.workloads import STANDARD


def one_cohort(seed):
    tables = cohorts.simulate(STANDARD, 300, seed)
    models = {
        "The true parameters": cohorts.predictor(STANDARD),
        "A fit to the cohort": cohorts.model().fit(*tables, progress=False),
    }
    return pd.concat(
        x.check(*tables, progress=False).tests.assign(model=name, seed=seed)
        for name, x in models.items()
    )


def run(settings):
    n = settings.size(200, quick=1)
    tests = pd.concat(map(one_cohort, range(n)))
    any_fires = tests.groupby(["model", "seed"]).fires.any().groupby("model").mean()
    shares = (tests.p_value < 0.05).groupby([tests.check, tests.model]).mean().unstack()
    rows = {"Cohorts in which any test fires": any_fires}
    rows |= {f"`{check}`: p under 0.05": own for check, own in shares.iterrows()}
    table(
        f"Shares of {n} `standard` cohorts, which have no fault.",
        ({"Under": name, **own.map("{:.1%}".format)} for name, own in rows.items()),
    )
