"""The rules that are compared, each from its cheapest setting to its dearest."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxjm import kernels
from jaxjm.errors import ArgumentError
from jaxjm.kernels.groups import ByGroup
from jaxjm.kernels.rules import hermite_grid, hermite_nodes
from jaxjm.scoring.plans import Plan, make_plan

DEFAULT, AT_THE_PRIOR = "adaptive", "non-adaptive gauss-hermite"
NODES = (2, 3, 5, 7, 9, 15, 25, 41, 65, 101, 151)
DRAWS = tuple(4**k for k in range(3, 9))
MAX_PRIOR_NODES = 2**13


class Rule(NamedTuple):
    """`options` gives those of `predict` for a setting. It has none for the prior's grid."""

    unit: str
    settings: tuple[Any, ...]
    options: Callable[[Any], dict[str, Any]]


def _method(kind: Callable[..., Any], setting: Any) -> dict[str, Any]:
    return {"method": kind() if setting is None else kind(setting)}


RULES = {
    "plug-in": Rule("", (None,), partial(_method, kernels.PlugIn)),
    "laplace": Rule("", (None,), partial(_method, kernels.Laplace)),
    AT_THE_PRIOR: Rule("nodes", NODES, lambda _: {}),
    "gauss-hermite": Rule("nodes", NODES, partial(_method, kernels.GaussHermite)),
    DEFAULT: Rule("tolerance", (1e-2, 1e-3, 1e-4, 1e-5, 1e-6), lambda x: {"tolerance": x}),
    "monte-carlo": Rule("draws", DRAWS, partial(_method, kernels.MonteCarlo)),
    "quasi-monte-carlo": Rule("draws", DRAWS, partial(_method, kernels.QuasiMonteCarlo)),
    "nuts": Rule("draws", DRAWS[1:], partial(_method, kernels.NUTS)),
}


def prepared(
    model: kernels.Model, name: str, setting: Any, precision: str
) -> tuple[kernels.Model, Plan]:
    """An `ArgumentError` says why the rule does not apply."""
    options = RULES[name].options(setting)
    if name == AT_THE_PRIOR:
        model = _on_a_grid(model, setting)
    method = options.get("method", DEFAULT)
    return model, make_plan(model, options.get("tolerance"), method, precision)


def _on_a_grid(model: kernels.Model, n_nodes: int) -> kernels.Model:
    """One grid for all patients, placed by the prior, is a discrete distribution of effects."""
    effects, q = model.effects, model.n_effects
    is_one_normal = isinstance(effects, kernels.NormalEffects) and effects.means is None
    if not is_one_normal or isinstance(covariance := getattr(effects, "covariance", 0), ByGroup):
        raise ArgumentError("This rule needs one normal distribution of the effects for everyone.")
    if n_nodes**q > MAX_PRIOR_NODES:
        raise ArgumentError(f"{n_nodes**q:,} nodes are past the limit of {MAX_PRIOR_NODES:,}.")
    x, log_weights = hermite_grid([hermite_nodes(n_nodes, n_nodes)] * q)
    states: Any = (np.linalg.cholesky(covariance) @ x).T
    masses = np.exp(log_weights - (x**2).sum(0) / 2)
    return replace(model, effects=kernels.DiscreteEffects(states, masses))
