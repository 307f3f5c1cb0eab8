"""What is known about patients. `*patients` may be any shape, or none."""

from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxjm.kernels.visits import AbstractVisits, Visits

AnyVisits = TypeVar("AnyVisits", bound=AbstractVisits, covariant=True)


class Changes(eqx.Module):
    """Increasing times, padded with infinity, and each covariate's value from those times on."""

    times: Float[ArrayLike, "*patients changes"]
    values: tuple[Float[ArrayLike, "*patients changes"], ...]


class Patients(eqx.Module, Generic[AnyVisits]):
    """Coded covariates, the visits of each marker, and the times of each recurrent event.

    Only recurrences after `entry` and their hazard's start time count: so zeros can pad them.
    """

    covariates: Float[ArrayLike, "*patients covariates"]
    visits: tuple[AnyVisits, ...]
    recurrences: tuple[Float[ArrayLike, "*patients _"], ...] = ()
    changes: Changes | None = None
    entry: Float[ArrayLike, "*patients 1"] | None = None

    def until(self: "Patients[Visits]", landmark: Float[Array, "*patients"]) -> "Patients":
        """Masks the visits and the changes after the landmark."""
        changes = self.changes
        if changes is not None:
            late = changes.times > landmark[..., None]
            changes = replace(changes, times=jnp.where(late, jnp.inf, changes.times))
        return replace(self, visits=tuple(v.until(landmark) for v in self.visits), changes=changes)

    def covariates_at(
        self, times: Any, *, just_before: bool = False
    ) -> Float[Array, "*patients #times covariates"]:
        first = jnp.asarray(self.covariates)[..., None, :]
        if self.changes is None:
            return first
        side = "left" if just_before else "right"
        search = partial(jnp.searchsorted, side=side, method="scan_unrolled")
        n_passed = jnp.vectorize(search, signature="(c),(t)->(t)")(self.changes.times, times)
        table = jnp.concatenate([first, jnp.stack(self.changes.values, -1)], -2)
        return jnp.take_along_axis(table, n_passed[..., None], -2)

    def covariates_for(self, visits: Any) -> Float[Array, "*patients #visits covariates"]:
        return self.covariates_at(self.changes and jnp.where(visits.mask, visits.times, 0))


class Outcomes(eqx.Module):
    """When follow-up ended, and whether each event happened then. None did for the censored."""

    time: Float[ArrayLike, "*patients"]
    events: Bool[ArrayLike, "*patients events"]


Records = tuple[Patients, Outcomes]
