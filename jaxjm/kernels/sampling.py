"""Draws from the model. Each row has its own key, so no draw depends on the rest of the batch."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxjm.kernels.densities import cumulative_hazard
from jaxjm.kernels.hazard import Hazard
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients
from jaxjm.kernels.visits import Visits

TIME_NODES = 48
MAX_STEPS = 100
TOLERANCE = 1e-12  # in log time


def sample_patients(
    model: Model, keys: PRNGKeyArray, patients: Patients, end: Float[Array, " patients"]
) -> tuple[Float[Array, "effects patients"], Float[Array, "events patients"]]:
    """Random effects, and when each event would come: infinite if not by `end`, NaN on failure."""
    for_effects, for_events = jax.vmap(jax.random.split, out_axes=1)(keys)
    b = jax.vmap(model.effects.sample)(for_effects, jnp.asarray(patients.covariates))
    draw = partial(jax.random.exponential, shape=(len(model.events),), dtype=end.dtype)
    times = (
        _first_passage(_hazard_until(model, event, patients, b), threshold, end)
        for event, threshold in zip(
            model.events, jax.vmap(draw, out_axes=1)(for_events), strict=True
        )
    )
    return b.T, jnp.stack(list(times))


def expected_recurrences(
    k: int, model: Model, keys: PRNGKeyArray, patients: Patients, b: Array, ends: Array
) -> Float[Array, "2 patients"]:
    """The cumulative intensity of recurrent event k, at the two `ends` of each patient."""
    return jax.lax.map(_hazard_until(model, model.recurrent[k], patients, b), ends.T)


def time_of_recurrence(
    k: int, model: Model, keys: PRNGKeyArray, patients: Patients, b: Array, level: Array, end: Array
) -> Float[Array, " patients"]:
    """When the cumulative intensity of recurrent event k reaches each level."""
    return _first_passage(_hazard_until(model, model.recurrent[k], patients, b), level, end)


def sample_markers(
    model: Model,
    keys: PRNGKeyArray,
    patients: Patients,
    b: Float[Array, "visits effects"],
    times: Float[Array, " visits"],
    extra: Float[Array, "visits markers"],
) -> Float[Array, "markers visits"]:
    """Without any serial process. `patients` has a row for each visit."""

    def one_visit(
        key: PRNGKeyArray, patient: Patients, b: Array, time: Array, extra: Array
    ) -> Array:
        keys, covariates = jax.random.split(key, len(model.markers)), patient.covariates_at(time)
        parts = zip(model.markers, keys, model.effect_slices, extra[:, None], strict=True)
        return jnp.concatenate(
            [m.sample(k, b[own], Visits(time, time, True, x), covariates) for m, k, own, x in parts]
        )

    return jax.vmap(one_visit, out_axes=1)(keys, patients, b, times[:, None], extra)


def _hazard_until(model: Model, hazard: Hazard, patients: Patients, b: Array) -> Callable:
    return partial(cumulative_hazard, model, hazard, patients, b, time_nodes=TIME_NODES)


def _first_passage(
    hazard_until: Callable[[Array], Array], threshold: Array, end: Array
) -> Float[Array, " patients"]:
    """When the cumulative hazard reaches the threshold: Newton steps in log time, in a bracket."""

    def excess(log_time: Array) -> Array:
        return jnp.log(hazard_until(jnp.exp(log_time)) / threshold)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, lower, upper, done, n_steps = state
        value, slope = jax.jvp(excess, (x,), (jnp.ones_like(x),))
        lower, upper = jnp.where(value < 0, x, lower), jnp.where(value < 0, upper, x)
        newton = x - value / slope
        # Bisecting now and then keeps Newton's method from creeping.
        trusted = (lower <= newton) & (newton <= upper) & ((n_steps < 12) | (n_steps % 2 == 0))
        moved = jnp.where(done, x, jnp.where(trusted, newton, (lower + upper) / 2))
        return moved, lower, upper, jnp.abs(moved - x) < TOLERANCE, n_steps + 1

    last = jnp.log(end)
    at_end = excess(last)
    earliest = jnp.full_like(last, jnp.log(jnp.finfo(last.dtype).tiny) / 2)
    start: tuple[Array, ...] = (last, earliest, last, ~(at_end > 0), jnp.zeros((), jnp.int32))
    x, *_ = jax.lax.while_loop(lambda s: ~s[3].all() & (s[4] < MAX_STEPS), advance, start)
    time = jnp.where(at_end > 0, jnp.minimum(jnp.exp(x), end), jnp.inf)
    return jnp.where(jnp.isnan(at_end), jnp.nan, time)
