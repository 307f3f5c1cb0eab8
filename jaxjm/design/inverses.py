"""From a marker's values on the model's scale back to the column that its formula reads."""

from collections.abc import Callable

import numpy as np

from jaxjm.design.expressions import Apply, Expression, Variable, evaluate

# Each takes the result, and the constant argument if there is one.
OF_FIRST: dict[str, Callable[..., np.ndarray]] = {
    "log": np.exp,
    "log2": np.exp2,
    "log10": lambda y: 10**y,
    "log1p": np.expm1,
    "exp": np.log,
    "expm1": np.log1p,
    "sqrt": np.square,
    "tanh": np.arctanh,
    "negative": np.negative,
    "positive": np.positive,
    "add": np.subtract,
    "subtract": np.add,
    "multiply": np.divide,
    "divide": np.multiply,
    "power": lambda y, c: np.sign(y) * np.abs(y) ** np.divide(1, c),
}
OF_SECOND = OF_FIRST | {
    "subtract": lambda y, c: c - y,
    "divide": lambda y, c: c / y,
    "power": lambda y, c: np.log(y) / np.log(c),
}


def invert(response: Expression, values: np.ndarray) -> tuple[str, np.ndarray] | None:
    """The column's name and values, NaN where none gives the value. None if there is no inverse."""
    inner, x = response, values
    with np.errstate(all="ignore"):
        while not isinstance(inner, Variable):
            match inner:
                case Apply(function, (float() as constant, inner)) if function in OF_SECOND:
                    x = OF_SECOND[function](x, constant)
                case Apply(function, (inner,) | (inner, float()) as given) if function in OF_FIRST:
                    x = OF_FIRST[function](x, *given[1:])
                case _:
                    return None
        scale = np.abs(values).mean() if len(values) else 0
        returns = np.isclose(evaluate(response, lambda _: x), values, 1e-6, 1e-6 * scale)
    return inner.name, np.where(returns, x, np.nan)
