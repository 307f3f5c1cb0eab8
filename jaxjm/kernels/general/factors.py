"""The factors of one patient's likelihood that are not Gaussian in the random effects.

A factor's arrays have a leading axis of blocks of rows, and loops take one block at a time.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxjm.kernels import linalg
from jaxjm.kernels.families import AbstractFamily
from jaxjm.kernels.general.panels import (
    WEIGHTS,
    Panels,
    Splits,
    compute_start_times,
    is_polynomial,
    panels_for,
)
from jaxjm.kernels.general.rows import Linear, LogHazard, Points, gram
from jaxjm.kernels.hazard import Hazard, capped_exp, time_error
from jaxjm.kernels.links import Link
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients

State = TypeVar("State")

ROWS = 8
PATIENTS = "patients"  # the name of the mapped axis


class AbstractFactor(eqx.Module):
    @abc.abstractmethod
    def log_density(self, points: Points) -> Float[Array, " points"]:
        """Of one block."""

    def error(self, points: Points) -> Float[Array, " points"]:
        """In one block's `log_density`, from integrating over time."""
        return jnp.zeros_like(points[0])

    @abc.abstractmethod
    def reach(self) -> Float[Array, "axes axes"]:
        """A Gram matrix that spans the directions on which any block depends."""

    @abc.abstractmethod
    def steepness(self) -> Float[Array, " axes"]:
        """How sharply any block can fall along each axis."""


def _largest(slopes: Float[Array, "blocks rows axes"], counted: Array) -> Float[Array, " axes"]:
    return jnp.where(counted[..., None], slopes, 0).max((0, 1))


class Measurements(AbstractFactor):
    family: AbstractFamily
    predictor: Linear
    values: Float[Array, "*blocks rows"]
    extra: Float[Array, "*blocks rows"]
    mask: Bool[Array, "*blocks rows"]
    is_random: bool = eqx.field(static=True)

    def log_density(self, points: Points) -> Array:
        m = self.predictor.at(points if self.is_random else points[:, :1])
        log_prob = self.family.log_prob(m, self.values[:, None], self.extra[:, None])
        total = linalg.total(linalg.once(jnp.where(self.mask[:, None], log_prob, 0)))
        return jnp.broadcast_to(total, points.shape[1:])

    def reach(self) -> Array:
        return gram(self._slopes(), self.mask)

    def steepness(self) -> Array:
        return _largest(jnp.abs(self._slopes()), self.mask)

    def _slopes(self) -> Array:
        return self.predictor.slopes * jnp.reshape(self.family.steepness, (-1, 1, 1))


class Occurrences(AbstractFactor):
    """The hazard at the times when its event happened."""

    log_hazard: LogHazard
    mask: Bool[Array, "*blocks rows"]

    def log_density(self, points: Points) -> Array:
        return linalg.total(jnp.where(self.mask[:, None], self.log_hazard.at(points), 0))

    def reach(self) -> Array:
        return self.log_hazard.reach(self.mask) / 100  # exposure sets the axes, where there is any

    def steepness(self) -> Array:
        return _largest(self.log_hazard.steepest(), self.mask)


class Exposure(AbstractFactor):
    """Time without an event. A block is a panel, and `steps` are 0 where a hazard does not run."""

    log_hazards: tuple[LogHazard, ...]
    steps: tuple[Float[Array, "*blocks nodes"], ...]
    is_polynomial: bool = eqx.field(static=True)

    def rates(self, points: Points) -> list[Float[Array, "nodes points"]]:
        """Each hazard, per width of the panel."""
        pairs = zip(self.log_hazards, self.steps, strict=True)
        return linalg.once([step[:, None] * capped_exp(rows.at(points)) for rows, step in pairs])

    def integral(self, rate: Float[Array, "nodes points"]) -> tuple[Array, Array]:
        """Over the panel, and its estimated error."""
        value, *highest = (linalg.dot(row.tolist(), rate) for row in WEIGHTS)
        size = linalg.dot(WEIGHTS[0].tolist(), jnp.abs(rate))
        return value, time_error(size, *highest, is_polynomial=self.is_polynomial)

    def log_density(self, points: Points) -> Array:
        return -self.integral(linalg.total(self.rates(points)))[0]

    def error(self, points: Points) -> Array:
        return self.integral(linalg.total(self.rates(points)))[1]

    def reach(self) -> Array:
        pairs = zip(self.log_hazards, self.steps, strict=True)
        return linalg.total(rows.reach(step > 0) for rows, step in pairs)

    def steepness(self) -> Array:
        pairs = zip(self.log_hazards, self.steps, strict=True)
        return jnp.stack([_largest(rows.steepest(), step > 0) for rows, step in pairs]).max(0)


class Blocks(eqx.Module):
    """A factor, and how many of its blocks anyone in the batch uses. None takes them all."""

    factor: Any
    used: Int[Array, ""] | None

    @staticmethod
    def of(factor: AbstractFactor, used: Array, splits: Splits) -> "Blocks":
        is_single = len(jax.tree.leaves(factor)[0]) == 1
        return Blocks(
            factor, jax.lax.pmax(used, PATIENTS) if splits.skips and not is_single else None
        )

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.factor)[0])

    def fold(self, step: Callable[[Any, Any, State], State], state: State) -> State:
        """`state = step(index, block, state)` for each block in turn."""

        def advance(index: Any, state: State) -> State:
            return step(index, jax.tree.map(lambda x: x[index], self.factor), state)

        if len(self) == 1:
            return advance(0, state)
        return jax.lax.fori_loop(0, len(self) if self.used is None else self.used, advance, state)


def add_up(factors: Sequence[Blocks], each: Callable[[Any], State], start: State) -> State:
    """Adds `each(block)` to `start`, for every block of every factor."""
    for blocks in factors:
        start = blocks.fold(lambda _, block, sums: jax.tree.map(jnp.add, sums, each(block)), start)
    return start


def exposure(
    model: Model, hazards: Sequence[Hazard], patient: Patients, panels: Panels, splits: Splits
) -> Blocks:
    """The hazards are the model's first few. Each runs only from its start time."""
    steps = [
        panels.steps
        if start_time is None
        else panels.steps * (panels.edges[:-1, None] >= start_time)
        for start_time in compute_start_times(model, hazards, patient)
    ]
    log_hazards = tuple(LogHazard.of(model, hazard, patient, panels.times) for hazard in hazards)
    factor = Exposure(log_hazards, tuple(steps), is_polynomial(model, hazards))
    return Blocks.of(factor, panels.used, splits)


def history(model: Model, patient: Patients, end: Array, splits: Splits) -> list[Blocks]:
    """The factors of what was seen up to `end`, with no event by then."""
    measurements = (_measurements(model, k, patient, splits) for k in model.family_markers)
    return [*event_history(model, patient, end, splits), *measurements]


def event_history(model: Model, patient: Patients, end: Array, splits: Splits) -> list[Blocks]:
    panels = panels_for(model, model.hazards, patient, (jnp.zeros_like(end), end), splits)
    factors = [exposure(model, model.hazards, patient, panels, splits)]
    for hazard, times in zip(model.recurrent, patient.recurrences, strict=True):
        start_time = model.compute_start_time(hazard, patient.entry, is_recurrent=True)
        mask = jnp.greater(times, 0 if start_time is None else start_time) & (end >= times)
        factors.append(occurrences(model, hazard, patient, jnp.asarray(times), mask, splits))
    return factors


def occurrences(
    model: Model, hazard: Hazard, patient: Patients, times: Array, mask: Array, splits: Splits
) -> Blocks:
    mask, times = _in_blocks(mask), _in_blocks(times)
    log_hazard = LogHazard.of(model, hazard, patient, jnp.where(mask, times, 1))
    return Blocks.of(Occurrences(_masked(log_hazard, mask), mask), _n_used(mask), splits)


def _measurements(model: Model, k: int, patient: Patients, splits: Splits) -> Blocks:
    visits = patient.visits[k]
    times, covariates = jnp.where(visits.mask, visits.times, 1), patient.covariates_for(visits)
    predictor = Linear.of(Link(k).terms(model.markers), model.n_effects, times, covariates)
    predictor, mask = jax.tree.map(_in_blocks, (predictor, jnp.asarray(visits.mask)))
    values, extra = (_in_blocks(x, "edge") for x in visits.filled())
    marker = model.family_markers[k]
    family = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(mask), *x.shape)), marker.family)
    predictor = _masked(predictor, mask)
    factor = Measurements(family, predictor, values, extra, mask, bool(marker.random))
    return Blocks.of(factor, _n_used(mask), splits)


def _in_blocks(rows: Array, mode: str = "constant") -> Array:
    size = min(ROWS, max(1, len(rows)))
    widths = [(0, -len(rows) % size if len(rows) else 1), *[(0, 0)] * (rows.ndim - 1)]
    return jnp.pad(rows, widths, mode if len(rows) else "constant").reshape(
        -1, size, *rows.shape[1:]
    )


def _masked(rows: Any, mask: Bool[Array, "blocks rows"]) -> Any:
    """Zeros in masked rows, so that nothing in them can overflow."""
    return jax.tree.map(lambda x: jnp.where(jnp.expand_dims(mask, range(2, x.ndim)), x, 0), rows)


def _n_used(mask: Bool[Array, "blocks rows"]) -> Int[Array, ""]:
    return jnp.where(mask.any(1), jnp.arange(1, len(mask) + 1, dtype=jnp.int32), 0).max()
