"""Formula functions that learn from data: centring, scaling, polynomials and splines.

Each takes its argument `x` and a function `learn`, and returns one expression per column.
`learn(summary)` gives `summary` of the argument's training values, or the copy stored with a model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from jaxjm.design.expressions import Apply, Expression, Piecewise
from jaxjm.errors import ModelError, require_count

Learn = Callable[[Callable[[np.ndarray], Any]], np.ndarray]

MAX_DEGREE = 10
MAX_KNOTS = 50
BOOLEAN_OPTIONS = ("raw", "include_intercept")


def check_option(name: str, value: Any) -> None:
    """Reject a value that a transform would misread, such as the true string in `raw="FALSE"`."""
    if name in BOOLEAN_OPTIONS and value not in (True, False):
        raise ModelError(f"{name} must be True or False, not {value!r}")
    if name == "knots" and not isinstance(value, list | tuple | None):
        raise ModelError(f"knots must be a list of numbers. Write knots={[value]}")


def _learnt(learn: Learn, size: int, summary: Callable[[np.ndarray], Any]) -> list[float]:
    """A model file may hold any list in the summary's place."""
    if len(found := learn(summary).tolist()) != size:
        raise ModelError(f"it learns {size} number(s), but the model holds {len(found)}")
    return found


def center(x: Expression, learn: Learn) -> list[Expression]:
    (mean,) = _learnt(learn, 1, lambda values: [values.mean()])
    return [Apply("subtract", (x, mean))]


def scale(x: Expression, learn: Learn) -> list[Expression]:
    mean, spread = _learnt(learn, 2, lambda values: [values.mean(), values.std(ddof=1)])
    if not spread > 0:
        raise ModelError("its argument does not vary")
    return [Apply("divide", (Apply("subtract", (x, mean)), spread))]


def poly(x: Expression, learn: Learn, degree: int = 1, raw: bool = False) -> list[Expression]:
    """Powers of x, orthonormal over the training values unless `raw`, as in R."""
    require_count("degree", degree, 1, MAX_DEGREE)
    if raw:
        return [x, *(Apply("power", (x, float(k))) for k in range(2, degree + 1))]
    size = 1 + degree * (degree + 1)
    mean, *coefficients = _learnt(learn, size, lambda values: _orthonormal(values, degree))
    rows = np.reshape(coefficients, (degree, degree + 1)).tolist()
    return [Piecewise(x, (), (mean,), (tuple(row),)) for row in rows]


def _orthonormal(values: np.ndarray, degree: int) -> list[float]:
    """The mean, then each polynomial's coefficients in `x - mean`, highest power first."""
    if len(np.unique(values)) <= degree:
        raise ModelError(f"its argument needs more than {degree} distinct values")
    centred = values - values.mean()
    polynomials = [Polynomial(len(values) ** -0.5)]
    for _ in range(degree):
        higher = polynomials[-1] * Polynomial([0, 1])
        for lower in polynomials[-2:]:
            higher = higher - lower * (higher(centred) @ lower(centred))
        polynomials.append(higher / np.linalg.norm(higher(centred)))
    rows = (np.pad(p.coef, (0, degree - p.degree()))[::-1] for p in polynomials[1:])
    return [values.mean(), *np.concatenate(list(rows))]


def bs(
    x: Expression,
    learn: Learn,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "extend",
) -> list[Expression]:
    """B-splines. Past the bounds their polynomials extend, as in R, or "clip" holds them level."""
    require_count("degree", degree, 0, MAX_DEGREE)
    if extrapolation not in ("extend", "clip"):
        raise ModelError(f"extrapolation must be 'extend' or 'clip', not {extrapolation!r}")
    edges = _edges(learn, df, degree + bool(include_intercept), knots, lower_bound, upper_bound)
    mixture = np.eye(len(edges) + degree - 1)[:, not include_intercept :]
    return _splines(x, edges, degree, mixture, degree if extrapolation == "extend" else 0)


def ns(
    x: Expression,
    learn: Learn,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> list[Expression]:
    """Natural cubic splines, linear past the bounds, in the same basis as R's `ns`."""
    edges = _edges(learn, df, 1, knots, lower_bound, upper_bound)
    cubics = np.eye(len(edges) + 2)[:, 1:]
    curvature = _bspline(edges, 3, cubics)(edges[[0, -1]], nu=2)
    straight_at_bounds = np.linalg.qr(curvature.T, mode="complete")[0][:, 2:]
    return _splines(x, edges, 3, cubics @ straight_at_bounds, 1)


def _edges(
    learn: Learn,
    df: int | None,
    least_df: int,
    knots: Sequence[float] | None,
    lower: float | None,
    upper: float | None,
) -> np.ndarray:
    """The bounds with the interior knots between them. Those not given are training quantiles."""
    if df is not None and knots is not None:
        raise ModelError("give df or knots, not both")
    if df is not None:
        require_count("df", df, least_df, MAX_KNOTS)
    n_learnt = 0 if df is None else df - least_df

    def place(values: np.ndarray) -> list[float]:
        first = values.min() if lower is None else lower
        last = values.max() if upper is None else upper
        inside = values[(values >= first) & (values <= last)]
        if n_learnt and not len(inside):
            raise ModelError(f"no value lies between its bounds {first:g} and {last:g}. Widen them")
        inner = [np.quantile(inside, (k + 1) / (n_learnt + 1)) for k in range(n_learnt)]
        return [first, *sorted([*inner, *(knots or [])]), last]

    given = not n_learnt and lower is not None and upper is not None
    stated = [lower, *sorted(knots or []), *[None] * n_learnt, upper]
    edges = np.array(stated if given else _learnt(learn, len(stated), place), float)
    if any(x is not None and float(x) != edge for x, edge in zip(stated, edges, strict=True)):
        raise ModelError(f"the model holds other bounds and knots, {edges.tolist()}")
    is_ordered = np.isfinite(edges).all() and (edges[1:] > edges[:-1]).all()
    if len(edges) > MAX_KNOTS + 2 or not is_ordered:
        hint = (
            "Lower df, or give knots=[...] instead"
            if n_learnt
            else "Give knots strictly between the bounds, or set lower_bound and upper_bound"
        )
        raise ModelError(
            f"its bounds and knots {edges.tolist()} must be finite, distinct, in order and at "
            f"most {MAX_KNOTS}. {hint}"
        )
    return edges


def _bspline(edges: np.ndarray, degree: int, mixture: np.ndarray) -> Any:
    from scipy.interpolate import BSpline  # slow to import

    return BSpline(np.pad(edges, degree, mode="edge"), mixture, degree)


def _splines(
    x: Expression, edges: np.ndarray, degree: int, mixture: np.ndarray, outer_degree: int
) -> list[Expression]:
    """Columns of `mixture` as Taylor series at the knots, of `outer_degree` past the bounds."""
    spline, origins = _bspline(edges, degree, mixture), np.append(edges[0], edges)
    factorials = np.cumprod([1, *range(1, degree + 1)])
    taylor = np.stack([spline(origins, nu=k) / factorials[k] for k in range(degree + 1)])
    taylor[outer_degree + 1 :, [0, -1]] = 0
    knots, starts = tuple(edges.tolist()), tuple(origins.tolist())
    return [Piecewise(x, knots, starts, tuple(map(tuple, c))) for c in taylor[::-1].T.tolist()]


TRANSFORMS: dict[str, Callable[..., list[Expression]]] = {
    transform.__name__: transform for transform in (center, scale, poly, bs, ns)
}
