"""Priors that pull an event's association terms towards 0, as strongly as the data suggest."""

from dataclasses import dataclass
from numbers import Real

import jax

from jaxjm.errors import ArgumentError
from jaxjm.specification.subclasses import reject_ignored_attributes


@dataclass(frozen=True)
class Shrinkage:
    """`scale` is a typical log hazard ratio for one standard deviation of a term."""

    scale: float = 0.5

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def __post_init__(self) -> None:
        reject_ignored_attributes(type(self), ArgumentError)
        if not isinstance(self.scale, Real) or not 0 < self.scale < float("inf"):
            raise ArgumentError(f"scale must be a positive number, not {self.scale!r:.80}.")


class Ridge(Shrinkage):
    """A prior for many small associations: the terms are normal, with one unknown scale.

    Give it to `JointModel.sample` in `priors`, as an event's `"association"`. `scale` is a typical
    log hazard ratio for one standard deviation of a term.
    """


class Horseshoe(Shrinkage):
    """A prior for a few large associations among many: each term also has its own scale.

    Give it to `JointModel.sample` in `priors`, as an event's `"association"`. `scale` is a typical
    log hazard ratio for one standard deviation of a term.
    """
