"""Checks on a model's specification and on its parameters."""

import numpy as np
import pandas as pd
import pytest

import jaxjm as jm
from tests.helpers import build

MARKERS = {"y": jm.Marker("y ~ time")}
EVENT = jm.Event("value(y)", baseline=jm.Weibull())
TWO_STATES = {"random_effects": jm.Discrete(2)}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"beta": {"Intercept": 0}}, r"\['coefficients'\] lacks 't'"),
        ({"beta": {"Intercept": 0, "t": 0, "age": 1}}, "has the unknown 'age'"),
        ({"beta": {"intercept": 0, "t": 0}}, "Did you mean 'Intercept'"),
        ({"beta": [0, 0]}, "must be a dictionary"),
        ({"gamma": {"Intercept": 0, "value(y)": 1}}, "has the unknown 'Intercept'"),
        ({"gamma": {"value(y)": 1, "value( y )": 2}}, "names one key twice"),
        ({"gamma": {"value(y)": np.nan}}, "finite and numeric"),
        ({"gamma": {"value(y)": "1"}}, "finite and numeric"),
        ({"gamma": {"value(y)": [1.2, 0.1]}}, "must be one number"),
        ({"sigma": 0}, r"\['sigma'\] must be positive"),
        ({"rates": {"intercept": 0, "shape": -1}}, r"\['shape'\] must be positive"),
        ({"rates": {"intercept": 0, "scale": 1}}, "has the unknown 'scale' and lacks 'shape'"),
        (
            {"baseline": jm.PiecewiseConstant([1, 2]), "rates": {"log_rates": [0, 0]}},
            r"shape \(3,\)",
        ),
        ({"effects": {"covariance": [[1]]}}, r"shape \(2, 2\).*'y: Intercept', 'y: t'"),
        ({"effects": {"covariance": pd.DataFrame(np.eye(2), columns=["t", "Intercept"])}}, "order"),
        ({"effects": {"covariance": [[1, 0], [0]]}}, "finite and numeric"),
        ({"effects": {"covariance": [[1, 2], [2, 1]]}}, "positive definite"),
        ({"effects": {"covariance": [[1, 1], [1, 1]]}}, "positive definite"),
        ({"effects": {"covariance": [[1, 0], [0, 0]]}}, "positive definite"),
        ({"effects": {"covariance": [[1, 1e-12], [0, 1e-20]]}}, "symmetric"),
        ({"effects": {"states": [[0, 0], [1, 1]], "masses": [0.5, 0.6]}, **TWO_STATES}, "sum to 1"),
        ({"effects": {"states": [[0, 0], [0, 0]], "masses": [0.5, 0.5]}, **TWO_STATES}, "distinct"),
    ],
)
def test_bad_parameters_are_refused(parts, message):
    with pytest.raises(jm.ModelError, match=message):
        build(**parts)


def test_parameters_come_back_as_plain_copies():
    predictor = build(
        beta=pd.Series({"t": 0.25, "Intercept": 1}), effects={"covariance": np.eye(2)}
    )
    parameters = predictor.parameters
    assert parameters["markers"]["y"] == {
        "coefficients": {"Intercept": 1.0, "t": 0.25},
        "sigma": 0.5,
    }
    assert parameters["random_effects"] == {"covariance": [[1.0, 0.0], [0.0, 1.0]]}
    parameters["markers"]["y"]["sigma"] = 2.0
    assert predictor.parameters["markers"]["y"]["sigma"] == 0.5
    assert predictor.model.with_parameters(parameters).parameters == parameters


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: jm.JointModel(MARKERS, {"a": EVENT, "b": EVENT}, event_time="e", status="s"),
            "must be distinct",
        ),
        (lambda: jm.JointModel({}, {"a": EVENT}), "markers must be a dictionary"),
        (lambda: jm.JointModel({"y": "y ~ time"}, {"a": EVENT}), "each with its Marker"),
        (lambda: jm.JointModel(MARKERS, {"a": EVENT}, id="risk"), "also a column of the results"),
        (lambda: jm.JointModel(MARKERS, {"a": EVENT}, status="s"), "needs event_time"),
        (
            lambda: jm.JointModel(
                MARKERS, {"a": EVENT}, event_time="e", status="s", censored=[0, 1]
            ),
            "distinct",
        ),
        (
            lambda: jm.JointModel(MARKERS, {"a": EVENT}, event_time="e", status="s", censored="no"),
            "all text",
        ),
        (lambda: jm.Event("value(y)", baseline="weibull"), r"baseline must be .*Weibull\(\)"),
        (lambda: jm.PiecewiseConstant([2, 1]), "increasing order"),
        (lambda: jm.PiecewiseConstant([0, 1]), "positive times"),
        (lambda: jm.Discrete(0), "n_states"),
    ],
)
def test_bad_specifications_are_refused(make, message):
    with pytest.raises(jm.ModelError, match=message):
        make()


def test_an_unknown_keyword_is_named():
    with pytest.raises(TypeError, match="link"):
        jm.Marker("y ~ time", link="log")
