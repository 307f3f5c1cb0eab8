"""Every modelling option, against a reference that shares no code with the library."""

from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

import jaxjm as jm
from benchmarks.catalogue import CASES
from jaxjm.design.conversion import as_plain, to_parameters
from jaxjm.design.naming import entries, positions
from tests.helpers import CALL, SAVED, errors, estimates, known_case, risks, scored, slow

SLOW_TO_COMPILE = ("combined_events", "combined_discrete_long")


def test_risks_match_brute_force(case_name, tmp_path):
    case, known = CASES[case_name], known_case(case_name)
    visits, patients = case.at_risk(6)
    result = known.predict(visits, patients, **CALL)
    assert set(result.flag) == {""}
    assert list(result.event[:: len(CALL["horizons"])]) == [*case.parameters["events"]] * 6
    missed = np.abs(result.risk - case.true_risk(visits, patients).ravel())
    assert (missed < result.error + 1e-5).all()
    assert result.error.max() <= 1e-4

    known.save(tmp_path / "model.json")
    for path in [tmp_path / "model.json", *SAVED.glob(f"version_*/{case_name}.json")]:
        loaded = jm.load(path)
        assert (loaded.model, loaded.parameters) == (known.model, known.parameters)
        assert_array_equal(loaded.predict(visits, patients, **CALL).risk, result.risk)

    shuffled = visits[visits.id.isin(patients.id[:2])].sample(frac=1, random_state=0)
    alone = known.predict(shuffled, patients[:2], **CALL).risk
    assert_allclose(alone, result.risk[: len(alone)], atol=1e-10)


@pytest.mark.slow_for(*SLOW_TO_COMPILE)
def test_the_likelihood_and_its_gradient_match_brute_force(case_name, x64):
    case, known, rng = CASES[case_name], known_case(case_name), np.random.default_rng(0)
    tables = case.simulate(100)
    few = tables[0][tables[0].id.isin(tables[1].id[:4])], tables[1][:4]
    steps = jax.tree.map(lambda x: x * rng.normal(0, 0.1), known.kernel_model)
    steps = eqx.tree_at(
        lambda m: m.effects, steps, jax.tree.map(lambda x: x / 10, known.kernel_model.effects)
    )

    def expected(by):
        moved = jax.tree.map(lambda x, step: x + by * step, known.kernel_model, steps)
        parameters = to_parameters(known.design, moved, as_plain)
        return replace(case, parameters=parameters).true_log_likelihood(*few)

    values, scores = scored(known, tables, rung=4)
    after, before = expected(0.001), expected(-0.001)
    assert_allclose(values[:4], (after + before) / 2, atol=2e-4)
    slopes = ravel_pytree(steps)[0] @ scores[:, :4]
    assert_allclose(slopes, (after - before) / 0.002, atol=1e-3)


@pytest.mark.slow_for(*SLOW_TO_COMPILE)
def test_a_simulated_cohort_has_a_mean_score_of_zero(case_name, x64):
    """So simulation draws from the model whose likelihood was checked above."""
    case, known = CASES[case_name], known_case(case_name)
    visits, patients = case.simulate(1000)
    options = {} if "visit" in known.model.recurrent else {"visit_gap": 0.7, "irregularity": 0.5}
    if case.time_varying:
        options["changes"] = visits[["id", "t", "dose"]].dropna()
    scores = scored(known, known.simulate(patients, follow_up=(2, 10), **options), rung=1)[1]
    where = [
        entry.value for entry in entries(known.design, positions(known.design, known.kernel_model))
    ]
    z = scores[where].sum(1) / np.linalg.norm(scores[where], axis=1)
    assert np.abs(z).max() < 4.5
    assert np.sqrt(np.mean(z**2)) < 1.8


@pytest.mark.parametrize("name", ["combined_serial_groups", slow("combined_discrete_long")])
def test_a_fit_recovers_the_parameters(name, tmp_path):
    case, known = CASES[name], known_case(name)
    fit = case.model.fit(*case.simulate(300))
    truth = [entry.value for entry in entries(known.design, known.parameters)]
    assert ((estimates(fit) - truth) / errors(fit)).abs().max(skipna=False) < 3.5
    fit.save(tmp_path / "fit.json")
    assert str(jm.load(tmp_path / "fit.json").summary()) == str(fit.summary())


def test_random_effects_match_brute_force():
    case = CASES["combined_t_readmissions"]
    tables = case.simulate(5)
    found, (means, covariances) = (
        known_case("combined_t_readmissions").random_effects(*tables),
        case.true_effects(*tables),
    )
    assert_allclose(found.iloc[:, 1:3], means, atol=1e-4)
    assert_allclose(found.iloc[:, 3:], covariances[:, *np.tril_indices(2)], atol=1e-4)


def test_five_markers_match_brute_force():
    case = CASES["five_markers"]
    tables = case.at_risk(4)
    assert_allclose(
        risks(known_case("five_markers"), *tables), case.true_risk(*tables)[:, 0], atol=1e-4
    )
