"""Expressions in time, as functions that the kernels evaluate between their knots."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jaxtyping import Array, Float

from jaxjm.design.expressions import (
    COMPARISONS,
    Apply,
    Expression,
    Piecewise,
    Variable,
    evaluate,
    sources,
    walk,
)
from jaxjm.design.transforms import MAX_DEGREE
from jaxjm.kernels import LINEAR, TimeFunction, forms

# Wide enough for any unit of time.
SEARCH_GRID = np.geomspace(1e-12, 1e18, 30_001)
# An exponential can fade so fast that no node sees it, so time is also split at these exponents.
EXPONENTS = (-12.0, -4.0, 4.0, 12.0)
SWITCHES = ("minimum", "maximum", *COMPARISONS)
KEEP_POLYNOMIALS = ("add", "subtract", "multiply", "negative", "positive", "abs", *SWITCHES)


@dataclass(frozen=True)
class OfOneVariable:
    """Unlike a closure, it equals its copies, so that equal models share compiled kernels."""

    expression: Expression

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        return evaluate(self.expression, lambda _: x, x.__array_namespace__())


@lru_cache(maxsize=1024)
def time_function(expression: Expression) -> TimeFunction:
    match expression:
        case Variable():
            return LINEAR
        case Apply("power", (Variable(), float() as degree)) if degree in range(2, MAX_DEGREE + 1):
            return forms.power(int(degree))
    knots = {time for switch in set(_switches(expression)) for time in _zeros(switch)}
    return TimeFunction(OfOneVariable(expression), tuple(sorted(knots)), _is_polynomial(expression))


def _is_polynomial(expression: Expression) -> bool:
    """Whether it is one between its knots."""
    match expression:
        case Apply("power", (base, exponent)):
            return exponent in range(MAX_DEGREE + 1) and _is_polynomial(base)
        case Apply("divide", (numerator, denominator)):
            return not sources(denominator) and _is_polynomial(numerator)
        case Apply(function, arguments):
            return function in KEEP_POLYNOMIALS and all(map(_is_polynomial, arguments))
        case Piecewise(argument):
            return _is_polynomial(argument)
    return True


def _switches(expression: Expression) -> Iterator[Expression]:
    """Expressions that change sign where this one has a kink, a knot or a sharp transition."""
    for node in walk(expression):
        match node:
            case Piecewise(argument, knots):
                yield from (Apply("subtract", (argument, knot)) for knot in knots)
            case Apply("exp" | "expm1" | "expit" | "tanh", (argument,)):
                yield from (Apply("subtract", (argument, level)) for level in EXPONENTS)
            case Apply("power", (base, exponent)) if sources(exponent):
                logarithm = Apply("multiply", (Apply("log", (base,)), exponent))
                yield from (Apply("subtract", (logarithm, level)) for level in EXPONENTS)
            case Apply("abs", (argument,)):
                yield argument
            case Apply(function, arguments) if function in SWITCHES:
                yield Apply("subtract", arguments)


@lru_cache(maxsize=1024)  # the columns of a spline share their knots
def _zeros(switch: Expression) -> tuple[float, ...]:
    """The positive times at which an expression changes sign, by bisection."""

    def sign(time: np.ndarray) -> np.ndarray:
        return np.sign(evaluate(switch, lambda _: time) + np.zeros_like(time))

    signs = sign(SEARCH_GRID)
    brackets = np.flatnonzero((np.abs(np.diff(signs)) > 0) & (signs[:-1] != 0))
    lower, upper = SEARCH_GRID[brackets], SEARCH_GRID[brackets + 1]
    for _ in range(50 if len(brackets) else 0):
        middle = (lower + upper) / 2
        before = sign(middle) == signs[brackets]
        lower, upper = np.where(before, middle, lower), np.where(before, upper, middle)
    return tuple(upper.tolist())
