"""The marginal likelihood of each patient's whole record, with its score, under any model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from jaxjm.errors import ArgumentError, require_count
from jaxjm.kernels import conjugate_likelihood
from jaxjm.kernels.batching import batch_shape, flatten, public_kernel
from jaxjm.kernels.effects import DiscreteEffects
from jaxjm.kernels.general import likelihood as general_likelihood
from jaxjm.kernels.ladders import Rung, default_rung, whole_record_rules
from jaxjm.kernels.linalg import at_full_precision
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Outcomes, Patients, Records
from jaxjm.kernels.rules import TIME_NODES


@public_kernel
def marginal_log_likelihood(
    model: Model,
    patients: Patients,
    outcomes: Outcomes,
    *,
    nodes: int | tuple[int, ...] | None = None,
    time_nodes: int = TIME_NODES,
) -> Float[Array, "*patients"]:
    """`log p(markers, recurrences, outcome | no event by entry)`, with all constants.

    Continuous random effects take `nodes` adaptive Gauss-Hermite nodes on each axis of the
    integral, or a count for each of those axes. The default is fine enough for sparse records.
    """
    shape = batch_shape(patients)
    flat = jax.tree.map(lambda x: flatten(x, shape, 1), patients)
    time = flatten(jnp.asarray(outcomes.time), shape, 0)
    events = flatten(jnp.asarray(outcomes.events), shape, 1)
    if events.shape[-1] != len(model.events):
        raise ArgumentError(f"events needs a last axis of {len(model.events)}, one for each event.")
    rules = whole_record_rules(model, _rung(model, nodes, time_nodes))
    records = (flat, Outcomes(time, events))
    # A custom derivative ignores values that the model's time functions and transforms close over,
    # unless they are made arguments.
    kernel, captured = jax.closure_convert(
        partial(log_likelihood_and_score, rules=rules), model, records
    )
    values = _log_likelihood(kernel, model, (records, *captured))
    for index, event in enumerate(model.events):
        if (start_time := model.compute_start_time(event, flat.entry)) is not None:
            values = jnp.where((events[:, index] != 0) & (time < start_time), -jnp.inf, values)
    return jnp.where(time >= 0, values, jnp.nan).reshape(shape)


def _rung(model: Model, nodes: int | tuple[int, ...] | None, time_nodes: int) -> Rung:
    if nodes is None:
        return default_rung(model, time_nodes)
    if isinstance(model.effects, DiscreteEffects):
        raise ArgumentError("Discrete random effects are summed exactly. Leave out nodes=.")
    counts = nodes if isinstance(nodes, tuple) else (nodes,) * model.n_axes
    if len(counts) != model.n_axes:
        raise ArgumentError(f"nodes must be one count, or {model.n_axes} of them, not {nodes}.")
    for count in counts:
        require_count("nodes", count, 2, 200)
    return Rung(counts, time_nodes)


def log_likelihood_and_score(
    model: Model, records: Records, rules: Any
) -> tuple[Float[Array, " patients"], Float[Array, "leaves patients"]]:
    """For a flat batch. The score's rows follow `ravel_pytree(model)`."""
    kernel = partial(_engine(model).log_likelihood_and_score, model, rules=rules)
    if model.is_conditional or records[0].entry is None:
        return kernel(records)
    both = jax.tree.map(lambda *pair: jnp.stack(pair), records, _at_entry(records))
    values, scores = jax.lax.map(kernel, both)  # a loop, so that it is compiled once
    return values[0] - values[1], scores[0] - scores[1]


def entry_log_likelihood_and_score(
    model: Model, records: Records, rules: Any
) -> tuple[Float[Array, " patients"], Float[Array, "leaves patients"]]:
    """Of having no event by entry, which is what marginal truncation divides by."""
    return _engine(model).log_likelihood_and_score(model, _at_entry(records), rules)


def effects_given_records(
    model: Model, records: Records, rules: Any
) -> tuple[Float[Array, "effects patients"], Float[Array, "effects effects patients"]]:
    """The posterior mean and covariance of `b`, given a flat batch's visits and outcomes."""
    return _engine(model).effects_given_records(model, records, rules)


def _engine(model: Model) -> Any:
    return conjugate_likelihood if model.is_conjugate else general_likelihood


def _at_entry(records: Records) -> Records:
    """Records that say only that there was no event by entry."""
    patients, outcomes = records
    visits, events = jax.tree.map(jnp.zeros_like, (patients.visits, outcomes.events))
    return replace(patients, visits=visits), Outcomes(jnp.asarray(patients.entry)[:, 0], events)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_likelihood(kernel: Callable, model: Model, inputs: tuple) -> Float[Array, " patients"]:
    """`inputs` are the records, and then the values that the model's functions close over."""
    return kernel(model, *inputs)[0]


@partial(_log_likelihood.defjvp, symbolic_zeros=True)
@at_full_precision
def _differential(kernel: Callable, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """By the score in the model's leaves, and by plain differentiation in the other inputs."""
    (model, inputs), (by_model, by_inputs) = primals, tangents
    value, score = kernel(model, *inputs)
    change = ravel_pytree(_filled(model, by_model))[0] @ score
    if not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(by_inputs)):
        change += jax.jvp(partial(kernel, model), inputs, _filled(inputs, by_inputs))[1][0]
    return value, change


def _filled(primals: Any, tangents: Any) -> Any:
    def fill(primal: Array, tangent: Any) -> Any:
        return zero_from_primal(primal) if isinstance(tangent, SymbolicZero) else tangent

    return jax.tree.map(fill, primals, tangents)
