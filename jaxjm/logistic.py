"""Weighted logistic regression, by Newton's method."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

MAX_STEPS, TOLERANCE = 30, 1e-6
LONGEST_STEP = 3  # the root mean square change in the log-odds


class Logistic(NamedTuple):
    """`residuals` are weighted, and `information` is for one patient."""

    coefficients: Float[np.ndarray, " features"]
    residuals: Float[np.ndarray, " patients"]
    information: Float[np.ndarray, "features features"]


def expit(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x.clip(-700, None)))


def logistic_regression(
    features: Float[np.ndarray, "features patients"],
    outcomes: Bool[np.ndarray, " patients"],
    weights: Float[np.ndarray, " patients"],
    start: np.ndarray | None = None,
) -> Logistic | None:
    """The features are of order 1. None if there is no optimum, as when they part the outcomes."""
    coefficients = np.zeros(len(features)) if start is None else start
    products = features @ features.T / len(weights)
    for _ in range(MAX_STEPS):
        chances = expit(coefficients @ features)
        residuals = weights * (outcomes - chances)
        information = (features * (weights * chances * (1 - chances))) @ features.T / len(weights)
        step = np.linalg.lstsq(information, features @ residuals / len(weights), 1e-14)[0]
        length = np.sqrt(abs(step @ products @ step))
        if length < TOLERANCE:
            is_parted = np.abs(residuals).max() < TOLERANCE
            return None if is_parted else Logistic(coefficients + step, residuals, information)
        coefficients = coefficients + step * min(1, LONGEST_STEP / length)
    return None
