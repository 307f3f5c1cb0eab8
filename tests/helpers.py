from contextlib import contextmanager
from functools import cache
from pathlib import Path

import jax
import msgspec
import numpy as np
import pytest

import jaxjm as jm
from benchmarks.catalogue import CASES
from jaxjm.design.records import code_study
from jaxjm.fitting.integration import Integration
from jaxjm.kernels.likelihood import log_likelihood_and_score

CALL = {"landmark": 5, "horizons": [1, 3, 5]}
SAVED = Path(__file__).parent / "saved_models"


def build(
    marker="y ~ t",
    random="1 + t",
    event="value(y)",
    *,
    beta=None,
    sigma=0.5,
    effects=None,
    gamma=None,
    baseline=None,
    rates=None,
    data=None,
    **options,
):
    """A model with one marker, and plausible values for whatever is left out."""
    model = jm.JointModel(
        {"y": jm.Marker(marker, random=random)},
        {"death": jm.Event(event, baseline=baseline or jm.Weibull())},
        time="t",
        **options,
    )
    beta = {"Intercept": 0.5, "t": 0.1} if beta is None else beta
    gamma = {"value(y)": 1.0} if gamma is None else gamma
    parameters = {
        "markers": {"y": {"coefficients": beta, "sigma": sigma}},
        "random_effects": effects or {"covariance": [[1, 0.05], [0.05, 0.04]]},
        "events": {
            "death": {"coefficients": gamma, "baseline": rates or {"intercept": -4, "shape": 1.2}}
        },
    }
    return model.with_parameters(parameters, data=data)


@cache
def known_case(name):
    """A case of the catalogue under its true parameters."""
    case = CASES[name]
    return case.model.with_parameters(case.parameters, data=case.simulate(100))


def slow(*values):
    """Parameters of a test that are left out unless --slow is given."""
    return pytest.param(*values, marks=pytest.mark.slow)


def changed(model, **fields):
    return jm.JointModel(**msgspec.structs.asdict(model) | fields)


def risks(predictor, *tables, **options):
    """Risks by patient and horizon."""
    result = predictor.predict(*tables, **CALL | options)
    return np.asarray(result["risk"], float).reshape(-1, len((CALL | options)["horizons"]))


def scored(known, tables, rung):
    """Each patient's log-likelihood and score, from the kernel that a fit runs."""
    study, model = code_study(known.design, *tables), known.kernel_model
    integration = Integration(model, study, rung)
    rows, results = zip(
        *integration.map(log_likelihood_and_score, model, lambda *x: x), strict=True
    )
    order = np.argsort(np.concatenate(rows))
    return [np.concatenate(part, -1)[..., order] for part in zip(*results, strict=True)]


def estimates(fit):
    return fit.summary().table.estimate


def errors(fit):
    return fit.summary().table.standard_error


def assert_same_fit(found, expected, within=0.005):
    """Estimates agree to a small share of a standard error, and so do those."""
    assert ((estimates(found) - estimates(expected)) / errors(expected)).abs().max(
        skipna=False
    ) < within
    assert (errors(found) / errors(expected) - 1).abs().max(skipna=False) < within


@contextmanager
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    compiled = []

    def listen(event, *args, **kwargs):
        if event.endswith("backend_compile_duration"):
            compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
