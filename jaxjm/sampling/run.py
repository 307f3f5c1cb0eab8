"""From a coded study to a NumPyro model, and on to draws and their diagnostics."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxjm.design.naming import Flat
from jaxjm.design.parameters import Parameters
from jaxjm.design.records import Study
from jaxjm.errors import ArgumentError, require_count
from jaxjm.execution.parts import the_one
from jaxjm.execution.progress import progress_bar
from jaxjm.fitting.diagnosis import unsettled_integration
from jaxjm.fitting.integration import Integration
from jaxjm.fitting.result import Trouble
from jaxjm.fitting.sizes import compute_covariate_fingerprint, sizes_of
from jaxjm.fitting.start import coordinates_for
from jaxjm.fitting.studies import Studies
from jaxjm.fitting.truncation import diagnose_truncation
from jaxjm.sampling.chains import Tuning, run_chains
from jaxjm.sampling.diagnostics import Diagnostics
from jaxjm.sampling.given import checked_priors
from jaxjm.sampling.likelihoods import GivenEffects, Marginal
from jaxjm.sampling.mode import Space, find_mode
from jaxjm.sampling.priors import Prior
from jaxjm.sampling.program import NumPyroModel, Program
from jaxjm.sampling.quadrature_check import check_quadrature
from jaxjm.sampling.result import DTYPE, Sampling
from jaxjm.sampling.transport import Transport
from jaxjm.specification.effects import Discrete

WARMUPS = {"marginal": 150, "joint": 500}
MAX_CHAINS, MAX_DRAWS = 64, 100_000


@dataclass(frozen=True)
class Settings:
    chains: int
    draws: int
    warmup: int | None
    target_accept: float
    seed: int

    def __post_init__(self) -> None:
        require_count("chains", self.chains, 1, MAX_CHAINS)
        require_count("draws", self.draws, 10, MAX_DRAWS // self.chains)
        require_count("seed", self.seed, 0, 2**63)
        if self.warmup is not None:
            require_count("warmup", self.warmup, 20, MAX_DRAWS)
        if not isinstance(self.target_accept, Real) or not 0 < self.target_accept < 1:
            raise ArgumentError(
                f"target_accept must be between 0 and 1, not {self.target_accept!r:.80}."
            )


class Prepared(NamedTuple):
    model: NumPyroModel
    transport: Transport
    troubles: list[Trouble]
    integration: Integration


def prepare(study: Study, priors: Any, effects: str, progress: bool | None) -> Prepared:
    _check(study, effects)
    with jax.enable_x64(True), progress_bar(study.cohort.size, progress) as report:
        coordinates = coordinates_for(study)
        given = checked_priors(study.design, coordinates.origin, priors)
        space = Space(Prior.of(study.design, coordinates, given))
        likelihood, transport = find_mode(Studies.of(study), space, report)
        kind = Marginal if effects == "marginal" else GivenEffects
        integration = the_one(likelihood.integrations)
        program = Program(space.prior, kind.of(integration))
        model = NumPyroModel(study.design, program, space.values(np.asarray(transport.mode)))
    return Prepared(model, transport, unsettled_integration(likelihood.unsettled), integration)


def sample(
    study: Study, priors: Any, effects: str, settings: Settings, progress: bool | None
) -> tuple[Parameters, Sampling]:
    """The posterior means, and all the rest."""
    model, transport, troubles, integration = prepare(study, priors, effects, progress)
    warmup, shape = settings.warmup or WARMUPS[effects], (settings.chains, settings.draws)
    tuning = Tuning(warmup, float(settings.target_accept), effects == "joint")
    with jax.enable_x64(True), progress_bar(warmup + settings.draws, progress) as report:
        steps = run_chains(model.program, transport, tuning, shape, settings.seed, report)
    flat = Flat(study.design, model.program.prior.origin)
    draws, divergences = steps.leaves[..., flat.positions], np.flatnonzero(steps.diverged).tolist()
    diagnostics = Diagnostics.of(draws)
    if effects == "marginal" and not troubles:
        troubles = check_quadrature(integration, flat, draws)
    troubles += diagnose_truncation(flat.model(draws.mean((0, 1))), Studies.of(study))
    return flat.parameters(draws.mean((0, 1))), Sampling(
        int(settings.chains),
        int(warmup),
        effects,
        divergences,
        int(steps.n_leapfrogs.sum()),
        **{key: _or_none(values) for key, values in diagnostics._asdict().items()},
        troubles=[*diagnostics.troubles(flat.names, len(divergences)), *troubles],
        sizes=sizes_of(study, study.weights),
        draws=draws.astype(DTYPE).tobytes(),
        covariate_fingerprint=compute_covariate_fingerprint(study),
    )


def _or_none(values: np.ndarray) -> list[float | None]:
    return [x if np.isfinite(x) else None for x in values.tolist()]


def _check(study: Study, effects: str) -> None:
    if not isinstance(effects, str) or effects not in WARMUPS:
        raise ArgumentError(f"effects must be 'marginal' or 'joint', not {effects!r:.80}.")
    study.cohort.patients.refuse(
        study.weights % 1 != 0,
        "A posterior takes only weights that count identical patients, but a weight is not whole",
        "For sampling weights, use fit.",
    )
    if effects == "joint" and isinstance(study.design.specification.random_effects, Discrete):
        raise ArgumentError("NUTS cannot draw Discrete random effects. Use effects='marginal'.")
    if effects == "joint" and (study.weights != 1).any():
        raise ArgumentError("effects='joint' takes no weights. Use effects='marginal'.")
