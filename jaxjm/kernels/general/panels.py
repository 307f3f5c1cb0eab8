"""Time, cut into panels on which every hazard is smooth, with one Gauss-Legendre rule in each."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxjm.kernels.baselines import WeibullBaseline, even_in_root
from jaxjm.kernels.columns import TimeFunction
from jaxjm.kernels.groups import own
from jaxjm.kernels.hazard import Hazard, clip_to_start
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients
from jaxjm.kernels.rules import TIME_BLOCK, time_rule

CAPACITIES = (8, 64, 512)
NODES, WEIGHTS = (np.asarray(x)[0] for x in jax.tree.leaves(time_rule(TIME_BLOCK)))


class Splits(eqx.Module):
    """The fractions at which an interval is cut, besides its knots.

    With `skips`, loops stop at the last block of rows in use. That rules out reverse-mode
    differentiation.
    """

    fractions: Float[ArrayLike, " splits"]
    skips: bool = eqx.field(static=True, default=False)

    @staticmethod
    def into(n_pieces: int) -> "Splits":
        return Splits(np.arange(1, n_pieces) / n_pieces)

    @staticmethod
    def like(time_nodes: int) -> "Splits":
        """With that many nodes where there is no knot."""
        return Splits.into(-(-time_nodes // TIME_BLOCK))

    def padded(self) -> "Splits":
        """The same splits in an array of a standard size, which seldom causes a recompilation."""
        n = np.size(self.fractions)
        spare = next(size for size in CAPACITIES if size > n) - 1 - n
        return Splits(np.append(self.fractions, [2.0] * spare), skips=True)


class Panels(NamedTuple):
    """An integral is `sum(WEIGHTS[0] * steps * f(times))`. Only the first `used` have width."""

    edges: Float[Array, " panels+1"]
    times: Float[Array, "panels nodes"]
    steps: Float[Array, "panels nodes"]
    used: Int[Array, ""]

    @staticmethod
    def between(
        lower: Array, upper: Array, cuts: Sequence[Array], power: Array | None, splits: Splits
    ) -> "Panels":
        """Nodes are spaced as a Gauss-Legendre rule in `t ** (1 / power)`."""
        fractions = jnp.asarray(splits.fractions, upper.dtype)
        if power is not None:  # the shortest panels are needed at a pole
            fractions = jnp.where(10 * lower < upper, fractions**2, fractions)
        inner = jnp.concatenate([*cuts, lower + (upper - lower) * fractions])
        inside = (lower < inner) & (inner < upper)
        edges = jnp.hstack([lower, jnp.sort(jnp.where(inside, inner, upper)), upper])
        # [0, 0] becomes [1, 1], which is as empty and has a finite logarithm.
        a, b = (jnp.where(edges[1:] > 0, end, 1)[:, None] for end in (edges[:-1], edges[1:]))
        times, steps = _spaced(a, b, jnp.asarray(NODES, upper.dtype)[None], power)
        return Panels(edges, times, steps, inside.sum(dtype=jnp.int32) + 1)


def _spaced(lower: Array, upper: Array, x: Array, power: Array | None) -> tuple[Array, Array]:
    if power is None:
        return lower + (upper - lower) * x, (upper - lower) * jnp.ones_like(x)
    times, r, width = even_in_root(lower, upper, x, power)
    return times, power * width * times / r


def time_functions_in(model: Model, hazards: Sequence[Hazard]) -> list[TimeFunction]:
    links = [link for hazard in hazards for link in hazard.links]
    inner = [term.time for link in links for term in link.terms(model.markers)]
    return [*(f for h in hazards for f in model.functions(h)), *inner, *(x.by.time for x in links)]


def is_polynomial(model: Model, hazards: Sequence[Hazard]) -> bool:
    """Whether their log relative hazards are polynomials in time, between knots."""
    is_plain = all(link.transform is None for hazard in hazards for link in hazard.links)
    return is_plain and all(f.polynomial for f in time_functions_in(model, hazards))


def compute_start_times(
    model: Model, hazards: Sequence[Hazard], patient: Patients
) -> list[Array | None]:
    """Return when each hazard starts, or None for time 0. `hazards` are the model's first few."""
    return [
        model.compute_start_time(hazard, patient.entry, is_recurrent=index >= len(model.events))
        for index, hazard in enumerate(hazards)
    ]


def panels_for(
    model: Model,
    hazards: Sequence[Hazard],
    patient: Patients,
    ends: tuple[Array, Array],
    splits: Splits,
    cuts: Sequence[Array] = (),
) -> Panels:
    """Cut at `cuts`, and wherever a hazard starts or is not smooth. No panel precedes them all."""
    dtype = ends[1].dtype
    start_times = [x[None] for x in compute_start_times(model, hazards, patient) if x is not None]
    if len(start_times) == len(hazards):
        earliest_start = jnp.concatenate(start_times).min()
        ends = clip_to_start(ends[0], earliest_start), clip_to_start(ends[1], earliest_start)
    if len(hazards) > 1:
        cuts = [*cuts, *start_times]
    baselines = [own(hazard.baseline, jnp.asarray(patient.covariates)) for hazard in hazards]
    knots = sorted({knot for f in time_functions_in(model, hazards) for knot in f.knots})
    changes = [] if patient.changes is None else [patient.changes.times]
    found = [jnp.asarray(x, dtype) for x in (knots, *changes, *(b.knots() for b in baselines))]
    shapes = [b.shape if isinstance(b, WeibullBaseline) else 1.0 for b in baselines]
    power = None
    if any(isinstance(baseline, WeibullBaseline) for baseline in baselines):
        # In this power every baseline starts from 0, at least linearly: no pole is left.
        power = jax.lax.stop_gradient(2 / jnp.asarray(shapes, dtype).min())
    return Panels.between(*ends, [*cuts, *found], power, splits)


@cache
def running_weights() -> Float[np.ndarray, "nodes nodes"]:
    """Row k integrates, from the start of a panel to node k, the polynomial through the nodes."""
    legendre, x = np.polynomial.legendre, 2 * NODES - 1
    integrals = legendre.legint(np.linalg.inv(legendre.legvander(x, len(x) - 1)), lbnd=-1)
    return legendre.legval(x, integrals).T / 2
