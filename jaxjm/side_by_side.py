"""Several models' risks for the same patients."""

from collections.abc import Mapping
from typing import Any

from jaxjm.errors import ArgumentError
from jaxjm.explaining.answers import side_by_side
from jaxjm.inspection import Landmark, Lengths, Times
from jaxjm.predictor import Predictor
from jaxjm.tables.policy import InputPolicy


def compare_predictions(
    models: Mapping[str, Predictor],
    visits: Any,
    patients: Any = None,
    *,
    landmark: Landmark,
    horizons: Lengths | None = None,
    times: Times | None = None,
    check_inputs: bool = True,
    duplicate_visits: str = "raise",
    progress: bool | None = None,
) -> Any:
    """Several models' risks for the same patients, side by side.

    The other arguments are those of `Predictor.predict`.

    Args:
        models: Each by name. They need the same events, id, origin and unit.

    Returns:
        A table with a row per patient, event, horizon and `model`: the `risk`, and its `difference`
        from the first model's.
    """
    _check(models)
    policy = InputPolicy(check_inputs, duplicate_visits)
    answers = {}
    for name, own in models.items():
        question = own._ask(visits, patients, policy, landmark, horizons, times)
        answers[name] = question.answer(question.known.plan(), progress)
    return side_by_side(question, answers, "model")


def _check(models: Any) -> None:
    pairs = list(models.items()) if isinstance(models, Mapping) else []
    if not pairs or not all(isinstance(k, str) and isinstance(x, Predictor) for k, x in pairs):
        raise ArgumentError("models must be a dictionary of names, each with a fitted model.")
    shared = {(tuple(x.model.events), x.model.id, x.model.origin, x.model.unit) for _, x in pairs}
    if len(shared) > 1:
        raise ArgumentError(
            "The models must have the same events in the same order, and the same id, origin and "
            f"unit, but have {sorted(shared, key=str)}."
        )
