"""Design columns, each a function of time multiplied by one of the patient's covariates.

Covariates are coded once per patient and time functions are evaluated inside the kernels, so no
design matrix is ever built at the quadrature nodes. Given NumPy arrays, they stay in NumPy.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxtyping import Array, Float


@dataclass(frozen=True)
class TimeFunction:
    """An elementwise JAX function of time, and the times at which it is not smooth.

    Declare it `polynomial` if it is one between those knots: it then needs fewer nodes.
    """

    function: Callable[[Array], Array]
    knots: tuple[float, ...] = ()
    polynomial: bool = False

    def __call__(self, time: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return self.function(time)


def _one(time: Array) -> Array:
    return time.__array_namespace__().ones_like(time)


def _itself(time: Array) -> Array:
    return time


CONSTANT = TimeFunction(_one, polynomial=True)
LINEAR = TimeFunction(_itself, polynomial=True)


@dataclass(frozen=True)
class Column:
    """`time(t) * covariates[..., covariate]`. The defaults give an intercept."""

    time: TimeFunction = CONSTANT
    covariate: int | None = None

    def multiplier(self, covariates: Float[Array, "*patients _"]) -> Float[Array, "*patients"]:
        if self.covariate is None:
            return covariates.__array_namespace__().ones(covariates.shape[:-1], covariates.dtype)
        if not 0 <= self.covariate < covariates.shape[-1]:  # JAX would clamp the index
            raise IndexError(f"No covariate {self.covariate} among {covariates.shape[-1]}.")
        return covariates[..., self.covariate]

    def __call__(
        self, time: Float[Array, "..."], covariates: Float[Array, "*patients _"]
    ) -> Float[Array, "..."]:
        """The column at `time`, whose trailing axes are the patients'."""
        return self.time(time) * self.multiplier(covariates)


def time_functions(columns: Sequence[Column]) -> tuple[TimeFunction, ...]:
    """The distinct time functions of some columns, in order of appearance."""
    return tuple(dict.fromkeys(column.time for column in columns))
