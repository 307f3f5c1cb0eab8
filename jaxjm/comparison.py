"""The likelihood-ratio test between two nested fits."""

from typing import NamedTuple

from jaxjm.errors import ArgumentError, listing
from jaxjm.fit import Fit
from jaxjm.specification.effects import Discrete
from jaxjm.specification.events import Baseline, PiecewiseConstant, Spline

# By how much the smaller model may seem better: integration error, or another choice of smoothing.
SLACK, SMOOTHED_SLACK = 0.02, 0.5


class LikelihoodRatio(NamedTuple):
    statistic: float
    degrees_of_freedom: int
    p_value: float


def likelihood_ratio_test(first: Fit, second: Fit) -> LikelihoodRatio:
    """Tests the smaller of two nested fits to the same data against the larger.

    One added normal random effect is on a boundary under the smaller model, so the statistic is
    then referred to an equal mixture of two chi-squared distributions. With more, the test is
    conservative. The fits may come in either order.

    Returns:
        A named tuple of the `statistic`, `degrees_of_freedom` and `p_value`.
    """
    from scipy.special import chdtrc  # slow to import

    for fit in (first, second):
        _check_usable(fit)
    smaller, larger = sorted((first, second), key=lambda fit: fit.estimation.rank)
    _check_nested(smaller, larger)
    gain = (
        larger.estimation.integrated_log_likelihood - smaller.estimation.integrated_log_likelihood
    )
    smoothed = any(isinstance(event.baseline, Spline) for event in larger.model.processes.values())
    if gain < -(SMOOTHED_SLACK if smoothed else SLACK):
        raise _not_nested("the smaller has the higher likelihood")
    statistic, df = max(0.0, 2 * gain), larger.estimation.rank - smaller.estimation.rank
    p_value = chdtrc(df, statistic)
    added = len(larger.design.effect_names) - len(smaller.design.effect_names)
    if added == 1 and not isinstance(larger.model.random_effects, Discrete):
        p_value = (p_value + (chdtrc(df - 1, statistic) if df > 1 else statistic == 0)) / 2
    return LikelihoodRatio(statistic, df, float(p_value))


def _check_usable(fit: Fit) -> None:
    if not isinstance(fit, Fit):
        raise ArgumentError(f"The test takes two results of model.fit, not {fit!r:.80}.")
    if fit.estimation.priors or fit.estimation.sampling_weights:
        raise ArgumentError(
            "A likelihood ratio has no known distribution under priors or sampling weights. "
            "Use the intervals in summary()."
        )
    for trouble in fit.troubles:
        if trouble.is_failure and trouble.kind != "collinear":  # whose maximum is still real
            raise ArgumentError(f"One fit has no optimum to compare. {trouble}")


def _check_nested(smaller: Fit, larger: Fit) -> None:
    if smaller.model.truncation != larger.model.truncation:
        raise _not_nested("one has truncation='marginal', and the other truncation='conditional'")
    if smaller.estimation.sizes.fingerprint != larger.estimation.sizes.fingerprint:
        raise ArgumentError(
            "The fits differ in their outcomes, weights or measurements, so their likelihoods "
            "cannot be compared. Fit both to the same tables, with the same responses."
        )
    if smaller.estimation.rank == larger.estimation.rank:
        raise _not_nested("they have equally many parameters")
    if extra := sorted(_ingredients(smaller) - _ingredients(larger)):
        raise _not_nested(f"only the smaller has {listing(extra)}")
    if _distributions(smaller) != _distributions(larger):
        raise _not_nested("their random effects or their markers have different distributions")
    if [m.serial for m in smaller.model.markers.values()] != [
        m.serial for m in larger.model.markers.values()
    ]:
        raise ArgumentError(
            "The fits differ in their serial correlation. One then has a variance of 0, and the "
            "likelihood ratio has no known distribution. Compare their aic or bic instead."
        )
    events = zip(smaller.model.processes.values(), larger.model.processes.values(), strict=True)
    if not all(_contains(big.baseline, small.baseline) for small, big in events):
        raise _not_nested("neither baseline hazard is a special case of the other")


def _distributions(fit: Fit) -> list[object]:
    effects = fit.model.random_effects
    settings = (getattr(effects, name, None) for name in ("df", "n_states"))
    return [type(effects), *settings, *(marker.family for marker in fit.model.markers.values())]


def _ingredients(fit: Fit) -> set[str]:
    """What each part of the model depends on. How it does may differ, as a line from a spline."""
    design = fit.design
    parts = {f"the fixed part of {name}": own.fixed for name, own in design.markers.items()}
    parts |= {f"the random part of {name}": own.random for name, own in design.markers.items()}
    parts |= {f"hazard {k}": own.columns for k, own in enumerate(design.hazards.values(), 1)}
    found = {
        f"{name} in {part}"
        for part, columns in parts.items()
        for column in columns.values()
        for name in design.names_in(column)
    }
    for k, own in enumerate(design.hazards.values(), 1):
        found |= {f"{name} in hazard {k}" for name in own.links}
        found |= {f"strata by {own.event.strata} in hazard {k}"} if own.strata else set()
    model = design.specification
    found |= {f"frailty({name})" for name in model.frailties}
    for option in ("mean_by", "covariance_by"):
        if column := getattr(model.random_effects, option, None):
            found.add(f"{option}={column}")
    if len(model.markers) > 1:
        pairs = ((a, b) for block in model.marker_blocks for a in block for b in block if a < b)
        found |= {f"a correlation of {a} with {b}" for a, b in pairs}
    return found


def _contains(larger: Baseline, smaller: Baseline) -> bool:
    if not isinstance(smaller, PiecewiseConstant) or isinstance(larger, Spline):
        return smaller == larger
    return set(smaller.cuts) <= set(getattr(larger, "cuts", ()))


def _not_nested(why: str) -> ArgumentError:
    return ArgumentError(f"The models are not nested: {why}. Compare their aic or bic instead.")
