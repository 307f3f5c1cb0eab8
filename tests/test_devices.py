"""Several devices, which are simulated, and GPUs, where there is one."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.catalogue import CASES
from jaxjm.cli import app
from jaxjm.design.records import code_study
from jaxjm.execution import ledgers, tiles
from jaxjm.execution.devices import using
from jaxjm.execution.sharding import placed
from jaxjm.scoring import attempts
from jaxjm.scoring.plans import make_plan
from tests.helpers import CALL, assert_same_fit, known_case, risks, scored, slow

HAS_GPU = jax.default_backend() == "gpu"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="JAX finds no GPU")
SEVERAL, ONE = tuple(jax.devices("cpu")), jax.devices("cpu")[0]
OTHERS = [pytest.param(SEVERAL, id="several"), pytest.param("gpu", marks=needs_gpu)]
SPARSE = cohorts.SCENARIOS["sparse"]


@pytest.fixture(scope="module")
def sparse():
    """Nearly all these patients need finer rules. Their number divides evenly by nothing."""
    return cohorts.predictor(SPARSE), cohorts.at_risk(SPARSE, 1009)


def on(device, arrays):
    """Each of the devices gets a copy."""
    with jax.enable_x64(True):
        return placed(arrays, tuple(jax.devices("gpu")) if device == "gpu" else device, None)


@pytest.mark.parametrize("device", OTHERS)
def test_other_devices_give_the_same_risks(sparse, device):
    known, tables = sparse
    expected = risks(known, *tables, device=ONE)
    assert_allclose(risks(known, *tables, device=device), expected, rtol=0, atol=1e-12)


def test_each_device_takes_a_share(sparse, monkeypatch):
    calls, compiled = [], tiles.compiled

    def spy(*key):
        def call(shared, batch, used):
            results = compiled(*key)(shared, batch, used)
            calls.append((used, jax.tree.leaves(results)[0].sharding))
            return results

        return call

    monkeypatch.setattr(tiles, "compiled", spy)
    risks(sparse[0], *sparse[1], device=SEVERAL)
    assert any(used.all() for used, _ in calls)
    assert all(x.device_set == {*SEVERAL} and not x.is_fully_replicated for _, x in calls)


@pytest.mark.parametrize("device", OTHERS)
@pytest.mark.parametrize("own_landmarks", [False, slow(True)])
def test_arrays_on_the_devices_are_scored_there(sparse, device, own_landmarks):
    known, tables = sparse
    landmark = np.linspace(0, 5, 1009) if own_landmarks else 5
    score = partial(jm.score, known.kernel_model, landmark=landmark, horizons=[5, 1, 3])
    expected, arrays = score(known.arrays(*tables), device=ONE), on(device, known.arrays(*tables))
    found = score(arrays)
    assert found.risk.devices() == arrays.covariates.devices()
    assert_allclose(found.risk, expected.risk, rtol=0, atol=1e-12)
    assert_allclose(found.error, expected.error, rtol=0, atol=1e-10)
    assert_array_equal(found.settled, expected.settled)
    assert isinstance(score(arrays, device=ONE).risk, np.ndarray)


def test_the_callers_own_mesh_does_not_matter(sparse):
    known, tables = sparse
    arrays = jax.tree.map(lambda x: x[:10], known.arrays(*tables))
    expected = jm.score(known.kernel_model, arrays, **CALL, device=ONE).risk
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=SEVERAL[:2])), jax.enable_x64(True):
        found = jm.score(
            known.kernel_model, jax.device_put(arrays, jax.P("x")), **CALL, device=SEVERAL
        )
    assert_allclose(found.risk, expected, rtol=0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("device", OTHERS)
def test_wide_tiles_change_nothing(sparse, device, monkeypatch):
    known, tables = sparse
    arrays = known.arrays(*tables)
    expected = jm.score(known.kernel_model, arrays, **CALL, device=ONE).risk
    monkeypatch.setattr(tiles, "GPU_TILE_FACTOR", 1)
    monkeypatch.setattr(tiles, "widening", lambda: 2)
    for given in (arrays, on(device, arrays)):
        found = jm.score(known.kernel_model, given, **CALL, device=device).risk
        assert_allclose(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("device", OTHERS)
def test_other_devices_give_the_same_likelihood_and_gradient(fitted, trial, device, x64):
    with using(ONE):
        expected = scored(fitted, trial, rung=1)
    with using(device):
        found = scored(fitted, trial, rung=1)
    for own, other in zip(found, expected, strict=True):
        assert_allclose(own, other, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("device", OTHERS)
def test_other_devices_give_the_same_fit(trial, device):
    fit = partial(cohorts.model().fit, *trial)
    assert_same_fit(fit(device=device), fit(device=ONE))


@pytest.mark.slow
@pytest.mark.parametrize("device", OTHERS)
def test_other_devices_score_every_kind_of_model(case_name, device):
    known, tables = known_case(case_name), CASES[case_name].at_risk(100)
    expected = risks(known, *tables, device=ONE)
    assert_allclose(risks(known, *tables, device=device), expected, rtol=0, atol=1e-9)
    found = jm.score(known.kernel_model, on(device, known.arrays(*tables)), **CALL).risk
    assert_allclose(np.reshape(found, expected.shape), expected, rtol=0, atol=1e-9)


@needs_gpu
def test_float32_on_a_gpu_meets_the_tolerance(sparse):
    known, tables = sparse
    exact = risks(known, *tables, device=ONE, tolerance=1e-8)
    assert_allclose(risks(known, *tables, device="gpu", precision="float32"), exact, atol=1e-4)


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_a_gpu_that_is_not_there_is_an_error(standard, tables, trial, tmp_path):
    for call in (
        partial(standard.predict, *tables, **CALL),
        partial(jm.score, standard.kernel_model, standard.arrays(*tables), **CALL),
        partial(cohorts.model().fit, *trial),
    ):
        with pytest.raises(jm.ArgumentError, match=r"'gpu' was asked for.*cuda extra"):
            call(device="gpu")
    standard.save(tmp_path / "model.json")
    tables[0].merge(tables[1]).to_csv(tmp_path / "visits.csv")
    for command in ("predict", "evaluate", "explain"):
        files = [str(tmp_path / name) for name in ("model.json", "visits.csv")]
        options = ["--landmark", "5", "--horizons", "1", "--device", "gpu"]
        result = CliRunner().invoke(app, [command, *files, *options])
        assert (result.exit_code, result.stdout) == (1, "")
        assert "'gpu' was asked for" in result.stderr


@pytest.mark.parametrize("device", ["cuda:0", 0, [], [ONE, ONE]])
def test_an_unknown_device_is_refused(standard, tables, device):
    with pytest.raises(jm.ArgumentError, match="device must be"):
        standard.predict(*tables, **CALL, device=device)


def for_cuda(function, *arguments):
    """The results' shapes, once it is checked that float32 products keep their precision."""
    exported = jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments)
    products = re.findall(r"stablehlo\.dot_general.*f32>", exported.mlir_module())
    assert [x for x in products if "HIGHEST" not in x] == []
    return [x.shape for x in exported.out_avals], len(products)


@pytest.mark.parametrize("name", ["standard", "combined_families"])
@pytest.mark.parametrize("precision", ["float64", "float32"])
def test_the_scoring_kernel_lowers_for_cuda(name, precision, standard, tables, x64, monkeypatch):
    known, own = (standard, tables) if name == "standard" else (known_case(name), None)
    model, arrays = known.kernel_model, known.arrays(*own or CASES[name].at_risk(40))
    plan, calls = make_plan(model, None, "adaptive", precision), []
    with using(ONE):
        attempt = attempts.attempts_for(model, arrays, np.array([[5.0], [6], [8]]), plan)
    monkeypatch.setattr(ledgers, "run_tiled", lambda *call: (None, calls.append(call)))
    attempt.on((0,) * len(plan.ladders), None)
    kernel, shared, batch, tiling = calls[0]
    loop = partial(tiles.over_tiles, kernel, tiling._replace(size=40, per_call=1))
    shapes, _ = for_cuda(loop, shared, batch, np.ones(1, np.int32))
    assert shapes == [(2 * len(model.events), 40)] * 2 + [(40,)] * 2


@pytest.mark.parametrize("name", ["standard", slow("combined_families")])
def test_the_likelihoods_gradient_lowers_for_cuda(name, standard, trial):
    known, tables = (standard, trial) if name == "standard" else (known_case(name), None)
    study = code_study(known.design, *tables or CASES[name].simulate(100))
    records = study.take(np.flatnonzero(study.widths == study.widths[0]))

    def total(model):
        return jm.kernels.marginal_log_likelihood(model, *records).sum()

    shapes, n_products = for_cuda(jax.grad(total), known.kernel_model)
    assert shapes == list(map(np.shape, jax.tree.leaves(known.kernel_model)))
    assert n_products > 0
