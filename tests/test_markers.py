"""Families, serial correlation, several markers, long tables and grouped random effects."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxjm as jm
from benchmarks.catalogue import CASES
from jaxjm import kernels
from tests.helpers import CALL, changed, known_case, risks

EVENTS = {"death": jm.Event("value(y)", jm.Weibull())}
HAZARD = {"coefficients": {"value(y)": 1}, "baseline": {"intercept": -4, "shape": 1}}


def one_marker(marker, values, data=None, **options):
    parameters = {
        "markers": {"y": {"coefficients": {"Intercept": 0.0}} | values},
        "random_effects": {"covariance": [[1.0]]},
        "events": {"death": HAZARD},
    }
    return jm.JointModel({"y": marker}, EVENTS, **options).with_parameters(parameters, data)


def table(values, **columns):
    return pd.DataFrame({"id": 7, "time": np.arange(len(values)), "y": values, **columns})


def log_likelihood(known, visits, b):
    b = jnp.asarray(b, float)[..., None]
    return kernels.marker_log_likelihood(known.kernel_model, b, known.arrays(visits))


@pytest.mark.parametrize("sigma", [0.3, None])
def test_serial_correlation_matches_a_dense_matrix(sigma, x64):
    times = np.array([4, 0, 0.1, 2.5, 2.6, 9, *[2.5] * bool(sigma)])
    values = np.random.default_rng(0).normal(size=len(times))
    marker = jm.Marker("y ~ 1", serial=jm.Autoregressive(measurement_error=bool(sigma)))
    known = one_marker(
        marker, {"serial_sigma": 0.8, "range": 1.5} | ({"sigma": sigma} if sigma else {})
    )
    covariance = (
        0.64 * np.exp(-np.abs(times - times[:, None]) / 1.5)
        + np.eye(len(times)) * (sigma or 0) ** 2
    )
    expected = stats.multivariate_normal.logpdf(values - 0.4, cov=covariance)
    assert log_likelihood(known, table(values, time=times), [0.4]) == pytest.approx(expected)


def test_two_visits_at_one_time_need_measurement_error():
    marker = jm.Marker("y ~ 1", serial=jm.Autoregressive(measurement_error=False))
    known = one_marker(marker, {"serial_sigma": 0.8, "range": 1.5})
    with pytest.raises(jm.DataError, match=r"twice at one time 'time'.*id 7.*measurement_error"):
        known.predict(table([1, 2, 3], time=[1, 0, 1]), **CALL)


@pytest.mark.parametrize(
    ("family", "values", "y", "log_prob"),
    [
        (jm.Bernoulli(["no", "yes"]), {}, "yes", special.log_expit),
        (jm.Bernoulli(), {}, 0, lambda m: special.log_expit(-m)),
        (jm.Binomial(9), {}, 2, lambda m: stats.binom.logpmf(2, 9, special.expit(m))),
        (
            jm.NegativeBinomial(),
            {"size": 1.0},
            3,
            lambda m: special.log_expit(-m) + 3 * special.log_expit(m),
        ),
        (
            jm.Ordinal([3, 2, 1]),
            {"thresholds": [0, 1]},
            2,
            lambda m: np.log(special.expit(m) - special.expit(m - 1)),
        ),
    ],
)
def test_densities_are_right_at_zero_and_far_out(family, values, y, log_prob, x64):
    marker = jm.Marker("y ~ 1", family=family)
    known = one_marker(marker, values | ({"coefficients": {}} if "thresholds" in values else {}))
    value, slope = jax.vmap(
        jax.value_and_grad(lambda m: log_likelihood(known, table([y]), m[None])[0])
    )(m := jnp.array([-60.0, 0.0, 1.0]))
    m = np.asarray(m)
    assert_allclose(value, log_prob(m))
    assert_allclose(slope, (log_prob(m + 1e-5) - log_prob(m - 1e-5)) / 2e-5, atol=1e-6)


@pytest.mark.parametrize(("response", "sign"), [("log(y)", 1), ("I(-log(y))", -1)])
def test_a_limit_is_in_the_columns_units(response, sign, x64):
    known = one_marker(
        jm.Marker(f"{response} ~ 1", family=jm.CensoredGaussian("lod", 900)), {"sigma": 2}
    )
    found = log_likelihood(known, table([0, 20, 60, 1e4], lod=[50, 20, 50, 50]), [sign * 3.0])
    normal = stats.norm(3, 2)
    expected = (
        normal.logcdf(np.log([50, 20])).sum()
        + normal.logpdf(np.log(60))
        + normal.logsf(np.log(900))
    )
    assert found == pytest.approx(expected)


@pytest.mark.parametrize(
    ("family", "values", "y", "message"),
    [
        (jm.Bernoulli(), {}, 2, "not 0 or 1"),
        (jm.Bernoulli(["no", "yes"]), {}, "Yes", "holds 'Yes', which the model does not know"),
        (jm.Binomial(3), {}, 4, "from 0 to its trials"),
        (jm.Binomial("n"), {}, 1, "trials 'n' are not a whole number"),
        (jm.Poisson(), {}, 2.5, "not a whole number"),
        (jm.NegativeBinomial(), {"size": 1}, -1, "of 0 or more"),
        (jm.Gamma(), {"shape": 1}, 0, "not above 0"),
        (jm.Beta(), {"precision": 1}, 1, "below 1"),
        (jm.CensoredGaussian("n", 1), {"sigma": 1}, 1, "not below the upper limit"),
    ],
)
def test_a_value_that_the_family_cannot_give_is_refused(family, values, y, message):
    with pytest.raises(jm.DataError, match=f"{message}.*id 7"):
        one_marker(jm.Marker("y ~ 1", family=family), values).predict(table([y], n=1.5), **CALL)


def test_a_bernoulli_marker_learns_two_labels():
    marker = jm.Marker("y ~ 1", family=jm.Bernoulli())
    known = one_marker(marker, {}, data=table(["Yes", "No", None]))
    assert_array_equal(known.arrays(table(["Yes", "Yes", "No"])).visits[0].values[0, :3], [1, 1, 0])
    with pytest.raises(jm.DataError, match="'Maybe', 'No', 'Yes', and needs two"):
        one_marker(marker, {}, data=table(["Yes", "No", "Maybe"]))
    with pytest.raises(jm.DataError, match=r"Give both, as in Bernoulli\(levels="):
        one_marker(marker, {}, data=table(["Yes"]))


def test_every_value_is_used_whatever_the_schedules():
    """Some patients never have the second marker, and the two are never in one row."""
    case, known = CASES["long_table"], known_case("long_table")
    visits, patients = case.at_risk(10)
    visits = visits[(visits.test == "y1") | visits.id.isin(patients.id[3:])]
    visits = visits.assign(t=visits.t * np.where(visits.test == "y2", 0.9, 1))
    found = risks(known, visits, patients)
    assert_allclose(
        found[:5],
        case.true_risk(visits[visits.id.isin(patients.id[:5])], patients[:5])[:, 0],
        atol=1e-4,
    )
    wide = visits.pivot(index=["id", "t"], columns="test", values="result").reset_index()
    as_wide = changed(known.model, long=None).with_parameters(known.parameters)
    pd.testing.assert_frame_equal(
        as_wide.predict(wide, patients, **CALL), known.predict(visits, patients, **CALL)
    )


def test_a_long_table_names_every_label():
    known, (visits, patients) = known_case("long_table"), CASES["long_table"].at_risk(10)
    other = pd.concat([visits, visits[:1].assign(test="Y1", result=99)])
    with pytest.raises(jm.DataError, match=r"'test' holds 'Y1'.*Long\(ignore"):
        risks(known, other, patients)
    lenient = changed(known.model, long=jm.Long("test", "result", ignore=["Y1"]))
    found = risks(lenient.with_parameters(known.parameters), other, patients)
    assert_array_equal(found, risks(known, visits, patients))


def test_the_density_of_grouped_student_effects(x64):
    line = (kernels.Column(), kernels.Column(kernels.LINEAR))
    covariances = (np.eye(2), np.array([[2, 0.3], [0.3, 0.5]]))
    effects = kernels.StudentEffects(
        kernels.ByGroup(covariances, 0), kernels.ByGroup((np.array([1.0, -1.0]),), 0), df=5
    )
    model = kernels.Model((kernels.GaussianMarker(line, line, np.zeros(2), 1.0),), effects, ())
    expected = [
        stats.multivariate_t(mean, covariance * 3 / 5, df=5).logpdf([0.2, 0.7])
        for mean, covariance in zip(([0, 0], [1, -1]), covariances, strict=True)
    ]
    assert_allclose(kernels.log_prior(model, [0.2, 0.7], np.array([[0.0], [1.0]])), expected)
    with pytest.raises(jm.ArgumentError, match="give the covariates"):
        kernels.log_prior(model, [0.2, 0.7])


def test_a_covariance_between_blocks_is_refused():
    known, full = known_case("block_diagonal"), known_case("three_markers")
    with pytest.raises(jm.ModelError, match="0 between blocks"):
        known.with_parameters(full.parameters)
