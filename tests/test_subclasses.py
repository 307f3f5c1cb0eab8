"""A subclass of a specification class acts as its parent, or is refused."""

from dataclasses import dataclass

import jax
import msgspec
import pytest

import jaxjm as jm
from benchmarks.catalogue import CASES
from jaxjm.specification.parts import Part
from tests.helpers import known_case


def convert_to_subclasses(value):
    """Return a copy in which every specification object is of a new subclass."""
    if isinstance(value, dict):
        return {key: convert_to_subclasses(item) for key, item in value.items()}
    if not isinstance(value, Part):
        return value

    class Subclass(type(value)):
        pass

    return Subclass(**convert_to_subclasses(msgspec.structs.asdict(value)))


def build_model(marker=None, event=None, model_class=jm.JointModel, **options):
    markers, events = {"y": marker or jm.Marker("y ~ 1")}, {"death": event or jm.Event("value(y)")}
    return model_class(markers, events, **options)


@pytest.mark.parametrize("name", CASES)
def test_subclasses_make_the_same_model(name):
    model = CASES[name].model
    assert msgspec.structs.asdict(convert_to_subclasses(model)) == msgspec.structs.asdict(model)


def test_subclasses_are_saved_as_their_parents(case_name, tmp_path):
    case, expected = CASES[case_name], known_case(case_name)
    model = convert_to_subclasses(case.model)
    predictor = model.with_parameters(case.parameters, data=case.simulate(100))
    assert jax.tree.structure(predictor.kernel_model) == jax.tree.structure(expected.kernel_model)
    predictor.save(tmp_path / "model.json")
    assert jm.load(tmp_path / "model.json").to_json() == expected.to_json()


def test_a_subclass_can_set_defaults_and_construct_itself():
    class Robust(jm.StudentT, frozen=True, tag="robust"):
        df: float = 3.0

        @classmethod
        def make_cauchy(cls):
            return cls(1)

    class SlopeMarker(jm.Marker, frozen=True):
        random: str = "1 + time"

    marker = build_model(SlopeMarker("y ~ 1", family=Robust())).markers["y"]
    assert marker == jm.Marker("y ~ 1", "1 + time", jm.StudentT(3))
    assert jm.Marker("y ~ 1", family=Robust.make_cauchy()).family == jm.StudentT(1)


def test_a_subclass_cannot_skip_its_parents_checks():
    class Unchecked(jm.StudentT):
        def __post_init__(self):
            pass

    with pytest.raises(jm.ModelError, match="df must be"):
        jm.Marker("y ~ 1", family=Unchecked(-1))


class WithDensity(jm.Poisson):
    def log_prob(self, value, mean):
        return -mean


class WithField(jm.Poisson):
    zero_probability: float = 0.1


class TwoFamilies(jm.Poisson, jm.Gamma):
    pass


class WithClassAttribute(jm.Marker):
    random = "1 + time"


class CallableMixin:
    __slots__ = ()

    def __call__(self, time):
        return time


class WithMixin(CallableMixin, jm.Weibull):
    pass


class WithProperty(jm.Weibull):
    @property
    def n_parameters(self):
        return 1


class WithWeights(jm.Event):
    weights: str = "w"


class Skewed(jm.Normal):
    skewness = 1.0


class SecondOrder(jm.Autoregressive):
    order: int = 2


class LabelledModel(jm.JointModel):
    label: str = ""


class ModelWithoutFrailties(jm.JointModel):
    frailties = ()


class Tight(jm.Ridge):
    scale = 0.1


@dataclass(frozen=True)
class Regularised(jm.Horseshoe):
    slab_scale: float = 2.0


@pytest.mark.parametrize(
    ("construct", "name"),
    [
        (lambda: jm.Marker("y ~ 1", family=WithDensity()), "log_prob"),
        (lambda: jm.Marker("y ~ 1", family=WithField()), "zero_probability"),
        (lambda: jm.Marker("y ~ 1", family=TwoFamilies()), "Gamma"),
        (lambda: jm.Marker("y ~ 1", serial=SecondOrder()), "order"),
        (lambda: jm.Event("1", WithMixin()), "__call__"),
        (lambda: jm.Recurrent("1", WithProperty()), "n_parameters"),
        (lambda: build_model(WithClassAttribute("y ~ 1")), "random"),
        (lambda: build_model(event=WithWeights("1")), "weights"),
        (lambda: build_model(random_effects=Skewed()), "skewness"),
        (lambda: build_model(model_class=LabelledModel), "label"),
        (lambda: build_model(model_class=ModelWithoutFrailties), "frailties"),
        (Tight, "scale"),
        (Regularised, "slab_scale"),
    ],
)
def test_what_would_be_ignored_is_rejected(construct, name):
    with pytest.raises(jm.InputError, match=f"'{name}'"):
        construct()


def test_a_model_subclass_keeps_its_methods_and_defaults():
    class TrialModel(jm.JointModel, frozen=True):
        time: str = "year"

        def get_marker_names(self):
            return list(self.markers)

    model = build_model(model_class=TrialModel)
    assert (model.time, model.get_marker_names()) == ("year", ["y"])


def test_a_shrinkage_subclass_is_static_as_its_parent_is():
    @dataclass(frozen=True)
    class Sparse(jm.Horseshoe):
        scale: float = 0.1

    assert jax.tree.leaves([Sparse(), jm.Horseshoe(), jm.Ridge()]) == []
    assert jax.jit(lambda prior: prior.scale)(Sparse()) == pytest.approx(0.1)
