"""Slopes, integrals, averages, lags and products of functions of time.

Powers of time stay powers. So the slope of a line is the constant that the hazard already has, and
adds no axis to its integral.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxjm.kernels.baselines import knots_passed
from jaxjm.kernels.columns import CONSTANT, LINEAR, TimeFunction

Scaled = tuple[float, TimeFunction]
"""A number times a function."""

# Gauss-Legendre nodes between knots, and the power that crowds them towards a piece's start.
POLYNOMIAL_RULE, GENERAL_RULE = (8, 1), (48, 4)


@dataclass(frozen=True)
class _Applied:
    """Unlike a closure, it equals its copies, so that equal models share compiled kernels."""

    operation: Callable[..., Array]
    arguments: tuple

    def __call__(self, time: Array) -> Array:
        return self.operation(time, *self.arguments)


def power(degree: int) -> TimeFunction:
    if degree < 2:
        return (CONSTANT, LINEAR)[degree]
    return TimeFunction(_Applied(pow, (degree,)), polynomial=True)


def value(function: TimeFunction) -> Scaled:
    return 1, function


def slope(function: TimeFunction) -> Scaled:
    if (degree := _degree(function)) is not None:
        return degree, power(max(degree - 1, 0))
    return 1, TimeFunction(_Applied(_slope, (function,)), function.knots, function.polynomial)


def integral(function: TimeFunction) -> Scaled:
    if (degree := _degree(function)) is not None:
        return 1 / (degree + 1), power(degree + 1)
    return 1, TimeFunction(_Applied(_integral, (function,)), function.knots, function.polynomial)


def average(function: TimeFunction) -> Scaled:
    if (degree := _degree(function)) is not None:
        return 1 / (degree + 1), function
    polynomial = function.polynomial and not function.knots
    return 1, TimeFunction(_Applied(_average, (function,)), function.knots, polynomial)


FORMS = {form.__name__: form for form in (value, slope, integral, average)}


@cache
def lagged(function: TimeFunction, lag: float) -> TimeFunction:
    """At `t - lag`, or at 0 while that is negative."""
    if not lag or function == CONSTANT:
        return function
    knots = (lag, *(knot + lag for knot in function.knots if knot > 0))
    return TimeFunction(_Applied(_lagged, (function, lag)), knots, function.polynomial)


def product(first: TimeFunction, second: TimeFunction) -> TimeFunction:
    if CONSTANT in (first, second):
        return second if first == CONSTANT else first
    if (a := _degree(first)) is not None and (b := _degree(second)) is not None:
        return power(a + b)
    knots = tuple(sorted({*first.knots, *second.knots}))
    polynomial = first.polynomial and second.polynomial
    return TimeFunction(_Applied(_product, (first, second)), knots, polynomial)


def _degree(function: TimeFunction) -> int | None:
    if isinstance(inner := function.function, _Applied) and inner.operation is pow:
        return inner.arguments[0]
    return 0 if function == CONSTANT else 1 if function == LINEAR else None


def _slope(time: Array, function: TimeFunction) -> Array:
    return jax.jvp(function, (time,), (jnp.ones_like(time),))[1]


def _integral(time: Array, function: TimeFunction) -> Array:
    n_nodes, crowding = POLYNOMIAL_RULE if function.polynomial else GENERAL_RULE
    x, weights = np.polynomial.legendre.leggauss(n_nodes)
    u = (x + 1) / 2
    rule = jnp.asarray([u**crowding, crowding * u ** (crowding - 1) * weights / 2], time.dtype)

    def between(lower: Array, upper: Array) -> Array:
        nodes, weights = jnp.expand_dims(rule, range(2, 2 + lower.ndim))
        times = lower[None] + (upper - lower)[None] * nodes
        return (upper - lower) * (weights * function(jnp.where(times > 0, times, 1))).sum(0)

    knots = tuple(knot for knot in function.knots if knot > 0)
    edges, piece = jnp.asarray([0, *knots], time.dtype), knots_passed(knots, time)
    whole_pieces = jnp.pad(jnp.cumsum(between(edges[:-1], edges[1:])), (1, 0))
    return whole_pieces[piece] + between(edges[piece], time)


def _average(time: Array, function: TimeFunction) -> Array:
    positive = jnp.where(time > 0, time, 1)
    at_zero = function(jnp.zeros_like(time))
    return jnp.where(time > 0, _integral(positive, function) / positive, at_zero)


def _lagged(time: Array, function: TimeFunction, lag: float) -> Array:
    return function(time.__array_namespace__().maximum(time - lag, 0))


def _product(time: Array, first: TimeFunction, second: TimeFunction) -> Array:
    return first(time) * second(time)
