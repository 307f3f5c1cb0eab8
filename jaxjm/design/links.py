"""Association terms in formulas, as the kernels' links."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxjm.design.expressions import Apply, Expression, Feature, features, substituted, walk
from jaxjm.design.time_functions import OfOneVariable, time_function
from jaxjm.errors import ModelError, suggestion
from jaxjm.kernels import Column, Link
from jaxjm.specification.joint import Specification

if TYPE_CHECKING:
    from jaxjm.design.layout import Design

SMOOTH = ("add", "subtract", "multiply", "negative", "positive", "exp", "expm1", "expit", "tanh")
MAX_POWER = 10


def check_feature(model: Specification, text: str, expression: Expression) -> None:
    """Raises any error about one factor of an event's formula that needs no data."""
    (feature,) = features(expression)
    is_frailty = feature.form == "frailty"
    kind = "recurrent event with frailty=True" if is_frailty else "marker"
    known = model.frailties if is_frailty else list(model.markers)
    if is_frailty and not known:
        raise ModelError(
            f"In {text!r}, {feature} names no {kind}. For a patient's repeated events, give "
            "JointModel(recurrent={name: Recurrent(..., frailty=True)}). A frailty that a group "
            "of patients shares has no counterpart: use Event(..., strata=...) instead."
        )
    if feature.name not in known:
        raise ModelError(
            f"In {text!r}, {feature} names no {kind}.{suggestion(feature.name, known)} "
            f"The {'frailties' if is_frailty else 'markers'} are {known}."
        )
    for node in walk(expression):
        if isinstance(node, Apply) and not _is_smooth(node):
            raise ModelError(
                f"In {text!r}, {feature} is transformed by {node.function}, which is not smooth "
                "and finite for every value. Use + - *, division by a number, whole powers, exp, "
                "expm1, expit or tanh. For a marker on another scale, transform its response."
            )


def _is_smooth(node: Apply) -> bool:
    match node:
        case Apply("power", (_, exponent)):
            return exponent in range(MAX_POWER + 1)
        case Apply("divide", (_, denominator)):
            return isinstance(denominator, float) and denominator != 0
    return node.function in SMOOTH


def links_for(
    design: "Design", name: str, expression: Expression, by: Column
) -> Iterator[tuple[str, Link]]:
    """The named links of one column, whose factor `expression` holds an association term."""
    (feature,) = features(expression)
    transform = None if expression == feature else OfOneVariable(substituted(expression, feature))
    link = Link(by=by, transform=transform)
    if feature.form == "frailty":
        yield name, replace(link, effect=design.frailty_effect(feature.name))
    elif feature.form == "shared":
        effects = design.marker_effects(feature.name)
        if not effects:
            raise ModelError(f"{feature} needs a marker with a random effect. Leave it out.")
        yield from ((f"{name}[{term}]", replace(link, effect=j)) for term, j in effects.items())
    else:
        marker = list(design.markers).index(feature.name)
        yield name, replace(link, marker=marker, form=feature.form, lag=feature.lag)


def check_form(design: "Design", feature: Feature) -> None:
    """Raises an error if the term looks back along a marker that does not allow it."""
    is_cumulative = feature.form in ("integral", "average")
    if not is_cumulative and not feature.lag:
        return
    columns = design.markers[feature.name].columns
    if {c.covariate for c in columns}.intersection(design.varying):
        raise ModelError(
            f"{feature} looks back in time, which it cannot do for a marker with a time-varying "
            "covariate. Use value or slope, without a lag."
        )
    times = {c.time for c in columns}
    in_marker = (x for x in design.of_time if time_function(x) in times)
    functions = {node.function for x in in_marker for node in walk(x) if isinstance(node, Apply)}
    if is_cumulative and functions & {"sin", "cos"}:
        raise ModelError(
            f"{feature} cannot integrate sin or cos of time. Use a spline in the marker."
        )
