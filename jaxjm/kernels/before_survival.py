"""Risks averaged over what the record alone says, as if surviving to the landmark said nothing."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import equinox as eqx
from jaxtyping import Array

from jaxjm.kernels.estimate import Estimate
from jaxjm.kernels.general.risk import Problem
from jaxjm.kernels.hazard import Timeline, clip_to_start
from jaxjm.kernels.methods import AbstractMethod


@dataclass(frozen=True)
class _BeforeSurvival(AbstractMethod):
    inner: AbstractMethod

    def nodes_for(self, n_axes: int) -> Any:
        return self.inner.nodes_for(n_axes)

    def general_nodes(self, n_axes: int) -> Any:
        return self.inner.general_nodes(n_axes)

    def estimate(self, belief: Any, timeline: Timeline, times: Array, nodes: Any) -> Estimate:  # type: ignore[override]
        since = replace(timeline, start_time=clip_to_start(times[0], timeline.start_time))
        return self.inner.estimate(belief, since, times, nodes)

    def general(self, problem: Problem, nodes: Any) -> tuple[Array, Estimate]:  # type: ignore[override]
        exposure, *others = problem.past
        n_events = len(problem.model.events)
        steps = tuple(step * (k >= n_events) for k, step in enumerate(exposure.factor.steps))
        exposure = eqx.tree_at(lambda blocks: blocks.factor.steps, exposure, steps)
        return self.inner.general(problem._replace(past=[exposure, *others]), nodes)


@cache
def before_survival(method: AbstractMethod) -> AbstractMethod:
    """The same object for equal methods, so that they share compiled kernels."""
    return _BeforeSurvival(method)
