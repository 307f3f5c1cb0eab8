"""`sample`, and the NumPyro model that it runs."""

from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.infer.util import log_density
from scipy import special, stats

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.catalogue import CASES
from jaxjm.design.records import code_study
from jaxjm.kernels.general.likelihood import log_likelihood_given_effects
from jaxjm.kernels.general.panels import Splits
from tests.brute_force import whole_records
from tests.helpers import CALL, changed, compilations, errors, estimates, known_case, risks
from tests.test_cli import run
from tests.test_cli_fitting import FIT, TOML
from tests.test_reference_fits import pbc_model


def test_the_posterior_is_near_the_fit_and_is_reproduced(trial, fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = cohorts.model()
    posterior = model.sample(*trial, draws=500)
    assert (posterior.converged, posterior.divergences) == (True, 0)
    assert_allclose((estimates(posterior) - estimates(fitted)) / errors(fitted), 0, atol=0.35)
    assert_allclose(errors(posterior), errors(fitted), rtol=0.1)
    assert posterior.parameters["markers"]["y"]["sigma"] == pytest.approx(
        posterior.draws["sigma(y)"].mean()
    )
    assert posterior.standard_errors["markers"]["y"]["sigma"] == pytest.approx(
        posterior.draws["sigma(y)"].std()
    )

    posterior.save(tmp_path / "posterior.json")
    loaded = jm.load(tmp_path / "posterior.json")
    assert str(loaded.summary()) == str(posterior.summary())
    assert_array_equal(loaded.draws, posterior.draws)
    with pytest.raises(jm.DataError, match="covariates"):
        loaded.loo(trial[0], trial[1].assign(age=trial[1].age + 1))

    with compilations() as compiled, pytest.warns(jm.FitWarning, match="be trusted|sample size"):
        same, other = (model.sample(*trial, chains=1, draws=20, seed=seed) for seed in (0, 1))
    assert not compiled
    assert_array_equal(same.draws, posterior.draws[:20])
    assert not np.isin(other.draws, same.draws).any()
    assert "NOT CONVERGED. The chains disagree" in str(same.summary())
    assert "Finding: The effective sample size" in str(same.summary())
    assert set(same.predict(*trial, **CALL).dropna().flag) == {"fit_not_converged"}

    Path("model.toml").write_text(TOML)
    for name, table in zip(("visits", "patients"), trial, strict=True):
        table.to_csv(f"{name}.csv", index=False)
    result = run(f"{FIT} --sample --chains 1 --draws 20 --seed 1 -o short.json")
    assert "cannot be trusted" in result.stderr
    assert_array_equal(jm.load("short.json").draws, other.draws)


def test_the_numpyro_model_has_the_density_of_brute_force(trial, fitted, x64):
    scale, normal = np.diag([1, 0.1]), dist.Normal(0.0, 2.0)
    priors = {
        "markers": {"y": {"coefficients": normal, "sigma": dist.Uniform(0.0, 3.0)}},
        "random_effects": {"covariance": dist.Wishart(4.0, scale)},
        "events": {
            "death": {
                "coefficients": {"trt": normal, "age": dist.HalfNormal(1.0)},
                "association": normal,
                "baseline": {"intercept": dist.Normal(-5.0, 5.0), "shape": dist.Exponential(1.0)},
            }
        },
    }
    program = cohorts.model().numpyro_model(*trial, priors=priors)

    def density(values):
        total, trace = log_density(program, (), {}, values)
        return (
            total,
            trace["death: value(y)"]["value"],
            numpyro.handlers.substitute(program, values)(),
        )

    found, association, p = jax.tree.map(np.asarray, jax.jit(density)(program.start))
    marker, death = p["markers"]["y"], p["events"]["death"]
    terms = death["coefficients"]
    expected = (
        whole_records(p, *trial)[0].sum()
        + stats.norm(0, 2)
        .logpdf([*marker["coefficients"].values(), terms["trt"], association])
        .sum()
        - np.log(3)
        + stats.wishart(4, scale).logpdf(p["random_effects"]["covariance"])
        + stats.halfnorm.logpdf(terms["age"])
        + stats.norm(-5, 5).logpdf(death["baseline"]["intercept"])
        - death["baseline"]["shape"]
    )
    assert found == pytest.approx(expected, abs=0.01)
    assert (
        abs(association - estimates(fitted)["death: value(y)"]) < errors(fitted)["death: value(y)"]
    )


@pytest.mark.parametrize("name", ["serial", "combined_t_readmissions"])
def test_the_joint_likelihood_averages_to_the_marginal_one(name, x64):
    case, known = CASES[name], known_case(name)
    tables = case.simulate(1, seed=3)
    u = stats.qmc.Sobol(3, rng=0).random(2**14)
    scales = case.df and np.sqrt((case.df - 2) / stats.chi2(case.df).ppf(u[:, 2]))
    records = code_study(known.design, *tables).take(np.zeros(len(u), int))
    arguments = known.kernel_model, records, Splits.like(16), special.ndtri(u[:, :2]), scales
    found = special.logsumexp(jax.jit(log_likelihood_given_effects)(*arguments), b=1 / len(u))
    assert found == pytest.approx(case.true_log_likelihood(*tables)[0], abs=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 0}, "chains must be"),
        ({"draws": 10**6}, "draws must be"),
        ({"warmup": 0}, "warmup must be"),
        ({"target_accept": 80}, "target_accept must be"),
        ({"effects": "centred"}, "'marginal' or 'joint'"),
        ({"weights": "half"}, "weight is not whole"),
        ({"weights": "two", "effects": "joint"}, "takes no weights"),
    ],
)
def test_bad_options_are_refused(trial, options, message):
    with pytest.raises(jm.InputError, match=message):
        cohorts.model().sample(trial[0], trial[1].assign(half=0.5, two=2), **options)


@pytest.mark.slow
def test_both_modes_agree_on_pbc_and_with_jmbayes2(pbc):
    marginal, joint = (pbc_model().sample(*pbc, effects=x) for x in ("marginal", "joint"))
    first, second = marginal.summary().table, joint.summary().table
    noise = np.sqrt(1 / first.ess_bulk + 1 / second.ess_bulk) * first.standard_error
    assert_allclose((first.estimate - second.estimate) / noise, 0, atol=3.5)
    assert_allclose(first.standard_error, second.standard_error, rtol=0.1)
    jmbayes2 = [0.49219, 0.185, 0.3471, 1.01725, 0.07455, 0.03322, -0.02922, 0.06362, 1.36047]
    for other in (jmbayes2, estimates(pbc_model().fit(*pbc))[:9]):
        assert_allclose((first.estimate[:9] - other) / first.standard_error[:9], 0, atol=0.3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxjm.FitWarning")
@pytest.mark.parametrize(
    ("name", "effects"),
    [
        ("combined_serial_groups", "joint"),
        ("multivariate_t", "joint"),
        ("competing_risks", "marginal"),
        ("poisson", "marginal"),
        ("informative_visits", "marginal"),
    ],
)
def test_other_models_recover_their_parameters(name, effects):
    case, tables = CASES[name], CASES[name].simulate(200)
    posterior = case.model.sample(*tables, effects=effects, chains=2, draws=150, warmup=150)
    fit = case.model.fit(*tables)
    assert_allclose((estimates(posterior) - estimates(fit)) / errors(posterior), 0, atol=0.8)
    assert np.isfinite(risks(posterior, *case.at_risk(3), uncertainty=True)).all()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxjm.FitWarning")
def test_a_horseshoe_shrinks_only_what_is_not_there(trial):
    event = jm.Event("trt + age + value(y) + slope(y) + value(y):trt", jm.Weibull())
    model = changed(cohorts.model(), events={"death": event})
    priors = {"events": {"death": {"association": jm.Horseshoe(0.1)}}}
    posterior, fit = model.sample(*trial, priors=priors, draws=300), model.fit(*trial)
    assert posterior.divergences < 12
    assert errors(posterior)["death: slope(y)"] < 0.9 * errors(fit)["death: slope(y)"]
    assert estimates(posterior)["death: value(y)"] == pytest.approx(1.25, abs=0.25)


@pytest.mark.slow
def test_a_weight_counts_identical_patients(trial):
    weighted = trial[0], trial[1].assign(count=1 + 3 * (trial[1].id % 2))
    posterior = cohorts.model().sample(*weighted, weights="count", draws=500)
    fit = cohorts.model().fit(*weighted, weights="count")
    assert_allclose((estimates(posterior) - estimates(fit)) / errors(fit), 0, atol=0.3)
    assert_allclose(errors(posterior), errors(fit), rtol=0.1)


@pytest.mark.slow
def test_discrete_effects_are_sampled(trial):
    model = changed(cohorts.model(), random_effects=jm.Discrete(2))
    posterior, fit = model.sample(*trial), model.fit(*trial)
    kept = fit.summary().table.kind != "effects"  # whose order is arbitrary
    # Two states fit these data badly, so a mean is 0.5 from the mode. One start runs away.
    assert_allclose(((estimates(posterior) - estimates(fit)) / errors(fit))[kept], 0, atol=0.6)
