"""`explain`, against a dense grid over the random effects."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxjm as jm
from benchmarks import cohorts, reference
from benchmarks.catalogue import CASES
from jaxjm.scoring.summaries import settled_summary
from tests.helpers import CALL, build, known_case, risks, slow

TIGHT = CALL | {"tolerance": 1e-7}


def on_a_grid(case, visits, patient):
    """Every column of the evidence and sensitivity tables but two, by event and horizon."""
    (record,) = reference.records(case.truth, visits, patient, CALL["landmark"])
    mean, covariance = map(np.asarray, case.truth.effects(record.patient))
    axis = np.linspace(-9, 9, 151)
    z = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    b = mean + z @ np.linalg.cholesky(covariance).T
    risk, prior = record.incidence(b, CALL["horizons"]).reshape(len(b), -1), record.prior.logpdf(b)
    survival = -sum(record.cumulative(f, 0, record.end, b) for f in case.truth.hazards)
    joint = record.log_joint(b)

    def under(factor):
        scaled = replace(case.truth, effects=lambda _: (mean, factor * covariance))
        return joint - prior + scaled.prior(record.patient).logpdf(b)

    log_weights = {
        "population": prior,
        "survival_only": prior + survival,
        "markers_only": np.where(survival > -1e6, joint - survival, -np.inf),
        "risk": joint,
        "narrower": under(0.5),
        "wider": under(3),
        "heavier_tails": np.logaddexp(np.log(0.8) + under(0.5), np.log(0.2) + under(3)),
    }
    found = {name: special.softmax(x) @ risk for name, x in log_weights.items()}
    spread = np.sqrt(special.softmax(joint) @ (risk - found["risk"]) ** 2)
    return found | {"risk_sd": spread, "finer_rule": found["risk"]}


@pytest.mark.parametrize(
    "name",
    [
        "standard",
        *map(
            slow,
            ["combined_serial_groups", "competing_risks", "poisson", "combined_t_readmissions"],
        ),
    ],
)
def test_the_risks_and_effects_match_brute_force(name):
    case, known = CASES[name], known_case(name)
    visits, patients = case.at_risk(3)
    found = known.explain(visits, patients, **CALL)
    table = found.evidence.merge(found.sensitivity)
    assert set(table.flag) == {""}
    assert_allclose(table.risk, risks(known, visits, patients).ravel(), atol=1e-12)
    for k, own in enumerate(patients.id):
        for column, expected in on_a_grid(case, visits, patients[k : k + 1]).items():
            # The grid cuts off the tails of Student-t effects, on which a spread depends too.
            within = (
                1e-3 if case.df and column in ("population", "survival_only", "risk_sd") else 2e-4
            )
            assert_allclose(table[column][table.id == own], expected, atol=within, err_msg=column)

    means, covariances = case.true_effects(visits, patients, CALL["landmark"])
    spreads = np.sqrt(covariances.diagonal(0, 1, 2))
    assert_allclose((found.effects["mean"] - means.ravel()) / spreads.ravel(), 0, atol=1e-3)
    assert_allclose(found.effects.sd, spreads.ravel(), rtol=1e-3)
    assert_allclose(
        found.correlations.correlation, covariances[:, 0, 1] / spreads.prod(1), atol=1e-3
    )
    priors = [np.diag(case.truth.effects(row)[1]) for row in patients.to_dict("records")]
    assert_allclose(found.effects.variance_removed, 1 - (spreads**2 / priors).ravel(), atol=1e-3)
    if case.df:
        records = reference.records(case.truth, visits, patients, CALL["landmark"])
        plugged = [
            x.incidence(b[None], CALL["horizons"]) for x, b in zip(records, means, strict=True)
        ]
    else:
        plugged = risks(known, visits, patients, method="plug-in")
    assert_allclose(table.plug_in, np.ravel(plugged), atol=1e-4)


@pytest.mark.parametrize(
    "name", ["standard", *map(slow, ["combined_serial_groups", "competing_risks", "gamma"])]
)
def test_influence_matches_scoring_a_changed_record(name):
    known, (visits, patients) = known_case(name), CASES[name].at_risk(2)
    visits = visits[visits.t <= 5].dropna().reset_index(drop=True)
    found = known.explain(visits.sample(frac=1, random_state=0), patients, **CALL).influence
    assert len(found) == len(visits) * 3 * len(known.model.events)
    for row in (1, len(visits) - 1):
        own = found[(found.id == visits.id[row]) & (found.visit_time == visits.t[row])]

        def scored(changed, row=row):
            table = known.predict(changed, patients, **TIGHT)
            return table.risk[table.id == visits.id[row]].to_numpy()

        assert_allclose(own.risk_without, scored(visits.drop(row)), atol=1e-4)
        for column, slopes in ("y", own.by_value), ("t", own.by_time):
            step = 1e-3 * (visits.index == row)
            ends = (scored(visits.assign(**{column: visits[column] + x})) for x in (step, -step))
            assert_allclose(slopes, np.subtract(*ends) / 2e-3, atol=2e-4)


def test_discrete_effects_match_a_sum_by_hand():
    states, masses = np.array([[-1.0, 0.0], [0.5, 0.1], [1.5, 0.3]]), np.array([0.3, 0.5, 0.2])
    effects = {"states": states, "masses": masses}
    known = build(effects=effects, sigma=1.5, random_effects=jm.Discrete(3))
    t, y = np.array([0.0, 2.0]), np.array([1.0, 2.5])
    found = known.explain(pd.DataFrame({"id": 1, "t": t, "y": y}), landmark=5, horizons=2)

    def hazard(b, end):
        x = np.linspace(0, end**0.2, 20_001)
        return np.trapezoid(6 * x**5 * np.exp(-3.5 + b[0] + (0.1 + b[1]) * x**5), x)

    past, whole = (np.array([hazard(b, end) for b in states]) for end in (5, 7))
    seen = stats.norm.pdf(y, 0.5 + states[:, :1] + (0.1 + states[:, 1:]) * t, 1.5).prod(1)
    risk, weights = 1 - np.exp(past - whole), masses * seen * np.exp(-past)
    row, mean = found.evidence.iloc[0], np.average(states, 0, weights)
    assert_allclose(
        row[["population", "survival_only", "markers_only", "risk"]].astype(float),
        [np.average(risk, 0, w) for w in (masses, masses * np.exp(-past), masses * seen, weights)],
        atol=1e-5,
    )
    assert row.risk_sd == pytest.approx(np.cov(risk, aweights=weights, ddof=0) ** 0.5, abs=1e-5)
    assert row.plug_in == pytest.approx(1 - np.exp(hazard(mean, 5) - hazard(mean, 7)), abs=1e-5)
    assert_allclose(found.effects["mean"], mean, atol=1e-5)
    by_value = (y[1] - 0.5 - states[:, 0] - (0.1 + states[:, 1]) * 2) / -(1.5**2)
    slope = np.cov(risk, by_value, aweights=weights, ddof=0)[0, 1]
    assert found.influence.by_value[1] == pytest.approx(slope, abs=1e-5)


def test_no_visit_one_visit_and_no_risk(standard):
    visits = pl.DataFrame({"id": [*"bcccd"], "t": [2.0, 4, 0, 1, 0], "y": [1.0, 2, 0, 1, 1]})
    patients = pl.DataFrame(
        {"id": [*"abcd"], "trt": 0, "age": 50, "time": [9, 9, 9, 1], "status": [0, 0, 0, 1]}
    )
    found = standard.explain(visits, patients, landmark=5, horizons=[5, 1, 3])
    evidence, timing = found.evidence.to_pandas(), found.timing.to_pandas()
    assert_allclose(
        evidence.risk, standard.predict(visits, patients, landmark=5, horizons=[5, 1, 3])["risk"]
    )
    assert_allclose(evidence.risk[:3], evidence.survival_only[:3], atol=1e-12)
    assert_allclose(evidence.markers_only[:3], evidence.population[:3], atol=1e-12)
    assert evidence[9:].select_dtypes(float).iloc[:, 3:].isna().all(axis=None)
    assert set(evidence.flag[9:]) == {"event_by_landmark"}
    columns = ["since_last_visit", "longest_gap", "past_last_visit", "spans_ahead"]
    expected = [[np.nan] * 4, [3, np.nan, 8, np.nan], [1, 3, 6, 1.5]]
    assert_allclose(timing[columns][:9:3], expected)
    influence = found.influence.to_pandas()
    assert list(influence.id[::3]) == [*"bccc"] and list(influence.visit_time[::3]) == [2, 0, 1, 4]
    assert_allclose(influence.risk_without[:3], evidence.survival_only[3:6], atol=1e-12)


def test_every_table_flags_an_integral_that_missed_its_tolerance(standard, tables, monkeypatch):
    assert not any(table.flag.any() for table in vars(standard.explain(*tables, **CALL)).values())

    def summarize_unconverged(*arguments):
        summary, has_converged = settled_summary(*arguments)
        return summary, np.zeros_like(has_converged)

    monkeypatch.setattr("jaxjm.explaining.explanation.settled_summary", summarize_unconverged)
    for table in vars(standard.explain(*tables, **CALL)).values():
        assert set(table.flag) == {"tolerance_not_met"}


def test_a_later_covariate_flags_no_earlier_row_of_a_history():
    visits = pd.DataFrame({"id": 1, "t": [0.0, 1, 2, 3], "y": 1.0, "dose": [1.0, 2, 50, 2]})
    spline = "ns(dose, df=1, lower_bound=0, upper_bound=10)"
    predictor = build(
        event=f"{spline} + value(y)",
        gamma={f"{spline}[1]": 0.1, "value(y)": 1},
        time_varying=["dose"],
        data=visits[:2],
    )
    history = predictor.risk_history(visits, horizons=1)
    assert list(history.flag) == ["", "", "extrapolated", "extrapolated"]
    expected = pd.concat(predictor.predict(visits, landmark=t, horizons=1) for t in visits.t)
    pd.testing.assert_frame_equal(history, expected.reset_index(drop=True), atol=1e-10)


def test_a_patient_alone_is_explained_as_in_a_cohort(standard, tables):
    visits, patients = tables
    whole = standard.explain(visits, patients, **CALL)
    alone = standard.explain(visits[visits.id == patients.id[0]], patients[:1], **CALL)
    for name, table in vars(alone).items():
        pd.testing.assert_frame_equal(table, getattr(whole, name)[: len(table)], atol=1e-10)
    assert all(
        not len(x) for x in vars(standard.explain(visits[:0], patients[:0], **CALL)).values()
    )


def test_without_an_association_the_evidence_changes_nothing(tables):
    known = cohorts.predictor(replace(cohorts.SCENARIOS["standard"], alpha=0.0))
    found = known.explain(*tables, **CALL)
    for column in ("population", "survival_only", "markers_only", "plug_in"):
        assert_allclose(found.evidence[column], found.evidence.risk, atol=1e-9)
    assert_allclose(found.evidence.risk_sd, 0, atol=1e-6)
    assert_allclose(found.influence[["by_value", "by_time"]], 0, atol=1e-9)
    assert found.effects.variance_removed.between(0.1, 1).all()


@pytest.mark.slow
def test_every_verb_takes_every_model(case_name):
    case, known = CASES[case_name], known_case(case_name)
    tables = case.at_risk(2)
    found = known.explain(*tables, **CALL)
    assert_allclose(found.sensitivity.finer_rule, found.sensitivity.risk, atol=1e-4)
    assert found.evidence.notna().all(axis=None) and found.influence.by_time.notna().all()
    assert_allclose(found.effects["mean"], case.true_effects(*tables, 5)[0].ravel(), atol=1e-3)
    assert known.forecast(*tables, **CALL).notna().all(axis=None)
    assert known.risk_history(*tables, horizons=CALL["horizons"]).risk.max() < 1
