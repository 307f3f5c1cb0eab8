"""A cohort's marginal log-likelihood, as a pure function of the parameters."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxjm import kernels
from jaxjm.design.conversion import as_floats, to_model, to_parameters
from jaxjm.design.parameters import Parameters, conform
from jaxjm.design.records import Study
from jaxjm.execution.forking import require_usable_backend
from jaxjm.execution.tiles import tile_size, tiling_for
from jaxjm.fitting.start import coordinates_for
from jaxjm.kernels.ladders import block_width
from jaxjm.kernels.linalg import at_full_precision, total
from jaxjm.kernels.records import Records
from jaxjm.kernels.rules import TIME_NODES
from jaxjm.predictor import Predictor

Nodes = int | tuple[int, ...] | None


class LogLikelihood:
    """A cohort's marginal log-likelihood, which composes with `jit`, `grad` and `vmap`.

    `JointModel.log_likelihood` makes one. Call it with the nested dictionary of `with_parameters`,
    for a scalar in JAX's present precision.
    """

    def __init__(self, study: Study, nodes: Nodes = None, time_nodes: int = TIME_NODES) -> None:
        self._design, self._coordinates = study.design, coordinates_for(study)
        self._rule = {"nodes": nodes, "time_nodes": time_nodes}
        origin, widths = self._coordinates.origin, study.widths
        self._template = to_parameters(study.design, origin, as_floats)
        size = tile_size(block_width(origin))
        self._groups = [_tiled(study, np.flatnonzero(widths == x), size) for x in np.unique(widths)]

    def __call__(self, parameters: Mapping[str, Any]) -> Float[Array, ""]:
        require_usable_backend()
        given = conform(parameters, self._template, partial(jnp.asarray, dtype=float))
        model = to_model(self._design, given, jnp.asarray)
        return total(_total(model, *group, **self._rule) for group in self._groups)

    @property
    def start(self) -> Float[np.ndarray, " free"]:
        """Starting values, in the coordinates that `constrain` takes."""
        return self._coordinates.start(0)

    @at_full_precision
    def constrain(self, free: Float[Array, " free"]) -> Parameters:
        """Valid parameters from any vector. It is scaled so that a step of 1 is a large one."""
        require_usable_backend()
        return to_parameters(self._design, self._coordinates.model(jnp.asarray(free)), jnp.asarray)

    def predictor(self, parameters: Mapping[str, Any]) -> Predictor:
        """The model with these parameters, and the levels and knots of this cohort."""
        return Predictor(self._design, parameters)


def _tiled(study: Study, rows: np.ndarray, size: int) -> tuple[Records, np.ndarray]:
    """Records and weights in tiles, which keep the memory small. Spare patients have weight 0."""
    size = min(tiling_for(size, 1, int(study.widths[rows[0]])).size, len(rows))
    slots = np.arange(-(-len(rows) // size) * size).reshape(-1, size)
    tiled = np.minimum(slots, len(rows) - 1)
    records = jax.tree.map(lambda x: x[tiled], study.take(rows))
    return records, study.weights[rows][tiled] * (slots < len(rows))


@partial(jax.jit, static_argnames=("nodes", "time_nodes"))
def _total(
    model: kernels.Model, records: Records, weights: Array, nodes: Nodes, time_nodes: int
) -> Float[Array, ""]:
    def tile(own: Records) -> Array:
        return kernels.marginal_log_likelihood(model, *own, nodes=nodes, time_nodes=time_nodes)

    return jnp.sum(weights * jax.lax.map(tile, records))
