"""Categorical covariates: coding is frozen with the model, and matched by label."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxjm as jm
from tests.helpers import CALL, build, risks

EFFECTS = {"high": 0.0, "low": 0.4, "placebo": 0.9}


@pytest.fixture
def armed(tables):
    return tables[0], tables[1].assign(arm=["placebo", "low", "high", "low"] * 10)


@pytest.fixture
def trained(armed):
    gamma = {"arm[T.low]": 0.4, "arm[T.placebo]": 0.9, "value(y)": 1}
    return build(event="arm + value(y)", gamma=gamma, data=armed)


@pytest.fixture
def expected(armed):
    numeric = build(event="effect + value(y)", gamma={"effect": 1, "value(y)": 1})
    return risks(numeric, armed[0], armed[1].assign(effect=armed[1].arm.map(EFFECTS)))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_levels_are_matched_by_label(trained, armed, expected, convert):
    visits, patients = armed
    reordered = patients.astype({"arm": pd.CategoricalDtype(["placebo", "unused", "low", "high"])})
    assert_allclose(risks(trained, convert(visits), convert(patients)), expected)
    assert_allclose(risks(trained, convert(visits), convert(reordered)), expected)
    one = visits[visits.id == patients.id[0]], patients[:1]
    assert_allclose(risks(trained, *map(convert, one)), expected[:1])


def test_the_reference_is_the_first_category_or_the_one_given(armed, expected):
    visits, patients = armed
    order, rates = ["placebo", "low", "high"], {"intercept": -4 + 0.9, "shape": 1.2}
    shifted = {"gamma": {"arm[T.low]": -0.5, "arm[T.high]": -0.9, "value(y)": 1}, "rates": rates}
    declared = patients.astype({"arm": pd.CategoricalDtype(order)})
    as_enum = pl.from_pandas(patients).cast({"arm": pl.Enum(order)})
    for predictor in (
        build(event="arm + value(y)", data=(visits, declared), **shifted),
        build(event="0 + arm + value(y)", data=(visits, as_enum), **shifted),
        build(event=f"C(arm, levels={order}) + value(y)", **shifted),
    ):
        assert_allclose(risks(predictor, *armed), expected)


def test_numbers_as_levels(armed, expected):
    patients = armed[1].assign(dose=armed[1].arm.map({"high": 1, "low": 2, "placebo": 10}))
    gamma = {"C(dose)[T.2]": 0.4, "C(dose)[T.10]": 0.9, "value(y)": 1}
    predictor = build(event="C(dose) + value(y)", gamma=gamma, data=(armed[0], patients))
    assert_allclose(risks(predictor, armed[0], patients.astype({"dose": float})), expected)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("Placebo", r"'arm' holds 'Placebo', which the model does not know.*40 patients"),
        (1, r"'arm' holds 1, as int64 where the model has the text labels"),
        (None, "'arm' is missing"),
        (np.nan, "'arm' is missing"),
    ],
)
def test_an_unseen_level_or_a_column_now_numeric_is_an_error(trained, armed, value, message):
    with pytest.raises(jm.DataError, match=message):
        trained.predict(armed[0], armed[1].assign(arm=value), **CALL)


def test_levels_need_data_or_a_list():
    with pytest.raises(jm.ModelError, match=r"pass data=\(visits, patients\), or write C\(arm"):
        build(event="arm + value(y)", gamma={"arm[T.low]": 0.4, "value(y)": 1})
    with pytest.raises(jm.ModelError, match="levels are not known"):
        build(event="C(arm) + value(y)")


def test_intervals_as_levels(tables):
    visits, patients = tables[0], tables[1].assign(band=pd.cut(tables[1].age, [0, 50, 100]))
    banded = build(event="band", gamma={"band[T.(50, 100]]": 1}, data=(visits, patients))
    compared = build(event="I(age > 50)", gamma={"I(age > 50)": 1})
    assert_allclose(risks(banded, visits, patients), risks(compared, visits, patients))
