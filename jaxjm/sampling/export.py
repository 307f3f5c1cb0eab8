"""Draws for ArviZ, which is an optional extra."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jaxjm.sampling.result import Sampling

if TYPE_CHECKING:
    from jaxjm.sampling.criteria import Pointwise


def to_arviz(
    chains: Float[np.ndarray, "chains draws parameters"],
    names: list[str],
    sampling: Sampling,
    pointwise: "Pointwise | None",
) -> Any:
    try:
        import arviz
    except ModuleNotFoundError as error:
        raise ImportError("to_arviz needs ArviZ. Install jaxjm with its extra [arviz].") from error

    shape = chains.shape[:2]
    diverging = np.isin(np.arange(np.prod(shape)), sampling.divergences).reshape(shape)
    groups: dict[str, Any] = {
        "posterior": {"parameters": chains.copy()},
        "sample_stats": {"diverging": diverging},
    }
    coords, dims = {"parameter": names}, {"parameters": ["parameter"]}
    if pointwise is not None:
        repeated = np.repeat(pointwise.log_likelihoods, pointwise.study.weights.astype(int), axis=0)
        groups["log_likelihood"], dims["record"] = (
            {"record": repeated.T.reshape(*shape, -1)},
            ["patient"],
        )
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, coords=coords, dims=dims)
    return arviz.from_dict(groups, coords=coords, dims=dims)
