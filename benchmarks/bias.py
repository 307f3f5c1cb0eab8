"""What ignoring serial correlation or informative visits does to risks.

Two models, with and without the feature, are fitted to one simulated cohort and score another. They
are compared with the true model's risk within 3 years of year 5.
"""

from copy import deepcopy
from dataclasses import replace

import msgspec
import pandas as pd

from benchmarks.catalogue import CASES
from benchmarks.harness.markdown import table

LANDMARK, HORIZON = 5, 3


def serial_study():
    """Frequent visits with slow, strong residuals, which look like part of the trajectory."""
    parameters = deepcopy(CASES["serial"].parameters)
    parameters["markers"]["y"] |= {"sigma": 0.2, "serial_sigma": 0.9, "range": 2.0}
    case = replace(CASES["serial"], parameters=parameters)
    markers = {"y": msgspec.structs.replace(case.model.markers["y"], serial=None)}

    def recent_rise(visits):
        return (
            visits[visits.t > LANDMARK - 2].groupby("id").y.mean() - visits.groupby("id").y.mean()
        )

    return case, msgspec.structs.replace(case.model, markers=markers), recent_rise


def visits_study():
    """A noisy marker, which is measured more often when it is high."""
    parameters = deepcopy(CASES["informative_visits"].parameters)
    parameters["markers"]["y"]["sigma"] = 1.2
    visit = parameters["recurrent"]["visit"]
    visit["coefficients"]["value(y)"], visit["baseline"]["intercept"] = 0.8, -1.0
    case = replace(CASES["informative_visits"], parameters=parameters)

    def number_of_visits(visits):
        return visits.dropna(subset="y").groupby("id").size()

    return case, msgspec.structs.replace(case.model, recurrent={}), number_of_visits


STUDIES = {"Serial correlation": serial_study, "Informative visits": visits_study}


def rows(title, n_fitted, names):
    case, ignoring, feature = STUDIES[title]()
    training = case.simulate(n_fitted, seed=1)
    visits, patients = case.at_risk(2 * n_fitted, seed=2)
    ranks = patients.id.map(feature(visits[visits.t <= LANDMARK])).fillna(0).rank(method="first")
    fifths = pd.qcut(ranks, 5, labels=False)

    def risks(known):
        call = {"landmark": LANDMARK, "horizons": HORIZON, "progress": False}
        return known.predict(visits, patients, **call).risk

    truth = risks(case.model.with_parameters(case.parameters))
    for name in names:
        fit = {"ignored": ignoring, "modelled": case.model}[name].fit(*training, progress=False)
        yield {"": f"{title} {name}"} | compared(fit, risks(fit), truth, fifths)


def compared(fit, risks, truth, fifths):
    association = fit.parameters["events"]["death"]["coefficients"]["value(y)"]
    bias = (risks - truth).groupby(fifths).mean()
    return {
        "Association (truly 1)": f"{association:.3f}",
        "Bias in the lowest fifth": f"{bias[0]:+.3f}",
        "in the highest": f"{bias[4]:+.3f}",
        "Mean absolute error": f"{(risks - truth).abs().mean():.3f}",
        "Mean true risk": f"{truth.mean():.2f}",
    }


def run(settings):
    n = settings.size(10_000, quick=200)
    titles = settings.cases(STUDIES, quick=["Informative visits"])
    names = (
        ["ignored"] if settings.leaves_out("the fit of the true model") else ["ignored", "modelled"]
    )
    table(
        f"""Fits to {n:,} patients score {2 * n:,} others. The fifths are by the marker's recent
        rise for serial correlation, and by the number of visits for informative ones.""",
        (row for title in titles for row in rows(title, n, names)),
    )
