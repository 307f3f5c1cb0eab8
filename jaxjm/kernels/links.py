"""Association terms, and the products that they expand into."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any, NamedTuple

from jaxtyping import Array, Float

from jaxjm.kernels import forms
from jaxjm.kernels.columns import CONSTANT, Column, TimeFunction
from jaxjm.kernels.markers import AbstractMarker


class Term(NamedTuple):
    """`time(t)` times a weight, and times the random effect `effect` if there is one.

    The weight is the product of `scale`, the `columns`' covariates, and each `vector[index]` in
    `parameters`. Those are looked up late, so that a model's structure is cheap to read.
    """

    time: TimeFunction = CONSTANT
    effect: int | None = None
    columns: tuple[Column, ...] = ()
    parameters: tuple[tuple[Any, int], ...] = ()
    scale: float = 1

    def weight(self, covariates: Float[Array, "*rows _"]) -> Float[Array, "*rows"]:
        factors = [column.multiplier(covariates) for column in self.columns or [Column()]]
        return reduce(mul, [*factors, *(x[k] for x, k in self.parameters)]) * self.scale

    def times(self, column: Column, *parameters: tuple[Any, int]) -> "Term":
        return self._replace(
            time=forms.product(self.time, column.time),
            columns=(*self.columns, column),
            parameters=(*self.parameters, *parameters),
        )


@dataclass(frozen=True)
class Link:
    """`by * transform(x)`, where x is a `form` of a marker's trajectory, or else one `effect`.

    The forms are "value", "slope", "integral" and "average". `transform` is a smooth, elementwise
    JAX function.
    """

    marker: int | None = None
    form: str = "value"
    lag: float = 0
    effect: int | None = None
    by: Column = Column()  # noqa: RUF009
    transform: Callable[[Array], Array] | None = None

    def terms(self, markers: Sequence[AbstractMarker]) -> Iterator[Term]:
        """What adds up to x."""
        if self.marker is None:
            yield Term(effect=self.effect)
            return
        marker, first = markers[self.marker], sum(len(m.random) for m in markers[: self.marker])
        parts = [
            *(Term().times(c, (marker.coefficients, k)) for k, c in enumerate(marker.fixed)),
            *(Term(effect=j).times(c) for j, c in enumerate(marker.random, first)),
        ]
        for term in parts:
            scale, function = forms.FORMS[self.form](term.time)
            if scale:
                yield term._replace(time=forms.lagged(function, self.lag), scale=scale)
