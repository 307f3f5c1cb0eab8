"""Arithmetic on columns, as immutable trees that NumPy and JAX evaluate alike.

Formulas come from model files, and those come from other people. They are translated into these
trees and never given to Python's `eval`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jaxjm.design.syntax import quote_name
from jaxjm.tables.columns import Label


@dataclass(frozen=True)
class Variable:
    """A numeric column."""

    name: str


@dataclass(frozen=True)
class Category:
    """The position among `levels` of each value of a column."""

    name: str
    levels: tuple[Label, ...]


@dataclass(frozen=True)
class Feature:
    """An association term, such as `slope(name, lag=1)`. Only the kernels can evaluate it."""

    form: str
    name: str
    lag: float = 0

    def __str__(self) -> str:
        lag = f", lag={self.lag:g}" if self.lag else ""
        return f"{self.form}({quote_name(self.name)}{lag})"


@dataclass(frozen=True)
class Apply:
    """A function that NumPy and JAX both have under this name, or `expit`."""

    function: str
    arguments: tuple["Expression", ...]


@dataclass(frozen=True)
class Piecewise:
    """A polynomial in `argument - origins[k]` on each piece k, highest power first.

    The first piece ends at `knots[0]`, and the last starts at `knots[-1]`.
    """

    argument: "Expression"
    knots: tuple[float, ...]
    origins: tuple[float, ...]
    coefficients: tuple[tuple[float, ...], ...]


Source = Variable | Category
Expression = float | Source | Feature | Apply | Piecewise

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")


def evaluate(expression: Expression, read: Callable[[Any], Any], xp: ModuleType = np) -> Any:
    """The expression's values, with `read` supplying the columns."""
    match expression:
        case Apply(function, arguments):
            with np.errstate(all="ignore"):  # callers name the rows that are not finite
                return _call(function, [evaluate(argument, read, xp) for argument in arguments], xp)
        case Piecewise(argument, knots, origins, coefficients):
            x = evaluate(argument, read, xp)
            piece = sum((x >= knot).astype(np.int32) for knot in knots)
            offset, value = x - xp.asarray(origins, x.dtype)[piece], 0
            for by_piece in np.transpose(coefficients):
                value = value * offset + xp.asarray(by_piece, x.dtype)[piece]
            return value
        case Variable() | Category():
            return read(expression)
    return expression


def _call(function: str, values: list[Any], xp: ModuleType) -> Any:
    if function == "power" and isinstance(values[1], float) and values[1] in range(2, 11):
        return xp.asarray(values[0]) ** int(values[1])  # by multiplication, which is much faster
    if function == "expit":
        if xp is np:
            return 1 / (1 + np.exp(-values[0]))
        return jax.nn.sigmoid(values[0])
    result = getattr(xp, function)(*values)
    if function in COMPARISONS:  # 0 or 1, except that a NaN stays one
        difference = values[0] - values[1]
        return xp.where(xp.isnan(difference), difference, result)
    return result


def walk(expression: Expression) -> Iterator[Expression]:
    """The expression and everything inside it."""
    yield expression
    if isinstance(expression, Piecewise):
        yield from walk(expression.argument)
    elif isinstance(expression, Apply):
        for argument in expression.arguments:
            yield from walk(argument)


def sources(*expressions: Expression) -> tuple[Source, ...]:
    """The distinct columns that the expressions read."""
    nodes = (node for expression in expressions for node in walk(expression))
    return tuple(dict.fromkeys(node for node in nodes if isinstance(node, Source)))


def features(*expressions: Expression) -> tuple[Feature, ...]:
    """The distinct association terms in the expressions."""
    nodes = (node for expression in expressions for node in walk(expression))
    return tuple(dict.fromkeys(node for node in nodes if isinstance(node, Feature)))


def substituted(expression: Expression, feature: Feature) -> Expression:
    """With a variable in place of the association term."""
    if isinstance(expression, Apply):
        return Apply(
            expression.function, tuple(substituted(x, feature) for x in expression.arguments)
        )
    return Variable("x") if expression == feature else expression


def apply(function: str, *arguments: Expression) -> Expression:
    """Constants are folded, so that they stay plain numbers, which suit any precision."""
    expression = Apply(function, arguments)
    is_constant = all(isinstance(argument, float) for argument in arguments)
    return float(evaluate(expression, float)) if is_constant else expression


def product(factors: list[Expression]) -> Expression:
    return (
        factors[0] if len(factors) == 1 else Apply("multiply", (factors[0], product(factors[1:])))
    )


def outside_knots(expressions: tuple[Expression, ...], read: Callable[[Source], Any]) -> Any:
    """Where a spline among the expressions is evaluated beyond its boundary knots."""
    nodes = (node for expression in expressions for node in walk(expression))
    spans = {
        (n.argument, n.knots[0], n.knots[-1]) for n in nodes if isinstance(n, Piecewise) and n.knots
    }
    outside = False
    for argument, lowest, highest in spans:
        x = evaluate(argument, read)
        outside = outside | (x < lowest) | (x > highest)
    return outside
