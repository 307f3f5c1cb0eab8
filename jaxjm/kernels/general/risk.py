"""Risks under a general model, by each method, with their errors by source.

The sources are the method's own, then the scale of Student-t effects, then time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxjm.kernels import linalg
from jaxjm.kernels.effects import StudentEffects
from jaxjm.kernels.estimate import Estimate, Sums, over_replicates
from jaxjm.kernels.general.factors import PATIENTS, Blocks, history
from jaxjm.kernels.general.frame import Frame, Seen, exact_mode
from jaxjm.kernels.general.incidence import Future, Totals
from jaxjm.kernels.general.rows import as_points, mapped
from jaxjm.kernels.general.rules import Points, Rules, component_of, mix
from jaxjm.kernels.grid_error import grid_errors
from jaxjm.kernels.model import Model
from jaxjm.kernels.records import Patients
from jaxjm.kernels.rules import Coverage, Rule

SAMPLING_STRETCH = 0.15  # a proposal needs heavier tails than the posterior's
# Of what a sparse grid's last level but one changed. It guards against luck in the last.
EARLIER_SHARE = 0.1
END_SHARE = 0.3  # of the weight at the ends of the scale's range, which counts as error


class Problem(NamedTuple):
    """One patient under one component of the mixture, as functions of the directions seen."""

    model: Model
    seen: Seen
    past: list[Blocks]
    future: Future


Method = Callable[[Problem, Any], tuple[Array, Estimate]]
"""The log of the integral, and the estimate with a last axis of one patient."""


def estimate(
    method: Method,
    model: Model,
    patients: Patients,
    times: Float[Array, "times #patients"],
    rules: Rules,
    dtype: Any,
) -> Estimate:
    """From `times[0]` to each later time, for each event in turn. It integrates in `dtype`."""

    def component(problem: Problem, _: Patients, node: Any) -> tuple[Array, Any]:
        parts = jax.tree.map(
            lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, problem[1:]
        )
        log_integral, found = method(Problem(model, *parts), rules.nodes)
        risk, errors = (x[..., 0].astype(times.dtype) for x in found)
        waves = _waves(node, risk) if isinstance(model.effects, StudentEffects) else None
        return log_integral, (Estimate(risk, jnp.minimum(errors, 1)), waves)

    (risk, errors), waves = over_problems(component, model, patients, times, rules)[1]
    if waves is not None:
        errors = jnp.concatenate([errors[:-1], _scale_error(waves)[None], errors[-1:]])
    return Estimate(risk, errors)


def over_problems(
    solve: Callable[[Problem, Patients, Any], tuple[Array, Any]],
    model: Model,
    patients: Patients,
    times: Float[Array, "times #patients"],
    rules: Rules,
) -> tuple[Float[Array, " patients"], Any]:
    """Each patient's log evidence, and their posterior mean over the mixture of what is found.

    `solve(problem, patient, node)` gives the log of the problem's integral, and what it found.
    """

    def one(patient: Patients, times: Array) -> tuple[Array, Any]:
        past = history(model, patient, times[0], rules.splits)
        future = Future.of(model, patient, times, rules.splits)

        def component(node: Any) -> tuple[Array, Any]:
            seen = Seen.by(model, patient, [*past, future.blocks], component_of(node))
            problem = Problem(model, seen, *mapped((past, future), seen.mean, seen.root))
            log_integral, found = solve(problem, patient, node)
            return seen.log_density + log_integral, found

        return mix(rules.mixture, component, times.dtype)

    times = jnp.broadcast_to(times, (len(times), jnp.shape(patients.covariates)[0]))
    return jax.vmap(one, (0, 1), -1, axis_name=PATIENTS)(patients, times)


def on_grid(problem: Problem, nodes: Points) -> tuple[Array, Estimate]:
    assert nodes.coverage is not None
    frame, future = framed(problem)
    n = jnp.size(nodes.coverage.reach)  # the axes of the product grid

    def block(x: Array, weights: Array) -> Totals:
        tests = jnp.concatenate([weights[:1] * as_points(x[:n]), weights[1:]])

        def along(direction: Array) -> tuple[Totals, Totals]:
            move = jnp.broadcast_to(direction[:, None], x.shape)
            return jax.jvp(lambda moved: future.totals(*frame.weigh(moved), tests), (x,), (move,))

        plain, slopes = jax.vmap(along, out_axes=(None, 0))(jnp.eye(n, len(x), dtype=x.dtype))
        # With F the integrand, the sums of dF/dx and of x dF/dx for each axis x in turn.
        moves = jnp.stack([slopes.tested[j, ..., k] for j in range(n) for k in (0, 1 + j)], -1)
        parts = [plain.tested[..., :1], moves, plain.tested[..., 1 + n :]]
        return plain._replace(tested=jnp.concatenate(parts, -1))

    zeros = future.zeros(2 * n + jnp.shape(nodes.rule.weights)[1], frame.root.dtype)
    sums = future.sums(nodes.rule.sum(block, zeros))
    return concluded(frame, sums, _grid_errors(frame, future, sums, nodes.coverage))


def _grid_errors(frame: Frame, future: Future, sums: Sums, coverage: Coverage) -> Array:
    """For each axis of the product grid, and then for any sparse grid."""
    n, factors = jnp.size(coverage.reach), jax.lax.stop_gradient([*frame.factors, future.blocks])
    steepness = jnp.stack([blocks.factor.steepness() for blocks in factors]).max(0)
    precision = jnp.minimum((frame.root**2).sum(0), 1)
    moves, levels = sums._replace(changes=sums.changes[: 2 * n]), sums.changes[2 * n :]
    errors = grid_errors(moves, coverage, steepness[:n, None], precision[:n, None])
    if not levels:
        return errors
    last, before = (jnp.abs(sums.effect_of(change)) for change in levels)
    return jnp.concatenate([errors, (last + EARLIER_SHARE * before)[None]])


def by_sampling(problem: Problem, nodes: Rule) -> tuple[Array, Estimate]:
    frame, future = framed(problem, SAMPLING_STRETCH)

    def block(x: Array, log_weights: Array) -> Totals:
        return future.totals(*frame.weigh(x), jnp.exp(log_weights + linalg.dot(x, x) / 2)[None])

    zeros = future.zeros(1, frame.root.dtype)
    sums, error = over_replicates(lambda rule: future.sums(rule.sum(block, zeros)), nodes)
    return concluded(frame, sums, error[None])


def at_mode(problem: Problem, nodes: None) -> tuple[Array, Estimate]:
    mode, future = exact_mode(problem.model, problem.past, problem.seen.reach[0]), problem.future
    one = jnp.ones_like(mode.hazard)[None]
    sums = future.sums(future.totals(as_points(mode.centre[:, None]), one, 0 * one, one[None]))
    sums = sums._replace(future=sums.future + mode.hazard_error * (1 - sums.survival))
    return mode.log_survival, sums.estimate(sums.unknown_error, mode.converged[None])


def by_laplace(problem: Problem, nodes: None) -> tuple[Array, Estimate]:
    """For one event."""
    later, like = problem.future.blocks, problem.seen.reach[0]

    def until(n_panels: Array) -> tuple[Array, Array, Array]:
        steps = (later.factor.steps[0] * (jnp.arange(len(later)) < n_panels)[:, None],)
        cut = eqx.tree_at(lambda blocks: blocks.factor.steps, later, steps)
        mode = exact_mode(problem.model, [*problem.past, cut], like)
        return mode.log_survival[None], mode.hazard_error[None], mode.converged[None]

    log_survival, error, converged = jax.lax.map(until, jnp.pad(problem.future.n_panels, (1, 0)))
    return log_survival[0, 0], Sums.laplace(log_survival, error, converged)


def framed(problem: Problem, stretch: float = 0) -> tuple[Frame, Future]:
    frame = Frame.at(problem.model, problem.seen, problem.past, stretch)
    return frame, mapped(problem.future, frame.centre, frame.root)


def concluded(frame: Frame, sums: Sums, errors: Array) -> tuple[Array, Estimate]:
    log_integral = frame.log_scale + jnp.log(sums.survival[0, 0])
    return log_integral, sums.estimate(errors, frame.converged[None])


def _waves(node: Array, risk: Array) -> Float[Array, "waves powers risks"]:
    """1, waves with periods of two and three nodes, and the ends; each times powers of the risk."""
    _, position, is_end = node
    angle = 2 * jnp.pi / 3 * position
    waves = [
        jnp.ones_like(angle),
        jnp.cos(jnp.pi * position),
        jnp.cos(angle),
        jnp.sin(angle),
        is_end,
    ]
    powers = jnp.stack([jnp.ones_like(risk), risk, risk**2])
    return jax.lax.stop_gradient(jnp.stack([wave * powers for wave in waves]))


def _scale_error(
    means: Float[Array, "waves powers risks patients"],
) -> Float[Array, "risks patients"]:
    """The rule errs by the wave with a period of one node, extrapolated from the slower two."""
    risk = means[0, 1]
    spread = jnp.sqrt(jnp.maximum(means[0, 2] - risk**2, 1e-24))
    _, fast, cosine, sine, _ = means[:, 1] - risk[None] * means[:, 0]
    slow = jnp.hypot(cosine, sine)
    return fast**2 / spread + slow**3 / spread**2 + means[-1, 0] * (spread + END_SHARE * risk)
