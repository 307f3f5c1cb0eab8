"""Simulated cohorts, against closed forms and an independent simulator."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxjm as jm
from benchmarks import cohorts
from jaxjm.design.formulas import parse
from jaxjm.design.inverses import invert
from tests.helpers import build

YEARLY = {"follow_up": 10, "visit_gap": 1}


@pytest.mark.parametrize("name", cohorts.SCENARIOS)
def test_it_agrees_with_the_benchmarks_own_simulator(name):
    scenario = cohorts.SCENARIOS[name]
    expected = cohorts.simulate(scenario, 20_000)
    found = cohorts.predictor(scenario).simulate(
        expected[1][["id", "trt", "age"]],
        follow_up=(4, 14),
        visit_gap=scenario.visit_gap,
        irregularity=0.5,
        entry_visit=scenario.first_visit_at_zero,
    )

    def features(visits, patients):
        last = visits.groupby("id").last().join(patients.set_index("id"))
        dead = last[last.status == 1]
        counts = visits.groupby("id").size()
        return patients.time, dead.time, dead.y, last.y - last.age / 20, last.time - last.t, counts

    for ours, theirs in zip(features(*found), features(*expected), strict=True):
        assert stats.ks_2samp(ours, theirs).pvalue > 1e-3


@pytest.mark.parametrize("shape", [0.2, 1.2, 6])
def test_event_times_invert_the_cumulative_hazard(shape):
    """The same seed draws the same thresholds, which are the times under a unit hazard."""

    def times(intercept, shape, slope=0.0):
        rates, tiny = {"intercept": intercept, "shape": shape}, {"covariance": 1e-60 * np.eye(2)}
        known = build(beta={"Intercept": 0, "t": slope}, rates=rates, effects=tiny)
        return known.simulate(2000, follow_up=1e9 if not slope else 50, visit_times=[0])[
            1
        ].event_time

    thresholds = times(0, 1)
    assert stats.kstest(thresholds, "expon").pvalue > 1e-3
    assert_allclose(np.exp(-1) * times(-1, shape) ** shape, thresholds, rtol=1e-9)
    assert_allclose(np.expm1(shape * times(0, 1, shape)) / shape, thresholds, rtol=1e-7)


def test_regular_visits_dropout_and_own_follow_up():
    known = build(rates={"intercept": -60, "shape": 1}, event_time="T", status="dead")
    visits, patients = known.simulate(3000, follow_up=2, visit_gap=0.5, dropout=0.4)
    assert (patients.dead == 0).all()
    assert (patients["T"] == 2).mean() == pytest.approx(np.exp(-0.8), abs=0.03)
    assert_array_equal(visits.groupby("id").size(), patients["T"] // 0.5 + 1)
    assert set(visits.t) == {0, 0.5, 1, 1.5, 2}
    own = pd.DataFrame({"id": ["b", "a", "c"], "until": [3, 1.5, 0]}, index=[7, 7, 2])
    visits, patients = known.simulate(own, follow_up="until", visit_times=[3, 1])
    assert visits[["id", "t"]].values.tolist() == [["b", 1], ["b", 3], ["a", 1]]
    assert patients["T"].tolist() == [3, 1.5, 0]
    assert list(own.columns) == ["id", "until"]
    visits = known.simulate(own.set_index("id"), follow_up=0.3, visit_gap=0.1)[0]
    assert visits.query("id == 'b'").t.tolist() == [0, 0.1, 0.2, 0.3]
    with pytest.raises(jm.DataError, match="empty"):
        known.simulate(own[:0], **YEARLY)
    assert not len(known.simulate(5, follow_up=1, visit_times=[2])[0])


def test_seeds_labels_and_kinds_of_table():
    model = jm.JointModel(
        {"y": jm.Marker("log(y) ~ t", random="1 + t")},
        {"death": jm.Event("value(y)", jm.Weibull(), code="dead")},
        time="t",
        event_time="T",
        status="state",
        censored=["alive", "lost"],
    )
    known, frame = model.with_parameters(build().parameters), pd.DataFrame({"x": range(50)})
    visits, patients = known.simulate(frame, **YEARLY)
    assert set(patients.state) == {"dead", "alive"}
    assert_allclose(np.log(visits.y), known.simulate(50, model_scale=True, **YEARLY)[0].y)
    assert not visits.y[:20].isin(known.simulate(frame, seed=1, **YEARLY)[0].y).any()
    for table in (pl.from_pandas(frame), pa.table(frame)):
        found = known.simulate(table, **YEARLY)
        assert {type(part) for part in found} == {type(table)}
        assert_array_equal(found[0]["y"], visits.y)
        assert_array_equal(found[1]["T"], patients["T"])


@pytest.mark.parametrize(
    "response",
    [
        "y",
        "sqrt(y)",
        "log10(y + 1)",
        "I((2 - y) / 3)",
        "I(5 / y)",
        "I(-y**3)",
        "I(2**y)",
        "log1p(y)",
    ],
)
def test_a_response_is_inverted(response):
    y = np.array([0.5, 2.0, 7.0])
    values = eval(response, vars(np) | {"y": y, "I": np.array})
    assert_allclose(invert(parse(f"{response} ~ 1").response(), values)[1], y)


@pytest.mark.parametrize("response", ["sqrt(y)", "I(y / z)"])
def test_a_response_with_no_inverse_is_never_faked(response):
    known = build(f"{response} ~ t")
    with pytest.raises(jm.ModelError, match="model_scale=True"):
        known.simulate(100, **YEARLY)
    assert known.simulate(100, model_scale=True, **YEARLY)[0].y.min() < 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"visit_gap": 1}, "Give follow_up"),
        ({"follow_up": 5}, "either visit_gap"),
        (YEARLY | {"visit_times": [1]}, "not both"),
        (YEARLY | {"visit_gap": 0}, "above 0"),
        (YEARLY | {"visit_gap": 1e-9}, "past the limit"),
        (YEARLY | {"follow_up": (5, 1)}, "least, most"),
        (YEARLY | {"dropout": -1}, "dropout"),
        ({"follow_up": 5, "visit_times": [1], "irregularity": 1}, "go with visit_gap"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(jm.ArgumentError, match=message):
        build().simulate(10, **options)


def test_covariates_need_a_table():
    with pytest.raises(jm.ArgumentError, match=r"'trt', 'age'.*table of patients"):
        cohorts.predictor(cohorts.Scenario()).simulate(10, **YEARLY)
