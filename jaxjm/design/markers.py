"""A marker's design: its response, its columns, and the kernel family behind the stated one."""

from dataclasses import dataclass
from typing import Any

from jaxjm.design.expressions import Category, Expression, Variable, evaluate, sources
from jaxjm.design.memory import Memory
from jaxjm.errors import DataError, ModelError, listing
from jaxjm.kernels import Column, FamilyMarker, GaussianMarker, SerialProcess, families
from jaxjm.kernels.markers import AbstractMarker
from jaxjm.specification import markers as stated

FAMILIES: dict[type, type[families.AbstractFamily]] = {
    stated.StudentT: families.StudentTFamily,
    stated.CensoredGaussian: families.CensoredGaussianFamily,
    stated.Bernoulli: families.BernoulliFamily,
    stated.Binomial: families.BinomialFamily,
    stated.Poisson: families.PoissonFamily,
    stated.NegativeBinomial: families.NegativeBinomialFamily,
    stated.Gamma: families.GammaFamily,
    stated.Beta: families.BetaFamily,
    stated.Ordinal: families.OrdinalFamily,
}


@dataclass(frozen=True)
class MarkerDesign:
    marker: stated.Marker
    response: Expression
    fixed: dict[str, Column]
    random: dict[str, Column]

    @property
    def family(self) -> type[families.AbstractFamily] | None:
        """None for a Gaussian marker."""
        family = self.marker.family
        return None if isinstance(family, stated.Gaussian) else FAMILIES[type(family)]

    @property
    def has_unbounded_values(self) -> bool:
        """Whether the family's support leaves room for an implausible value."""
        bounded = stated.Bernoulli | stated.Binomial | stated.Beta | stated.Ordinal
        return not isinstance(self.marker.family, bounded)

    @property
    def columns(self) -> list[Column]:
        return [*self.fixed.values(), *self.random.values()]

    @property
    def parameter_names(self) -> list[str]:
        """Those besides the coefficients."""
        if self.family is not None:
            return self.family.parameters()
        if (serial := self.marker.serial) is None:
            return ["sigma"]
        return [*["sigma"] * serial.measurement_error, "serial_sigma", "range"]

    def response_at(self, raw: Any) -> Any:
        """Of a response that reads one column."""
        return evaluate(self.response, lambda _: raw)

    def kernel(self, coefficients: Any, values: dict[str, Any]) -> AbstractMarker:
        """`values` are by `parameter_names`."""
        predictor = (tuple(self.fixed.values()), tuple(self.random.values()), coefficients)
        if self.family is not None:
            family = self.marker.family
            settings = {"df": family.df} if isinstance(family, stated.StudentT) else {}
            return FamilyMarker(*predictor, self.family(**values, **settings))
        serial = None
        if self.marker.serial is not None:
            serial = SerialProcess(values["serial_sigma"], values["range"])
        return GaussianMarker(*predictor, values.get("sigma"), serial)

    def parameters(self, kernel: Any) -> dict[str, Any]:
        """The `values` that made that kernel."""
        found = dict(vars(kernel if self.family is None else kernel.family))
        if self.marker.serial is not None:
            found |= {"serial_sigma": kernel.serial.sigma, "range": kernel.serial.range}
        return {name: found[name] for name in self.parameter_names}


def coded_response(marker: stated.Marker, response: Expression, memory: Memory) -> Expression:
    """The response, or its position among the levels where the family has some."""
    family = marker.family
    if isinstance(family, stated.CensoredGaussian) and len(sources(response)) > 1:
        raise ModelError(
            f"The response of {marker.formula!r} has a limit, so must be of one column."
        )
    if not isinstance(family, stated.Bernoulli | stated.Ordinal):
        return response
    if not isinstance(response, Variable):
        if family.levels is not None:
            raise ModelError(
                f"The response of {marker.formula!r} has levels, so must be a plain column."
            )
        return response
    levels = family.levels or memory.levels(f"{response.name} ~", response.name, always=False)
    if levels is None:
        return response
    if family.levels is None and len(levels) != 2:
        hint = (
            "Give both, as in Bernoulli(levels=['no', 'yes'])."
            if len(levels) < 2
            else "Correct or merge them, or give family=Ordinal(levels=[lowest, ..., highest])."
        )
        raise (ModelError if memory.sample is None else DataError)(
            f"The column {response.name!r} of a Bernoulli marker has the labels {listing(levels)}, "
            f"and needs two. {hint}"
        )
    return Category(response.name, tuple(levels))
