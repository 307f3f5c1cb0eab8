"""A formula that cannot be used gets its replacement, and the replacement works."""

import random
import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit

import jaxjm as jm
from jaxjm.design.expressions import evaluate, product
from jaxjm.design.formulas import parse
from jaxjm.design.limits import columns_allowance
from jaxjm.design.memory import Learnt, Memory
from jaxjm.design.records import code_study

COLUMNS = {"time": "time", "event_time": "end", "status": "dead"}


@pytest.fixture(scope="module")
def table():
    """One visit for each patient."""
    rng, row_count = np.random.default_rng(0), 60
    return pd.DataFrame(
        {
            "id": range(row_count),
            "time": rng.uniform(0.1, 10, row_count),
            "y": rng.uniform(1, 2, row_count),
            "age": rng.normal(60, 10, row_count),
            "dose": rng.uniform(0.1, 0.9, row_count),
            "stage": rng.integers(1, 4, row_count),
            "sex": rng.choice(["f", "m"], row_count),
            "smokes": rng.random(row_count) < 0.5,
            "n": 3,
            "end": 11.0,
            "dead": rng.integers(0, 2, row_count),
        }
    )


def build_model(formula="y ~ time", hazard="value(y)", strata=None, **marker_options):
    event = jm.Event(hazard, jm.Weibull(), strata=strata)
    return jm.JointModel({"y": jm.Marker(formula, **marker_options)}, {"death": event}, **COLUMNS)


def build_design(table, *arguments, **options):
    return code_study(build_model(*arguments, **options), table, None).design


def get_message(*arguments, **options):
    with pytest.raises(jm.ModelError) as error:
        build_model(*arguments, **options)
    return str(error.value)


def get_replacement(message):
    """Return the factor with which the message ends."""
    return re.search(r".*(?:write|such as) (\w+\(.*\))(?: instead)?\.", message)[1]


def evaluate_last_column(table, terms):
    """Return the last column of the marker's fixed part, learnt from and evaluated on `table`."""
    memory = Memory(build_design(table, f"y ~ {terms}").learnt, "markers.y")
    *_, factors = parse(terms).expand(memory, columns_allowance()).values()
    return evaluate(product(factors), lambda column: table[column.name].to_numpy(float))


@pytest.mark.parametrize(
    ("term", "compute_expected"),
    [
        ("time**2", lambda x: x.time**2),
        ("time^3", lambda x: x.time**3),
        ("age:age", lambda x: x.age**2),
        ("age*age", lambda x: x.age**2),
        ("age/age", lambda x: x.age**2),
        ("log(age):log( age )", lambda x: np.log(x.age) ** 2),
        ("age:`age`", lambda x: x.age**2),
        ("{age + dose}**2", lambda x: (x.age + x.dose) ** 2),
        ("(time + 1)**2", lambda x: (x.time + 1) ** 2),
        ("(time - 1)", lambda x: x.time - 1),
        ("time**0.5", lambda x: x.time**0.5),
        ("time^(1/3)", lambda x: x.time ** (1 / 3)),
        ("time**-1", lambda x: 1 / x.time),
        ("1/time", lambda x: 1 / x.time),
        ("1/(time + 1)", lambda x: 1 / (x.time + 1)),
        ("age - 60", lambda x: x.age - 60),
        ("age - dose", lambda x: x.age - x.dose),
        ("-age", lambda x: -x.age),
        ("age/10", lambda x: x.age / 10),
        ("(age + dose)/2", lambda x: (x.age + x.dose) / 2),
        ("2*age", lambda x: 2 * x.age),
        ("age > 60", lambda x: x.age > 60),
        ("!smokes", lambda x: ~x.smokes),
        ("stage %in% c(1, 3)", lambda x: x.stage != 2),
        ("stage %in% 1:2", lambda x: x.stage < 3),
        ("stage %in% 1", lambda x: x.stage == 1),
        ("I(stage %in% 2:3)", lambda x: x.stage > 1),
        ("I(-(age + 1)^2 / 2L)", lambda x: -((x.age + 1) ** 2) / 2),
        ("I(age > 55 & age < 65 | stage == 1)", lambda x: x.age.between(55, 65) | (x.stage == 1)),
        ("I(smokes == TRUE)", lambda x: x.smokes),
        ("ifelse(age > 60, 1, 0)", lambda x: x.age > 60),
        ("ifelse(time > 2, time - 2, 0)", lambda x: (x.time - 2).clip(0)),
        ("ifelse(stage == 1, age, -dose)", lambda x: x.age.where(x.stage == 1, -x.dose)),
        ("as.numeric(age > 60)", lambda x: x.age > 60),
        ("factor(age > 60)", lambda x: x.age > 60),
        ("pmax(time - 2, 0)", lambda x: (x.time - 2).clip(0)),
        ("log(age, 2)", lambda x: np.log2(x.age)),
        ("log(age, base=3)", lambda x: np.log(x.age) / np.log(3)),
        ("log(pbc$age)", lambda x: np.log(x.age)),
        ("qlogis(dose)", lambda x: logit(x.dose)),
        ("scale(age, scale=F)", lambda x: x.age - x.age.mean()),
        ("scale(age, center=TRUE, scale=TRUE)", lambda x: (x.age - x.age.mean()) / x.age.std()),
        ("scale(age, center=60, scale=10)", lambda x: (x.age - 60) / 10),
        ("poly(time, 2, raw=TRUE)", lambda x: x.time**2),
        ("poly(time, degree=3, raw=T)", lambda x: x.time**3),
    ],
)
def test_a_replacement_computes_what_was_written(table, term, compute_expected):
    replacement = get_replacement(get_message(f"y ~ {term}"))
    assert_allclose(evaluate_last_column(table, replacement), compute_expected(table).astype(float))


@pytest.mark.parametrize(
    ("term", "replacement", "column_count"),
    [
        ("ns(time, knots=c(2, 4))", "ns(time, knots=[2, 4])", 3),
        ("ns(time, knots=2:4, intercept=FALSE)", "ns(time, knots=[2, 3, 4])", 4),
        ("ns(time, 2, Boundary.knots=c(0, 9))", "ns(time, 2, lower_bound=0, upper_bound=9)", 2),
        ("ns(time, k=c(3), B=c(0, 9))", "ns(time, knots=[3], lower_bound=0, upper_bound=9)", 2),
        ("bs(time, df=5, intercept=TRUE)", "bs(time, df=5, include_intercept=True)", 4),
        ("pspline(age, df=4)", "ns(age, df=4)", 4),
        ("s(log(age), bs='cr')", "ns(log(age), df=4)", 4),
        ("rcs(age, 5)", "ns(age, df=4)", 4),
        ("lspline(time, 3)", "bs(time, degree=1, df=2)", 2),
        ("as.factor(sex)", "C(sex)", 1),
        ("factor(stage, levels=c(3, 1, 2))", "C(stage, levels=[3, 1, 2])", 2),
        ("ordered(stage)", "C(stage)", 2),
        ("cut(age, c(0, 60, Inf))", "I(age > 60)", 1),
        ("offset(log(age))", "log(age)", 1),
        ("factor(time)", "I(time > 2)", 1),
        ("C(time)", "ns(time, df=3)", 3),
        ("I(1 < age < 5)", "I((x > 1) * (x < 5))", 1),
        *(
            (term, "time:age", 1)
            for term in (
                "ns(age + time, df=2)",
                "bs(time * age, df=4)",
                "poly(age + time, 2)",
                "center(age + time)",
                "scale(time - age)",
                "I(center(age) * time)",
                "log(age + time)",
                "ifelse(time > 2, age, 0)",
            )
        ),
    ],
)
def test_an_advised_term_can_be_fitted(table, term, replacement, column_count):
    for message in (
        get_message(f"y ~ {term}"),
        get_message(random=term),
        get_message(hazard=f"value(y):{term}"),
    ):
        assert replacement in message
    design = build_design(table.assign(x=table.age), f"y ~ {replacement}")
    assert len(design.markers["y"].fixed) == 1 + column_count


@pytest.mark.parametrize(
    ("term", "replacement"),
    [
        ("value(y):value(y)", "I(value(y)**2)"),
        ("value(y) * value(y)", "I(value(y)**2)"),
        ("slope(y)^2", "I(slope(y)**2)"),
        ("area(y)", "average(y)"),
        ("velocity(y)", "slope(y)"),
        ("vexpit(value(y))", "expit(value(y))"),
        ("vexp(value(y))", "exp(value(y))"),
        ("poly2(vexpit(value(y)))", "I(expit(value(y)) ** 2)"),
        ("poly(value(y), 2)", "I(value(y) ** 2)"),
        ("value(y):tv(time, knots=c(0, 5))", "value(y):ns(time, df=2)"),
        ("coefs(y)", "shared(y)"),
        ("tt(age)", "age + age:time"),
    ],
)
def test_an_advised_hazard_term_can_be_fitted(table, term, replacement):
    assert replacement in get_message(hazard=term)
    hazard = build_design(table, hazard=replacement).hazards["death"]
    assert hazard.links or list(hazard.columns) == ["age", "age:time"]


@pytest.mark.parametrize(
    ("arguments", "hint", "corrected_arguments"),
    [
        ({"formula": "y ~ time + (time | id)"}, "random='time'", {"random": "time"}),
        ({"formula": "y ~ (1 | id) + time"}, "random='1'", {"random": "1"}),
        ({"formula": "y ~ (0 + time || id)"}, "random='0 + time'", {"random": "0 + time"}),
        ({"random": "~ (time + dose) | id"}, "random='(time + dose)'", {"random": "(time + dose)"}),
        ({"random": "list(id = ~ time)"}, "random='1 + time'", {"random": "1 + time"}),
        ({"random": "pdDiag(~ time)"}, "random='1 + time'", {"random": "1 + time"}),
        ({"hazard": "strata(sex)"}, "strata='sex'", {"strata": "sex"}),
        ({"hazard": "frailty(stage)"}, "strata=", {"strata": "stage"}),
        ({"hazard": "Surv(end, dead == 1) ~ age"}, "event_time=", {"hazard": "age"}),
        ({"hazard": "dead ~ age"}, "status=", {"hazard": "age"}),
        ({"hazard": "cluster(id)"}, "robust=True", {}),
        ({"hazard": "value(log(y))"}, "the name that JointModel gives", {}),
        ({"strata": "C(stage, levels=1:3)"}, "[1, 2, 3]", {"strata": "C(stage, levels=[1, 2, 3])"}),
        ({"formula": "y ~ corCAR1(form=~time)"}, "serial=", {"serial": jm.Autoregressive()}),
        ({"formula": "y - 1 ~ time"}, "I(y - 1)", {"formula": "I(y - 1) ~ time"}),
        ({"formula": "y**2 ~ time"}, "I(y**2)", {"formula": "I(y**2) ~ time"}),
        ({"formula": "y ~ (0 + time)"}, "Start the terms with 0 +", {"formula": "y ~ 0 + time"}),
        (
            {"formula": "y ~ splines::ns(time)"},
            "leave out the package",
            {"formula": "y ~ ns(time)"},
        ),
        ({"formula": "y ~ ns(time, knots=2)"}, "knots=[2]", {"formula": "y ~ ns(time, knots=[2])"}),
        ({"formula": "y ~ sin(pi * time)"}, "3.141593", {"formula": "y ~ sin(3.141593 * time)"}),
        *(
            ({"hazard": term}, hint, {"hazard": "C(sex, levels=['m', 'f'])"})
            for term, hint in {
                "relevel(factor(sex), ref='m')": "C(sex, levels=['m', ...])",
                "ifelse(sex == 'f', 1, 0)": "C(sex, levels=[..., 'f'])",
                "sex == 'f'": "C(sex, levels=[..., 'f'])",
            }.items()
        ),
        *(
            (
                {"formula": f"{response} ~ time"},
                "Bernoulli(levels=",
                {"formula": "sex ~ time", "family": jm.Bernoulli(["m", "f"])},
            )
            for response in ("factor(sex)", "C(sex)", "I(sex == 'f')", "sex == 'f'")
        ),
        (
            {"formula": "cbind(stage, n - stage) ~ time"},
            "make stage the response, with family=Binomial(trials=",
            {"formula": "stage ~ time", "family": jm.Binomial("n")},
        ),
    ],
)
def test_an_advised_option_can_be_fitted(table, arguments, hint, corrected_arguments):
    assert hint in get_message(**arguments)
    assert build_design(table, **corrected_arguments).markers["y"].fixed


@pytest.mark.parametrize(
    "term",
    [
        "Dexpit(slope(y))",
        "Delta(y)",
        "acceleration(y)",
        "frailty.gaussian(id)",
        "mixture(age)",
        "round(age)",
        "sign(age)",
        "I(age %% 10)",
        "C(sex, contr.sum)",
        "(1 | site/id)",
    ],
)
def test_a_term_without_a_counterpart_gets_no_guess(term):
    message = get_message(hazard=term)
    assert "no counterpart" in message and "Did you mean" not in message


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"hazard": "vlog(value(y))"}, "not smooth"),
        ({"hazard": "value(y)**0.5"}, "not smooth"),
        ({"hazard": "I(value(y) * scale(time)^2)"}, "mixes an association term"),
        ({"hazard": "area(z)"}, "names no marker"),
        ({"hazard": "area(y, time_window=2)"}, "not 'time_window'"),
        ({"formula": "y ~ area(y)"}, "belongs in an event's formula"),
    ],
)
def test_a_replacement_that_would_fail_is_not_advised(arguments, reason):
    message = get_message(**arguments)
    assert reason in message and "instead" not in message


@pytest.mark.parametrize("term", ["sex", "time * sex", "C(n)", "bs(age, degree=0)"])
def test_a_term_without_a_coefficient_is_rejected(table, term):
    with pytest.raises(jm.ModelError, match="has one level or is constant"):
        build_design(table.assign(sex="f"), f"y ~ {term}")


def test_a_spline_names_the_option_to_change(table):
    with pytest.raises(jm.ModelError, match="or set lower_bound and upper_bound"):
        build_design(table, "y ~ ns(time, knots=[12])")
    assert build_design(table, "y ~ ns(time, knots=[12], upper_bound=15)").of_time
    with pytest.raises(jm.ModelError, match="no value lies between its bounds 20 and 30"):
        build_design(table, "y ~ ns(time, df=2, lower_bound=20, upper_bound=30)")


def test_random_text_is_parsed_completely_or_rejected():
    """A column that is not removed with `-` is in some term, and no other exception escapes."""
    rng, accepted_count = random.Random(0), 0
    operands = ["a", "b", "c", "log(d)", "`e f`", "1", "2", "0", "(a + b)", "(1 + c)"]
    operators = ["+", "+", "+", "*", ":", "/", "**", "%in%", "|", ">", "(", ")", "~", "'", "^", ""]
    for _ in range(1500):
        tokens = [rng.choice(operators if k % 2 else operands) for k in range(rng.randint(1, 7))]
        with suppress(jm.ModelError):
            formula = parse(text := " ".join(["y ~", *tokens]))
            formula.check()
            accepted_count += 1
            names = {source.name[0] for source in formula.sources()}
            assert names == set(re.findall("[a-e]", text)), text
            assert formula.expand(Memory(Learnt()), columns_allowance()) or "0" in text
    assert accepted_count > 150
