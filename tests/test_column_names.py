"""Any column name works in backticks, wherever a column is named."""

import random

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxjm as jm
from benchmarks import cohorts
from jaxjm.design.formulas import parse
from jaxjm.design.records import code_study
from tests.helpers import build, estimates, risks

NAMES = [
    "bili (\N{MICRO SIGN}mol/L)",
    "\N{MICRO SIGN}g",
    "BSA m\N{SUPERSCRIPT TWO}",
    "\N{LATIN SMALL LIGATURE FI}brosis",
    "e\N{COMBINING ACUTE ACCENT}tat",
    "年齢",
    "class",
    "None",
    "TRUE",
    "not",
    "x.1",
    ".",
    "1",
    "0",
    "2 hours",
    "g",
    "l",
    "name0",
    "x0",
    "Intercept",
    "~",
    "a ~ b | c",
    "a:b + c*d - 1",
    "log(age)",
    "C(age)",
    "value(y)",
    "% change",
    "(0, 5]",
    "{x}",
    "patient's",
    'say "a", b',
    "a`b",
    "a\\",
    "$a$ #1",
    "two\nlines",
]


def add_backticks(name):
    return "`" + name.replace("`", "``") + "`"


def build_predictor(model, tables):
    """Return `model` with coefficients that depend only on their position, and two groups."""
    design = code_study(model, *tables).design
    marker, hazard = design.markers["y"], design.hazards["death"]
    names = [marker.fixed, [*hazard.columns, *hazard.links]]
    fixed, coefficients = ({x: 0.01 * (k + 1) for k, x in enumerate(y)} for y in names)
    baselines = {x: {"intercept": -4.0 + int(x), "shape": 1.1} for x in "01"}
    parameters = {
        "markers": {"y": {"coefficients": fixed, "sigma": 0.5}},
        "random_effects": {"covariance": {"0": [[1.0]], "1": [[2.0]]}, "means": {"1": [0.3]}},
        "events": {"death": {"coefficients": coefficients, "baseline": baselines}},
    }
    return model.with_parameters(parameters, data=tables)


def build_model(y, t, age, trt):
    """Return a model that names each of these columns in every way that it can."""
    time_name, (y, t, age, trt) = t, map(add_backticks, (y, t, age, trt))
    hazard = f"C({trt}, levels=[1, 0]) + I(center({age}) * log({age})) + value(y):{age}"
    return jm.JointModel(
        {"y": jm.Marker(f"I({y} / 2) ~ {t} + ns({t}, df=2) + {age}")},
        {"death": jm.Event(hazard, jm.Weibull(), strata=trt)},
        time=time_name,
        event_time="time",
        status="status",
        random_effects=jm.Normal(covariance_by=f"C({trt})", mean_by=trt),
    )


@pytest.fixture(scope="module")
def small_trial(trial):
    visits, patients = trial
    return visits[visits.id.isin(patients.id[:30])], patients[:30]


@pytest.fixture(scope="module")
def expected_arrays(small_trial):
    predictor = build_predictor(build_model("y", "t", "age", "trt"), small_trial)
    return predictor.arrays(*small_trial)


@pytest.mark.parametrize("index", range(len(NAMES)))
def test_a_name_gives_the_same_arrays_after_saving(small_trial, expected_arrays, tmp_path, index):
    """Over all indices, each name takes each role."""
    names = {role: NAMES[index - k] for k, role in enumerate(("y", "t", "age", "trt"))}
    tables = [table.rename(columns=names) for table in small_trial]
    build_predictor(build_model(**names), tables).save(tmp_path / "model.json")
    arrays = jm.load(tmp_path / "model.json").arrays(*tables)
    assert_array_equal(arrays.covariates, expected_arrays.covariates)
    assert_array_equal(arrays.visits[0].times, expected_arrays.visits[0].times)
    assert_array_equal(arrays.visits[0].values, expected_arrays.visits[0].values)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_every_name_is_read_from_a_file(tmp_path, suffix):
    values = np.arange(2.0 * len(NAMES)).reshape(2, -1)
    table = pd.DataFrame(values, columns=NAMES).assign(id=[1, 2], t=0.0, y=1.0)
    getattr(table, f"to_{suffix}")(tmp_path / f"visits.{suffix}", index=False)
    terms = [f"I({add_backticks(name)})" for name in NAMES]
    predictor = build(event=" + ".join(terms), gamma=dict.fromkeys(terms, 0.0))
    assert_array_equal(predictor.arrays(tmp_path / f"visits.{suffix}").covariates, values)


def test_a_fit_and_its_simulation_do_not_depend_on_names(trial, fitted, tmp_path):
    names = {"y": "a ~ `b`", "t": "class", "trt": "\N{MICRO SIGN}g/L", "age": "Intercept"}
    y, t, trt, age = map(add_backticks, names.values())
    model = cohorts.model(
        marker=f"{y} ~ {t} + {t}:{trt}",
        random=t,
        event=f"{trt} + {age} + value(y)",
        time=names["t"],
    )
    tables = [table.rename(columns=names) for table in trial]
    model.fit(*tables).save(tmp_path / "fit.json")
    fit = jm.load(tmp_path / "fit.json")
    assert_allclose(estimates(fit), estimates(fitted))
    assert_allclose(risks(fit, *tables), risks(fitted, *trial))
    actual, _ = fit.simulate(tables[1][["id", names["trt"], names["age"]]], visit_gap=1)
    expected, _ = fitted.simulate(trial[1][["id", "trt", "age"]], visit_gap=1)
    pd.testing.assert_frame_equal(actual, expected.rename(columns=names))


def test_a_column_named_as_another_term_has_a_separate_coefficient():
    coefficients = {"`Intercept`": 1, "a": 2, "`a:b`": 3, "`log(a)`": 4, "log(a)": 5, "a:b": 6}
    predictor = build(event=" + ".join(coefficients), gamma=coefficients)
    assert predictor.parameters["events"]["death"]["coefficients"] == coefficients
    columns = {"Intercept": 7.0, "a": 2.0, "b": 3.0, "a:b": 11.0, "log(a)": 13.0}
    table = pd.DataFrame({"id": [1], "t": 0.0, "y": 1.0, **columns})
    assert_allclose(predictor.arrays(table).covariates, [[7, 2, 11, 13, np.log(2), 6]])


@pytest.mark.parametrize("name", ["x.1", "bili.in", ".x", "class", "lambda", "\N{MICRO SIGN}g"])
def test_a_word_needs_no_backticks(name):
    assert {source.name for source in parse(f"{name} + log({name})").sources()} == {name}


def test_levels_may_hold_brackets_and_backticks():
    levels = ["(0,5]", "b)", "`c`", "it's"]
    (source,) = parse(f"C(`a'`, levels={levels})").sources()
    assert (source.name, list(source.levels)) == ("a'", levels)


def test_advice_puts_a_name_in_backticks():
    with pytest.raises(jm.ModelError, match=r"write C\(`study arm`, levels="):
        build(event="C(`study arm`)")
    with pytest.raises(jm.ModelError, match=r"write C\(`study arm`, levels="):
        build(event="`study arm`", gamma={"study arm[T.b]": 1})


def test_random_names_are_read_back():
    rng = random.Random(0)
    for _ in range(150):
        a, b = ("".join(rng.choices("al1 `'\"\\()[]{}~|+:%.,#\n\xb5", k=k)) for k in (2, 4))
        x, y = add_backticks(a), add_backticks(b)
        formula = parse(f"log({x}) ~ {y} + I({x} * {y}):C({x})")
        assert [source.name for source in formula.sources()] == [b, a, b, a]
        assert formula.response().arguments[0].name == a
