"""Each parameter under its name in a summary, and all of them as one vector in that order."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxjm import kernels
from jaxjm.design.conversion import Convert, as_plain, to_model, to_parameters
from jaxjm.design.layout import Design, Groups
from jaxjm.design.parameters import Parameters


class Entry(NamedTuple):
    """One estimated number. `kind` is "marker", "effects", "event" or "baseline"."""

    name: str
    kind: str
    value: Any
    positive: bool = False


def entries(design: Design, parameters: Mapping[str, Any]) -> list[Entry]:
    """Each distinct parameter once, in the order of a summary's rows."""
    found = []
    for name, marker in design.markers.items():
        own = parameters["markers"][name]
        found += [Entry(f"{name}: {k}", "marker", x) for k, x in own["coefficients"].items()]
        for key in marker.parameter_names:
            numbers = _numbered(key, own[key]).items()
            found += [Entry(f"{k}({name})", "marker", x, key != "thresholds") for k, x in numbers]
    found += _effect_entries(design, parameters["random_effects"])
    for name, event in design.hazards.items():
        own = parameters[event.section][name]
        found += [Entry(f"{name}: {k}", "event", x) for k, x in own["coefficients"].items()]
        for suffix, baseline in by_suffix(event.strata, own["baseline"]).items():
            for key in (key for key in baseline if key != "knots"):
                found += (
                    Entry(f"{name}: baseline {label}{suffix}", "baseline", x, key == "shape")
                    for label, x in _numbered(key, baseline[key]).items()
                )
    return found


def _effect_entries(design: Design, effects: Mapping[str, Any]) -> Iterator[Entry]:
    names = design.effect_names
    if "covariance" in effects:
        for suffix, matrix in by_suffix(design.covariance_groups, effects["covariance"]).items():
            for i, j in np.argwhere(np.tril(design.correlated)).tolist():
                yield Entry(covariance_name(names, i, j) + suffix, "effects", matrix[i][j], i == j)
    if design.mean_groups:
        for suffix, mean in by_suffix(design.mean_groups.but_reference(), effects["means"]).items():
            yield from (
                Entry(f"mean({n}){suffix}", "effects", mean[j]) for j, n in enumerate(names)
            )
    for k, state in enumerate(effects.get("states", ())):
        yield Entry(f"mass[{k}]", "effects", effects["masses"][k], positive=True)
        yield from (Entry(f"state[{k}]({n})", "effects", state[j]) for j, n in enumerate(names))


def covariance_name(names: list[str], i: int, j: int) -> str:
    return f"var({names[i]})" if i == j else f"cov({names[j]}, {names[i]})"


def suffixes(groups: Groups | None) -> list[str]:
    """What ends the name of each group's entry."""
    return [""] if groups is None else [f" [{label}]" for label in groups.labels]


def by_suffix(groups: Groups | None, given: Any) -> dict[str, Any]:
    values = [given] if groups is None else [given[label] for label in groups.labels]
    return dict(zip(suffixes(groups), values, strict=True))


def _numbered(key: str, value: Any) -> dict[str, Any]:
    return {f"{key}[{k}]": x for k, x in enumerate(value)} if np.ndim(value) else {key: value}


def positions(design: Design, model: kernels.Model) -> Parameters:
    """Where each parameter lies in `ravel_pytree(model)`. Covariances use the lower half."""
    leaves, structure = jax.tree.flatten(model)
    ends = np.cumsum([np.size(leaf) for leaf in leaves])
    blocks = zip(np.split(np.arange(ends[-1]), ends[:-1]), leaves, strict=True)
    numbered = jax.tree.unflatten(structure, [x.reshape(np.shape(leaf)) for x, leaf in blocks])
    found = to_parameters(design, numbered, np.asarray)
    if (covariance := found["random_effects"].get("covariance")) is not None:
        found["random_effects"]["covariance"] = jax.tree.map(
            lambda x: np.maximum(x, x.T), covariance
        )
    return found


class Flat:
    """The parameters as one vector, in the order of a summary's rows. `like` has the constants."""

    def __init__(self, design: Design, like: kernels.Model) -> None:
        self.design, self.like, self._where = design, like, positions(design, like)
        rows = entries(design, self._where)
        self.names, self.positions = [row.name for row in rows], [int(row.value) for row in rows]
        self.is_positive = np.array([row.positive for row in rows])
        self._rows = np.full(sum(map(np.size, jax.tree.leaves(like))), -1)
        self._rows[self.positions] = range(len(rows))
        self._leaf_rows = to_model(design, self.rows_by_name(), partial(np.asarray, dtype=int))

    def rows_by_name(self) -> Parameters:
        """Each parameter's place in the vector, and -1 for a constant."""
        return _mapped(lambda where: np.asarray(self._rows[where]), self._where)

    def model(self, values: np.ndarray) -> kernels.Model:
        def leaf(rows: np.ndarray, like: Any) -> np.ndarray:
            return np.where(rows < 0, like, values[rows])

        return jax.tree.map(leaf, self._leaf_rows, self.like)

    def parameters(self, values: np.ndarray) -> Parameters:
        return to_parameters(self.design, self.model(values), as_plain)

    def nested(self, values: np.ndarray) -> Parameters:
        """Any numbers about the parameters, in their shape. Constants get 0."""
        return _mapped(lambda own: as_plain(np.append(values, 0)[own]), self.rows_by_name())


def _mapped(function: Convert, part: Any) -> Any:
    """Unlike JAX's map, it keeps the order of the keys."""
    if isinstance(part, dict):
        return {key: _mapped(function, inner) for key, inner in part.items()}
    return function(part)
