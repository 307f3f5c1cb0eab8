"""`evaluate`, its curves, and cross-validation."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxjm as jm
from benchmarks import cohorts, metrics
from benchmarks.catalogue import CASES
from benchmarks.metrics import validated
from jaxjm.tables.results import Flag
from tests.helpers import CALL, build, changed, known_case

# From riskRegression 2026.3.11, by benchmarks/metrics.py.
RISK_REGRESSION = {
    "censored": [
        [0.74855858, 0.03219591, 0.18263105, 0.01465354],
        [0.73873229, 0.03459236, 0.21520617, 0.0169375],
    ],
    "tied": [
        [0.7489924, 0.03193477, 0.17674495, 0.01405528],
        [0.73931251, 0.03450984, 0.21376733, 0.01713055],
    ],
    "competing": [
        [0.76774603, 0.03434459, 0.14858628, 0.013697],
        [0.74937826, 0.03474166, 0.15777881, 0.01350618],
        [0.79775249, 0.03004984, 0.17392791, 0.0141036],
        [0.75332988, 0.03418529, 0.19678184, 0.01553306],
    ],
    "competing_and_tied": [
        [0.76550382, 0.03495312, 0.1462022, 0.01349749],
        [0.75003501, 0.03477134, 0.15479776, 0.01321424],
        [0.79658257, 0.03021404, 0.17324442, 0.01407336],
        [0.75292769, 0.03423508, 0.19593754, 0.01572652],
    ],
}


def by_metric(table, **which):
    for name, value in which.items():
        table = table[table[name] == value]
    return table.set_index("metric")


def small(time, status, risk, horizon=6, landmark=6):
    patients = pd.DataFrame({"id": range(len(time)), "time": time, "status": status})
    risks = patients[["id"]].assign(horizon=horizon, event="cause1", risk=risk)
    return by_metric(validated(patients, risks, landmark, horizon).metrics())


@pytest.mark.parametrize("name", RISK_REGRESSION)
def test_auc_and_brier_score_match_risk_regression(name):
    found, expected = metrics.ours(name), np.array(RISK_REGRESSION[name])
    assert_allclose(found[:, ::2], expected[:, ::2], atol=1e-8)
    assert_allclose(found[:, 1], expected[:, 1], rtol=1e-3 if "tied" in name else 1e-6)
    # At tied times that package's is up to 1.2% from the jackknife's, which ours is tested against.
    assert_allclose(found[:, 3], expected[:, 3], rtol=0.013 if "tied" in name else 2e-5)


def test_every_standard_error_is_the_influence_of_one_more_patient():
    patients, risks = metrics.cohort("competing_and_tied", 40)
    risks = risks.assign(risk=risks.risk.clip(0.02, 0.98))

    def repeated(rows):
        own = patients.iloc[rows].assign(old=rows, id=range(len(rows)))
        given = own[["id", "old"]].merge(risks.rename(columns={"id": "old"}))
        return validated(own, given, horizons=4).metrics()

    many = np.tile(np.arange(40), 200)
    whole = repeated(many)
    moves = [repeated(np.append(many, k)).estimate - whole.estimate for k in range(40)]
    expected = np.std(moves, 0) * len(many) ** 0.5
    assert_allclose(whole.standard_error, expected, rtol=0.01)


def test_without_censoring_they_are_the_plain_definitions():
    patients, risks = metrics.cohort("competing_and_tied")
    patients = patients[patients.status > 0]
    risks = risks[risks.id.isin(patients.id)].assign(risk=lambda x: x.risk.clip(0.01, 0.99))
    validation = validated(patients, risks, landmark=1, horizons=2)
    own = patients[patients.time > 1].merge(risks.query("horizon == 2 and event == 'cause2'"))
    y, r = ((own.time <= 3) & (own.status == 2)).to_numpy(), own.risk.to_numpy()
    x = np.column_stack([np.ones(len(r)), special.logit(r)])
    best = optimize.minimize(lambda c: np.sum(np.logaddexp(0, x @ c) - y * (x @ c)), [0, 0])
    steps = np.linspace(0, 2, 7)
    scores = [
        np.mean((((own.time <= 1 + u) & (own.status == 2)) - (1 - (1 - r) ** (u / 2))) ** 2)
        for u in steps
    ]
    expected = {
        "auc": stats.mannwhitneyu(r[y], r[~y]).statistic / y.sum() / (~y).sum(),
        "brier": np.mean((y - r) ** 2),
        "integrated_brier": np.trapezoid(scores, steps) / 2,
        "calibration_slope": best.x[1],
        "observed_over_expected": y.sum() / r.sum(),
        "net_benefit(0.2)": np.mean(y & (r >= 0.2)) - np.mean(~y & (r >= 0.2)) / 4,
    }
    found = by_metric(validation.metrics(0.2), event="cause2")
    assert_allclose(found.estimate[list(expected)], list(expected.values()), atol=1e-5)
    assert (found.n_at_risk.iloc[0], found.n_events.iloc[0]) == (len(y), y.sum())

    roc = validation.roc(1000).query("event == 'cause2'")
    assert_allclose(roc.sensitivity, [np.mean(r[y] >= c) for c in roc.threshold])
    assert np.trapezoid(roc.sensitivity, roc.specificity) == pytest.approx(expected["auc"])
    groups = validation.calibration(4).query("event == 'cause2'")
    parts = np.split(np.argsort(r, kind="stable"), groups.n_patients.cumsum()[:-1])
    assert_allclose(groups[["risk", "estimate"]], [[r[k].mean(), y[k].mean()] for k in parts])
    wilson = [stats.binomtest(y[k].sum(), len(k)).proportion_ci(method="wilson") for k in parts]
    assert_allclose(groups[["lower", "upper"]], wilson, atol=2e-3)
    assert roc.sensitivity_lower.iloc[0] == pytest.approx(1 / (1 + 3.8415 / y.sum()), abs=1e-4)
    curve = validation.net_benefit([0.2]).query("event == 'cause2'").iloc[0]
    assert curve.estimate == pytest.approx(expected["net_benefit(0.2)"])
    assert curve.treat_all == pytest.approx(y.mean() - (~y).mean() / 4)


@pytest.mark.parametrize("unit", [1, 0.1, np.float32(0.7)])
def test_a_case_is_after_the_landmark_and_by_the_horizon(unit):
    time = (np.array([6, 6, 12, 12, 18, 18, 18]) * float(unit)).astype(np.asarray(unit * 1.0).dtype)
    risk, length = [0.9, 0.9, 0.8, 0.3, 0.5, 0.2, 0.1], round(6 * float(unit), 6)
    found = small(time, [1, 0, 1, 1, 1, 0, 1], risk, length, length)
    assert (found.n_at_risk.auc, found.n_events.auc) == (5, 2)
    assert found.estimate.auc == pytest.approx(5 / 6)
    assert found.estimate.brier == pytest.approx((0.04 + 0.49 + 0.25 + 0.04 + 0.01) / 5)


def test_windows_that_cannot_be_judged_say_why():
    none = small([7, 18, 18], [0, 1, 0], [0.1, 0.2, 0.3])
    assert np.isnan(none.estimate.auc) and none.flag.auc == "no_events"
    assert none.estimate.brier == pytest.approx((0.04 + 0.09) / 2)
    constant = small([7, 8, 18, 18], [0, 1, 1, 0], 0.3)
    assert (constant.estimate.auc, constant.flag.calibration_slope) == (0.5, "constant_risks")
    parted = small([7, 8, 18, 18], [1, 1, 1, 0], [0.8, 0.7, 0.3, 0.1])
    assert (parted.estimate.auc, parted.flag.calibration_slope) == (1, "perfect_separation")
    assert small([7, 8], [1, 1], [0.1, 0.2]).flag.auc == "no_controls"
    assert set(small([7, 8], [1, 0], [0.1, 0.2]).flag) == {"horizon_past_follow_up"}
    assert set(small([1, 6], [1, 0], [0.1, 0.2]).flag) == {"nobody_at_risk"}
    # A study that ends at the horizon has seen its survivors through the whole window.
    assert small([7, 12, 12], [1, 0, 0], [0.5, 0.6, 0.1]).estimate.auc == 0.5


def test_risks_that_differ_only_by_rounding_are_tied(trial):
    known = build(gamma={"value(y)": 0.0}, event_time="time", status="status")
    assert_allclose(by_metric(known.evaluate(*trial, **CALL)).estimate.auc, 0.5)


def test_the_true_model_is_calibrated(standard):
    tables = cohorts.simulate(cohorts.SCENARIOS["standard"], 20_000, seed=5)
    found = standard.evaluate(*map(pl.from_pandas, tables), landmark=[2, 5], horizons=[5, 1])
    found = found.to_pandas()
    assert list(found.horizon[::8]) == [5, 1, 5, 1] and set(found.flag) == {""}
    own = found[found.metric.isin(["calibration_slope", "observed_over_expected"])]
    assert (abs(own.estimate - 1) < 3 * own.standard_error).all()
    assert ((found.lower < found.estimate) & (found.estimate < found.upper)).all()
    # Were the risks right, the Brier score would be the mean of their r (1 - r).
    curve = standard.risk_curve(*tables, landmark=5, horizon=5, points=20).dropna()
    expected = (curve.risk * (1 - curve.risk)).groupby(curve.horizon).mean()
    row = by_metric(found, landmark=5, horizon=5).loc["integrated_brier"]
    assert abs(row.estimate - np.trapezoid(expected, dx=1 / 20)) < 3 * row.standard_error


def test_another_models_risks_and_paired_differences(standard, fitted, trial):
    call = {"landmark": [3, 5], "horizons": [1, 3, 5]}
    risks = pd.concat(fitted.predict(*trial, **CALL | {"landmark": s}) for s in (3, 5))
    other = standard.validate(*trial, risks=risks.sample(frac=1, random_state=0), **call)
    own, true = (x.validate(*trial, **call) for x in (fitted, standard))
    kept = own.metrics().metric.isin(["auc", "brier"])
    assert_allclose(other.metrics().estimate[kept], own.metrics().estimate[kept], atol=2e-4)
    difference = true.metrics(minus=other)
    expected = true.metrics().estimate - other.metrics().estimate
    assert_allclose(difference.estimate, expected.mask(difference.metric == "integrated_brier"))
    curves = standard.risk_curve(*trial, landmark=5, horizon=5, points=30)
    itself = standard.validate(*trial, risks=curves, **CALL)
    assert_allclose(
        standard.validate(*trial, **CALL).metrics(minus=itself).estimate[:3], 0, atol=1e-4
    )
    swapped = trial[1].assign(
        time=trial[1].time[::-1].to_numpy(), status=trial[1].status[::-1].to_numpy()
    )
    with pytest.raises(jm.ArgumentError, match="same patients"):
        true.metrics(minus=standard.validate(trial[0], swapped, **call))
    assert (difference.standard_error < true.metrics().standard_error / 2)[kept].all()
    with pytest.raises(jm.ArgumentError, match="same patients"):
        true.metrics(minus=standard.validate(*trial, **CALL))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.dropna()[3:], r"a risk is missing for 1 patient \(id"),
        (lambda x: pd.concat([x, x]), "two rows"),
        (lambda x: x.assign(risk=100 * x.risk), "not from 0 to 1"),
        (lambda x: x.assign(landmark=4), "lacks some event's risks"),
        (lambda x: x.assign(event="relapse"), "names of the model's events"),
        (lambda x: x.assign(id=x.id + 1), "risks table has an id"),
    ],
)
def test_bad_risks_are_refused(standard, trial, change, message):
    with pytest.raises(jm.DataError, match=message):
        standard.evaluate(*trial, risks=change(standard.predict(*trial, **CALL)), **CALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"landmark": "last_visit"}, "depends on their outcome"),
        ({"landmark": pd.Series([1.0, 2.0])}, "landmark must be"),
        ({"horizons": [0, 1]}, "above 0"),
        ({"thresholds": [10, 20]}, "thresholds must be"),
        ({"level": 95}, "level must be"),
    ],
)
def test_bad_options_are_refused(standard, trial, options, message):
    with pytest.raises(jm.ArgumentError, match=message):
        standard.evaluate(*trial, **CALL | options)


def test_the_integrated_score_has_the_flags_of_earlier_risks(standard, trial):
    validation = standard.validate(*trial, **CALL)
    validation._parts[0].flags[0, 0] = Flag.TOLERANCE_NOT_MET  # a time before the first horizon
    table = validation.metrics()
    assert set(table.metric[table.flag == "tolerance_not_met"]) == {"integrated_brier"}


def test_own_landmarks_and_delayed_entry(standard, trial):
    visits, patients = trial[0], trial[1].assign(s=5.0, entry=lambda x: x.time * (x.id % 2) / 1.2)
    entered = patients[patients.entry <= 5]
    expected = standard.evaluate(visits[visits.id.isin(entered.id)], entered, **CALL)
    delayed = changed(standard.model, entry="entry").with_parameters(standard.parameters)
    found = delayed.evaluate(visits, patients, **CALL | {"landmark": "s"})
    assert set(found.landmark) == {"s"}
    assert_allclose(found.estimate, expected.estimate, atol=1e-8)


def test_cross_validation_scores_each_patient_by_the_other_folds(trial, monkeypatch):
    (visits, patients), fits, fit = trial, [], jm.JointModel.fit

    def recorded(self, *tables, **options):
        fits.append((fit(self, *tables, **options), tables[1].id))
        return fits[-1][0]

    monkeypatch.setattr(jm.JointModel, "fit", recorded)
    found = cohorts.model().cross_validate(visits, patients, folds=3, **CALL).metrics()
    assert set(pd.concat(ids for _, ids in fits).value_counts()) == {2}
    risks = pd.concat(
        x.predict(*trial, **CALL)[lambda t, ids=ids: ~t.id.isin(ids)] for x, ids in fits
    )
    expected = fits[0][0].evaluate(*trial, risks=risks, **CALL)
    kept = found.metric.isin(["auc", "brier"])
    assert_allclose(found.estimate[kept], expected.estimate[kept], atol=2e-4)
    shuffled = cohorts.model().cross_validate(visits[::-1], patients[::-1], folds=3, **CALL)
    assert_allclose(shuffled.metrics().estimate, found.estimate, atol=1e-3)


@pytest.mark.slow
def test_three_causes_have_their_own_metrics():
    found = known_case("competing_risks").evaluate(*CASES["competing_risks"].simulate(3000), **CALL)
    own = found[found.metric == "observed_over_expected"]
    assert own.event.nunique() == 3 and (abs(own.estimate - 1) < 3.5 * own.standard_error).all()
