"""Checks a nested dictionary of parameters against a design."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from jaxjm.design.layout import Design, Groups
from jaxjm.design.markers import MarkerDesign
from jaxjm.design.syntax import quote_name
from jaxjm.errors import ModelError, listing, suggestion
from jaxjm.specification.effects import Discrete
from jaxjm.specification.events import MAX_CUTS, Baseline, PiecewiseConstant, Spline, Weibull
from jaxjm.specification.markers import Ordinal

Parameters = dict[str, Any]
START_TIME = "start_time"  # a hazard's optional key
# The search for one call's end stops at the next call, so that it takes linear time.
CATEGORICAL = re.compile(r"\bC\(([^,()]+)(?:,(?:(?!\bC\([^,()]+,).)*?)?\)(?=\[)")


def check_parameters(design: Design, given: Mapping[str, Any]) -> Parameters:
    """The parameters as plain numbers under their full names."""
    model = design.specification
    kinds = {"events": model.events} | ({"recurrent": model.recurrent} if model.recurrent else {})
    root = _Section(given, "parameters", ["markers", "random_effects", *kinds])
    markers = root.section("markers", design.markers)
    for name, marker in design.markers.items():
        _check_marker(marker, markers.section(name, ["coefficients", *marker.parameter_names]))
    _check_effects(design, root)
    sections = {kind: root.section(kind, names) for kind, names in kinds.items()}
    for name, hazard in design.hazards.items():
        section = sections[hazard.section].section(name, ["coefficients", "baseline"], [START_TIME])
        start_time = _check_start_time(design, section)
        section.section("coefficients", [*hazard.columns, *hazard.links]).numbers()
        owner, keys = section.by_group("baseline", hazard.strata)
        for key in keys:
            _check_baseline(hazard.event.baseline, owner, key, start_time)
        sizes = {len(owner.checked[key].get("knots", ())) for key in keys}
        section.require("baseline", len(sizes) == 1, "splines with equally many knots")
    return root.checked


def conform(
    given: Any, template: Any, array: Callable[[Any], Any], keys: tuple[str, ...] = ()
) -> Any:
    """`given` in the template's names and shapes. No value is looked at, so they may be traced."""
    path = "parameters" + "".join(f"[{key!r}]" for key in keys)
    if isinstance(template, dict):
        is_hazard = len(keys) == 2 and keys[0] in ("events", "recurrent")
        optional = {START_TIME: np.zeros(())} if is_hazard else {}
        parts = _Section(given, path, [k for k in template if k not in optional], optional).given
        return {
            key: conform(parts[key], part, array, (*keys, key))
            for key, part in (template | optional).items()
            if key in parts
        }
    if (value := array(given)).shape != template.shape:
        raise ModelError(f"{path} must be of shape {template.shape}, but has {value.shape}.")
    return value


class _Section:
    """One dictionary with all `keys`, and any `optional` ones. `checked` has what has been read."""

    def __init__(
        self, given: Any, path: str, keys: Iterable[str], optional: Iterable[str] = ()
    ) -> None:
        self.path, keys = path, list(keys)
        if not hasattr(given, "items"):
            raise ModelError(
                f"{path} must be a dictionary with the keys {keys}, not {given!r:.80}."
            )
        keys += (key for key in optional if key in given)
        self.checked: Parameters = dict.fromkeys(keys)
        names = _full_names((key for key, _ in given.items()), keys)
        if sorted(map(str, names)) != sorted(keys):
            raise ModelError(_mismatch(path, names, keys))
        self.given = dict(zip(names, (value for _, value in given.items()), strict=True))

    def section(self, key: str, keys: Iterable[str], optional: Iterable[str] = ()) -> "_Section":
        section = _Section(self.given[key], f"{self.path}[{key!r}]", keys, optional)
        self.checked[key] = section.checked
        return section

    def by_group(self, key: str, groups: Groups | None) -> tuple["_Section", list[str]]:
        """The section that holds each group's value of `key`, and their keys in it."""
        if groups is None:
            return self, [key]
        return self.section(key, groups.labels), [*groups.labels]

    def array(
        self, key: str, shape: tuple[int, ...] = (), *, positive: bool = False, why: str = ""
    ) -> Any:
        value = _as_array(self.given[key])
        self.require(
            key, value.dtype.kind in "iuf" and np.isfinite(value).all(), "finite and numeric"
        )
        self.require(key, value.shape == shape, f"of shape {shape}{why}" if shape else "one number")
        self.require(key, not positive or (value > 0).all(), "positive")
        self.checked[key] = value.astype(float).tolist()
        return value.astype(float)

    def numbers(self) -> None:
        for key in self.checked:
            self.array(key)

    def require(self, key: str, holds: Any, what: str) -> None:
        if not holds:
            raise ModelError(
                f"{self.path}[{key!r}] must be {what}, but is {self.given[key]!r:.200}."
            )


def _as_array(given: Any) -> np.ndarray:
    """Of objects, unless it is a block of numbers. NumPy would take a True among those for 1."""
    with suppress(ValueError):
        if not any(isinstance(x, bool | str) for x in np.array(given, object).ravel()):
            return np.array(given)
    return np.array(None)


def full_name(key: Any, keys: list[str]) -> Any:
    """The one of `keys` that `key` spells, or else `key` itself."""
    return _full_names([key], keys)[0]


def _full_names(given: Iterable[Any], keys: list[str]) -> list[Any]:
    exact, by_spelling = set(keys), {_plain(key): key for key in keys}
    return [key if key in exact else by_spelling.get(_plain(str(key)), key) for key in given]


def _plain(name: str) -> str:
    """A coefficient's name without spaces, quotes or `C(...)`, which users may leave out."""
    return re.sub(r"""[\s'"`]""", "", CATEGORICAL.sub(r"\1", name))


def _mismatch(path: str, names: list[Any], keys: list[str]) -> str:
    named, needed = set(names), set(keys)
    unknown = [str(name) for name in names if name not in needed]
    missing = [key for key in keys if key not in named]
    faults = {"has the unknown": unknown, "lacks": missing}
    found = " and ".join(f"{fault} {listing(which)}" for fault, which in faults.items() if which)
    message = f"{path} {found or 'names one key twice'}. It needs exactly {keys}."
    with_levels = {name.partition("[")[0] for name in unknown if "[" in name}
    categorical = [key for key in missing if key in with_levels]
    if categorical:
        return (
            f"{message} {categorical[0]!r} is taken to be numeric. To learn its levels, pass "
            f"data=(visits, patients), or write C({quote_name(categorical[0])}, levels=[...])."
        )
    return message + (suggestion(unknown[0], missing) if unknown else "")


def _check_marker(marker: MarkerDesign, section: _Section) -> None:
    section.section("coefficients", marker.fixed).numbers()
    if isinstance(family := marker.marker.family, Ordinal):
        cuts = section.array("thresholds", (len(family.levels) - 1,), why=", one less than levels")
        section.require("thresholds", (np.diff(cuts) > 0).all(), "increasing")
        return
    for name in marker.parameter_names:
        section.array(name, positive=True)


def _check_effects(design: Design, root: _Section) -> None:
    distribution, size = design.specification.random_effects, len(design.effect_names)
    why = f", with a column for each of {design.effect_names}"
    if isinstance(distribution, Discrete):
        section = root.section("random_effects", ["states", "masses"])
        _check_labels(design, section, "states")
        states = section.array("states", (distribution.n_states, size), why=why)
        masses = section.array("masses", (distribution.n_states,), positive=True)
        section.require("states", len(np.unique(states, axis=0)) == len(states), "distinct")
        section.require("masses", abs(masses.sum() - 1) < 1e-6, "probabilities that sum to 1")
        return
    section = root.section("random_effects", ["covariance", *["means"] * bool(design.mean_groups)])
    owner, keys = section.by_group("covariance", design.covariance_groups)
    for key in keys:
        _check_labels(design, owner, key)
        _check_covariance(design, owner, key, owner.array(key, (size, size), why=why))
    if design.mean_groups:
        means = section.section("means", design.mean_groups.but_reference().labels)
        for key in means.checked:
            means.array(key, (size,), why=why)


def _check_covariance(design: Design, section: _Section, key: str, covariance: np.ndarray) -> None:
    section.require(key, (np.diag(covariance) > 0).all(), "positive definite")
    spread = np.sqrt(np.diag(covariance))
    with np.errstate(all="ignore"):  # a correlation, so that the checks have no units
        correlation = np.nan_to_num(covariance / spread / spread[:, None]).clip(-2, 2)
    section.require(key, np.abs(correlation - correlation.T).max() < 1e-8, "symmetric")
    section.require(key, np.linalg.eigvalsh(correlation)[0] > 1e-10, "positive definite")
    what = "0 between blocks, and between a frailty and any other effect"
    section.require(key, not covariance[~design.correlated].any(), what)


def _check_labels(design: Design, section: _Section, key: str) -> None:
    """A data frame is read by position, so its labels must not say otherwise."""
    labels = [c for c in getattr(section.given[key], "columns", ()) if isinstance(c, str)]
    terms = [term for marker in design.markers.values() for term in marker.random]
    what = f"a plain array, or have the columns {terms} in that order"
    section.require(key, labels in ([], terms, design.effect_names), what)


def _check_start_time(design: Design, section: _Section) -> float:
    """Return a hazard's start time. A model with an entry column always lists it."""
    if START_TIME in section.given:
        section.require(START_TIME, section.array(START_TIME) >= 0, "0 or more")
    elif design.specification.entry is not None:
        section.checked[START_TIME] = 0.0
    return section.checked.get(START_TIME, 0.0)


def _check_baseline(baseline: Baseline, owner: _Section, key: str, start_time: float) -> None:
    match baseline:
        case Weibull():
            section = owner.section(key, ["intercept", "shape"])
            section.array("intercept")
            section.array("shape", positive=True)
        case PiecewiseConstant(cuts):
            section = owner.section(key, ["log_rates"])
            section.array("log_rates", (len(cuts) + 1,), why=", one more than the cuts")
        case Spline():
            section = owner.section(key, ["coefficients", "knots"])
            knots = section.array("knots", (np.array(section.given["knots"], object).size,))
            increasing = 2 <= len(knots) <= MAX_CUTS and (np.diff(knots) > 0).all()
            first_knot = (
                f"from 0 to the hazard's {START_TIME!r}, {start_time}"
                if start_time
                else f"0 unless the hazard has a later {START_TIME!r}"
            )
            section.require(
                "knots",
                increasing and 0 <= knots[0] <= start_time,
                f"2 to {MAX_CUTS} increasing times, the first {first_knot}",
            )
            section.array("coefficients", (len(knots) + 2,), why=", two more than the knots")
