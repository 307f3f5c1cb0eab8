"""What a fit and a posterior share: their parameters came from data, and may have troubles."""

import abc
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jaxjm.design.naming import Entry, entries
from jaxjm.design.parameters import Parameters
from jaxjm.fitting.result import Trouble, has_failure
from jaxjm.predictor import Predictor


class Estimated(Predictor, abc.ABC):
    def __repr__(self) -> str:
        state = ", ".join(["converged"] * self.converged + [x.kind for x in self.troubles])
        return (
            f"<{type(self).__name__} of {list(self.model.events)} from {list(self.model.markers)}: "
            f"{self._headline()}, {state}>"
        )

    @property
    def converged(self) -> bool:
        """Whether this is a unique optimum, or valid draws: none of `troubles` is a failure."""
        return not has_failure(self.troubles)

    @property
    def troubles(self) -> list[Trouble]:
        """The failures and the findings, each with a `kind`, a `message` and `is_failure`."""
        return list(self._troubles)

    @property
    def standard_errors(self) -> Parameters:
        """Standard errors, or a posterior's standard deviations, in the shape of `parameters`.

        They are NaN where a trouble spoils one, and 0 for constants such as knots.
        """
        return self._flat.nested(self._standard_errors())

    @cached_property
    def _entries(self) -> list[Entry]:
        return entries(self.design, self._parameters)

    @abc.abstractmethod
    def _standard_errors(self) -> Float[np.ndarray, " parameters"]: ...

    @abc.abstractmethod
    def _headline(self) -> str: ...
