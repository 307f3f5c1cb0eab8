"""The posterior as a NumPyro model."""

from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro

from jaxjm.design.conversion import to_parameters
from jaxjm.design.layout import Design
from jaxjm.design.naming import entries
from jaxjm.design.parameters import Parameters
from jaxjm.kernels import Model
from jaxjm.sampling.likelihoods import GivenEffects, Marginal
from jaxjm.sampling.priors import Prior


class Program(eqx.Module):
    prior: Prior
    likelihood: Marginal | GivenEffects

    def __call__(self) -> Model:
        model = self.prior()
        numpyro.factor("log_likelihood", self.likelihood(model))
        return model


@dataclass(frozen=True, eq=False)
class NumPyroModel:
    """A model function with no arguments. `start` has its sample sites' values at the mode."""

    design: Design
    program: Program
    start: dict[str, np.ndarray]

    def __call__(self) -> Parameters:
        """Returns the nested parameters, and records each under its name in a summary."""
        parameters = to_parameters(self.design, self.program(), jnp.asarray)
        for entry in entries(self.design, parameters):
            numpyro.deterministic(entry.name, entry.value)
        return parameters

    def __repr__(self) -> str:
        return f"<NumPyroModel with the sites {list(self.start)}>"

    @property
    def init_strategy(self) -> Any:
        """For NumPyro's samplers and guides."""
        return numpyro.infer.init_to_value(values=self.start)
