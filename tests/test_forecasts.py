"""Forecasts, risks after each visit, the worth of a measurement, and what shortcuts cost."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxjm as jm
from benchmarks import cohorts, reference
from benchmarks.catalogue import CASES
from tests.helpers import CALL, changed, known_case, risks, slow


def posterior_grid(case, visits, patient, size=121):
    (record,) = reference.records(case.truth, visits, patient, CALL["landmark"])
    (mean,), (covariance,) = case.true_effects(visits, patient, CALL["landmark"])
    axis = np.linspace(-7, 7, size)
    b = (
        mean
        + np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2) @ np.linalg.cholesky(covariance).T
    )
    return record, b, special.softmax(record.log_joint(b))


@pytest.mark.parametrize("name", ["standard", slow("poisson")])
def test_forecasts_match_brute_force(name):
    case, times = CASES[name], np.array([1.0, 5, 8])
    visits, patient = case.at_risk(1)
    record, b, weights = posterior_grid(case, visits, patient)
    found = known_case(name).forecast(visits, patient, landmark=5, times=times, level=0.9)
    m = record.at(case.truth.markers["y"].mean, times, b)
    assert_allclose(found.latent, weights @ m, atol=1e-3)
    assert_allclose(found.latent_sd**2, weights @ (m - weights @ m) ** 2, rtol=2e-3)
    assert_allclose(weights @ (m < found.latent_upper.to_numpy()), 0.95, atol=0.015)
    measured = stats.poisson(np.exp(m)) if name == "poisson" else stats.norm(m, 0.35)
    assert_allclose(found.expected, weights @ measured.mean(), rtol=0.01)
    for end, level in (found.lower, 0.05), (found.upper, 0.95):
        below, at = (weights @ measured.cdf(end.to_numpy() - x) for x in (1e-9, 0))
        assert (below < level + 0.015).all() and (at > level - 0.015).all()


def test_a_serial_forecast_carries_the_last_residuals_over():
    case, t, y = CASES["serial"], np.array([0.0, 3, 4.8]), np.array([0.4, 1.0, 2.9])
    parameters = known_case("serial").parameters
    parameters["events"]["death"]["coefficients"]["value(y)"] = 0  # so that all is normal
    visits = pd.DataFrame({"id": 1, "t": t, "y": y, "trt": 0, "age": 50})
    found = case.model.with_parameters(parameters).forecast(visits, landmark=5, horizons=[0, 1, 30])
    own, times = parameters["markers"]["y"], np.append(t, found.time)
    line = np.vander(times, 2, increasing=True)
    mean = line @ [own["coefficients"][k] for k in ("Intercept", "t")]
    covariance = line @ parameters["random_effects"]["covariance"] @ line.T
    covariance += own["serial_sigma"] ** 2 * np.exp(-abs(times - times[:, None]) / own["range"])
    covariance += own["sigma"] ** 2 * np.eye(6)
    gain = np.linalg.solve(covariance[:3, :3], covariance[:3, 3:]).T
    assert_allclose(found.expected, mean[3:] + gain @ (y - mean[:3]), atol=1e-6)
    spread = np.diag(covariance[3:, 3:] - gain @ covariance[:3, 3:]) ** 0.5
    assert_allclose(found.upper - found.expected, stats.norm.ppf(0.975) * spread, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "n_visits"), [("standard", 0), ("standard", 2), slow("poisson", 2)]
)
def test_one_more_measurement_narrows_as_brute_force_says(name, n_visits):
    case, delays = CASES[name], np.array([0.0, 2])
    visits, patient = case.at_risk(1, seed=1)
    visits = visits[:n_visits]
    record, b, weights = posterior_grid(case, visits, patient)
    risk = record.incidence(b, CALL["horizons"])[:, 0]
    found = known_case(name).next_measurement(visits, patient, delays=delays, **CALL)
    for delay, m in zip(
        delays, record.at(case.truth.markers["y"].mean, 5 + delays, b).T, strict=True
    ):
        if name == "poisson":
            chances = stats.poisson.pmf(np.arange(300)[:, None], np.exp(m))
        else:
            chances = stats.norm.pdf(np.linspace(-10, 15, 300)[:, None], m, 0.35)
        joint = chances * weights / (chances @ weights).sum()
        left = weights @ risk**2 - ((joint @ risk) ** 2 / (joint.sum(1)[:, None] + 1e-300)).sum(0)
        assert_allclose(found.risk_sd_after[found.delay == delay], left**0.5, rtol=0.03)


def test_the_history_is_a_prediction_at_each_visit(standard, trial):
    visits, patients = trial[0][trial[0].id < 3], trial[1][:3]
    patients = patients.assign(time=[visits.t[visits.id == 0].max(), 20, 20], status=[1, 0, 0])
    found = standard.risk_history(visits[::-1], patients, horizons=CALL["horizons"])
    expected = [
        standard.predict(visits[visits.id == k], patients[k : k + 1], **CALL | {"landmark": t})
        for k, t in zip(visits.id, visits.t, strict=True)
    ]
    pd.testing.assert_frame_equal(found, pd.concat(expected, ignore_index=True), atol=1e-10)
    assert list(found.flag).count("event_by_landmark") == 3


def test_a_risk_curve_rises_from_zero(standard, tables):
    found = standard.risk_curve(*tables, landmark=5, horizon=4, points=2).risk.to_numpy()
    assert_allclose(found.reshape(-1, 3), risks(standard, *tables, horizons=[0, 2, 4]))


def test_shortcuts_score_the_records_that_they_would_make(standard):
    visits = pd.DataFrame({"id": 1, "t": [4.9, 0.6, 2.2, 6], "y": [3.0, 1.0, 1.8, 9]})
    patients = pd.DataFrame({"id": [1, 2], "trt": 0, "age": 50})
    by_hand = {
        "grid": ([0, 2, 4], [1.0, 1.8, 3.0]),
        "interpolated": ([2, 4], [1.7, 2.6]),
        "carried_forward": ([2, 4], [1.0, 1.8]),
    }
    found = standard.shortcuts(visits, patients, step=2, which=list(by_hand), **CALL)
    assert list(found.comparison[:4]) == ["joint_model", *by_hand]
    for name, (t, y) in by_hand.items():
        expected = risks(standard, pd.DataFrame({"id": 1, "t": t, "y": y}), patients).ravel()
        own = found[found.comparison == name]
        assert_allclose(own.risk, expected, atol=1e-10)
        assert_allclose(
            own.difference, expected - risks(standard, visits, patients).ravel(), atol=1e-10
        )
    tenths = visits.assign(t=[1.1, 0.3, 0.75, 6])
    wide, narrow = (
        standard.shortcuts(own, patients, step=0.1, which=list(by_hand), **CALL | {"landmark": 1.2})
        for own in (tenths, tenths.astype({"t": "float32"}))
    )
    assert_allclose(wide.risk, narrow.risk, atol=1e-5)
    with pytest.raises(jm.ArgumentError, match="Did you mean 'grid'"):
        standard.shortcuts(visits, patients, step=2, which="gird", **CALL)
    with pytest.raises(jm.ArgumentError, match="past the limit"):
        standard.shortcuts(visits, patients, step=1e-6, which="carried_forward", **CALL)


def test_the_landmark_model_is_a_logistic_regression_on_the_last_value(standard, trial):
    visits, patients = trial[0], trial[1][(trial[1].status == 1) | (trial[1].time > 10)]
    visits = visits[visits.id.isin(patients.id)]
    found = standard.shortcuts(visits, patients, step=1, which="landmark_model", **CALL)
    own = patients[patients.time > 5]
    last = own.id.map(visits[visits.t <= 5].groupby("id").y.last())
    x, y = np.column_stack([np.ones(len(own)), own.trt, own.age / 50, last]), own.time <= 8
    best = optimize.minimize(lambda c: np.sum(np.logaddexp(0, x @ c) - y * (x @ c)), np.zeros(4))
    found = found[(found.comparison == "landmark_model") & (found.horizon == 3)].dropna()
    assert_allclose(found.risk, special.expit(x @ best.x), atol=1e-4)


def test_models_side_by_side(standard, tables):
    other = cohorts.predictor(replace(cohorts.SCENARIOS["standard"], sigma=2.0))
    found = jm.compare_predictions({"true": standard, "noisy": other}, *tables, **CALL)
    expected = risks(other, *tables) - risks(standard, *tables)
    assert_allclose(found.difference[found.model == "noisy"], expected.ravel())
    with pytest.raises(jm.ArgumentError, match="same events"):
        jm.compare_predictions({"a": standard, "b": known_case("competing_risks")}, *tables, **CALL)
    with_visits = CASES["informative_visits"].model
    assert with_visits.without_visit_model() == changed(with_visits, recurrent={})
    with pytest.raises(jm.ModelError, match="no visit model"):
        standard.model.without_visit_model()
