"""The speed baseline: 9 x 9 adaptive Gauss-Hermite under `vmap`, as a competent JAX user writes it.

It is fixed to one model and one landmark, and does not control its error.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from benchmarks.cohorts import Scenario

LANDMARK, HORIZONS = 5.0, (1.0, 3.0, 5.0)


def padded(visits: pd.DataFrame, patients: pd.DataFrame) -> tuple[np.ndarray, ...]:
    visits = visits[(visits.t <= LANDMARK) & visits.id.isin(patients.id)]
    at = pd.Index(patients.id).get_indexer(visits.id), visits.groupby("id").cumcount().to_numpy()
    t, y, mask = np.zeros((3, len(patients), at[1].max() + 1))
    t[at], y[at], mask[at] = visits.t, visits.y, 1
    return t, y, mask, patients.trt.to_numpy(float), patients.age.to_numpy()


def time_rules(s: Scenario, n_past: int, n_future: int) -> tuple[np.ndarray, ...]:
    """Nodes and weights (baseline hazard folded in) up to the landmark, and between horizons."""
    x, w = np.polynomial.legendre.leggauss(n_past)
    past, past_w = LANDMARK * ((x + 1) / 2) ** 3, LANDMARK * 3 * ((x + 1) / 2) ** 2 * w / 2
    x, w = np.polynomial.legendre.leggauss(n_future)
    edges = LANDMARK + np.array([0, *HORIZONS])
    width = np.diff(edges)[:, None]
    future, future_w = edges[:-1, None] + width * (x + 1) / 2, width * w / 2
    return (
        past,
        past_w * s.shape * past ** (s.shape - 1),
        future,
        future_w * s.shape * future ** (s.shape - 1),
    )


def plain_vmap(s: Scenario, n_nodes: int = 9):
    past, past_w, future, future_w = time_rules(s, 15, 15)
    x, w = np.polynomial.hermite_e.hermegauss(n_nodes)
    z = np.stack(np.meshgrid(x, x), axis=-1).reshape(-1, 2)
    log_w = np.log(np.outer(w, w).ravel()) + 0.5 * (z**2).sum(axis=1)
    precision = np.linalg.inv(s.D)

    def one_patient(t, y, mask, trt, age):
        def marker(b, at):
            return s.beta[0] + b[0] + (s.beta[1] + s.beta[2] * trt + b[1]) * at

        def hazard(b, at):
            return jnp.exp(
                s.intercept + s.gamma[0] * trt + s.gamma[1] * age + s.alpha * marker(b, at)
            )

        def log_posterior(b):
            misfit = (mask * (y - marker(b, t)) ** 2).sum() / s.sigma**2
            return -0.5 * (b @ precision @ b + misfit) - hazard(b, past) @ past_w

        def newton(_, b):
            return b - jnp.linalg.solve(jax.hessian(log_posterior)(b), jax.grad(log_posterior)(b))

        def risk(b):
            return -jnp.expm1(-jnp.cumsum((hazard(b, future) * future_w).sum(axis=1)))

        mode = jax.lax.fori_loop(0, 8, newton, jnp.zeros(2))
        nodes = mode + z @ jnp.linalg.cholesky(jnp.linalg.inv(-jax.hessian(log_posterior)(mode))).T
        return jax.nn.softmax(jax.vmap(log_posterior)(nodes) + log_w) @ jax.vmap(risk)(nodes)

    return jax.vmap(one_patient)


def on_device(s: Scenario, arrays: tuple[np.ndarray, ...], chunk: int = 1024):
    """A function that scores `padded` arrays, already on the device, in float64."""
    with jax.enable_x64(True):
        chunks = [jnp.asarray(a.reshape(-1, chunk, *a.shape[1:])) for a in arrays]
    kernel = plain_vmap(s)
    run = jax.jit(lambda chunks: jax.lax.map(lambda c: kernel(*c), chunks))

    def risks() -> jax.Array:
        with jax.enable_x64(True):
            return run(chunks).block_until_ready()

    return risks


def compiled(s: Scenario, arrays: tuple[np.ndarray, ...], chunk: int = 1024):
    """The same, with the risks in a NumPy array."""
    risks = on_device(s, arrays, chunk)
    return lambda: np.asarray(risks()).reshape(len(arrays[0]), -1)
