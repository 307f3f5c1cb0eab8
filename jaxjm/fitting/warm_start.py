"""Starting values from another model's parameters: matched by name, and mapped to coordinates."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from jaxjm.design.formulas import INTERCEPT
from jaxjm.design.layout import Design
from jaxjm.design.naming import Flat
from jaxjm.design.parameters import full_name
from jaxjm.errors import ArgumentError, listing, suggestion
from jaxjm.fitting.coordinates import Coordinates
from jaxjm.kernels import DiscreteEffects
from jaxjm.kernels.baselines import DEGREE
from jaxjm.specification.events import PiecewiseConstant

SECTIONS = ("markers", "random_effects", "events", "recurrent")
MAX_STEPS, MAX_STEP_LENGTH, STEP_TOLERANCE = 50, 1.0, 1e-6  # of Gauss-Newton, in any coordinate
# A variance of 0 is a stationary point in the coordinates, which a search could not leave.
MIN_FACTOR_DIAGONAL = 0.05

Path = tuple[str, ...]


class StartValues(NamedTuple):
    """Nested parameters, and the design that they belong to if it is known."""

    parameters: Mapping[str, Any]
    design: Design | None = None


class WarmStart:
    """`targets` follows the rows of a summary, and is NaN where the data choose the start."""

    def __init__(self, design: Design, coordinates: Coordinates, start: StartValues) -> None:
        self.design, self.coordinates, self.source_design = design, coordinates, start.design
        self.layout = Flat(design, coordinates.origin)
        self.targets = np.full(len(self.layout.names), np.nan)
        self._match_parameters(start.parameters)

    @property
    def has_states(self) -> bool:
        """Whether the starting values include those of discrete states."""
        indices = self.layout.rows_by_name()["random_effects"].get("states", [])
        return bool(np.isfinite(self.targets[indices]).any())

    def solve_coordinates(self, default: Float[np.ndarray, " free"]) -> Float[np.ndarray, " free"]:
        """Return the coordinates nearest to `default` at which the parameters equal `targets`."""
        mask = np.isfinite(self.targets)
        positions, targets = np.array(self.layout.positions)[mask], self.targets[mask]
        # Residuals are on the log scale for positive parameters, but a matrix needs a single scale.
        is_logarithmic, free = self.layout.is_positive.copy(), default.copy()
        for indices in jax.tree.leaves(
            self.layout.rows_by_name()["random_effects"].get("covariance")
        ):
            is_logarithmic[indices.diagonal()] = False
        is_logarithmic = is_logarithmic[mask]
        for _ in range(MAX_STEPS):
            model, jacobian = self.coordinates.linearised(free)
            values, jacobian = np.asarray(ravel_pytree(model)[0])[positions], jacobian[positions]
            norms = np.linalg.norm(jacobian, axis=1).clip(min=np.finfo(float).tiny)
            residuals = targets - values
            ratios = targets[is_logarithmic] / values[is_logarithmic]
            residuals[is_logarithmic] = values[is_logarithmic] * np.log(ratios)
            step = np.linalg.lstsq(jacobian / norms[:, None], residuals / norms, 1e-10)[0]
            if not STEP_TOLERANCE < (length := np.abs(step).max()) < np.inf:
                break
            free += step * min(1, MAX_STEP_LENGTH / length)
        self._move_off_boundary(free)
        return free

    def _move_off_boundary(self, free: Float[np.ndarray, " free"]) -> None:
        transform, effects = self.coordinates.effects, self.coordinates.origin.effects
        if not isinstance(effects, DiscreteEffects):
            is_diagonal = np.equal(*np.transpose(transform.pairs))
            for group_slice in transform.slices(effects):
                is_small = is_diagonal & (np.abs(free[group_slice] + 1) < MIN_FACTOR_DIAGONAL)
                free[group_slice][is_small] = MIN_FACTOR_DIAGONAL - 1

    def _match_parameters(self, parameters: Mapping[str, Any]) -> None:
        for key in parameters:
            if key not in SECTIONS:
                raise ArgumentError(
                    f"start has the unknown key {key!r}.{suggestion(str(key), SECTIONS)} "
                    f"It takes {list(SECTIONS)}."
                )
        indices = self.layout.rows_by_name()
        for path, part_indices, values in _pair_entries(indices, parameters, (), depth=2):
            if path[0] == "random_effects":
                self._match_effects(path, part_indices, values)
            else:
                self._match_component(path, part_indices, values)
        if np.isnan(self.targets).all():
            raise ArgumentError(
                f"start has none of this model's parameters ({listing(self.layout.names)}). "
                "Use the same names for the markers and events in both, or leave out start."
            )

    def _match_component(self, path: Path, indices: dict[str, Any], values: Any) -> None:
        """Match a marker or a hazard. Its level is valid only if it keeps all of its terms."""
        coefficient_path, terms = (*path, "coefficients"), indices["coefficients"]
        coefficients = _require_mapping(path, values).get("coefficients", {})
        source_terms = _require_mapping(coefficient_path, coefficients)
        keeps_terms = all(full_name(term, list(terms)) in terms for term in source_terms)
        for key_path, key_indices, value in _pair_entries(indices, values, path, depth=1):
            if key_path[-1] == "baseline":
                if keeps_terms:
                    self._match_baseline(key_path, key_indices, value)
            elif keeps_terms or key_path[-1] != "thresholds":
                self._assign_values(key_path, key_indices, value)
        is_marker = path[0] == "markers"
        if is_marker and not keeps_terms and INTERCEPT in terms:
            self.targets[terms[INTERCEPT]] = np.nan
        elif source_terms and (not is_marker or INTERCEPT in source_terms):
            term_indices = np.array(list(terms.values()), int)
            self.targets[term_indices] = np.nan_to_num(self.targets[term_indices])  # added terms

    def _match_baseline(self, path: Path, indices: dict[str, Any], values: Any) -> None:
        hazard = self.design.hazards[path[1]]
        if self.source_design and isinstance(hazard.event.baseline, PiecewiseConstant):
            source_hazard = self.source_design.hazards.get(path[1])
            if source_hazard and source_hazard.event.baseline != hazard.event.baseline:
                return
        depth = 1 if hazard.strata else 0
        for stratum_path, stratum_indices, baseline in _pair_entries(indices, values, path, depth):
            if {"knots", "coefficients"} <= set(_require_mapping(stratum_path, baseline)):
                baseline = self._interpolate_spline(stratum_path, baseline)
            self._assign_values(stratum_path, stratum_indices, baseline)

    def _interpolate_spline(self, path: Path, baseline: Mapping[str, Any]) -> dict[str, Any]:
        """Return coefficients that give approximately the same function on this model's knots."""
        knots, coefficients = (
            _require_numbers((*path, key), baseline[key]) for key in ("knots", "coefficients")
        )
        if knots.ndim != 1 or len(knots) < 2 or coefficients.shape != (len(knots) + DEGREE - 1,):
            raise ArgumentError(
                f"{_format_path(path)} needs 2 or more knots, and 2 more coefficients than knots."
            )
        template = self.layout.parameters(self.targets)
        for key in path:
            template = template[key]
        if "knots" not in template:
            return {}
        times, source_times = map(_compute_greville_abscissae, (template["knots"], knots))
        return {"coefficients": np.interp(times, source_times, coefficients)}

    def _match_effects(self, path: Path, indices: Any, values: Any) -> None:
        """Match by effect name, or by position if only the parameters are known."""
        names = self.design.effect_names
        source_names = self.source_design.effect_names if self.source_design else names
        shared_names = [name for name in names if name in source_names]
        columns, source_columns = (
            np.array([x.index(name) for name in shared_names], int) for x in (names, source_names)
        )
        if isinstance(indices, dict) != isinstance(values, Mapping):  # only one is by group
            return
        depth = 1 if isinstance(indices, dict) else 0
        for group_path, group_indices, value in _pair_entries(indices, values, path, depth):
            array = _require_numbers(group_path, value)
            if path[1] == "covariance":
                _require_covariance(group_path, array)
            if path[1] != "masses":
                if array.shape[-1:] != (len(source_names),):
                    continue
                group_indices, array = group_indices[..., columns], array[..., source_columns]
            if path[1] == "covariance":
                group_indices, array = group_indices[columns], array[source_columns]
            self._assign_values(group_path, group_indices, array)

    def _assign_values(self, path: Path, indices: Any, values: Any) -> None:
        """Set `targets` at `indices`, except for a constant or a vector of another length."""
        if isinstance(indices, dict):
            for entry in _pair_entries(indices, values, path, depth=1):
                self._assign_values(*entry)
            return
        if not (mask := indices >= 0).any():
            return
        array = _require_numbers(path, values)
        if array.ndim != indices.ndim:
            expected = f"an array of {indices.ndim} dimension(s)" if indices.ndim else "one number"
            raise ArgumentError(f"{_format_path(path)} must be {expected}, not {values!r:.80}.")
        if array.shape == indices.shape:
            if (array[mask][self.layout.is_positive[indices[mask]]] <= 0).any():
                raise ArgumentError(f"{_format_path(path)} must be positive, not {values!r:.80}.")
            self.targets[indices[mask]] = array[mask]


def _pair_entries(
    indices: Any, values: Any, path: Path, depth: int
) -> Iterator[tuple[Path, Any, Any]]:
    """Yield the path, indices and values of each entry that both have, `depth` levels down."""
    if not depth:
        yield path, indices, values
        return
    for key, value in _require_mapping(path, values).items():
        if (name := full_name(key, list(indices))) in indices:
            yield from _pair_entries(indices[name], value, (*path, name), depth - 1)


def _compute_greville_abscissae(knots: Any) -> Float[np.ndarray, " coefficients"]:
    """Return the time at which each B-spline coefficient approximates the spline's value."""
    return np.convolve(np.pad(knots, DEGREE - 1, mode="edge"), np.ones(DEGREE) / DEGREE, "valid")


def _require_mapping(path: Path, value: Any) -> Mapping[str, Any]:
    if not hasattr(value, "items"):
        raise ArgumentError(f"{_format_path(path)} must be a dictionary, not {value!r:.80}.")
    return dict(value.items())


def _require_numbers(path: Path, value: Any) -> np.ndarray:
    with suppress(ValueError):  # ragged lists
        array = np.asarray(value)
        if array.dtype.kind in "iuf" and np.isfinite(array).all():
            return array.astype(float)
    raise ArgumentError(f"{_format_path(path)} must be finite and numeric, not {value!r:.80}.")


def _require_covariance(path: Path, matrix: np.ndarray) -> None:
    with suppress(np.linalg.LinAlgError):
        if matrix.ndim == 2 and np.linalg.cholesky(matrix).size and np.allclose(matrix, matrix.T):
            return
    raise ArgumentError(
        f"{_format_path(path)} must be a symmetric, positive definite matrix, not "
        f"{matrix.tolist()!r:.200}."
    )


def _format_path(path: Path) -> str:
    return "start" + "".join(f"[{key!r}]" for key in path)
