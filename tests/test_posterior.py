"""What is worked out from the draws. The saved posterior is of `trial`."""

import json

import msgspec
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

import jaxjm as jm
from benchmarks.catalogue import CASES
from jaxjm.design.records import code_study
from jaxjm.fitting import integration
from jaxjm.fitting.sizes import compute_covariate_fingerprint
from jaxjm.sampling import criteria
from jaxjm.sampling.checks import predictive_checks
from jaxjm.sampling.diagnostics import Diagnostics
from tests.brute_force import whole_records
from tests.helpers import SAVED, errors, estimates, known_case, slow


def test_format_version_3_opens_a_posterior_whole(posterior, fitted, tmp_path):
    assert posterior.converged
    assert posterior.draws.shape == (1000, 12)
    assert_allclose(estimates(posterior), posterior.draws.mean())
    assert_allclose((estimates(posterior) - estimates(fitted)) / errors(fitted), 0, atol=0.35)
    saved = json.loads((SAVED / "version_3" / "posterior.json").read_text())
    saved["sampling"]["draws"] = saved["sampling"]["draws"][:-32]
    (tmp_path / "bad.json").write_text(json.dumps(saved))
    with pytest.raises(jm.ModelError, match=r"bad.json.*equally many draws"):
        jm.load(tmp_path / "bad.json")


def test_the_diagnostics_know_good_chains_from_bad():
    noise = np.random.default_rng(0).normal(size=(4, 5000, 1))
    sticky, apart = signal.lfilter([1], [1, -0.8], noise, axis=1), np.arange(4)[:, None, None]
    found = Diagnostics.of(np.dstack([noise, sticky, noise + apart / 3, noise * (1 + apart)]))
    assert_allclose(found.ess_bulk[:2], [20_000, 20_000 * 0.2 / 1.8], rtol=0.15)
    assert list(found.r_hat > 1.01) == [False, False, True, True]
    troubles = {x.kind: x.message for x in found.troubles(list("abcd"), 3)}
    assert list(troubles) == ["divergences", "r_hat", "few_draws"]
    assert "'d', 'c'" in troubles["r_hat"]


def test_loo_and_waic_match_the_closed_form_for_a_normal_mean():
    rng = np.random.default_rng(0)
    y, n = rng.normal(size=30), 30
    values = stats.norm.logpdf(y[:, None], rng.normal(y.mean(), n**-0.5, 20_000))
    exact = stats.norm.logpdf(y, (y.sum() - y) / (n - 1), np.sqrt(1 + 1 / (n - 1)))
    assert_allclose(criteria.loo(values)["elpd"], exact, atol=0.01)
    assert_allclose(criteria.waic(values)["elpd"], exact, atol=0.015)
    wild = criteria.loo(stats.norm.logpdf([[12.0], [0.0]], rng.normal(size=4000) * [[1], [0]]))
    assert list(wild["reliable"]) == [False, True]


def test_arviz_agrees(posterior, trial):
    arviz = pytest.importorskip("arviz")
    exported, table = posterior.to_arviz(*trial), posterior.summary().table
    first = exported["log_likelihood"]["record"][0, 0]
    assert_allclose(first, whole_records(posterior.draw(0).parameters, *trial)[0], atol=3e-3)
    assert_allclose(arviz.rhat(exported)["parameters"], table.r_hat, atol=1e-3)
    assert_allclose(arviz.ess(exported)["parameters"], table.ess_bulk, rtol=0.1)
    found, expected = posterior.loo(*trial), arviz.loo(exported, pointwise=True, reff=1.0)
    assert_allclose(
        found.pointwise.pareto_k, expected.pareto_k, atol=0.06
    )  # tails differ by a draw
    assert found.standard_error == pytest.approx(expected.se, rel=0.01)
    assert found.elpd == pytest.approx(
        expected.elpd if hasattr(expected, "elpd") else expected.elpd_loo, abs=0.01
    )
    assert 10 < found.effective_parameters < 14
    with pytest.raises(jm.DataError, match="not the outcomes and measurements"):
        posterior.waic(trial[0][1:], trial[1])


def shorten_posterior(posterior, trial):
    """Return 20 of the draws, with the fingerprint that `sample` would save."""
    draws = posterior.draws.to_numpy()[:20]
    fingerprint = compute_covariate_fingerprint(code_study(posterior.design, *trial))
    sampling = msgspec.structs.replace(
        posterior.sampling, chains=1, draws=draws.tobytes(), covariate_fingerprint=fingerprint
    )
    return jm.Posterior(posterior.design, posterior._flat.parameters(draws.mean(0)), sampling)


def test_criteria_refuse_other_covariates(posterior, trial, tmp_path):
    shorten_posterior(posterior, trial).save(tmp_path / "posterior.json")
    loaded, (visits, patients) = jm.load(tmp_path / "posterior.json"), trial
    expected = loaded.waic(visits, patients)
    assert set(expected.pointwise.flag) == {""}
    assert loaded.waic(visits[::-1], patients[::-1]).elpd == pytest.approx(expected.elpd)
    for method in loaded.loo, loaded.waic, loaded.to_arviz:
        with pytest.raises(jm.DataError, match=r"covariates \('trt', 'age'\)"):
            method(visits, patients.assign(age=patients.age[::-1].to_numpy()))


def test_the_fingerprint_binds_covariates_to_records(case_name):
    visits, patients = CASES[case_name].simulate(50)
    design = known_case(case_name).design

    def compute_fingerprint(*tables):
        return compute_covariate_fingerprint(code_study(design, *tables))

    expected = compute_fingerprint(visits, patients)
    assert compute_fingerprint(visits.sample(frac=1, random_state=0), patients[::-1]) == expected
    for name in {source.name for source in design.covariate_sources}:
        if name in visits:  # it varies with time
            tables = visits.assign(**{name: visits[name] + (visits.t > 3)}), patients
        else:
            tables = visits, patients.assign(**{name: np.roll(patients[name], 1)})
        assert compute_fingerprint(*tables) != expected


def test_patients_with_one_outcome_cannot_swap_covariates(posterior, trial):
    patients = trial[1].assign(time=20.0, status=0)
    swapped = patients.assign(age=patients.age[::-1].to_numpy())
    first, second = (code_study(posterior.design, trial[0], x) for x in (patients, swapped))
    assert compute_covariate_fingerprint(first) != compute_covariate_fingerprint(second)


def test_criteria_flag_integrals_that_miss_their_tolerance(posterior, trial, monkeypatch):
    shortened = shorten_posterior(posterior, trial)
    # With only the two coarsest rules, some patients cannot reach this tolerance.
    monkeypatch.setattr(criteria, "TOLERANCE", 1e-8)
    schedule = integration.ladder_for(shortened.kernel_model)[:2]
    monkeypatch.setattr(integration, "ladder_for", lambda model: schedule)
    criterion = shortened.waic(*trial)
    is_flagged = criterion.pointwise.flag == "tolerance_not_met"
    assert 0 < is_flagged.sum() <= criterion.unreliable < len(is_flagged)
    assert not criterion.pointwise.reliable[is_flagged].any() and "NOT RELIABLE" in repr(criterion)
    pytest.importorskip("arviz")
    with pytest.warns(jm.FitWarning, match=f"log-likelihood of {is_flagged.sum()} patient"):
        shortened.to_arviz(*trial)


def test_predictive_checks_find_a_fault(posterior, trial):
    def extreme(*tables):
        table = posterior.predictive_checks(*tables, replicates=100)
        return set(table.statistic[~table.share_above.between(0.005, 0.995)])

    visits, patients = trial
    assert extreme(visits, patients) == set()
    noisy = visits.assign(y=visits.y + np.random.default_rng(0).normal(0, 0.2, len(visits)))
    assert extreme(noisy, patients) == {"median absolute change"}
    survived = patients.assign(status=patients.status * (patients.time > 2))
    assert "early events" in extreme(visits, survived)
    assert {"early events", "late events"} <= extreme(visits, patients.assign(status=0))


@pytest.mark.parametrize("name", [slow("combined_events"), slow("combined_families")])
def test_replicates_are_like_the_records_under_the_true_model(name):
    known = known_case(name)
    study = code_study(known.design, *CASES[name].simulate(500))
    table = predictive_checks(study, [known.kernel_model] * 10, 0, False)
    is_count = table.statistic.str.endswith("events")
    assert (
        abs(table.observed - table.replicated)
        < np.where(
            is_count, 4 * np.sqrt(abs(table.replicated) + 1), 0.2 + 0.2 * abs(table.observed)
        )
    ).all()


@pytest.mark.parametrize("method", ["loo", "waic", "to_arviz"])
def test_a_misspelt_option_is_refused(posterior, trial, method):
    tables = () if method == "to_arviz" else trial
    with pytest.raises(TypeError, match=rf"{method}\(\).*'wieghts'"):
        getattr(posterior, method)(*tables, wieghts="w")


def test_arviz_ignores_no_table(posterior, trial):
    for options in ({"patients": trial[1]}, {"weights": "w"}, {"drop_late_visits": True}):
        with pytest.raises(jm.ArgumentError, match="only with visits"):
            posterior.to_arviz(**options)
