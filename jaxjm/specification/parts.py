"""What every part of a specification has in common."""

import inspect
import sys
from typing import Any

import msgspec
import numpy as np

from jaxjm.errors import ModelError
from jaxjm.specification.subclasses import get_library_class, reject_ignored_attributes


class Part(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    def _set(self, name: str, value: Any) -> None:
        if not inspect.ismemberdescriptor(getattr(type(self), name)):
            raise ModelError(
                f"{type(self).__name__} hides the field {name!r} with a class attribute. To set "
                f"its default, add a type annotation: {name}: ... = ..."
            )
        if isinstance(value, dict):
            value = {key: _convert_subclass(item) for key, item in value.items()}
        msgspec.structs.force_setattr(self, name, _convert_subclass(value))

    def _require(self, name: str, kind: Any, what: str) -> None:
        self._set(name, _plain(getattr(self, name)))
        self._check(name, isinstance(getattr(self, name), kind), what)

    def _check(self, name: str, holds: object, what: str) -> None:
        if not holds:
            value = getattr(self, name)
            raise ModelError(f"{type(self).__name__}'s {name} must be {what}, not {value!r:.80}.")

    def _require_above(self, name: str, least: float) -> None:
        self._require(name, int | float, "a number")
        value = getattr(self, name)
        self._check(name, value > least and is_finite(value), f"a finite number above {least}")
        self._set(name, float(value))

    def _require_names(self, name: str, what: str) -> None:
        self._require(name, list, what)
        self._check(name, all(isinstance(item, str) for item in getattr(self, name)), what)


def is_finite(value: Any) -> bool:
    """Whether it is a number that a float can hold."""
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def are_labels(values: list[Any]) -> bool:
    """Whether they are distinct, and all text or all finite numbers."""
    one_kind = all(isinstance(x, str) for x in values) or all(map(is_finite, values))
    return one_kind and len(set(values)) == len(values)


def _convert_subclass(value: Any) -> Any:
    """Convert an instance of a user's subclass to its parent, which it is then saved as."""
    if not isinstance(value, Part) or (parent := get_library_class(type(value))) is type(value):
        return value
    reject_ignored_attributes(type(value), ModelError)
    return parent(**{name: getattr(value, name) for name in parent.__struct_fields__})


def _plain(value: Any) -> Any:
    """Python's own scalars and lists, in place of NumPy's and of tuples."""
    if isinstance(value, list | tuple | np.ndarray):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
