"""Times jmstate, with the arguments and the output of the scripts in R: see common.R.

It has no default optimiser or starting values. These are Adam at its manual's rate, and neutral
values with age standardised.
"""

import os
import sys
import time
from contextlib import contextmanager

import numpy as np
import torch
from jmstate import MultiStateJointModel
from jmstate.functions.base_hazards import Weibull
from jmstate.types import ModelData, ModelDesign, ModelParameters, PrecisionParameters

DEATH, LANDMARK, TIMES = (0, 1), 5.0, (6.0, 8.0, 10.0)
BRIEF = bool(os.environ.get("BRIEF"))
STEPS = {"max_iter": 20, "window_size": 10, "n_subsample": 1} if BRIEF else {}
SAMPLES = {"n_posterior_samples": 20, "n_importance_samples": 20} if BRIEF else {}


@contextmanager
def timed(name):
    started = time.perf_counter()
    yield
    print("@", name, time.perf_counter() - started)


def read(stem):
    paths = (f"{stem}-{name}.csv" for name in ("visits", "patients"))
    return [np.genfromtxt(path, delimiter=",", names=True) for path in paths]


def at_landmark(n):
    visits, patients = read("scored")
    patients = patients[:n]
    patients["time"], patients["status"] = LANDMARK, 0
    return visits[visits["t"] <= LANDMARK], patients


def as_data(visits, patients):
    records = [visits[visits["id"] == own] for own in patients["id"]]
    t, y = torch.full((2, len(records), max(map(len, records))), torch.nan)
    for k, record in enumerate(records):
        t[k, : len(record)], y[k, : len(record)] = (torch.tensor(record[x].tolist()) for x in "ty")
    covariates = torch.tensor([[x["trt"], (x["age"] - 50) / 10] for x in patients]).float()
    paths = [[(0.0, 0), (float(x["time"]), 1)][: 1 + int(x["status"])] for x in patients]
    ends = torch.tensor(patients["time"].tolist())
    return ModelData(covariates, t, y[..., None], paths, ends[:, None])


def own_line(fixed, covariates, effects):
    """Each patient's intercept and slope. A third coefficient is that of `t:trt`."""
    slope = fixed[1] + fixed[2:].sum() * covariates[:, 0]
    return effects + torch.stack([fixed[0].expand_as(slope), slope], dim=-1)


def marker(t, line):
    intercept, slope = line.chunk(2, dim=-1)
    return (intercept + slope * t)[..., None]


def model_for(formula):
    parameters = ModelParameters(
        torch.zeros(2 + ("t:trt" in formula)),
        PrecisionParameters.from_covariance(torch.eye(2), "full"),
        PrecisionParameters.from_covariance(torch.eye(1), "spherical"),
        {DEATH: Weibull(0.1, 1.0)},
        {DEATH: torch.zeros(1)},
        {DEATH: torch.zeros(2)},
    )
    design = ModelDesign(own_line, marker, {DEATH: marker})
    optimiser = torch.optim.Adam(parameters.parameters(), lr=0.1)
    return MultiStateJointModel(design, parameters, optimiser, verbose=False, **STEPS)


def main(stem, formula, n_scored=None):
    torch.manual_seed(0)
    model, data = model_for(formula), as_data(*read(stem))
    with timed("fit"):
        model.fit(data)
        model.compute_summary(**SAMPLES)  # the standard errors
    if n_scored:
        data = as_data(*at_landmark(int(n_scored)))
        with timed("Monte-Carlo"):
            model.predict_surv_logps(data, torch.tensor([TIMES] * int(n_scored)))


if __name__ == "__main__":
    main(*sys.argv[1:])
