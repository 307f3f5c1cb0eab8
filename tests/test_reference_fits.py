"""Fits to two public trials, against an independent high-order fit and against JMbayes2."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxjm as jm
from benchmarks.markers import THREE_MARKERS

DRUG = "C(drug, levels=['placebo', 'D-penicil'])"


def pbc_model(terms="value(bili)", **baseline):
    return jm.JointModel(
        markers={"bili": jm.Marker("log(serBilir) ~ year", random="1 + year")},
        events={"death": jm.Event(f"{DRUG} + age + {terms}", **baseline)},
        time="year",
        event_time="years",
        status="status2",
    )


def check(fit, log_likelihood, with_errors, without_errors):
    """The references follow a summary's rows, and give a Weibull's shape on the log scale."""
    table = fit.summary().table
    found, error = table.estimate.copy(), table.standard_error.copy()
    if (shape := "death: baseline shape") in found:
        found[shape], error[shape] = np.log(found[shape]), error[shape] / found[shape]
    variances = table.index.str.match(r"sigma|var|cov")
    expected, expected_error = np.transpose(with_errors)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=0.005)
    assert_allclose((found[~variances] - expected) / expected_error, 0, atol=0.02)
    assert_allclose(error[~variances], expected_error, rtol=0.01)
    assert_allclose((found[variances] - without_errors) / error[variances], 0, atol=0.02)


def test_pbc_weibull(pbc):
    marker = [(0.4925993, 0.05824739), (0.1847036, 0.01321837)]
    hazard = [(-0.037101, 0.1827866), (0.06323036, 0.008692264), (1.355667, 0.101317)]
    baseline = [(-7.995435, 0.6101518), (0.1111716, 0.08002343)]
    variances = [0.3472856, 1.003525, 0.07662622, 0.03218976]
    fit = pbc_model(baseline=jm.Weibull()).fit(*pbc)
    check(fit, -1892.2709, marker + hazard + baseline, variances)


def test_pbc_value_and_slope(pbc):
    marker = [(0.4905784, 0.0581383), (0.1917797, 0.01378951)]
    hazard = [(-0.04774432, 0.1885903), (0.06327953, 0.009122251)]
    association = [(1.216861, 0.1248063), (2.060046, 0.9605506)]
    baseline = [(-8.473664, 0.6940147), (0.1935977, 0.09189543)]
    variances = [0.3471487, 0.9996344, 0.08619494, 0.03405011]
    fit = pbc_model("value(bili) + slope(bili)", baseline=jm.Weibull()).fit(*pbc)
    check(fit, -1889.9275, marker + hazard + association + baseline, variances)


def test_pbc_piecewise(pbc):
    marker = [(0.4928654, 0.05823379), (0.1849509, 0.01324835)]
    hazard = [(-0.03299473, 0.1838965), (0.06426483, 0.008803927), (1.351236, 0.1017466)]
    rates = [-8.064172, -7.7248, -7.978054, -7.667585, -7.319878, -7.513765]
    errors = [0.6020221, 0.5929066, 0.5990935, 0.5956081, 0.6040541, 0.6384602]
    variances = [0.3472945, 1.003078, 0.07737114, 0.03230468]
    fit = pbc_model(baseline=jm.PiecewiseConstant([2, 4, 6, 8, 10])).fit(*pbc)
    check(fit, -1889.7978, [*marker, *hazard, *zip(rates, errors, strict=True)], variances)


def test_aids_weibull(aids):
    model = jm.JointModel(
        markers={"cd4": jm.Marker("CD4 ~ obstime + obstime:drug", random="1 + obstime")},
        events={"death": jm.Event("drug + value(cd4)", baseline=jm.Weibull())},
        id="patient",
        time="obstime",
        event_time="Time",
        status="death",
    )
    marker = [(7.191936, 0.2221098), (-0.1876297, 0.02157497), (0.01197593, 0.0301452)]
    hazard = [(0.341737, 0.1566639), (-0.2806633, 0.03565188)]
    baseline = [(-3.056656, 0.3035464), (0.2188356, 0.07385794)]
    variances = [1.738619, 21.07532, -0.04752158, 0.03279954]
    check(model.fit(*aids), -4327.3778, marker + hazard + baseline, variances)


def test_pbc_with_the_default_spline_agrees_with_jmbayes2(pbc):
    fit = pbc_model().fit(*pbc)
    table = fit.summary().table
    marker = [(0.49219, 0.05815), (0.185, 0.01323), (0.3471, 0.00668)]
    mean, sd = np.transpose([*marker, (-0.02922, 0.22607), (0.06362, 0.00898), (1.36047, 0.10534)])
    assert fit.converged
    assert_allclose((table.estimate[table.kind.isin(["marker", "event"])] - mean) / sd, 0, atol=0.3)
    effects = table[table.kind == "effects"]
    assert_allclose(
        (effects.estimate - [1.01725, 0.07455, 0.03322]) / effects.standard_error, 0, atol=0.3
    )


@pytest.mark.slow
def test_pbc_with_three_markers_agrees_with_jmbayes2(pbc):
    fit = THREE_MARKERS.fit(*pbc)
    table = fit.summary().table
    bili = [(0.49043, 0.05728), (0.19176, 0.01352), (0.34751, 0.00661)]
    albumin = [(3.54817, 0.02306), (-0.1084, 0.00661), (0.32009, 0.00579)]
    hepatomegaly = [(0.18101, 0.18075), (0.17044, 0.02347)]
    hazard = [(0.05931, 0.24546), (0.04972, 0.01062)]  # placebo against D-penicillamine
    association = [(1.09483, 0.14012), (-2.4529, 0.46419), (-0.02129, 0.0824)]
    mean, sd = np.transpose(bili + albumin + hepatomegaly + hazard + association)
    assert fit.converged
    assert_allclose((table.estimate[table.kind.isin(["marker", "event"])] - mean) / sd, 0, atol=0.3)
    variances = table[table.index.str.startswith("var")]
    expected = [0.98982, 0.0326, 0.12386, 0.00449, 6.81696]
    assert_allclose((variances.estimate - expected) / variances.standard_error, 0, atol=0.35)
