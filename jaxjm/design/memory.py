"""What a model learnt from its training data: levels, centres, scales and knots."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
import numpy as np

from jaxjm.design.expressions import Expression, Label
from jaxjm.design.summaries import TrainingSummary
from jaxjm.design.syntax import quote_name
from jaxjm.errors import ModelError


class Learnt(msgspec.Struct, forbid_unknown_fields=True):
    """`levels` is by factor. `transforms` is by marker or event, then by the text of the call.

    `follow_up` is the longest in a fit's data, and `summary` describes that data's columns.
    """

    levels: dict[str, list[Label]] = {}
    transforms: dict[str, dict[str, list[float]]] = {}
    follow_up: float | None = None
    summary: TrainingSummary | None = None


class NeedsDataError(ModelError):
    """A formula has to learn something, and there are no data to learn it from."""


class Sample(Protocol):
    """Training data, as one marker or event sees them."""

    def levels(self, name: str, *, always: bool) -> list[Label] | None:
        """A column's levels. A numeric column has none, unless `always`."""

    def values(self, expression: Expression) -> np.ndarray:
        """The expression at each visit if it depends on time, and else for each patient."""


@dataclass(frozen=True)
class Memory:
    """Recalls what is in `learnt`, and adds to it from `sample` where there is one."""

    learnt: Learnt
    scope: str = ""
    sample: Sample | None = None

    def levels(self, factor: str, name: str, *, always: bool) -> tuple[Label, ...] | None:
        """The levels of the column in `name` or `C(name)`. Numbers have none, unless `always`."""
        levels = self.learnt.levels.get(factor)
        if levels is None and self.sample is not None:
            levels = self.sample.levels(name, always=always)
        if levels is not None:
            self.learnt.levels[factor] = levels
            return tuple(levels)
        if always:
            raise NeedsDataError(
                "its levels are not known. Pass data=(visits, patients) to with_parameters, "
                f"or write C({quote_name(name)}, levels=[...])"
            )
        return None

    def summary(
        self, call: str, x: Expression, summarise: Callable[[np.ndarray], Any]
    ) -> np.ndarray:
        known = self.learnt.transforms.get(self.scope, {}).get(call)
        if known is None:
            if self.sample is None:
                raise NeedsDataError(
                    "it has to learn from data. Pass data=(visits, patients) to with_parameters"
                )
            known = np.asarray(summarise(self.sample.values(x)), float).tolist()
            self.learnt.transforms.setdefault(self.scope, {})[call] = known
        return np.array(known)
