"""Joint models of biomarkers and time to event, on JAX."""

from jaxjm.importing import without_collecting

with without_collecting():
    from jaxjm import kernels, plots
    from jaxjm.accuracy.study import Benchmark
    from jaxjm.checking.checks import Checks
    from jaxjm.comparison import likelihood_ratio_test
    from jaxjm.errors import ArgumentError, DataError, FitWarning, InputError, ModelError
    from jaxjm.explaining.explanation import Explanation
    from jaxjm.files.sources import Files
    from jaxjm.fit import Fit
    from jaxjm.kernels import NUTS, GaussHermite, Laplace, MonteCarlo, PlugIn, QuasiMonteCarlo
    from jaxjm.likelihood import LogLikelihood
    from jaxjm.model import JointModel, load
    from jaxjm.posterior import Posterior
    from jaxjm.predictor import Predictor
    from jaxjm.scoring.cohort import Scores, score
    from jaxjm.side_by_side import compare_predictions
    from jaxjm.specification.effects import Discrete, MultivariateT, Normal
    from jaxjm.specification.events import Event, PiecewiseConstant, Recurrent, Spline, Weibull
    from jaxjm.specification.markers import (
        Autoregressive,
        Bernoulli,
        Beta,
        Binomial,
        CensoredGaussian,
        Gamma,
        Gaussian,
        Long,
        Marker,
        NegativeBinomial,
        Ordinal,
        Poisson,
        StudentT,
    )
    from jaxjm.specification.shrinkage import Horseshoe, Ridge
    from jaxjm.validation.tables import Validation

__version__ = "0.2.0"

__all__ = [
    "NUTS",
    "ArgumentError",
    "Autoregressive",
    "Benchmark",
    "Bernoulli",
    "Beta",
    "Binomial",
    "CensoredGaussian",
    "Checks",
    "DataError",
    "Discrete",
    "Event",
    "Explanation",
    "Files",
    "Fit",
    "FitWarning",
    "Gamma",
    "GaussHermite",
    "Gaussian",
    "Horseshoe",
    "InputError",
    "JointModel",
    "Laplace",
    "LogLikelihood",
    "Long",
    "Marker",
    "ModelError",
    "MonteCarlo",
    "MultivariateT",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "PiecewiseConstant",
    "PlugIn",
    "Poisson",
    "Posterior",
    "Predictor",
    "QuasiMonteCarlo",
    "Recurrent",
    "Ridge",
    "Scores",
    "Spline",
    "StudentT",
    "Validation",
    "Weibull",
    "compare_predictions",
    "kernels",
    "likelihood_ratio_test",
    "load",
    "plots",
    "score",
]
