"""What can be checked about a model's formulas before there are any data."""

from collections.abc import Iterator

from jaxjm.design.expressions import Category, Feature, Source, features, sources
from jaxjm.design.factors import factor_sources, grouping_factor
from jaxjm.design.formulas import Formula, parse
from jaxjm.design.limits import columns_allowance, effects_allowance
from jaxjm.design.links import check_feature
from jaxjm.design.syntax import ReplaceableError, quote_name
from jaxjm.errors import ModelError, suggestion
from jaxjm.specification.effects import Continuous
from jaxjm.specification.joint import Specification


def check_formulas(model: Specification) -> None:
    _check_size(model)
    for marker in model.markers.values():
        response = parse(marker.formula).response()
        if model.long is not None and len(sources(response)) > 1:
            raise ModelError(
                f"The response of {marker.formula!r} needs two columns, but a row of a long table "
                "has one value. Work it out first, or use a wide table."
            )
        _require_no_response(marker.random)
        for text in (marker.formula, marker.random):
            _check_terms(model, text, None)
    for name, event in model.processes.items():
        _require_no_response(event.formula)
        _check_terms(model, event.formula, name)
    _check_time_varying(model)


def covariates_read(model: Specification) -> Iterator[Source]:
    """The columns on the right of any formula, and those that form groups."""
    texts = [text for marker in model.markers.values() for text in (marker.formula, marker.random)]
    for text in (*texts, *(event.formula for event in model.processes.values())):
        yield from parse(text).sources()
    yield from _grouping_columns(model)


def responses_read(model: Specification) -> tuple[Source, ...]:
    return sources(*(parse(marker.formula).response() for marker in model.markers.values()))


def _check_size(model: Specification) -> None:
    """Whatever is learnt, each term counts as a column or more."""
    n_columns, n_effects = columns_allowance(), effects_allowance()
    n_effects.spend(len(model.frailties))
    for marker in model.markers.values():
        n_effects.spend(len(_parse_in_model(model, marker.random, None).terms))
        n_columns.spend(len(_parse_in_model(model, marker.formula, None).terms))
    for name, event in model.processes.items():
        n_columns.spend(len(_parse_in_model(model, event.formula, name).terms))


def _parse_in_model(model: Specification, text: str, event_name: str | None) -> Formula:
    """Parse `text`. An error advises only a replacement that `model` would accept."""
    try:
        return parse(text)
    except ReplaceableError as error:
        try:
            _parse_in_model(model, error.replacement, event_name)
            _check_terms(model, error.replacement, event_name)
        except ModelError as replacement_error:
            raise ModelError(
                f"The formula {text!r} is not valid, even with {error.replacement}. "
                f"{replacement_error}"
            ) from None
        raise


def _check_terms(model: Specification, text: str, event_name: str | None) -> None:
    """Check the right side of a formula. `event_name` is None for a marker's."""
    for expression in parse(text).check():
        if event_name is None:
            (feature,) = features(expression)
            raise ModelError(f"In {text!r}, {feature} belongs in an event's formula.")
        check_feature(model, text, expression)
        if expression == Feature("frailty", event_name):
            raise ModelError(f"{event_name!r} has its own frailty already. Leave out {expression}.")
    _check_time_factors(text, model.time)


def _grouping_columns(model: Specification) -> Iterator[Source]:
    texts = [event.strata for event in model.processes.values()]
    if isinstance(effects := model.random_effects, Continuous):
        texts += [effects.covariance_by, effects.mean_by]
    for text in (text for text in texts if text is not None):
        for source in factor_sources(grouping_factor(text), is_name=False):
            if source.name in (model.time, *model.time_varying):
                raise ModelError(
                    f"{source.name!r} changes with time, so it cannot form strata or groups. "
                    "Make it a term of a formula instead."
                )
            yield source


def _check_time_factors(text: str, time: str) -> None:
    """Require each factor to be a function of `time` alone, or of covariates alone."""
    quoted_time = quote_name(time)
    for factor, is_name in parse(text).factors:
        columns = factor_sources(factor, is_name=is_name)
        covariates = [column.name for column in columns if column.name != time]
        if any(isinstance(column, Category) and column.name == time for column in columns):
            raise ModelError(
                f"In {text!r}, {factor} makes the time {time!r} categorical, but time is "
                f"continuous. Write a step for each break, such as I({quoted_time} > 2), or a "
                f"spline, such as ns({quoted_time}, df=3)."
            )
        if not covariates or len(covariates) == len(columns):
            continue
        covariate = quote_name(covariates[0])
        hint = (
            "A formula has no constant pi: write 3.141593."
            if covariates[0] in ("pi", "np.pi")
            else f"Make each a factor of its own, such as {quoted_time} + {covariate} or "
            f"{quoted_time}:{covariate}. For a function of current age, make age the model's time."
        )
        raise ModelError(
            f"In {text!r}, {factor} mixes the time {time!r} with a covariate, "
            f"{covariates[0]!r}. {hint}"
        )


def _check_time_varying(model: Specification) -> None:
    known = {source.name for source in covariates_read(model)} - {model.time}
    for name in model.time_varying:
        if name not in known:
            raise ModelError(
                f"time_varying has {name!r}, which is not a covariate in any formula."
                f"{suggestion(name, known)}"
            )


def _require_no_response(text: str) -> None:
    if parse(text).response_terms is not None:
        raise ModelError(
            f"The formula {text!r} must have nothing on the left of a '~'. Only a marker's "
            "formula has a response; JointModel(event_time=..., status=...) names the outcome."
        )
