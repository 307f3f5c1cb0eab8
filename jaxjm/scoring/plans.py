"""Which rules to try, from cheapest to dearest, and how small their error must be."""

import math
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jaxjm.errors import ArgumentError, listing, suggestion
from jaxjm.kernels import methods
from jaxjm.kernels.effects import DiscreteEffects, StudentEffects
from jaxjm.kernels.general.panels import Splits
from jaxjm.kernels.general.rules import Rules, hermite_points, scale_rule, state_rule
from jaxjm.kernels.integrals import method_for
from jaxjm.kernels.ladders import MAX_AXES
from jaxjm.kernels.model import Model
from jaxjm.kernels.rules import TIME_BLOCK, padded, product_grid, time_rule
from jaxjm.kernels.sparse_grids import sparse_size

DEFAULT_TOLERANCE = 1e-4
SMALLEST_TOLERANCE = {"float64": 1e-10, "float32": 1e-4}
# Under a fixed rule time is still refined, so that the error left is the rule's own.
TIME_TOLERANCE = {"float64": 1e-6, "float32": 1e-4}

METHODS: dict[str, methods.AbstractMethod | None] = {
    "adaptive": None,
    "gauss-hermite": methods.GaussHermite(),
    "laplace": methods.Laplace(),
    "plug-in": methods.PlugIn(),
    "monte-carlo": methods.MonteCarlo(),
    "quasi-monte-carlo": methods.QuasiMonteCarlo(),
    "nuts": methods.NUTS(),
}

# Node counts. Each ladder rises in whole blocks of its rule.
FIRST_AXIS = (8, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 224, 320, 448, 640, 896, 1280, 2048)
MINOR_AXIS = (3, 4, 5, 7, 9, 12, 16, 21, 28, 38, 52, 72, 100, 140, 200, 280)
LEVEL_AXIS = (3, 6, 9, 12, 15, 18, 24, 30, 39, 51, 66, 90, 120, 162, 216, 300, 450, 750)
TIME_AXIS = (8, 16, 24, 40, 64, 96, 144, 216)
# For a model that is not conjugate: pieces of time, scales of Student-t effects, and sparse grids.
PIECES = (1, 2, 3, 5, 8, 14, 28, 64, 128, 256)
SCALES = (12, 16, 22, 30, 42, 60, 90, 140, 220)
SPARSE_LEVELS = tuple(range(1, 13))
LOOSE_TOLERANCE = 1e-2  # below it level 1 is left out: its one difference can vanish by chance
LEAST_AXES_PARTLY_SPARSE = 4  # then all but the first two take a sparse grid
MAX_WORK = 2**25  # hazards and survivals evaluated for one patient and one horizon
MAX_CURVES = 2**18


class Ladder(NamedTuple):
    """Node counts for one source of error, and the decades of error that a rung removes.

    A risk climbs `stride` rungs at a time. Each rule in use costs at least a whole tile, so in a
    small cohort a few rules that are too fine are faster than many that are just right.
    """

    counts: tuple[int, ...]
    decades: float = 0.8
    stride: int = 1


@dataclass(frozen=True)
class Plan:
    """A ladder for each source of error under control: the method's, any scale's, and time's.

    The adaptive plan controls the method's own nodes; the others leave those fixed.
    """

    method: methods.AbstractMethod
    adaptive: bool
    tolerance: float
    dtype: np.dtype
    n_axes: int
    is_conjugate: bool
    n_states: int | None  # of discrete effects
    df: float | None  # of Student-t effects

    @property
    def n_curves(self) -> int:
        """Roughly how many a patient takes, which sets the size of a batch."""
        if self._is_sparse:
            own = LEVEL_AXIS[1] * sparse_size(self.n_axes - 2, SPARSE_LEVELS[1])
        elif self.adaptive:
            own = 6 ** (self.n_axes - 1)
        else:
            own = self.n_states or self.method.n_curves(self.n_axes)
        return own * (1 if self.is_conjugate else 4) * (1 if self.df is None else SCALES[0])

    @property
    def ladders(self) -> tuple[Ladder, ...]:
        if self.is_conjugate:
            return (*self._own_ladders(), Ladder(TIME_AXIS, 2.4))
        return (*self._own_ladders(), *[Ladder(SCALES)] * bool(self.df), Ladder(PIECES, 1.6))

    def counts(self, rungs: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(ladder.counts[rung] for ladder, rung in zip(self.ladders, rungs, strict=True))

    def affordable(self, rungs: tuple[int, ...]) -> bool:
        counts = self.counts(rungs)
        if not self.is_conjugate:
            n_own = len(self._own_ladders())
            n_points = self._n_points(counts[:n_own])
            work = n_points * math.prod(counts[n_own:]) * TIME_BLOCK
            return n_points <= MAX_CURVES and work <= MAX_WORK
        n_shape = math.prod(counts[:-2])
        return n_shape <= MAX_CURVES and n_shape * sum(counts[-2:]) <= MAX_WORK

    def rules(self, rungs: tuple[int, ...]) -> Any:
        """In shapes that seldom depend on the rungs."""
        *counts, n_time = self.counts(rungs)
        if self.is_conjugate:
            return self._nodes(counts), time_rule(n_time).padded()
        mixture = state_rule(self.n_states) if self.n_states else None
        if self.df is not None:
            mixture = scale_rule(self.df, counts.pop()).padded()
        return Rules(self._nodes(counts), mixture, Splits.into(n_time).padded())

    @property
    def _is_sparse(self) -> bool:
        return self.adaptive and not self.is_conjugate and self.n_axes >= LEAST_AXES_PARTLY_SPARSE

    def _n_points(self, counts: tuple[int, ...]) -> int:
        if self._is_sparse:
            return counts[0] * counts[1] * sparse_size(self.n_axes - 2, counts[2])
        return math.prod(counts)

    def _own_ladders(self) -> tuple[Ladder, ...]:
        if not self.adaptive:
            return ()
        if self._is_sparse:
            levels = SPARSE_LEVELS[self.tolerance < LOOSE_TOLERANCE :]
            return Ladder(FIRST_AXIS), Ladder(LEVEL_AXIS[1:]), Ladder(levels, 2.0)
        first, minor = Ladder(FIRST_AXIS, stride=2), [Ladder(MINOR_AXIS)] * self.n_axes
        if self.is_conjugate:
            return (*(first, *minor)[: self.n_axes - 1], Ladder(LEVEL_AXIS, stride=2))
        return (first, Ladder(LEVEL_AXIS[1:], stride=2), *minor)[: self.n_axes]

    def _nodes(self, counts: list[int]) -> Any:
        if not self.adaptive:
            own = self.method.nodes_for if self.is_conjugate else self.method.general_nodes
            return own(self.n_axes)
        if self._is_sparse:
            sparse = (self.n_axes - 2, counts.pop())
            return padded(hermite_points(tuple(counts), prune=True, sparse=sparse))
        grid = product_grid if self.is_conjugate else hermite_points
        return padded(grid(tuple(counts), prune=True))


def make_plan(
    model: Model, tolerance: float | None, method: str | methods.AbstractMethod, precision: str
) -> Plan:
    """Checks the accuracy options of a call against each other and against the model."""
    if not isinstance(precision, str) or precision not in SMALLEST_TOLERANCE:
        raise ArgumentError(f"precision must be 'float64' or 'float32', not {precision!r}.")
    fixed, effects, n_axes, is_conjugate = (
        named_method(method),
        model.effects,
        model.n_axes,
        model.is_conjugate,
    )
    plan = partial(
        Plan,
        dtype=np.dtype(precision),
        n_axes=n_axes,
        is_conjugate=is_conjugate,
        n_states=len(effects.masses) if isinstance(effects, DiscreteEffects) else None,
        df=effects.df if isinstance(effects, StudentEffects) else None,
    )
    if fixed is not None:
        if tolerance is not None:
            raise ArgumentError(
                f"{fixed} is a fixed rule, and cannot promise a tolerance. "
                "Leave out either method or tolerance."
            )
        return plan(method_for(model, fixed), False, TIME_TOLERANCE[precision])
    tolerance = _checked(DEFAULT_TOLERANCE if tolerance is None else tolerance, precision)
    if isinstance(effects, DiscreteEffects):
        return plan(methods.Enumeration(), False, tolerance)
    if n_axes > MAX_AXES:
        raise ArgumentError(
            f"The integral over the random effects has {n_axes} dimensions, and error control "
            f"takes at most {MAX_AXES}. Use method='quasi-monte-carlo', or fewer random terms."
        )
    return plan(methods.GaussHermite(), True, tolerance)


def named_method(method: str | methods.AbstractMethod) -> methods.AbstractMethod | None:
    if isinstance(method, methods.AbstractMethod):
        return method
    if not isinstance(method, str) or method not in METHODS:
        raise ArgumentError(
            f"Unknown method {method!r}.{suggestion(str(method), METHODS)} Choose from "
            f"{listing(METHODS, len(METHODS))}, or pass an object such as GaussHermite(nodes=15)."
        )
    return METHODS[method]


def _checked(tolerance: float, precision: str) -> float:
    smallest = SMALLEST_TOLERANCE[precision]
    if not isinstance(tolerance, Real) or not smallest <= tolerance < 1:
        raise ArgumentError(
            f"In {precision}, tolerance must be at least {smallest:g} and below 1, "
            f"not {tolerance!r}."
        )
    return float(tolerance)
