"""Each event's probability after the landmark, summed over weighted points."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxjm.kernels import linalg
from jaxjm.kernels.estimate import Sums
from jaxjm.kernels.general.factors import Blocks, Exposure, exposure
from jaxjm.kernels.general.panels import WEIGHTS, Splits, panels_for, running_weights
from jaxjm.kernels.general.rows import Points
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients


class Totals(NamedTuple):
    """Sums over points: of the integrand, and then of that times each event's chance in each panel.

    `tested` weights them by each of some tests, of which the first is the rule's weights. `errors`
    weights them by that and the past's error, and ends with the panel's own.
    """

    tested: Float[Array, "1+panels events tests"]
    errors: Float[Array, "1+panels events+1"]


class Future(NamedTuple):
    """The events' hazards after the landmark, and how many panels each horizon takes in."""

    blocks: Blocks
    n_panels: Int[Array, " horizons"]

    @staticmethod
    def of(model: Model, patient: Patients, times: Array, splits: Splits) -> "Future":
        ends = (times[0], times[-1])
        panels = panels_for(model, model.events, patient, ends, splits, [times[1:-1]])
        n_panels = jnp.searchsorted(panels.edges, times[1:], method="scan_unrolled")
        return Future(exposure(model, model.events, patient, panels, splits), n_panels)

    def totals(
        self,
        points: Points,
        integrand: Array,
        past_error: Array,
        tests: Float[Array, "tests points"],
    ) -> Totals:
        def summed(values: Float[Array, "rows points"], error: Array) -> Totals:
            # One product with a matrix that all patients share is much faster than many sums.
            errors = jax.lax.stop_gradient(
                jnp.concatenate([values * past_error[None], error[None]])
            )
            by_test = linalg.dense(values, tests.T)
            return Totals(by_test, linalg.dense(errors, tests[0]))

        def step(
            index: Array, panel: Exposure, state: tuple[Array, Totals]
        ) -> tuple[Array, Totals]:
            alive, found = state
            left, falls, error = _across(panel, points)
            own = summed(alive[None] * falls, alive * error)
            store = partial(jax.lax.dynamic_update_index_in_dim, index=index + 1, axis=0)
            return alive * left, jax.tree.map(store, found, own)

        whole = summed(jnp.repeat(integrand[None], len(self.blocks.factor.steps), 0), 0 * integrand)
        padding = ((0, len(self.blocks)), (0, 0), (0, 0))
        start = Totals(*(jnp.pad(x[None], padding[: x.ndim + 1]) for x in whole))
        return self.blocks.fold(step, (integrand, start))[1]

    def risks(self, points: Points) -> Float[Array, "events*horizons points"]:
        """Given the random effects at each point."""

        def step(index: Array, panel: Exposure, state: tuple[Array, Array]) -> tuple[Array, Array]:
            (alive, found), (left, falls, _) = state, _across(panel, points)
            counted = (index < self.n_panels)[None, :, None]
            return alive * left, found + jnp.where(counted, (alive[None] * falls)[:, None], 0)

        shape = (len(self.blocks.factor.steps), len(self.n_panels), points.shape[1])
        start = (jnp.ones_like(points[0]), jnp.zeros(shape, points.dtype))
        return self.blocks.fold(step, start)[1].reshape(-1, shape[-1])

    def zeros(self, n_tests: int, dtype: Any) -> Totals:
        n_panels, n_events = len(self.blocks), len(self.blocks.factor.steps)
        shapes = (n_panels + 1, n_events, n_tests), (n_panels + 1, n_events + 1)
        return Totals(*(jnp.zeros(shape, dtype) for shape in shapes))

    def sums(self, totals: Totals) -> Sums:
        """Its rows are the landmark, and then each horizon for each event in turn.

        The tests after the first give the changes.
        """
        past, later = totals.errors[:, :-1, None], totals.errors[:, -1:, None]
        table = jnp.concatenate([totals.tested, past, -jnp.broadcast_to(later, past.shape)], -1)
        left = table[0][None] - jnp.cumsum(table.at[0].set(0), axis=0)[self.n_panels]
        rows = jnp.concatenate([table[0, :1], left.swapaxes(0, 1).reshape(-1, table.shape[-1])])
        survival, *changes, past, future = rows.T[..., None]
        return Sums(survival, past, future, tuple(changes))


def _across(panel: Exposure, points: Points) -> tuple[Array, Float[Array, "events points"], Array]:
    """The chance of surviving a panel, that of each event in it, and a bound on their errors."""
    rates = panel.rates(points)
    total = linalg.total(rates)
    hazard, error = panel.integral(total)
    left = jnp.exp(-hazard)
    if len(rates) == 1:
        return left, 1 - left[None], left * error
    # The causes share out the fall in survival, so that all the probabilities add up to 1.
    running = linalg.dense(jnp.asarray(running_weights(), total.dtype), total)
    alive = jnp.exp(jnp.minimum(running[:1] - running, 0))
    parts = [linalg.dot(WEIGHTS[0].tolist(), rate * alive) for rate in rates]
    whole = linalg.total(parts)
    inverse = 1 / jnp.where(whole > 0, whole, 1)
    shares = jnp.stack(parts) * inverse[None]
    uneven = (rate - share[None] * total for rate, share in zip(rates[1:], shares[1:], strict=True))
    share_error = linalg.total(panel.integral(part * alive)[1] for part in uneven) * inverse
    return left, shares * (1 - left[None]), left * error + (1 - left) * share_error
