import json

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxjm as jm
from tests.helpers import CALL, SAVED, build

pytestmark = pytest.mark.usefixtures("x64")

INTERCEPT_ONLY = {"random": "1", "effects": {"covariance": [[1.0]]}}


@pytest.fixture(scope="module")
def table():
    """One visit for each patient, so that visits and patients are the same sample."""
    rng, n = np.random.default_rng(0), 60
    return pd.DataFrame(
        {
            "id": range(n),
            "t": rng.uniform(0, 10, n),
            "y": rng.normal(size=n),
            "age": rng.normal(50, 10, n),
            "arm": rng.choice(["a", "b", "c"], n),
            "sex": rng.choice(["f", "m"], n),
            "stage": rng.integers(1, 4, n),
            "smokes": rng.random(n) < 0.5,
            "body mass": rng.normal(25, 3, n),
        }
    )


def design_matrix(predictor, table):
    covariates, t = predictor.arrays(table).covariates, table.t.to_numpy()
    return np.column_stack(
        [column(t, covariates) for column in predictor.kernel_model.markers[0].fixed]
    )


def with_columns(terms, names, data=None):
    return build(f"y ~ {terms}", beta=dict.fromkeys(names, 0.1), data=data, **INTERCEPT_ONLY)


@pytest.mark.parametrize(
    "terms",
    [
        "t * arm",
        "t + t:arm",
        "0 + arm:sex + t",
        "arm:sex",
        "(arm + sex + age) ** 2",
        "t:arm:sex + smokes",
        "(t + age) ** 3 + (sex + smokes) ^ 2 - smokes",
        "t + t * arm - 1",
        "(1 + t):age + arm / sex / stage + t %in% smokes",
        "sex:C(stage) + smokes:arm:C(stage):sex + t / arm:sex",
        "C(stage) + stage:t + C(arm, levels=['c', 'a', 'b']):t",
        "poly(t, 3) * sex",
        "poly(t, 2, raw=True) + poly(age, degree=2)",
        "bs(t, df=5):arm + bs(age, df=3)",
        "bs(t, knots=[2, 6], degree=1) + bs(np.log(age), df=4)",
        "bs(t, df=5, include_intercept=True)",
        "0 + bs(t, df=4, degree=2, include_intercept=True)",
        "center(age) + scale(t) + I(center(age) ** 2)",
        "np.log(t + 1) + I(t**0.5) + I(-t / 2) + exp(-t) + {t**3} + I(2 ** (t / 5))",
        "np.maximum(t - 2, 0) + I(age > 60) + `body mass` + log(`body mass`)",
    ],
)
def test_columns_and_names_are_those_of_formulaic(table, terms):
    expected = formulaic.model_matrix(terms, table)
    predictor = with_columns(terms, expected.columns[::-1], table)
    assert list(predictor.parameters["markers"]["y"]["coefficients"]) == list(expected.columns)
    assert_allclose(design_matrix(predictor, table), expected.to_numpy(float), atol=1e-9)


# From R's splines package, with Boundary.knots = c(0, 10).
R_SPLINES = {
    "ns(t, knots=[2, 5], lower_bound=0, upper_bound=10)": {
        -1: [0.1282754276721, -0.333516111947, 0.205240684275],
        0.5: [-0.0621002202544, 0.164710572661, -0.101360352407],
        3: [0.0197042345571, 0.588268990151, -0.358806558042],
        7.5: [0.3766621536672, 0.340990900465, 0.243284445868],
        14: [-1.1317829457364, 0.542635658915, 1.589147286822],
    },
    "bs(t, knots=[4], lower_bound=0, upper_bound=10)": {
        -1: [-1.036875, 0.08625, -0.0025, 0],
        14: [-0.106666666667, 1.19111111111, -4.71407407407, 4.62962962963],
    },
}


@pytest.mark.parametrize("spline", R_SPLINES)
def test_splines_match_r_inside_and_outside_their_bounds(spline):
    times, expected = list(R_SPLINES[spline]), np.array(list(R_SPLINES[spline].values()))
    predictor = with_columns(
        f"0 + {spline}", [f"{spline}[{k + 1}]" for k in range(expected.shape[1])]
    )
    rows = pd.DataFrame({"id": range(len(times)), "t": np.array(times, float), "y": 0.0})
    assert_allclose(design_matrix(predictor, rows), expected, atol=1e-10)


def test_clipped_splines_stay_level():
    spline = "bs(t, degree=2, lower_bound=0, upper_bound=10, extrapolation='clip')"
    predictor = with_columns(f"0 + {spline}", [f"{spline}[1]", f"{spline}[2]"])
    rows = pd.DataFrame({"id": range(3), "t": [-1.0, 5, 14], "y": 0.0})
    assert_allclose(design_matrix(predictor, rows), [[0, 0], [0.5, 0.25], [0, 1]], atol=1e-12)


def test_what_was_learnt_is_frozen(table):
    terms = "ns(t, df=3) + poly(t, 2):scale(age)"
    names = [
        "Intercept",
        *(f"ns(t, df=3)[{k}]" for k in (1, 2, 3)),
        *(f"poly(t, 2)[{k}]:scale(age)" for k in (1, 2)),
    ]
    predictor = with_columns(terms, names, table)
    grids = [table[:3].assign(t=[2.0, *others], age=[50, *others]) for others in ([0, 1], [8, 30])]
    assert_allclose(*(design_matrix(predictor, grid)[0] for grid in grids))
    alone, beside = (
        predictor.predict(table, landmark=0, times=times).risk for times in ([2], [2, 9])
    )
    assert_allclose(alone, beside[::2], atol=2e-4)
    knots = predictor.kernel_model.markers[0].fixed[1].time.knots
    assert_allclose(knots, np.quantile(table.t, [0, 1 / 3, 2 / 3, 1]))


def test_time_is_split_wherever_a_term_has_a_kink():
    terms = ["abs(t - 3)", "maximum(log(t), 1)", "I(t ** 2 >= 49)"]
    fixed = with_columns(" + ".join(["0", *terms]), terms).kernel_model.markers[0].fixed
    assert_allclose([column.time.knots for column in fixed], [[3], [np.e], [7]])


def test_a_tower_of_powers_is_split_where_each_storey_turns():
    term = f"I({' ** '.join(['t'] * 25)})"
    (column,) = with_columns(f"0 + {term}", [term]).kernel_model.markers[0].fixed
    assert np.isclose(column.time.knots * np.log(column.time.knots), 4).any()


def test_risks_past_a_splines_bounds_are_flagged(table):
    names = ["Intercept", "ns(t, df=1)[1]", "ns(age, df=1)[1]"]
    predictor = with_columns("ns(t, df=1) + ns(age, df=1)", names, table)
    result = predictor.predict(table[:2].assign(age=[50, 120]), landmark=5, horizons=[1, 9])
    assert result.flag.tolist() == ["", "extrapolated", "extrapolated", "extrapolated"]
    assert result.risk.notna().all()


def test_names_with_dots_and_a_response_from_two_columns(tables):
    visits, patients = tables
    expected = build().predict(visits, patients, **CALL).risk
    visits = visits.assign(**{"a.b": np.exp(visits.y) * 2, "c": 2}).drop(columns="y")
    assert_allclose(build("log(a.b / c) ~ t").predict(visits, patients, **CALL).risk, expected)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"event": "value(Y)"}, r"value\(Y\) names no marker. Did you mean 'y'"),
        ({"event": "valu(y)"}, "valu is not a known function. Did you mean 'value'"),
        ({"event": "area(y)"}, r"write average\(y\)"),
        ({"event": "value(y, 1)"}, "takes one name"),
        ({"event": "value(y):slope(y)"}, "only one association"),
        ({"event": "status ~ value(y)"}, "nothing on the left"),
        ({"marker": "y ~ value(y)"}, "belongs in an event"),
        ({"marker": "y ~ bs(t, dof=3)"}, "unexpected keyword argument 'dof'"),
        ({"marker": "y ~ bs(t, df=2)"}, "df must be a whole number from 3"),
        ({"marker": "y ~ bs(t, df=n)"}, "must be a literal"),
        ({"marker": "y ~ bs(t, df=4)"}, "has to learn from data"),
        ({"marker": "y ~ bs(t, knots=[20], lower_bound=0, upper_bound=10)"}, "in order"),
        ({"marker": "y ~ exp(t, 2)"}, "takes 1 plain argument"),
        ({"marker": "y ~ I(t^2)"}, r"write I\(t \*\* 2\)"),
        ({"marker": "y ~ I(t + age)"}, "mixes the time 't' with a covariate"),
        ({"marker": "y ~ I(sex == 'f')"}, "use C"),
        ({"marker": "y ~ C(arm, contr.sum)"}, r"C\(\) takes a column"),
        ({"marker": "y ~ C(arm, levels=['a', 1])"}, "all text or all numbers"),
        ({"marker": "y ~ I(2)"}, "uses no column"),
        ({"marker": "y ~ t age"}, "no operator between 't' and 'age'"),
        ({"marker": "y ~ (t"}, "brackets do not match"),
        ({"marker": "y ~ log(t"}, "is not closed"),
        ({"marker": "y ~ t:-age"}, "a term is missing after ':'"),
        ({"marker": "y ~ t ~ age"}, "more than one '~'"),
        ({"marker": "y ~ ns(t, df=2, df=3)"}, "repeats an option"),
        ({"marker": "y ~ poly(t, 2, raw='FALSE')"}, "raw must be True or False"),
        ({"marker": "y ~ ns(t, df=2)**2"}, "Write it once"),
        ({"marker": "y ~ t +"}, "Cannot read the formula"),
        ({"marker": "y ~ t ** (t - t)"}, "Cannot read the formula"),
        ({"marker": "y ~ log(``)"}, "Cannot read the formula"),
        ({"marker": "y ~ bs(t, lower_bound=0, upper_bound=1e999)"}, "must be finite"),
        ({"marker": "t"}, "needs one response"),
        ({"marker": "y + z ~ t"}, "needs one response"),
        ({"marker": "scale(y) ~ t"}, "learns nothing from data"),
        ({"random": "1 + t | id"}, "Leave out the '|'"),
        ({"random": "0"}, "has 0 random effects"),
    ],
)
def test_what_is_not_understood_is_an_error_that_names_it(parts, message):
    with pytest.raises(jm.ModelError, match=message):
        build(**parts)


@pytest.mark.parametrize(
    "code",
    [
        "open({path}, 'w')",
        "{{__import__('pathlib').Path({path}).touch()}}",
        "np.save({path}, t)",
        "bs(t, df=open({path}, 'w'))",
        "C(arm, levels=[open({path}, 'w')])",
        "I([open({path}, 'w') for _ in (1,)])",
        "I((lambda: open({path}, 'w'))())",
    ],
)
def test_formulas_run_no_code(tmp_path, code):
    with pytest.raises(jm.ModelError):
        build("y ~ " + code.format(path=repr(str(tmp_path / "made.npy"))))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "code",
    ["open({path}, 'w')() ~ t", "center(open({path}, 'w')) ~ t", "open({path}, 'w')() + `~`"],
)
def test_a_response_runs_no_code(tmp_path, code):
    formula = code.format(path=repr(str(tmp_path / "made")))
    with pytest.raises(jm.ModelError):
        build(formula)
    saved = json.loads((SAVED / "version_1.json").read_text())
    saved["model"]["markers"]["y"]["formula"] = formula
    (tmp_path / "model.json").write_text(json.dumps(saved))
    with pytest.raises(jm.ModelError):
        jm.load(tmp_path / "model.json")
    assert not (tmp_path / "made").exists()
