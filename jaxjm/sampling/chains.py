"""Runs NumPyro's NUTS, with a chain on each processor core."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int
from numpyro.infer.hmc import hmc
from numpyro.infer.util import ParamInfo

from jaxjm.execution.devices import on_cpu
from jaxjm.execution.progress import Report
from jaxjm.execution.threads import map_in_threads
from jaxjm.execution.tiles import compiler_options
from jaxjm.sampling.program import Program
from jaxjm.sampling.sites import evaluate, hyper_coordinates
from jaxjm.sampling.transport import Transport

STEPS_PER_CALL, FIRST_STEP_SIZE = 25, 0.3
UNKNOWN_ENERGY = 1e30


class Tuning(NamedTuple):
    warmup: int
    target_accept: float
    adapts_mass: bool


class Steps(NamedTuple):
    leaves: Float[np.ndarray, "chains draws leaves"]
    diverged: Bool[np.ndarray, "chains draws"]
    n_leapfrogs: Int[np.ndarray, "chains draws"]


def run_chains(
    program: Program,
    transport: Transport,
    tuning: Tuning,
    shape: tuple[int, int],
    seed: int,
    report: Report,
) -> Steps:
    """`shape` counts the chains, and the draws that each keeps."""
    size, total = len(hyper_coordinates(program)), tuning.warmup + shape[1]
    generators = map(np.random.default_rng, np.random.SeedSequence(seed).spawn(shape[0]))
    states = [
        _begin(tuning, rng.normal(size=size), rng.integers(2**32, size=2, dtype=np.uint32))
        for rng in generators
    ]
    advance = partial(_compiled(on_cpu()), tuning, jax.device_put((program, transport)))
    found: list[Any] = []
    for done in range(0, total, STEPS_PER_CALL):
        report("Warming up" if done < tuning.warmup else "Sampling", done)
        results = list(map_in_threads(lambda x: jax.block_until_ready(advance(x)), states))
        states, steps = map(list, zip(*results, strict=True))
        found.append(jax.tree.map(lambda *chains: np.stack(chains), *steps))
    report("Sampling", total)
    return jax.tree.map(lambda *parts: np.hstack(parts)[:, tuning.warmup : total], *found)


def _potential(target: tuple[Program, Transport], z: Array) -> Array:
    """Any random effects come last in z."""
    (program, transport), n = target, np.size(target[1].mode)
    free, log_jacobian = transport(program.prior, z[:n])
    return -evaluate(program, jnp.append(free, z[n:])).log_density - log_jacobian


def _sampler(tuning: Tuning, z: Array, key: Array) -> tuple[Any, Callable[..., Any]]:
    """The first state's energy is too high, so it is left at once. That saves a compilation."""
    begin, step = hmc(potential_fn_gen=lambda target: partial(_potential, target))
    state = begin(
        ParamInfo(z, jnp.full((), UNKNOWN_ENERGY, z.dtype), jnp.zeros_like(z)),
        tuning.warmup,
        FIRST_STEP_SIZE,
        adapt_mass_matrix=tuning.adapts_mass,
        target_accept_prob=tuning.target_accept,
        model_args=(None,),
        rng_key=key,
    )
    return state, step


@partial(jax.jit, static_argnums=0)
def _begin(tuning: Tuning, z: Array, seed: Array) -> Any:
    state = _sampler(tuning, z, jax.random.wrap_key_data(seed, impl="threefry2x32"))[0]
    return jax.tree.map(lambda x: x.astype(x.dtype), state)  # weak types would compile twice


def _advance(tuning: Tuning, target: tuple[Program, Transport], state: Any) -> tuple[Any, Steps]:
    step = _sampler(tuning, state.z, state.rng_key)[1]

    def one(state: Any, _: None) -> tuple[Any, Steps]:
        state = step(state, (target,))
        free = target[1](target[0].prior, state.z[: np.size(target[1].mode)])[0]
        leaves = ravel_pytree(evaluate(target[0].prior, free).result)[0]
        return state, Steps(leaves, state.diverging, state.num_steps)  # type: ignore[arg-type]

    return jax.lax.scan(one, state, length=STEPS_PER_CALL)


@cache
def _compiled(for_cpu: bool) -> Callable[..., Any]:
    return jax.jit(_advance, static_argnums=0, compiler_options=compiler_options(for_cpu))
