"""Association terms, competing risks, delayed entry, time-varying covariates and recurrences."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import quad

import jaxjm as jm
from benchmarks.catalogue import CASES
from jaxjm import kernels
from jaxjm.kernels import forms
from tests.helpers import CALL, build, changed, errors, estimates, known_case, risks

MARKERS = {"y": jm.Marker("y ~ t", random="1 + t")}


@pytest.fixture
def clinic():
    """Three causes, strata, delayed entry, a time-varying dose and informative visits."""
    return known_case("combined_events"), *CASES["combined_events"].at_risk(8)


def test_the_association_terms_example(x64):
    """m(t) = 1 + 2t. With a baseline of 1, the log hazard is the one term that has weight 1."""
    terms = ["value(y)", "slope(y)", "integral(y)", "average(y)", "value(y, lag=2)"]
    model = build(
        event=" + ".join(terms),
        beta={"Intercept": 1, "t": 2},
        gamma=dict.fromkeys(terms, 0),
        rates={"intercept": 0, "shape": 1},
    ).kernel_model

    def log_hazard(weights, time):
        event = model.events[0]
        own = kernels.Hazard(event.baseline, (), np.zeros(0), event.markers, weights)
        alone = kernels.Model(model.markers, model.effects, (own,))
        survival = lambda t: kernels.log_survival(alone, np.zeros(2), np.zeros(0), t)  # noqa: E731
        return jax.numpy.log(-jax.jacfwd(survival)(time))

    found = jax.jit(jax.vmap(jax.vmap(log_hazard, (0, None)), (None, 0)))(
        np.eye(5), np.array([3, 1e-9])
    )
    assert_allclose(found, [[7, 2, 12, 4, 3], [1, 2, 0, 1, 1]], atol=1e-6)


@pytest.mark.parametrize(
    "term", ["ns(t, knots=[2, 4], lower_bound=0, upper_bound=6)[2]", "log(t + 0.01)"]
)
def test_the_forms_of_any_function_of_time(term, x64):
    names = [term] if term.startswith("log") else [f"{term[:-3]}[{k}]" for k in (1, 2, 3)]
    known = build(f"y ~ 0 + {term.split(')[')[0].rstrip(')')})", beta=dict.fromkeys(names, 1))
    function, times = known.design.markers["y"].fixed[term].time, np.array([0, 1, 3, 9.0])
    areas = [quad(lambda t: function(np.array(t)), 0, end, points=[2, 4, 6])[0] for end in times]
    averages = [function(times[:1])[0], *(areas[1:] / times[1:])]
    slopes = (function(times + 1e-7) - function(times - 1e-7)) / 2e-7
    found = jax.jit(
        lambda t: [form(function)[1](t) for form in (forms.integral, forms.average, forms.slope)]
    )(times)
    assert_allclose(found, [areas, averages, slopes], atol=1e-6)


def test_incidences_never_fall(clinic):
    known, visits, patients = clinic
    found = risks(known, visits, patients, horizons=[0, 0.5, 8]).reshape(8, 3, 3)
    assert_array_equal(found[..., 0], 0)
    assert (np.diff(found) > 0).all()
    assert (found.sum(1) < 1).all()


def test_incidences_sum_with_survival_to_one(clinic):
    """Constant hazards share out the fall in survival in proportion."""
    known, visits, patients = clinic
    parameters, rates, horizons = known.parameters, np.array([0.1, 0.02, 0.3]), [1, 10, 1000]
    constant = [{"intercept": x, "shape": 1} for x in np.log(rates)]
    baselines = dict.fromkeys("ABC", constant[0]), constant[1], {"log_rates": [np.log(0.3)] * 4}
    for event, baseline in zip(parameters["events"].values(), baselines, strict=True):
        event |= {"coefficients": dict.fromkeys(event["coefficients"], 0), "baseline": baseline}
    found = risks(known.with_parameters(parameters), visits, patients, horizons=horizons)
    fall = -np.expm1(-rates.sum() * np.array(horizons))
    assert_allclose(found, np.tile(np.outer(rates / rates.sum(), fall), (8, 1)), atol=1e-4)
    assert_allclose(found.reshape(8, 3, 3).sum(1) - fall, 0, atol=1e-9)


def test_delayed_entry_removes_the_bias():
    case, known = CASES["delayed_entry"], known_case("delayed_entry")
    tables, truth = case.simulate(1500), case.parameters["events"]["death"]["baseline"]["shape"]
    fit, naive = case.model.fit(*tables), changed(case.model, entry=None).fit(*tables)
    name = "death: baseline shape"
    assert abs(estimates(fit)[name] - truth) < 3 * errors(fit)[name]
    assert abs(estimates(naive)[name] - truth) > 6 * errors(naive)[name]
    visits, patients = case.at_risk(20)
    result = known.predict(visits, patients, landmark=2, horizons=[1, 3, 5])
    late = np.repeat(patients.entry.to_numpy() > 2, 3)
    assert_array_equal(result.flag == "landmark_before_entry", late)
    assert_array_equal(result.risk.isna(), late)
    with pytest.raises(jm.DataError, match="'time' is before entry 'entry'"):
        case.model.fit(tables[0], tables[1].assign(entry=tables[1].time + 1))


def test_a_covariate_that_changes_must_be_declared(clinic):
    known, visits, patients = clinic
    fixed = changed(known.model, time_varying=[]).with_parameters(
        known.parameters, CASES["combined_events"].simulate(100)
    )
    with pytest.raises(jm.DataError, match=r"'dose' changes between visits.*time_varying"):
        fixed.predict(visits, patients, **CALL)


def test_splitting_a_row_changes_nothing(clinic):
    known, visits, patients = clinic
    filled = visits.assign(dose=visits.groupby("id").dose.ffill())
    later = filled.assign(t=(filled.t + filled.groupby("id").t.shift(-1)) / 2, y=np.nan).dropna(
        subset="t"
    )
    assert_array_equal(
        risks(known, pd.concat([later, filled]), patients), risks(known, visits, patients)
    )


def test_nothing_after_the_landmark_is_read(clinic):
    known, visits, patients = clinic
    spoilt = visits.astype({"dose": object, "y": object})
    spoilt.loc[visits.t > 5, ["dose", "y"]] = "?"
    assert_allclose(risks(known, spoilt, patients), risks(known, visits[visits.t <= 5], patients))


def test_a_time_varying_covariate_needs_one_value_at_each_time(clinic):
    known, visits, patients = clinic
    first = visits.groupby("id").head(1)
    with pytest.raises(jm.DataError, match="'dose' has no value at or before entry for 8 patients"):
        risks(known, visits.drop(first.index), patients)
    with pytest.raises(jm.DataError, match="'dose' has two values at one time for 1 patient"):
        risks(known, pd.concat([visits, first[:1].assign(dose=9, y=np.nan)]), patients)
    moved = visits.assign(dose=visits.dose.mask(visits.index.isin(first.index)))
    assert_allclose(
        risks(known, moved, patients.assign(dose=first.dose.to_numpy())),
        risks(known, visits, patients),
    )


def test_a_recurrent_column_holds_zeros_and_ones():
    known = known_case("combined_t_readmissions")
    visits, patients = CASES["combined_t_readmissions"].at_risk(8)
    with pytest.raises(jm.DataError, match="'readmission' of a recurrent event is not 0 or 1"):
        risks(known, visits.assign(readmission=2), patients)
    late = pd.DataFrame({"id": patients.id[:1], "t": 99.0, "readmission": 1})
    with pytest.raises(jm.DataError, match="after the end of follow-up"):
        known.model.fit(pd.concat([visits, late]), patients)


def test_informative_visits_take_no_schedule(clinic):
    with pytest.raises(jm.ArgumentError, match=r"recurrent event 'visit'\. Leave out visit_gap"):
        clinic[0].simulate(clinic[2].assign(dose=0), follow_up=3, visit_gap=1)


def model(event="value(y)", marker=None, strata=None, **options):
    markers = {"y": marker or MARKERS["y"]}
    return jm.JointModel(markers, {"death": jm.Event(event, strata=strata)}, time="t", **options)


def designed(*arguments, **options):
    return model(*arguments, **options).with_parameters({})


VISITS = {"visit": jm.Recurrent("1", frailty=True)}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: model("slope(x)"), r"slope\(x\) names no marker"),
        (lambda: model("ns(t, df=2):value(yy)"), r"value\(yy\) names no marker. Did you mean 'y'"),
        (lambda: model("intergal(y)"), "intergal is not a known function. Did you mean 'integral'"),
        (lambda: model("value(y, delay=1)"), "not 'delay'"),
        (lambda: model("shared(y, lag=1)"), "not 'lag'"),
        (lambda: model("value(y, lag=-1)"), "lag must be a number of 0 or more"),
        (lambda: model("frailty(visit)"), r"frailty\(visit\) names no recurrent event"),
        (lambda: model("log(value(y))"), r"value\(y\) is transformed by log"),
        (lambda: model("abs(slope(y))"), r"slope\(y\) is transformed by abs"),
        (lambda: model("ns(value(y), df=2)"), r"ns\(\) needs a column"),
        (lambda: model("I(value(y) * age)"), "mixes an association term"),
        (lambda: model(marker=jm.Marker("y ~ slope(y)")), "belongs in an event's formula"),
        (lambda: model(time_varying=["dose"]), "'dose', which is not a covariate"),
        (lambda: model("x", strata="x", time_varying=["x"]), "'x' changes with time"),
        (lambda: model(strata="C(x) + C(z)"), "one column"),
        (lambda: model(recurrent=VISITS, random_effects=jm.MultivariateT()), "frailty of 'visit'"),
        (lambda: model(recurrent=VISITS | {"b": jm.Recurrent("1")}), "same rows twice"),
        (lambda: model(recurrent={"death": jm.Recurrent("1")}), "both an event and a recurrent"),
        (lambda: model(random_effects=jm.Normal(blocks=[["x"]])), "each of the markers"),
        (lambda: model(origin="enrolled"), "both origin .* and unit"),
        (lambda: model(origin="enrolled", unit="yrs"), "unit must be one of 'years'"),
        (lambda: model(marker=jm.Marker("I(a / b) ~ t"), long=jm.Long("k", "v")), "two columns"),
        (lambda: jm.Marker("y ~ t", family=jm.Poisson(), serial=jm.Autoregressive()), "Poisson"),
        (lambda: jm.Marker("y ~ t", family="poisson"), "family must be a family such as"),
        (lambda: jm.MultivariateT(df=2), "above 2"),
        (lambda: jm.Ordinal(["a", "a"]), "distinct labels"),
        (lambda: jm.CensoredGaussian(), "needs a limit"),
        (lambda: designed("integral(y)", jm.Marker("y ~ x"), time_varying=["x"]), "looks back"),
        (lambda: designed("average(y)", jm.Marker("y ~ sin(t)")), "sin or cos"),
    ],
)
def test_what_cannot_work_is_refused_by_name(make, message):
    with pytest.raises(jm.ModelError, match=message):
        make()


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("competing_risks", "laplace", "competing risks"),
        ("multivariate_t", "plug-in", "MultivariateT"),
    ],
)
def test_a_method_that_cannot_work_is_refused(name, method, message):
    with pytest.raises(jm.ArgumentError, match=message):
        risks(known_case(name), *CASES[name].at_risk(1), method=method)


@pytest.mark.parametrize(
    ("method", "within"), [("plug-in", 1e-5), ("laplace", 1e-5), ("quasi-monte-carlo", 3e-3)]
)
def test_equal_strata_change_no_method(standard, tables, method, within):
    """The two take different kernels."""
    parameters, event = standard.parameters, standard.model.events["death"]
    death = parameters["events"]["death"]
    death["baseline"] = {0: death["baseline"], 1: death["baseline"]}
    events = {"death": jm.Event(event.formula, event.baseline, strata="C(trt, levels=[0, 1])")}
    stratified = changed(standard.model, events=events).with_parameters(parameters)
    expected = risks(standard, *tables, method="adaptive" if "monte" in method else method)
    assert_allclose(risks(stratified, *tables, method=method), expected, atol=within)
