"""Distributions of the random effects."""

from typing import Literal

from jaxjm.specification.parts import Part

MAX_STATES = 10_000


class Continuous(Part, frozen=True, kw_only=True):
    """Effects with a `covariance`. `Normal` describes the options."""

    blocks: Literal["markers"] | list[list[str]] | None = None
    covariance_by: str | None = None
    mean_by: str | None = None

    def __post_init__(self) -> None:
        what = "'markers', or lists of markers' names"
        self._require("blocks", str | list | None, what)
        are_lists = isinstance(self.blocks, list) and all(isinstance(x, list) for x in self.blocks)
        self._check("blocks", self.blocks in ("markers", None) or are_lists, what)
        self._require("covariance_by", str | None, "a column's name")
        self._require("mean_by", str | None, "a column's name")


class Normal(Continuous, frozen=True, tag="normal"):
    """Normal random effects, with the parameter `covariance`.

    Args:
        blocks: `"markers"`, or lists of markers' names. Effects are correlated only within one.
        covariance_by: A column, each of whose levels has its own covariance.
        mean_by: A column, each of whose levels but the reference has its own mean.
    """


class MultivariateT(Continuous, frozen=True, tag="multivariate-t"):
    """Student-t random effects with `df` degrees of freedom, and the options of `Normal`.

    `df` is fixed, and above 2. The parameter `covariance` is `df / (df - 2)` times the scale
    matrix.
    """

    df: float = 4.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_above("df", 2)


class Discrete(Part, frozen=True, tag="discrete"):
    """Random effects with `n_states` values, and the parameters `states` and `masses`."""

    n_states: int

    def __post_init__(self) -> None:
        self._require("n_states", int, "an int")
        self._check(
            "n_states", 1 <= self.n_states <= MAX_STATES, f"an int from 1 to {MAX_STATES:,}"
        )


Effects = Normal | MultivariateT | Discrete
