"""Rules for whole records, from coarse to fine."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxjm.kernels.baselines import SplineBaseline
from jaxjm.kernels.effects import DiscreteEffects
from jaxjm.kernels.general.panels import Splits, is_polynomial
from jaxjm.kernels.general.rules import (
    SCALE_NODES,
    Rules,
    hermite_points,
    mixture_rule,
    point_block,
)
from jaxjm.kernels.groups import members
from jaxjm.kernels.model import Model
from jaxjm.kernels.rules import TIME_BLOCK, product_grid, shape_block, time_rule
from jaxjm.kernels.sparse_grids import sparse_size

# Node counts: the first shape axis, each other one, the level, and time.
CONJUGATE = (
    (8, 3, 6, 8),
    (16, 4, 9, 16),
    (24, 5, 15, 24),
    (32, 7, 24, 32),
    (48, 9, 39, 40),
    (80, 12, 66, 48),
    (128, 16, 108, 64),
    (200, 21, 198, 96),
)
# The first axis, the second, each other one, time, and the scale of Student-t effects.
GENERAL = (
    (6, 4, 3, 8, 10),
    (9, 5, 4, 16, 13),
    (13, 7, 5, 24, 17),
    (19, 10, 7, 32, 22),
    (28, 14, 9, 40, 28),
    (42, 20, 12, 48, 36),
    (64, 30, 16, 56, 46),
    (110, 50, 22, 64, 60),
    (200, 90, 30, 128, 80),
)
# Time, where knots have already cut it short. It is then seldom what a finer rule is needed for.
LEAN_TIME, LEAST_PIECES = (8, 8, 8, 8, 16, 16, 24, 48, 128), 4
LEAST_SPARSE_AXES, FIRST_LEVEL = 5, 2  # with this many axes, a rung is a sparse grid's level
MAX_AXES = 10  # under error control
GENERAL_WIDTH = 16  # less than a block of points: those kernels are faster in larger tiles
DEFAULT_RUNG, DEFAULT_CURVES = 4, 4096


class Rung(NamedTuple):
    """Node counts for each axis, between knots, and for the scale of Student-t effects.

    `n_curves` is how many times the hazard is integrated for each patient. A sparse grid has a
    `level` instead of counts.
    """

    counts: tuple[int, ...]
    time: int
    scales: int = SCALE_NODES
    n_curves: int = 1
    level: int | None = None


def ladder(model: Model, most_curves: int) -> list[Rung]:
    """The rungs that are not too large."""
    if isinstance(model.effects, DiscreteEffects):
        return [Rung((), row[-1]) for row in CONJUGATE]
    n = model.n_axes
    if model.is_conjugate:
        shapes = (((a, *[b] * n)[: n - 1], level, time) for a, b, level, time in CONJUGATE)
        rungs = [Rung((*x, level), time, n_curves=math.prod(x)) for x, level, time in shapes]
    elif n >= LEAST_SPARSE_AXES:
        rows = enumerate(GENERAL, FIRST_LEVEL)
        rungs = [Rung((), *row[-2:], sparse_size(n, level), level) for level, row in rows]
    else:
        grids = (((a, b, *[c] * n)[:n], time, scales) for a, b, c, time, scales in GENERAL)
        rungs = [Rung(x, time, scales, math.prod(x)) for x, time, scales in grids]
    if _has_short_pieces(model):
        rungs = [rung._replace(time=time) for rung, time in zip(rungs, LEAN_TIME, strict=False)]
    return [rung for rung in rungs if rung.n_curves <= most_curves]


def check_for(rung: Rung, above: Rung) -> Rung:
    """What shows a rung's error: the one above, made finer in time too if it is not."""
    return above._replace(time=max(above.time, rung.time + TIME_BLOCK))


def _has_short_pieces(model: Model) -> bool:
    """Whether the log hazards are polynomials between knots, of which some spline has several."""
    baselines = [x for hazard in model.hazards for x in members(hazard.baseline)]
    are_splines = all(isinstance(x, SplineBaseline) for x in baselines)
    return (
        are_splines
        and max(np.size(x.edges) for x in baselines) > LEAST_PIECES
        and is_polynomial(model, model.hazards)
    )


def block_width(model: Model) -> int:
    """How many hazard curves a kernel holds for each patient at a time."""
    if not model.is_conjugate:
        return max(GENERAL_WIDTH, point_block(model.n_axes) // 4)
    if isinstance(model.effects, DiscreteEffects):
        return len(model.effects.masses)
    return shape_block(model.n_axes)


def default_rung(model: Model, time_nodes: int) -> Rung:
    """For where nothing controls the error."""
    affordable = ladder(model, DEFAULT_CURVES)[: DEFAULT_RUNG + 1]
    if not affordable:
        return Rung((CONJUGATE[0][1],) * model.n_axes, time_nodes)
    return affordable[-1]._replace(time=time_nodes, scales=SCALE_NODES)


def whole_record_rules(model: Model, rung: Rung) -> Any:
    if model.is_conjugate:
        return product_grid(rung.counts) if rung.counts else None, time_rule(rung.time)
    if rung.level is None:
        points = hermite_points(rung.counts or (2,))  # a discrete state has no spread
    else:
        points = hermite_points((), sparse=(model.n_axes, rung.level))
    return Rules(points, mixture_rule(model.effects, rung.scales), Splits.like(rung.time))
