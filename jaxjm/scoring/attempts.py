"""One attempt at some patients' risks, on given rungs of a plan's ladders."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxjm.execution.cache import kept
from jaxjm.execution.devices import chosen_devices
from jaxjm.execution.ledgers import AbstractLedger, Rows, ledger_for
from jaxjm.execution.tiles import Kernel, Tiling, bound, tile_size, tiling_for
from jaxjm.kernels.beliefs import Belief, DiscreteBelief, condition
from jaxjm.kernels.estimate import Estimate
from jaxjm.kernels.general import risk as general_risk
from jaxjm.kernels.general.rules import point_block
from jaxjm.kernels.ladders import block_width
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients
from jaxjm.scoring.jumps import Decades, encode_jumps
from jaxjm.scoring.plans import Plan

GENERAL_ROUNDING = 256  # units in the last place
FEW_TIMES, FEW_EFFECTS = 16, 4  # up to which a kernel is light on memory


class Attempt(NamedTuple):
    """`settled` says whether the sources of error under control are within the tolerance."""

    risk: Float[Array, "risks patients"]
    error: Float[Array, "risks patients"]
    settled: Bool[Array, " patients"]


class Attempts(NamedTuple):
    """`ledger` keeps each patient's latest `Attempt`."""

    ledger: AbstractLedger
    kernel: Kernel
    shared: Any
    plan: Plan

    def on(self, rungs: tuple[int, ...], rows: Rows | None) -> Int[np.ndarray, " rows"]:
        """Scores those rows, or everyone, and gives the code of each one's jumps."""
        tolerance = np.asarray(self.plan.tolerance, self.plan.dtype)
        shared = (self.shared, rules_on_device(self.plan, rungs), tolerance)
        return self.ledger.run(self.kernel, shared, rows)


def attempts_for(
    model: Model, patients: Patients, times: Float[np.ndarray, "times #patients"], plan: Plan
) -> Attempts:
    decades = tuple(ladder.decades for ladder in plan.ladders)
    return (_conjugate if plan.is_conjugate else _general)(model, patients, times, plan, decades)


def _conjugate(
    model: Model, patients: Patients, times: np.ndarray, plan: Plan, decades: Decades
) -> Attempts:
    """The visits collapse once, for all the attempts."""
    beliefs, size = _beliefs(model, patients, times[0], plan.dtype), tile_size(block_width(model))
    model, times = _cast(model, plan.dtype), times.astype(plan.dtype)
    common, own = (times, None) if times.shape[1] == 1 else (None, times)
    per_call, is_light = max(1, min(2**15 // len(times) // size, 64)), len(times) <= FEW_TIMES
    entry = patients.entry if model.is_conditional else None
    entries = jax.tree.map(lambda x: x.astype(plan.dtype).T, entry)
    ledger = ledger_for((beliefs, own, entries), Tiling(size, per_call, -1, is_light))
    kernel = bound(_conjugate_kernel, plan.method.estimate, decades)
    return Attempts(ledger, kernel, (model, common), plan)


def _general(
    model: Model, patients: Patients, times: np.ndarray, plan: Plan, decades: Decades
) -> Attempts:
    records = (patients, _for_each(patients, times.T))
    ledger = ledger_for(records, tiling_of_records(model, patients, len(times)))
    kernel = bound(_general_kernel, plan.method.general, decades, plan.dtype)
    return Attempts(ledger, kernel, model, plan)


def tiling_of_records(model: Model, patients: Patients, n_times: int) -> Tiling:
    """For a kernel that takes the records as they are."""
    n_rows = max(n_times, *(np.shape(leaf)[1] for leaf in jax.tree.leaves(patients.visits)))
    width = block_width(model) if model.is_conjugate else max(32, point_block(model.n_axes))
    return tiling_for(tile_size(width), 32, n_rows)


def _for_each(patients: Patients, values: Float[np.ndarray, "#patients ..."]) -> Any:
    """Repeated where the patients' own arrays are."""
    arrays: Any = patients.covariates
    return arrays.__array_namespace__().broadcast_to(values, (len(arrays), *values.shape[1:]))


def _beliefs(model: Model, patients: Patients, landmark: np.ndarray, dtype: np.dtype) -> Belief:
    """Visits collapse in float64 whatever the precision: it is cheap, and prone to cancellation."""
    n_visits = max(1, sum(np.shape(visits.mask)[-1] for visits in patients.visits))
    size = tile_size(n_visits // 4)
    tiling = Tiling(size, max(1, 2**16 // (size * n_visits)), 0, model.n_effects <= FEW_EFFECTS)
    ledger = ledger_for((patients, _for_each(patients, landmark)), tiling)
    ledger.run(_condition, model)
    return _cast(ledger.kept, dtype)


def _condition(model: Model, batch: tuple[Patients, Array]) -> tuple[Belief, None]:
    patients, landmark = batch
    return condition(model, patients.until(landmark)), None


def _conjugate_kernel(
    estimate: Callable, decades: Decades, shared: Any, batch: Any
) -> tuple[Attempt, Array]:
    ((model, common), (nodes, time_rule), tolerance), (belief, own, entries) = shared, batch
    timeline = model.timeline(model.events[0], time_rule, None if entries is None else entries.T)
    found = estimate(belief, timeline, common if own is None else own, nodes)
    return _judged(found, _rounding_error(belief)[None], tolerance, decades)


def _general_kernel(
    method: Callable, decades: Decades, dtype: np.dtype, shared: Any, batch: Any
) -> tuple[Attempt, Array]:
    (model, rules, tolerance), (patients, times) = shared, batch
    seen = patients.until(times[:, 0])
    found = general_risk.estimate(method, model, seen, times.T, rules, dtype)
    return _judged(found, GENERAL_ROUNDING * float(np.finfo(dtype).eps), tolerance, decades)


def _judged(
    estimate: Estimate, rounding: Array | float, tolerance: Array, decades: Decades
) -> tuple[Attempt, Int[Array, " patients"]]:
    risk, errors = estimate
    controlled = errors[-len(decades) :]
    worst = jnp.where(jnp.isnan(risk), jnp.nan, controlled.sum(0) + rounding).max(0)
    jumps = encode_jumps(controlled.max(1) / tolerance, decades)
    attempt = Attempt(risk, errors.sum(0) + rounding, worst <= tolerance)
    return attempt, jnp.where(worst > tolerance, jumps, 0)


def _rounding_error(belief: Belief) -> Float[Array, " patients"]:
    """Rounding in the log hazard, which grows with its level, and in the sums."""
    level = (
        jnp.abs(belief.curves[-1]).min(0) if isinstance(belief, DiscreteBelief) else belief.mean[-1]
    )
    return jnp.finfo(level.dtype).eps * (32 + jnp.abs(level))


def rules_on_device(plan: Plan, rungs: tuple[int, ...]) -> Any:
    return _rules_on_device(plan, rungs, chosen_devices())


@lru_cache(maxsize=256)
def _rules_on_device(plan: Plan, rungs: tuple[int, ...], device: object) -> Any:
    # A grid needs SciPy, which is slow to import. A fixed rule's draws could fill the cache.
    rules = kept(plan.rules, rungs) if plan.adaptive else plan.rules(rungs)
    return jax.device_put(_cast(rules, plan.dtype))


def _cast(tree: Any, dtype: np.dtype) -> Any:
    def cast(leaf: Any) -> Any:
        return leaf if leaf.dtype == dtype or leaf.dtype.kind != "f" else leaf.astype(dtype)

    return jax.tree.map(cast, tree)
