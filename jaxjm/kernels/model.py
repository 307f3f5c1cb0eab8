"""The joint model, as a pytree whose leaves are its parameters."""

from collections.abc import Callable
from functools import cache, lru_cache, wraps
from itertools import accumulate
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxjm.errors import ArgumentError
from jaxjm.kernels import linalg
from jaxjm.kernels.columns import CONSTANT, TimeFunction
from jaxjm.kernels.effects import AbstractEffects, DiscreteEffects, StudentEffects
from jaxjm.kernels.groups import ByGroup
from jaxjm.kernels.hazard import Hazard, Timeline, clip_to_start
from jaxjm.kernels.links import Link, Term
from jaxjm.kernels.markers import AbstractMarker, FamilyMarker
from jaxjm.kernels.records import Patients
from jaxjm.kernels.rules import Rule

Answer = TypeVar("Answer")
Entry = Float[ArrayLike, "*patients 1"] | None


def _by_structure(question: Callable[[Any], Answer]) -> Callable[[Any], Answer]:
    """Remembers an answer that no parameter's value bears on. Finding it expands every term."""

    @lru_cache(maxsize=256)
    def answer(structure: Any) -> Answer:
        return question(structure.unflatten([np.zeros(())] * structure.num_leaves))

    return wraps(question)(lambda model: answer(jax.tree.structure(model)))


class Model(eqx.Module):
    """Random effects are ordered by marker, then by its `random` columns; frailties come last.

    `varying` lists the covariates that change with time. Inside the kernels, parameters other than
    a baseline's may have a last axis of patients. With `truncation="conditional"`, every hazard
    runs from the patient's entry; with "marginal", only the recurrent ones do.
    """

    markers: tuple[AbstractMarker, ...]
    effects: AbstractEffects
    events: tuple[Hazard, ...]
    recurrent: tuple[Hazard, ...] = ()
    varying: tuple[int, ...] = eqx.field(static=True, default=())
    truncation: str = eqx.field(static=True, default="marginal")

    @property
    def is_conditional(self) -> bool:
        """Whether the random effects' distribution is that of the patients at their own entry."""
        if self.truncation not in ("marginal", "conditional"):
            raise ArgumentError(
                f"truncation must be 'marginal' or 'conditional', not {self.truncation!r:.80}."
            )
        return self.truncation == "conditional"

    @property
    def hazards(self) -> tuple[Hazard, ...]:
        return (*self.events, *self.recurrent)

    @property
    def effect_slices(self) -> list[slice]:
        """Where each marker's random effects lie in `b`."""
        ends = list(accumulate((len(marker.random) for marker in self.markers), initial=0))
        return list(map(slice, ends, ends[1:]))

    @property
    def n_effects(self) -> int:
        n_frailties = sum(hazard.frailty is not None for hazard in self.hazards)
        return sum(len(marker.random) for marker in self.markers) + n_frailties

    @property
    def family_markers(self) -> dict[int, FamilyMarker]:
        return {k: m for k, m in enumerate(self.markers) if isinstance(m, FamilyMarker)}

    @property
    @_by_structure
    def is_conjugate(self) -> bool:
        """Whether the markers collapse to a belief about one curve, which is all that is left."""
        return (
            len(self.hazards) == 1
            and not self.family_markers
            and not isinstance(self.effects, StudentEffects)
            and self.has_curve(self.events[0])
            and len(self.random_functions(self.events[0])) <= self._rank() + 1
        )

    @property
    @_by_structure
    def n_axes(self) -> int:
        """The dimension of the integral over normal random effects."""
        if self.is_conjugate:
            return len(self.random_functions(self.events[0]))
        return 1 if isinstance(self.effects, DiscreteEffects) else max(1, self._rank())

    def marker_log_likelihood(self, b: Float[Array, "... effects"], patients: Patients) -> Array:
        parts = zip(self.markers, patients.visits, self.effect_slices, strict=True)
        return linalg.total(
            marker.log_likelihood(b[..., own], visits, patients.covariates_for(visits))
            for marker, visits, own in parts
        )

    def terms(self, hazard: Hazard) -> list[Term]:
        """What adds up to the log relative hazard, but for the links with a transform."""
        terms = [Term().times(c, (hazard.coefficients, k)) for k, c in enumerate(hazard.columns)]
        for k, link in enumerate(hazard.links):
            if link.transform is None:
                alpha = (hazard.association, k)
                terms += (term.times(link.by, alpha) for term in link.terms(self.markers))
        return terms if hazard.frailty is None else [*terms, Term(effect=hazard.frailty)]

    def has_curve(self, hazard: Hazard) -> bool:
        """Whether its log is one baseline plus `curve' functions(t)`, with a curve linear in b."""
        plain = all(link.transform is None for link in hazard.links)
        return plain and not self.varying and not isinstance(hazard.baseline, ByGroup)

    def random_functions(self, hazard: Hazard) -> tuple[TimeFunction, ...]:
        """The time functions through which `b` reaches the hazard, ending with the constant."""
        found = (term.time for term in self.terms(hazard) if term.effect is not None)
        return (*(f for f in dict.fromkeys(found) if f != CONSTANT), CONSTANT)

    def functions(self, hazard: Hazard) -> tuple[TimeFunction, ...]:
        """Every time function in the log hazard's terms, ending with the random ones."""
        random, found = self.random_functions(hazard), (term.time for term in self.terms(hazard))
        return (*(f for f in dict.fromkeys(found) if f not in random), *random)

    def compute_start_time(
        self, hazard: Hazard, entry: Entry, *, is_recurrent: bool = False
    ) -> Float[Array, "*#patients"] | None:
        """Return the time from which `hazard` runs for each patient, or None for time 0."""
        start_time = jax.tree.map(jnp.asarray, jax.lax.stop_gradient(hazard.start_time))
        if self.is_conditional and entry is None:
            raise ArgumentError(
                "truncation='conditional' integrates each hazard from the patient's entry, but "
                "entry is None. Give entry=, an array of shape (*patients, 1)."
            )
        if entry is None or not (self.is_conditional or is_recurrent):
            return start_time
        return clip_to_start(jnp.asarray(entry)[..., 0], start_time)

    def timeline(self, hazard: Hazard, rule: Rule, entry: Entry = None) -> Timeline:
        assert not isinstance(hazard.baseline, ByGroup)
        start_time = self.compute_start_time(hazard, entry)
        start_times = None if start_time is None else jnp.atleast_1d(start_time)
        return Timeline(hazard.baseline, self.functions(hazard), rule, start_times)

    def curve(
        self, hazard: Hazard, covariates: Float[Array, "patients _"]
    ) -> tuple[Float[Array, "functions patients"], Float[Array, "functions effects patients"]]:
        """(c, A) such that the log hazard's coefficients on `functions` are `c + A b`."""
        zero = jnp.zeros(len(covariates), covariates.dtype)
        offset = dict.fromkeys(self.functions(hazard), zero)
        loading = {function: [zero] * self.n_effects for function in offset}
        for term in self.terms(hazard):
            if term.effect is None:
                offset[term.time] += term.weight(covariates)
            else:
                loading[term.time][term.effect] += term.weight(covariates)
        return jnp.stack([*offset.values()]), jnp.stack([jnp.stack(r) for r in loading.values()])

    def _rank(self) -> int:
        """At most how many directions of `b` anything but the Gaussian markers can see."""
        transformed = (link for h in self.hazards for link in h.links if link.transform)
        links = [*transformed, *map(Link, self.family_markers)]
        sums = [*map(self.terms, self.hazards), *(link.terms(self.markers) for link in links)]
        rows: dict[tuple, set[int]] = {}
        for k, terms in enumerate(sums):
            for term in (term for term in terms if term.effect is not None):
                varying = tuple(c.covariate for c in term.columns if c.covariate in self.varying)
                rows.setdefault((k, term.time, varying), set()).add(term.effect or 0)
        return _generic_rank(tuple(map(frozenset, rows.values())), self.n_effects)


@cache
def _generic_rank(rows: tuple[frozenset[int], ...], n_columns: int) -> int:
    """Of a matrix with arbitrary numbers in those columns of each row, and zeros elsewhere."""
    pattern = np.array([[j in row for j in range(n_columns)] for row in (*rows, ())])
    return int(np.linalg.matrix_rank(pattern * np.random.default_rng(0).normal(size=pattern.shape)))
