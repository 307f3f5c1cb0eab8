"""Pure functions on arrays, which compose with `jax.jit`, `jax.vmap` and `jax.grad`.

They take their precision from their inputs, and know nothing of tables or formulas.
"""

from jaxjm.kernels.baselines import PiecewiseBaseline, SplineBaseline, WeibullBaseline
from jaxjm.kernels.columns import CONSTANT, LINEAR, Column, TimeFunction
from jaxjm.kernels.densities import log_prior, log_survival, marker_log_likelihood
from jaxjm.kernels.effects import DiscreteEffects, NormalEffects, StudentEffects
from jaxjm.kernels.families import (
    BernoulliFamily,
    BetaFamily,
    BinomialFamily,
    CensoredGaussianFamily,
    GammaFamily,
    NegativeBinomialFamily,
    OrdinalFamily,
    PoissonFamily,
    StudentTFamily,
)
from jaxjm.kernels.groups import ByGroup
from jaxjm.kernels.hazard import Hazard
from jaxjm.kernels.integrals import LaplaceMode, Posterior, Risk, laplace_mode, posterior, risk
from jaxjm.kernels.likelihood import marginal_log_likelihood
from jaxjm.kernels.links import Link
from jaxjm.kernels.markers import FamilyMarker, GaussianMarker
from jaxjm.kernels.methods import NUTS, GaussHermite, Laplace, MonteCarlo, PlugIn, QuasiMonteCarlo
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Changes, Outcomes, Patients
from jaxjm.kernels.serial import SerialProcess
from jaxjm.kernels.visits import Visits

__all__ = [
    "CONSTANT",
    "LINEAR",
    "NUTS",
    "BernoulliFamily",
    "BetaFamily",
    "BinomialFamily",
    "ByGroup",
    "CensoredGaussianFamily",
    "Changes",
    "Column",
    "DiscreteEffects",
    "FamilyMarker",
    "GammaFamily",
    "GaussHermite",
    "GaussianMarker",
    "Hazard",
    "Laplace",
    "LaplaceMode",
    "Link",
    "Model",
    "MonteCarlo",
    "NegativeBinomialFamily",
    "NormalEffects",
    "OrdinalFamily",
    "Outcomes",
    "Patients",
    "PiecewiseBaseline",
    "PlugIn",
    "PoissonFamily",
    "Posterior",
    "QuasiMonteCarlo",
    "Risk",
    "SerialProcess",
    "SplineBaseline",
    "StudentEffects",
    "StudentTFamily",
    "TimeFunction",
    "Visits",
    "WeibullBaseline",
    "laplace_mode",
    "log_prior",
    "log_survival",
    "marginal_log_likelihood",
    "marker_log_likelihood",
    "posterior",
    "risk",
]
