"""Integrals with many dimensions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxjm as jm
from benchmarks.catalogue import CASES, case, death, weibull
from jaxjm.kernels.sparse_grids import sparse_grid, sparse_size
from tests.helpers import CALL, known_case, scored


@pytest.mark.parametrize(("n_axes", "level"), [(2, 2), (2, 12), (4, 5), (10, 3)])
def test_each_level_is_exact_up_to_its_degree(n_axes, level):
    x, by_level = sparse_grid(n_axes, level)
    assert x.shape[1] <= sparse_size(n_axes, level)
    direction = np.random.default_rng(0).normal(size=n_axes)
    z = direction @ x / np.linalg.norm(direction)  # so its powers hold every monomial
    for below, weights in enumerate(by_level * np.exp(-(x**2).sum(0) / 2)):
        degrees = range(0, 2 * (level - below) + 1, 2)
        found = [weights @ z**k for k in degrees]
        assert_allclose(found, [stats.norm.moment(k) for k in degrees], rtol=1e-9)


@pytest.mark.slow
def test_six_dimensions_match_brute_force(x64):
    counts, known = CASES["three_counts"], known_case("three_counts")
    tables = counts.at_risk(2)
    result = known.predict(*tables, **CALL)
    assert (known.kernel_model.n_axes, set(result.flag)) == (6, {""})
    assert_allclose(result.risk, counts.true_risk(*tables).ravel(), atol=1e-4)
    assert_allclose(known.predict(*tables, tolerance=0.01, **CALL).risk, result.risk, atol=0.003)
    expected = counts.true_log_likelihood(*tables, tolerance=1e-5)
    assert_allclose(scored(known, tables, rung=3)[0], expected, atol=3e-4)


def test_too_many_dimensions_are_refused():
    markers = {f"y{k}": ("poisson", 2) for k in range(6)}
    many = case(death(weibull(-5), {"value(y0)": 0.5}), markers, (np.eye(12) / 100).tolist())
    tables = many.simulate(50)
    with pytest.raises(jm.ArgumentError, match="12 dimensions"):
        many.model.with_parameters(many.parameters).predict(*tables, **CALL)
    with pytest.raises(jm.ModelError, match="12 dimensions"):
        many.model.fit(*tables)
