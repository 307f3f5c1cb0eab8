"""The columns that a model reads, so that no other is taken from a file or a Dask frame."""

from collections.abc import Iterable
from dataclasses import replace

from jaxjm.design import expressions
from jaxjm.design.checks import covariates_read, responses_read
from jaxjm.design.expressions import Category, Source, Variable
from jaxjm.design.factors import factor_sources
from jaxjm.design.formulas import parse
from jaxjm.design.layout import Design
from jaxjm.files.wanted import Wanted
from jaxjm.specification.joint import Specification
from jaxjm.specification.markers import Bernoulli


def wanted_by(model: Specification | Design, *others: object) -> Wanted:
    """The columns of a model that has its design, or has yet to learn one."""
    if isinstance(model, Design):
        sources = (*model.covariate_sources, *model.marker_sources)
        return wanted(model.specification, sources, *others)
    columns = wanted(model, (*covariates_read(model), *responses_read(model)), *others)
    return replace(
        columns,
        categorical_names=_find_categorical_names(model)
        - {x for x in others if isinstance(x, str)},
    )


def wanted(model: Specification, sources: Iterable[Source], *others: object) -> Wanted:
    """The model's columns, and those of `others` that are names."""
    sources, extra = list(sources), [x for x in others if isinstance(x, str)]
    known = {s.name: list(s.levels) for s in sources if isinstance(s, Category)}
    if model.status is not None:
        known[model.status] = model.status_labels
    names = [*model.plain_columns, *extra, *(s.name for s in sources)]
    for marker in model.markers.values():
        if levels := getattr(marker.family, "levels", None):
            known |= {s.name: levels for s in expressions.sources(parse(marker.formula).response())}
    labels = {
        name: values for name, values in known.items() if any(isinstance(v, str) for v in values)
    }
    numeric = [name for name in names if name not in labels]
    if model.long is not None:
        values = [level for s in responses_read(model) for level in labels.get(s.name, ())]
        labels |= {
            model.long.name: [*(s.name for s in responses_read(model)), *model.long.ignore],
            model.long.value: values,
        }
        numeric.append(model.long.value)
    codes = [name for name, values in known.items() if not values]
    dates = (
        [model.time, model.event_time, model.entry, model.origin, *extra] if model.origin else []
    )
    return Wanted(model.id, labels, numeric, codes, [name for name in numeric if name in dates])


def _find_categorical_names(model: Specification) -> set[str]:
    """Return the columns whose levels a fit can learn: those that nothing reads as numbers."""
    sources = [*covariates_read(model), *responses_read(model)]
    numeric_names = {x.name for x in sources if isinstance(x, Category) and x.levels}
    numeric_names.update(model.plain_columns)
    formulas = [event.formula for event in model.processes.values()]
    for marker in model.markers.values():
        formulas += [marker.formula, marker.random]
        response = parse(marker.formula).response()
        learns_levels = isinstance(marker.family, Bernoulli) and marker.family.levels is None
        if not (learns_levels and isinstance(response, Variable)):
            numeric_names.update(x.name for x in expressions.sources(response))
    calls = {
        text for x in formulas for term in parse(x).terms for text, is_name in term if not is_name
    }
    for text in calls:
        arguments = factor_sources(text, is_name=False)
        numeric_names.update(x.name for x in arguments if isinstance(x, Variable))
    return {x.name for x in sources} - numeric_names
