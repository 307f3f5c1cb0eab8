"""A fitted model: a predictor that also knows how well its parameters are determined."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from jaxjm.design.consistency import check_estimation
from jaxjm.design.layout import Design
from jaxjm.errors import ArgumentError, listing
from jaxjm.estimated import Estimated
from jaxjm.fitting.result import Estimation
from jaxjm.fitting.warm_start import StartValues
from jaxjm.predictor import Predictor
from jaxjm.scoring.parameter_rules import ParameterRules, build_normal_rules
from jaxjm.summary import Summary, fit_summary


class Fit(Estimated):
    """A `Predictor` whose parameters were estimated, with their standard errors.

    `JointModel.fit` returns one, and so does `load` for a saved fit.
    """

    estimation: Estimation

    def __init__(self, design: Design, parameters: Mapping[str, Any], found: Estimation) -> None:
        super().__init__(design, parameters)
        self.estimation = found
        check_estimation(design, self._entries, found)

    @property
    def log_likelihood(self) -> float:
        """The marginal log-likelihood, with all constants, and without any penalty or prior."""
        return self.estimation.log_likelihood

    @property
    def aic(self) -> float:
        """Akaike's criterion. Penalised parameters count in part. NaN under sampling weights."""
        return self._criterion(2)

    @property
    def bic(self) -> float:
        """The Bayesian criterion: `aic`, with the log of the number of patients in place of 2."""
        return self._criterion(math.log(self.estimation.sizes.patients))

    @property
    def covariance(self) -> Any:
        """The estimates' covariance in pandas, labelled as a summary's rows. NaN where unknown."""
        import pandas as pd  # slow to import, and the kernels do not need it

        names = [entry.name for entry in self._entries]
        return pd.DataFrame(self._covariance(), index=names, columns=names)

    def summary(self, level: float = 0.95) -> Summary:
        """Estimates, hazard ratios, and confidence intervals with the probability `level`.

        Returns:
            An object that prints as text or HTML. Its `table` is in pandas, with a row per
            parameter.
        """
        criteria = {"AIC": self.aic, "BIC": self.bic}
        return fit_summary(self._entries, self._standard_errors(), self.estimation, criteria, level)

    def _headline(self) -> str:
        return f"log-likelihood {self.log_likelihood:.3f}"

    @cached_property
    def _parameter_rules(self) -> ParameterRules:
        # In a converged fit, only a singular covariance of the random effects lacks standard
        # errors. The estimates' covariance is then still valid along that boundary.
        if self.estimation.undetermined and not self.converged:
            raise ArgumentError(
                "uncertainty=True needs every standard error, but this fit has none for "
                f"{listing(self.estimation.undetermined)}. See its troubles, or use model.sample."
            )
        estimates = np.array([entry.value for entry in self._entries])
        return build_normal_rules(self._flat, estimates, np.array(self.estimation.covariance))

    def _criterion(self, price: float) -> float:
        if self.estimation.sampling_weights:
            return math.nan
        return price * self.estimation.degrees_of_freedom - 2 * self.log_likelihood

    def _covariance(self) -> np.ndarray:
        known = np.array([e.name not in self.estimation.undetermined for e in self._entries])
        return np.where(known & known[:, None], self.estimation.covariance, np.nan)

    def _standard_errors(self) -> np.ndarray:
        return np.sqrt(np.abs(self._covariance().diagonal()))


def get_start_values(start: Predictor | Mapping[str, Any] | None) -> StartValues | None:
    """Return the `start` argument of `JointModel.fit` as the search takes it."""
    if isinstance(start, Predictor):
        return StartValues(start.parameters, start.design)
    if isinstance(start, Mapping):
        return StartValues(start)
    if start is not None:
        raise ArgumentError(
            f"start must be a fit, another Predictor or a dictionary of parameters, not "
            f"{start!r:.80}. For a saved fit, use start=jaxjm.load(path)."
        )
    return None
