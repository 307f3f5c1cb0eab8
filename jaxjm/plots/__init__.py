"""Matplotlib plots. Each draws on `ax`, or on a new figure, and returns the axes.

Other keywords choose rows of the table by its columns, such as `id=7` or `horizon=3`.
"""

from jaxjm.plots.accuracy import accuracy
from jaxjm.plots.checks import cox_snell, martingale, residuals, variogram, visit_intensity
from jaxjm.plots.explanations import (
    comparison,
    correlations,
    effects,
    evidence,
    influence,
    sensitivity,
    timing,
)
from jaxjm.plots.patients import forecast, next_measurement, patient, risk_curve, risk_history
from jaxjm.plots.validation import calibration, metric, net_benefit, roc

__all__ = [
    "accuracy",
    "calibration",
    "comparison",
    "correlations",
    "cox_snell",
    "effects",
    "evidence",
    "forecast",
    "influence",
    "martingale",
    "metric",
    "net_benefit",
    "next_measurement",
    "patient",
    "residuals",
    "risk_curve",
    "risk_history",
    "roc",
    "sensitivity",
    "timing",
    "variogram",
    "visit_intensity",
]
