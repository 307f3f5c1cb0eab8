"""How many rungs of each ladder a patient should climb, as one small number for each patient."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxjm.kernels.linalg import total

MAX_JUMP, MAX_TIME_JUMP = 4, 2
BASE = MAX_JUMP + 1

Decades = tuple[float, ...]
"""Of error that one rung removes, on each ladder. The last is that of time."""


def encode_jumps(
    errors: Float[Array, "sources patients"], decades: Decades
) -> Int[Array, " patients"]:
    """`errors` are in tolerances. The largest source climbs, and so does any past its share."""
    excess, dtype = errors * len(decades), np.min_scalar_type(BASE ** len(decades))
    excess = jnp.where(excess >= jnp.minimum(1, excess.max(0))[None], jnp.maximum(excess, 1.01), 1)
    longest = [*[MAX_JUMP] * (len(decades) - 1), MAX_TIME_JUMP]
    return total(
        (excess[k] > 10 ** (jump * decades[k])).astype(dtype) * dtype.type(BASE**k)
        for k, most in enumerate(longest)
        for jump in range(most)
    )


def decode_jumps(code: int, n_ladders: int) -> Int[np.ndarray, " ladders"]:
    return int(code) // BASE ** np.arange(n_ladders) % BASE
